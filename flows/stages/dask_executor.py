"""The executor that runs tasks on a Dask cluster. It is imported only if `cluster.scheduler` is set."""

import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import distributed

from ...workspace.errors import MorrowError, UsageError
from ...workspace.executor import Executor
from ...workspace.filesystem import path_exists
from ..settings import ClusterSettings
from .provenance import get_library_versions
from .run_inputs import compute_code_hash

_POLL_INTERVAL_SECONDS = 1
_WORKER_LOSS_ERRORS = (distributed.KilledWorker, futures.CancelledError, distributed.comm.CommClosedError)


class ClusterError(MorrowError, ConnectionError):
    """A cluster failure, described by `message`. It is a ConnectionError, so a run retries the stage."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Check the cluster, or unset cluster.scheduler in params.yaml, and run this again.")


class _DeterministicClient(distributed.Client):
    def who_has(self, futures: Any = None, **options: Any) -> dict[str, list[str]]:
        """Return the workers that store each of `futures`, sorted by address. `options` are passed to Dask.

        LightGBM assigns ranks in this order, which is nondeterministic in Dask, and its trees depend on the ranks.
        """
        return dict(sorted(super().who_has(futures, **options).items(), key=lambda item: item[1]))


class DaskExecutor(Executor):
    """An executor that submits tasks through the Dask `client`, with the limits and timeouts of `settings`.

    Dask itself reschedules the tasks of a worker that dies.
    """

    def __init__(self, client: distributed.Client, settings: ClusterSettings) -> None:
        self.client, self._settings = client, settings
        self._training_workers: list[str] = []

    def map[In, Out](self, function: Callable[[In], Out], values: Iterable[In]) -> Iterator[Out]:
        """Yield `function(value)` for each of `values` in order, with a bounded number of pending tasks."""
        thread_count = sum(self.client.nthreads().values())
        # The partial prevents Dask from interpreting a tuple or string value as a task or key of its graph.
        tasks = (self.client.submit(partial(function, value), pure=False) for value in values)
        for task in prefetch_values(tasks, 2 * max(thread_count, 1)):
            # Dask would block indefinitely on a cluster that has lost all its workers.
            while not task.done():
                with suppress(TimeoutError):
                    task.exception(_POLL_INTERVAL_SECONDS)
                if not task.done():
                    self.wait_for_workers(1)
            yield task.result()

    def get_worker_addresses(self) -> list[str]:
        """Return the addresses of the workers that share a distributed fit.

        There are none unless `cluster.tree_workers` is over 1, because LightGBM always listens on 0.0.0.0.
        The result is cached, so all objectives of a version use the same workers and one worker count reproduces it.
        """
        if (worker_count := self._settings.tree_workers or 1) == 1:
            return []
        self._training_workers = self._training_workers or self.wait_for_workers(worker_count)[:worker_count]
        return self._training_workers

    def run_collective[Out](self, worker_addresses: list[str], function: Callable[[], Out]) -> Out:
        """Return the result of `function`, which needs all of `worker_addresses`. Raise ClusterError if one is lost."""
        future: futures.Future[Out] = futures.Future()

        def run_function() -> None:
            try:
                with self.client.as_current():
                    future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run_function, daemon=True).start()
        while not futures.wait([future], _POLL_INTERVAL_SECONDS).done and not self._has_lost_worker(worker_addresses):
            pass
        if future.done() and not future.exception():
            return future.result()
        time.sleep(_POLL_INTERVAL_SECONDS)  # A worker can detect a peer's failure before the scheduler does.
        has_lost_worker = self._has_lost_worker(worker_addresses)
        # LightGBM's other ranks can block indefinitely on a failed rank, in a thread that cannot be stopped.
        tasks_by_worker = self.client.processing()
        if blocked_workers := [
            address
            for address in worker_addresses
            if any("_train_part" in str(task) for task in tasks_by_worker.get(address, ()))
        ]:
            self._restart_workers(blocked_workers)
        if has_lost_worker or not future.done():
            raise ClusterError("A Dask worker was lost while the trees were being fitted.")
        return future.result()

    def _has_lost_worker(self, worker_addresses: list[str]) -> bool:
        return not set(worker_addresses) <= self.client.nthreads().keys()

    def _restart_workers(self, addresses: list[str]) -> None:
        try:
            self.client.restart_workers(addresses, self._settings.wait_seconds, raise_for_error=False)
        except ValueError:  # The workers have no Dask Nanny process to restart them.
            self.client.retire_workers(addresses, close_workers=True)

    def wait_for_workers(self, min_count: int) -> list[str]:
        """Wait until the cluster has `min_count` workers, and return all worker addresses, sorted.

        Raise ClusterError after `cluster.wait_seconds`.
        """
        deadline = time.monotonic() + self._settings.wait_seconds
        while len(addresses := sorted(self.client.nthreads())) < min_count:
            if time.monotonic() > deadline:
                raise ClusterError(f"The Dask cluster has {len(addresses)} workers, and this needs {min_count}.")
            time.sleep(0.2)
        return addresses


@contextmanager
def connect_to_cluster(settings: ClusterSettings, state_directory: Path) -> Iterator[DaskExecutor]:
    """Connect to the scheduler of `settings`, check its workers, and yield an executor.

    `state_directory` is the workspace's directory for untracked files, which the workers must be able to read.
    """
    try:
        client = _DeterministicClient(settings.scheduler, timeout=settings.wait_seconds, set_as_default=False)
    except OSError:
        raise ClusterError(f"The Dask scheduler at {settings.scheduler} does not answer.") from None
    except ValueError as error:
        raise UsageError(f"cluster.scheduler cannot be used ({error}). Write it like tcp://dask:8786.") from None
    with closing(client):
        executor = DaskExecutor(client, settings)
        try:
            executor.wait_for_workers(1)
            _check_workers(client, state_directory)
            yield executor
        except Exception as error:
            if isinstance(error, _WORKER_LOSS_ERRORS) or client.status != "running":
                raise ClusterError(f"The Dask cluster lost a task or its connection ({error!r}).") from error
            raise


def _check_workers(client: distributed.Client, state_directory: Path) -> None:
    # An identical path is not sufficient: the probe file verifies that the workers share this filesystem.
    with tempfile.NamedTemporaryFile(dir=state_directory, prefix="cluster-") as probe_file:
        expected = _describe_environment(Path(probe_file.name))
        environments = client.run(_describe_environment, Path(probe_file.name), on_error="return")
    for address, actual in environments.items():
        # A worker that has just died does not invalidate the others.
        has_died = isinstance(actual, _WORKER_LOSS_ERRORS) or address not in client.nthreads()
        if actual != expected and not has_died:
            raise UsageError(
                f"The Dask worker {address} must have the same Morrow and libraries as this machine, and see "
                f"{state_directory.parent} at that path. Install them or mount the directory there, and restart "
                "the worker."
            )


def _describe_environment(probe_path: Path) -> tuple[str, dict[str, str], bool]:
    return compute_code_hash(), get_library_versions(), path_exists(probe_path)


def prefetch_values[Out](values: Iterable[Out], buffer_size: int) -> Iterator[Out]:
    """Yield `values` in order, each only after `buffer_size` later ones have been produced.

    >>> list(prefetch_values("abc", 2))
    ['a', 'b', 'c']
    """
    buffer: deque[Out] = deque()
    for value in values:
        buffer.append(value)
        if len(buffer) > buffer_size:
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()
