"""Selection of the executor that a workspace's settings configure."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from tempfile import TemporaryDirectory

from ...workspace.errors import UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.paths import Workspace
from ..settings import ClusterSettings, Settings


def open_executor(workspace: Workspace, settings: Settings) -> AbstractContextManager[Executor]:
    """Return a context manager for the executor of `workspace`: Dask if `settings` names a scheduler, else threads."""
    if not settings.cluster.scheduler:
        return nullcontext(THREAD_EXECUTOR)
    if not find_spec("distributed"):
        raise UsageError("cluster.scheduler needs Dask's client. Install it with `pip install distributed`.")
    from .dask_executor import connect_to_cluster

    workspace.state_directory.mkdir(exist_ok=True)
    return connect_to_cluster(settings.cluster, workspace.state_directory.resolve())


def create_temporary_directory(workspace: Workspace, cluster: ClusterSettings) -> TemporaryDirectory[str]:
    """Create a temporary directory, inside `workspace` if `cluster` names a scheduler.

    A cluster's workers can access the workspace, but not this machine's temporary directory.
    """
    return TemporaryDirectory(prefix="morrow-", dir=workspace.state_directory if cluster.scheduler else None)
