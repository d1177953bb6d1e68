"""The HTTP interface."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..workspace.errors import MorrowError, UsageError
from . import schemas
from .auth import STATIC_URL, TokenAuthMiddleware
from .body_limit import BodyLimitMiddleware, create_oversized_body_response
from .connection import get_disconnect_check
from .errors import ErrorResponse, create_error_response
from .executor import BoundedExecutor
from .metrics import MetricsMiddleware
from .same_origin import SameOriginMiddleware
from .service import RecommendationService

# Ranking mostly holds the GIL. A second thread keeps a slow request from blocking a fast one; more threads only queue.
_RANKING_THREADS = 2
# Writes are serialized, so a second thread only prepares the next batch.
_EVENT_THREADS = 2
# nginx's status for a request whose client disconnected. It appears only in the metrics.
_CLIENT_CLOSED_REQUEST = 499
_ERROR_DESCRIPTIONS = {
    400: "The request is malformed, or the server has no token and the Host header is not a loopback name.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and the Origin header is foreign.",
    408: "The request did not arrive within the read timeout.",
    413: "The body is too large.",
    415: "The Content-Type is not application/json.",
    422: "The body is invalid.",
    431: "The request line and headers are too large.",
    500: "An unexpected error. The server's log has the traceback.",
    503: "The server is overloaded, is shutting down, has no champion or cannot store events. See Retry-After.",
}


def create_app(service: RecommendationService, host: str = "127.0.0.1", token: str | None = None) -> FastAPI:
    """Return the FastAPI application for `service`.

    If `token` is set, callers must send it. Otherwise the Host header must be `host` or a loopback name, and the
    Origin header must be absent or match it.
    """
    ranking_executor = BoundedExecutor(_RANKING_THREADS, "ranking")
    event_executor = BoundedExecutor(_EVENT_THREADS, "event")

    async def refresh_periodically() -> None:
        while True:
            await asyncio.sleep(service.settings.refresh_seconds)
            await asyncio.to_thread(service.model_manager.refresh_state)

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        refresh_task = asyncio.create_task(refresh_periodically())
        yield
        refresh_task.cancel()
        ranking_executor.shutdown()
        event_executor.shutdown()

    app = FastAPIOffline(
        title="Morrow",
        version="1",
        description=f"Recommendations from the champion. A body may have {schemas.MAX_BODY_BYTES:,} bytes.",
        lifespan=manage_lifespan,
        redoc_url=None,
        static_url=STATIC_URL,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False),
        responses=_declare_errors(400, 403, 408, 413, 431, 500, 503),
        exception_handlers={
            RequestValidationError: _handle_validation_error,
            MorrowError: _handle_morrow_error,
            HTTPException: _handle_http_error,
            413: _handle_oversized_body,
            Exception: _handle_unexpected_error,
        },
    )
    app.add_middleware(BodyLimitMiddleware)
    if token:
        app.add_middleware(TokenAuthMiddleware, token=token)
    else:
        app.add_middleware(SameOriginMiddleware, host=host)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    # Only adds the Authorize button to the OpenAPI page. The middleware checks the token.
    auth_dependencies = [Depends(HTTPBearer(auto_error=False))] if token else []
    post_options: dict[str, Any] = {"dependencies": auth_dependencies, "responses": _declare_errors(401, 415, 422)}

    @app.exception_handler(400)
    async def handle_unreadable_body(request: Request, error: HTTPException) -> Response:
        if not isinstance(error.__cause__, ClientDisconnect):
            return await _handle_http_error(request, error)
        service.metrics.abandoned_requests.labels("queued").inc()
        return Response(status_code=_CLIENT_CLOSED_REQUEST)

    async def run_ranking(request: schemas.RankRequest, connection: Request) -> Response:
        body = await ranking_executor.run_function(
            service.handle_request, request, get_disconnect_check(connection.scope)
        )
        if body is None:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        return Response(orjson.dumps(body), media_type="application/json")

    # FastAPI derives each OpenAPI operation id from `name`.
    @app.post("/v1/recommend", name="recommend", response_model=schemas.Recommendations, **post_options)
    async def post_recommend(request: schemas.RecommendRequest, connection: Request) -> Response:
        """Return a ranked list, logged as a page with one item in each row."""
        return await run_ranking(request, connection)

    @app.post("/v1/page", name="page", response_model=schemas.Page, **post_options)
    async def post_page(request: schemas.PageRequest, connection: Request) -> Response:
        """Return a page of carousels and single items."""
        return await run_ranking(request, connection)

    @app.post("/v1/events", name="events", **post_options)
    async def post_events(request: schemas.Events) -> schemas.Receipt:
        """Store views and orders. They are on disk before the response is sent, and a duplicate counts once."""
        return schemas.Receipt(stored=await event_executor.run_function(service.store_events, request.events))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", name="health", responses={503: {"model": schemas.Health | ErrorResponse}})
    async def get_health(response: Response) -> schemas.Health:
        """Return 200 if the server can handle requests, even in degraded mode, and 503 otherwise."""
        health = service.get_health()
        response.status_code = 503 if health.status == "unavailable" else 200
        return health

    @app.get(
        "/metrics",
        name="metrics",
        response_class=Response,
        dependencies=auth_dependencies,
        responses=_declare_errors(401),
    )
    async def get_metrics() -> Response:
        """Return metrics in the Prometheus text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _declare_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses for `statuses`."""
    return {status: {"model": ErrorResponse, "description": _ERROR_DESCRIPTIONS[status]} for status in statuses}


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    """Return the first error without the input, which may be very large or contain NaN."""
    # FastAPI leaves the body unparsed if its content type is not JSON.
    if isinstance(error.body, bytes):
        return create_error_response(415, "Send the body with `Content-Type: application/json`, as `curl --json` does.")
    first_error = error.errors()[0]
    return create_error_response(422, first_error["msg"], error_type=first_error["type"], location=first_error["loc"])


async def _handle_morrow_error(request: Request, error: MorrowError) -> Response:
    return create_error_response(422 if isinstance(error, UsageError) else 503, str(error))


async def _handle_http_error(request: Request, error: HTTPException) -> Response:
    return create_error_response(error.status_code, error.detail, error.headers)


async def _handle_oversized_body(request: Request, error: HTTPException) -> Response:
    return create_oversized_body_response()


async def _handle_unexpected_error(request: Request, error: Exception) -> Response:
    # Starlette raises `error` again after this response, and Uvicorn then logs it and closes the connection.
    return create_error_response(500, _ERROR_DESCRIPTIONS[500], {"Connection": "close"})
