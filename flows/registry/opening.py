"""Opening a workspace, which sets up `.morrow/` on the first use of a clone or of a moved directory."""

import os
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from ...workspace.errors import UsageError
from ...workspace.files import write_text_atomically
from ...workspace.filesystem import is_directory, is_file, path_exists
from ...workspace.formats import read_format
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import error_console
from ..storage.git import configure_repository, get_login_name
from .format_1 import commit_format_1_state
from .mlflow_registry import MlflowRegistry


def open_workspace(directory: Path) -> Workspace:
    """Return the workspace at `directory` or its nearest ancestor.

    On first use, this builds the local state of a clone, and updates the paths of a moved workspace.
    """
    os.environ["LOGNAME"] = get_login_name()  # DVC requires it.
    directory = directory.resolve()
    candidates = (Workspace(root) for root in (directory, *directory.parents) if is_directory(directory))
    workspace = next((candidate for candidate in candidates if is_file(candidate.marker)), None)
    if workspace is None:
        raise UsageError(
            f"{directory} is not a workspace. Make one with `morrow init`, or name one with `morrow -C DIR`."
        )
    if read_format(workspace) == 1:
        commit_format_1_state(workspace)
    if not _is_set_up(workspace):
        with acquire_lock(workspace, "run", "setting up the workspace"):
            if not _is_set_up(workspace):
                _set_up_workspace(workspace)
    return workspace


def write_local_config(workspace: Workspace) -> None:
    """Write the machine-specific configuration of `workspace`, so that plain `dvc` commands work too."""
    from dvc.config import Config

    configure_repository(workspace)
    write_text_atomically(workspace.state_directory / "python", sys.executable)
    with Config(str(workspace.root / ".dvc"), validate=False).edit("local") as config:
        # DVC's default is a directory shared by all users, which only its creator can write to.
        config["core"]["site_cache_dir"] = str(workspace.state_directory / "dvc")


def _is_set_up(workspace: Workspace) -> bool:
    marker_file = workspace.state_directory / "root"
    return path_exists(marker_file) and marker_file.read_bytes() == bytes(workspace.root)


def _set_up_workspace(workspace: Workspace) -> None:
    from .restore import rebuild_local_state

    write_local_config(workspace)
    if path_exists((mlflow_registry := MlflowRegistry(workspace)).database_path):
        with suppress(sqlite3.DatabaseError):  # A damaged database is reported when it is needed.
            mlflow_registry.relocate_paths()
    marker_file = workspace.state_directory / "root"
    if not path_exists(marker_file) and Registry(workspace).list_version_commits():
        error_console.print("Building this copy's MLflow registry and feature store from its history.")
        rebuild_local_state(workspace)
    write_text_atomically(marker_file, str(workspace.root))
