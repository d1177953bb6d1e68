"""Task execution in threads of this process, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .cores import get_cpu_count

_MAX_THREADS = 4  # Each holds a day or a batch in memory.


class Executor:
    """Runs tasks in threads. The subclass `DaskExecutor` submits the same functions to Dask.

    A task must therefore be picklable and idempotent. Pass it absolute paths, not tables: a cluster's workers share the
    file system but have a different working directory.
    """

    client: Any = None
    """The Dask client, for libraries that accept one. None for threads."""

    def map[In, Out](self, function: Callable[[In], Out], values: Iterable[In]) -> Iterator[Out]:
        """Yield `function(value)` for each of `values`, in order. The number of buffered results is bounded."""
        thread_count = min(get_cpu_count(), _MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(function, values, buffersize=2 * thread_count)

    def get_worker_addresses(self) -> list[str]:
        """Return the addresses of the workers that can take part in one distributed fit."""
        return []

    def run_collective[Out](self, worker_addresses: list[str], function: Callable[[], Out]) -> Out:
        """Call `function`, a collective operation that needs every worker in `worker_addresses`."""
        return function()


THREAD_EXECUTOR = Executor()
