"""Bearer-token authentication."""

import hmac
import ipaddress

from starlette.types import ASGIApp, Receive, Scope, Send

from ..workspace.errors import UsageError
from .errors import create_error_response
from .settings import TOKEN_VARIABLE

MIN_TOKEN_LENGTH = 16
STATIC_URL = "/static"
_PUBLIC_PATHS = ("/health", "/docs", "/openapi.json")


def check_auth_settings(host: str, token: str | None) -> None:
    """Raise UsageError if `token` is too short, or if it is None and `host` is not a loopback address."""
    if token is not None and len(token) < MIN_TOKEN_LENGTH:
        raise UsageError(
            f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters. "
            "Generate one with `openssl rand -hex 32`."
        )
    if token is None and not _is_loopback(host):
        raise UsageError(
            f"Listening on {host} needs a token. Set {TOKEN_VARIABLE}, e.g. to the output of `openssl rand -hex 32`, "
            "and have callers send it as `Authorization: Bearer TOKEN`."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class TokenAuthMiddleware:
    """Wraps `app` and rejects a request without `token` before its body is read."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (
            scope["type"] == "http"
            and scope["path"] not in _PUBLIC_PATHS
            and not scope["path"].startswith(f"{STATIC_URL}/")
        ):
            scheme, _, credentials = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(credentials, self._token):
                message = "Send the server's token as `Authorization: Bearer TOKEN`."
                app = create_error_response(401, message, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)
