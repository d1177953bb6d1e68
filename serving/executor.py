"""A thread pool with a bounded queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException

MAX_PENDING_REQUESTS = 256


class BoundedExecutor:
    """Runs the requests of one event loop on `thread_count` threads whose names start with `name`."""

    def __init__(self, thread_count: int, name: str) -> None:
        self._pool, self._name, self._pending_count = ThreadPoolExecutor(thread_count, name), name, 0

    async def run_function[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return `function(*arguments)`. Raise HTTPException 503 if MAX_PENDING_REQUESTS are queued or running."""
        if self._pending_count >= MAX_PENDING_REQUESTS:
            raise HTTPException(503, f"The {self._name} queue is full, with {MAX_PENDING_REQUESTS} requests.")
        self._pending_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)
        finally:
            self._pending_count -= 1

    def shutdown(self) -> None:
        """Cancel the queued calls. This does not wait for the running ones, which may be blocked on a lock."""
        self._pool.shutdown(wait=False, cancel_futures=True)
