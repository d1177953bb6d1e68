"""The limit on the size of a request body."""

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import create_error_response
from .schemas import MAX_BODY_BYTES


def create_oversized_body_response() -> Response:
    """Return the 413 response."""
    return create_error_response(413, f"The body exceeds {MAX_BODY_BYTES:,} bytes.")


class BodyLimitMiddleware(RequestBodyLimitMiddleware):
    """Limits the request bodies of `app` to MAX_BODY_BYTES.

    Starlette's middleware raises HTTPException for a chunked body, but answers an excessive Content-Length in plain
    text, so that header is checked here.
    """

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and int(Headers(scope=scope).get("content-length", "0")) > MAX_BODY_BYTES:
            await create_oversized_body_response()(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)
