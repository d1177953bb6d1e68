"""Protection of a loopback server without authentication from the web pages that its user opens."""

import re

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import create_error_response


class SameOriginMiddleware:
    """Wraps `app`, and rejects HTTP and WebSocket requests with a foreign Host or Origin header.

    Host must be a loopback name or `host`, which prevents DNS rebinding. Origin must be absent or equal to Host, which
    prevents cross-site requests.
    """

    def __init__(self, app: ASGIApp, host: str = "127.0.0.1") -> None:
        host_names = ("localhost", "127.0.0.1", "[::1]", f"[{host}]" if ":" in host else host)
        self._app = app
        self._host_pattern = re.compile(rf"(?:{'|'.join(map(re.escape, host_names))})(?::\d+)?", re.IGNORECASE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None if scope["type"] == "lifespan" else self._check_headers(Headers(scope=scope))
        await (rejection or self._app)(scope, receive, send)

    def _check_headers(self, headers: Headers) -> Response | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._host_pattern.fullmatch(host):
            return create_error_response(400, "The Host header must be a loopback name, such as 127.0.0.1.")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return create_error_response(403, "The Origin header must be absent or match the Host header.")
        return None
