"""Workspace locks. The operating system releases a lock when its owner exits, so `kill -9` leaves no stale lock.

`run` protects the data and the models for the duration of a run. `mlflow` serializes writes to MLflow. `registry`
protects git for a moment, so that a rollback waits for neither. A process acquires them in that order.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Literal

from filelock import FileLock, Timeout

from .errors import MorrowError
from .filesystem import path_exists
from .paths import Workspace

LockName = Literal["run", "mlflow", "registry", "schedule"]


class WorkspaceBusyError(MorrowError):
    """Another process holds the lock."""


@contextmanager
def acquire_lock(workspace: Workspace, name: LockName, operation: str, wait: bool = True) -> Iterator[None]:
    """Hold the lock `name` of `workspace` during the block, and record `operation` as its owner.

    If another process holds the lock, print its owner and block, or raise WorkspaceBusyError if `wait` is false.
    """
    lock = _get_file_lock(workspace, name)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        owner = get_lock_owner(workspace, name) or "another command"
        if not wait:
            raise WorkspaceBusyError(f"The workspace is busy with {owner}. Retry when it has finished.") from None
        print(f"Waiting for {owner}.", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        if lock.lock_counter == 1:
            acquired_at = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
            owner_path = workspace.state_directory / "locks" / f"{name}.holder"
            with suppress(OSError):  # The description is optional, and the disk may be full.
                owner_path.write_text(f"{operation} (process {os.getpid()}, since {acquired_at})", encoding="utf-8")
        yield
    finally:
        lock.release()


def get_lock_owner(workspace: Workspace, name: LockName) -> str | None:
    """Return a description of the other owner of the lock `name` of `workspace`, or None if the lock is available."""
    try:
        with _get_file_lock(workspace, name).acquire(timeout=0):
            return None
    except Timeout:
        owner_path = workspace.state_directory / "locks" / f"{name}.holder"
        return (path_exists(owner_path) and owner_path.read_text("utf-8", "replace")) or "another command"


def _get_file_lock(workspace: Workspace, name: LockName) -> FileLock:
    # One object for each path makes the lock re-entrant within a thread.
    return FileLock(workspace.state_directory / "locks" / f"{name}.lock", is_singleton=True)
