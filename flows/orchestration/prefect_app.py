"""Prefect's ASGI application, restricted to local callers. Only the server's process imports this module."""

from prefect.server.api.server import create_app
from starlette.types import ASGIApp

from ...serving.same_origin import SameOriginMiddleware


def create_prefect_app() -> ASGIApp:
    """Return Prefect's application, which has no authentication, behind the check of the Host and Origin headers."""
    return SameOriginMiddleware(create_app())
