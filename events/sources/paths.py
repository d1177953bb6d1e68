"""Resolution and storage of the local paths in the settings, and identification of a workspace's internal files."""

import os
from collections.abc import Collection
from pathlib import Path

from ...workspace.filesystem import find_paths, is_directory, is_file
from ...workspace.paths import Workspace

TOMBSTONES_FILE = "forgotten.json"


def resolve_local_path(pattern: str, root: Path) -> Path:
    """Return `pattern` as a normalized absolute path, with `~` expanded. A relative one is resolved against `root`."""
    return Path(os.path.normpath(root.absolute() / Path(pattern).expanduser()))


def to_stored_path(pattern: str, workspace_root: Path) -> str:
    """Return the command-line path `pattern` in the form to store in params.yaml.

    A path inside `workspace_root` becomes relative to it, so that the two can be moved together.
    """
    if "://" in pattern:
        return pattern
    path = resolve_local_path(pattern, Path.cwd())
    for root in (resolve_local_path(str(workspace_root), Path.cwd()), workspace_root.resolve()):
        if path.is_relative_to(root):
            relative = str(path.relative_to(root))
            return f"./{relative}" if relative.startswith("~") else relative
    return str(path)


def split_glob(path: Path) -> tuple[Path, Path]:
    """Split `path` into its deepest existing parent directory and the pattern relative to that.

    An existing directory with a name such as `d [1]` is therefore not treated as a pattern.
    """
    directory = next(parent for parent in path.parents if is_directory(parent))
    return directory, path.relative_to(directory)


def find_internal_files(files: Collection[str], base_directory: Path) -> set[str]:
    """Return the `files` that a workspace wrote, except those in an internal path that contains `base_directory`."""
    directories = {
        parent for directory in {Path(file).parent for file in files} for parent in (directory, *directory.parents)
    }
    workspaces = [Workspace(directory) for directory in directories if is_file(Workspace(directory).marker)]
    internal_paths = [
        path
        for workspace in workspaces
        for path in _list_internal_paths(workspace)
        if not base_directory.is_relative_to(path)
    ]
    prefixes = tuple(f"{path}/" for path in internal_paths)
    return {file for file in files if f"{file}/".startswith(prefixes)}


def _list_internal_paths(workspace: Workspace) -> list[Path]:
    """Return the paths that Morrow writes. `data` and `reports` may also have user files, so only parts are listed."""
    root = workspace.root
    return [
        *(
            workspace.staging_directory,
            workspace.ingested_directory,
            workspace.log_directory,
            workspace.aggregates_directory,
            workspace.models_directory,
            workspace.plugins_directory,
        ),
        *(
            workspace.inputs_directory,
            workspace.evaluation_directory,
            workspace.metrics_directory,
            workspace.marker,
            workspace.params_path,
        ),
        *(workspace.run_inputs_path, workspace.sources_path, workspace.version_metadata_path, workspace.decisions_path),
        *(root / name for name in (TOMBSTONES_FILE, "inputs.dvc", "dvc.yaml", "dvc.lock", "stage.sh")),
        *(
            path
            for name in ("experiments/*.json", "reports/version-*", "reports/backtest-*")
            for path in find_paths(root, name)
        ),
    ]
