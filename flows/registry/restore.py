"""`morrow restore`: repairing what is derived under `.morrow/`, and synchronizing with the archive."""

from pathlib import Path

from ...workspace.databases import remove_damaged_database
from ...workspace.errors import MissingArtifactError
from ...workspace.files import remove_path, write_text_atomically
from ...workspace.filesystem import is_directory
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import get_latest_version
from ...workspace.registry import Registry
from ..console import error_console
from ..settings import load_settings
from ..stages.materialization import materialize_features
from ..storage import commits, dvc_repository, remote
from .checkout import check_out_decisions, check_out_latest_data
from .experiments import list_served_versions
from .migrations import migrate_workspace
from .mlflow_registry import MlflowRegistry
from .mlflow_sync import sync_mlflow
from .packages import ensure_package
from .pending_erasure import finish_pending_erasure


def restore_workspace(workspace: Workspace) -> None:
    """Synchronize `workspace` with its archive, and rebuild whatever under `.morrow/` is outdated or damaged."""
    load_settings(workspace)
    with acquire_lock(workspace, "run", "restoring the workspace"):
        check_out_decisions(workspace)
        for library_cache in ("dvc", "prefect/memo_store.toml"):
            remove_path(workspace.state_directory / library_cache)
        if dvc_repository.has_uncommitted_outputs(workspace):
            dvc_repository.reset_pipeline(workspace)
        remote.pull_workspace(workspace)
        rebuild_local_state(workspace)
        migrate_workspace(workspace)
        finish_pending_erasure(workspace)
        remote.push_workspace(workspace, repair=True)


def rebuild_local_state(workspace: Workspace) -> None:
    """Rebuild the online store, the versions' packages and MLflow from the commits of `workspace`, where they differ.

    The caller must hold the run lock.
    """
    registry = Registry(workspace)
    check_out_latest_data(workspace)
    commits.tag_versions(workspace)
    for path in (MlflowRegistry(workspace).database_path, workspace.state_directory / "prefect" / "prefect.db"):
        if remove_damaged_database(path):
            error_console.print(f"{path} was damaged, and starts again. The old file is {path.name}.damaged.")
    if not (versions := registry.list_versions()):
        return
    materialize_features(workspace, load_settings(workspace), get_latest_version(versions).date, repair=True)
    served_versions = list_served_versions(workspace)
    for metadata in versions:
        package_directory = registry.get_package_directory(metadata.version)
        if metadata.version in served_versions:
            ensure_package(workspace, metadata.version)
        elif is_directory(package_directory) or metadata is versions[-1]:
            try:
                ensure_package(workspace, metadata.version)
            except MissingArtifactError as error:
                error_console.print(error)
                remove_path(package_directory)
    sync_mlflow(workspace)
    for metadata in versions:
        write_text_atomically(get_completion_marker_path(workspace, metadata.version), "")


def get_completion_marker_path(workspace: Workspace, version: int) -> Path:
    """Return the path of the marker file for the run of `version` in `workspace`.

    The file exists once the run has completed every step, including automatic approval.
    """
    return workspace.state_directory / "records" / f"{version}.finished"
