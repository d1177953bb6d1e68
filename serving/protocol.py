"""Limits and timeouts on connections, which apply before a request reaches the application.

Uvicorn has no limit on header size and no read timeout, and its `limit_concurrency` lets idle connections lock out new
ones.
"""

import asyncio
import resource
import time
from http import HTTPStatus
from typing import cast

from .connection import DisconnectAwareProtocol
from .errors import create_error_response

MAX_HEADER_BYTES = 32 << 10
MAX_CONNECTIONS = 1024
MAX_PIPELINED_REQUESTS = 100
READ_TIMEOUT_SECONDS = 30
# Longer than the idle timeouts of clients and load balancers: a request sent as the server closes a connection fails.
KEEP_ALIVE_TIMEOUT_SECONDS = 620
# Shorter than the 10 seconds after which Docker sends SIGKILL.
SHUTDOWN_TIMEOUT_SECONDS = 5


def get_connection_limit() -> int:
    """Return the maximum number of connections, which leaves half of the file descriptors for models and logs."""
    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


class LimitedHttpProtocol(DisconnectAwareProtocol):
    """Uvicorn's HTTP protocol with this module's limits. An open connection always has a timeout pending."""

    # The bytes since the last end of headers, body data or end of request. The parser buffers these, trailers included.
    _buffered_bytes = 0
    _is_reading_request = False
    _is_rejected = False
    _timeout_handle: asyncio.TimerHandle | None = None
    _last_activity_time = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Accept `transport`. At the connection limit, close the connection that has waited longest for its client."""
        super().connection_made(transport)
        self._set_timeout(READ_TIMEOUT_SECONDS)
        if len(self.connections) <= (connection_limit := get_connection_limit()):
            return
        connections = cast("set[LimitedHttpProtocol]", self.connections)
        evictable = [other for other in connections if other is not self and other._is_waiting_for_client()]
        if evictable:
            oldest = min(evictable, key=lambda other: other._last_activity_time)
            connections.discard(oldest)
            oldest.transport.abort()
        else:
            self._reject_request(503, f"All {connection_limit:,} connections have a request in progress.")

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel the timeout. `exc` is the error that closed the connection, if any."""
        super().connection_lost(exc)
        if self._timeout_handle:
            self._timeout_handle.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        """Parse `data` in slices, so that the parser never receives the part of a header that exceeds the limit."""
        remaining_data = memoryview(data)
        while remaining_data and not self._is_rejected:
            size = min(len(remaining_data), MAX_HEADER_BYTES - self._buffered_bytes)
            self._buffered_bytes += size
            super().data_received(remaining_data[:size])
            remaining_data = remaining_data[size:]
            if self._buffered_bytes >= MAX_HEADER_BYTES:
                self._reject_request(431, f"The request line and headers exceed {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        """Start the read timeout, which later bytes do not extend."""
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            # The parser stops, and Uvicorn calls `send_400_response`.
            raise ValueError(f"More than {MAX_PIPELINED_REQUESTS} requests are pipelined.")
        super().on_message_begin()
        self._is_reading_request = True
        self._set_timeout(READ_TIMEOUT_SECONDS)

    def on_headers_complete(self) -> None:
        """Start the application's task."""
        self._buffered_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Pass `body` to the application."""
        self._buffered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Start the keep-alive timeout. Unlike Uvicorn's, it also closes a connection whose client does not read."""
        self._buffered_bytes, self._is_reading_request = 0, False
        self._set_timeout(KEEP_ALIVE_TIMEOUT_SECONDS)
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """Reject a request that is not valid HTTP, with the message `msg`."""
        self._reject_request(400, msg)

    def shutdown(self) -> None:
        """Close the connection once its request is answered, or after SHUTDOWN_TIMEOUT_SECONDS."""
        if self._is_rejected:
            self.transport.close()
        super().shutdown()
        self.loop.call_later(SHUTDOWN_TIMEOUT_SECONDS, self._handle_shutdown_timeout)

    def _is_waiting_for_client(self) -> bool:
        has_no_request = self.cycle is None or self.cycle.response_complete
        return has_no_request or self._is_reading_request or self._is_rejected or self.flow.write_paused

    def _set_timeout(self, seconds: float) -> None:
        if self._timeout_handle:
            self._timeout_handle.cancel()
        self._timeout_handle = self.loop.call_later(seconds, self._handle_timeout)
        self._last_activity_time = time.monotonic()

    def _handle_timeout(self) -> None:
        if self._is_reading_request and not self._is_rejected:
            self._reject_request(408, f"The request was incomplete after {READ_TIMEOUT_SECONDS} seconds.")
        else:
            self.transport.abort()

    def _handle_shutdown_timeout(self) -> None:
        self._reject_request(503, "The server is shutting down.")
        self.transport.close()

    def _can_send_response(self) -> bool:
        """Return whether the client would take a response written now as the response to its latest request."""
        if self.pipeline or self.transport.is_closing():
            return False
        if self.cycle is None:
            return True
        return not self.cycle.response_started if self.cycle.scope is self.scope else self.cycle.response_complete

    def _reject_request(self, status: int, message: str) -> None:
        """Send an error with `status` and `message` if possible, and end the connection."""
        if self._is_rejected:
            return
        self._is_rejected = True
        if not self._can_send_response():
            self.transport.abort()
            return
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        response = create_error_response(status, message, {"Connection": "close"})
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
        lines += map(b": ".join, (*self.server_state.default_headers, *response.raw_headers))
        self.transport.write(b"\r\n".join((*lines, b"", response.body)))
        # Closing with unread input resets the connection, and the client may lose the response. So only the sending
        # side is closed, and input is discarded until the client closes or the timeout expires.
        self.transport.write_eof()
        self.flow.resume_reading()
        self._set_timeout(READ_TIMEOUT_SECONDS)
