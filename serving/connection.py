"""Detection of a client that has disconnected, from a ranking thread.

ASGI's `http.disconnect` message arrives several iterations of the event loop after the connection closes. An overloaded
loop is when clients time out, and the ranking threads would log many responses in that interval. So they poll the
socket, which costs one system call and no task.
"""

import asyncio
import select
from collections.abc import Callable
from functools import partial

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_STATE_KEY = "morrow.is_disconnected"
# Only Linux has POLLRDHUP. Elsewhere, an orderly close is detected once the event loop has read it.
_HANGUP_EVENTS = select.POLLHUP | getattr(select, "POLLRDHUP", 0)


class DisconnectAwareProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, with the connection's disconnect check in the state of each request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Accept the connection `transport`."""
        super().connection_made(transport)
        descriptor = transport.get_extra_info("socket").fileno()
        self.app_state = self.app_state | {_STATE_KEY: partial(_is_disconnected, transport, descriptor)}


def get_disconnect_check(scope: Scope) -> Callable[[], bool]:
    """Return a thread-safe function that returns whether the client of the request `scope` has disconnected.

    Without `DisconnectAwareProtocol`, as in an in-process client, it always returns False.
    """
    return scope.get("state", {}).get(_STATE_KEY, lambda: False)


def _is_disconnected(transport: asyncio.Transport, descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, _HANGUP_EVENTS)
    # The transport is checked last: once it has closed, `descriptor` may belong to another connection.
    return bool(poller.poll(0)) or transport.is_closing()
