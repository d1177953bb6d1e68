"""Sending decisions to MLflow and the archive, and picking up the requests that are made in MLflow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...workspace.errors import MorrowError
from ...workspace.lock import get_lock_owner
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import error_console, redact_credentials
from ..storage.remote import push_commits
from .mlflow_sync import is_mlflow_outdated, require_latest_decisions, sync_mlflow

ALIAS_POLL_INTERVAL_SECONDS = 2


@contextmanager
def publish_decisions(workspace: Workspace) -> Iterator[None]:
    """Send the decisions that the `with` block records in `workspace` to MLflow and the archive.

    They have taken effect by then, so a failure only prints a warning. A copy of the workspace that lacks decisions
    which a shared MLflow has raises SharedRegistryError before the block.
    """
    require_latest_decisions(workspace)
    initial_ledger = Registry(workspace).read_ledger()
    try:
        yield
    finally:
        if Registry(workspace).read_ledger() != initial_ledger:
            try:
                sync_mlflow(workspace)
            except Exception as error:
                error_console.print(f"This took effect, but is not in MLflow yet. {_describe_error(error)}")
            push_commits(workspace)


def pick_up_alias_request(workspace: Workspace) -> None:
    """Approve or revert a move of MLflow's `champion` alias, and send it any decision of `workspace` it lacks."""
    if is_mlflow_outdated(workspace):
        initial_ledger = Registry(workspace).read_ledger()
        try:
            sync_mlflow(workspace, accept_request=True)
        finally:
            if Registry(workspace).read_ledger() != initial_ledger:
                push_commits(workspace)


@contextmanager
def watch_alias(workspace: Workspace) -> Iterator[None]:
    """Pick up alias requests for `workspace` in a thread during the `with` block. A lasting error is printed once."""
    stop_event = threading.Event()

    def poll_alias() -> None:
        last_message = None
        while not stop_event.wait(ALIAS_POLL_INTERVAL_SECONDS * (5 if last_message else 1)):
            try:
                if not get_lock_owner(workspace, "mlflow"):
                    pick_up_alias_request(workspace)
                last_message = None
            except Exception as error:
                if (message := _describe_error(error)) != last_message:
                    error_console.print(f"A move of MLflow's champion alias cannot be picked up for now. {message}")
                last_message = message

    threading.Thread(target=poll_alias, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _describe_error(error: Exception) -> str:
    return redact_credentials(str(error) if isinstance(error, MorrowError) else repr(error))
