"""A version's files and its MLflow package, fetched from the archive if DVC's cache lacks them."""

from pathlib import Path

from ...workspace.digests import find_changed_files
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ...workspace.version_files import verify_version_directory
from ..storage.remote_objects import read_remote_object


def ensure_version_directory(workspace: Workspace, version: int) -> Path:
    """Return the verified directory of `version` in `workspace`. Raise MissingArtifactError if it cannot be rebuilt."""
    return verify_version_directory(workspace, version, lambda object_id: read_remote_object(workspace, object_id))


def ensure_package(workspace: Workspace, version: int) -> Path:
    """Return the directory of the MLflow model of `version` in `workspace`, after writing it if it is not intact."""
    version_directory = ensure_version_directory(workspace, version)
    if find_changed_files(package_directory := Registry(workspace).get_package_directory(version)):
        from ...ranking.packaging.export import export_mlflow_model

        export_mlflow_model(version_directory, package_directory)
    return package_directory
