"""Workspace creation."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...workspace.errors import UsageError
from ...workspace.files import remove_path, write_text_atomically
from ...workspace.filesystem import is_directory, is_file, path_exists
from ...workspace.paths import Workspace
from ..params import render_params_file
from ..registry.migrations import render_format_files
from ..registry.opening import open_workspace
from ..settings import Settings
from ..storage.dvc_repository import GENERATED_PATHS
from ..storage.git import commit_paths, init_repository

_INITIAL_FILES = {
    ".gitignore": "/.morrow/\n/data/\n/evidence/\n/inputs/\n/models/\n/reports/\n/source/\n*.draft\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
}


def create_workspace(root: Path, settings: Settings) -> Workspace:
    """Create a workspace, which is a git and DVC repository, in the directory `root` with `settings`.

    The directory may already contain other files, such as the log.
    """
    with create_workspace_atomically(root, settings) as workspace:
        return workspace


@contextmanager
def create_workspace_atomically(root: Path, settings: Settings) -> Iterator[Workspace]:
    """Create a workspace in the directory `root` with `settings`, and remove it if the `with` block raises."""
    if not shutil.which("git"):
        raise UsageError("Morrow keeps its history in git, which is not installed. Install it, and run this again.")
    root = root.resolve()
    files = _INITIAL_FILES | render_format_files(render_params_file(settings))
    workspace = Workspace(root)
    top_level_names = {".git", ".morrow", *(Path(name).parts[0] for name in files)}
    if is_directory(root) and path_exists(workspace.plugins_directory):
        top_level_names.remove(workspace.plugins_directory.name)  # The user has written plug-ins already.
    _require_no_path_conflicts(root, top_level_names)
    created_paths = [root / name for name in top_level_names] if path_exists(root) else [root]
    try:
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
        init_repository(workspace)
        commit_paths(workspace, "Make the workspace", list(files))
        yield open_workspace(root)
    except BaseException:
        for path in created_paths:
            remove_path(path)
        raise


def add_anonymous_user_ids(workspace: Workspace, settings: Settings) -> tuple[Settings, list[str]]:
    """Add the log's placeholder user ids to `settings`, and commit them to the params.yaml of the new `workspace`.

    Return the new settings, and a line for the terminal about each id.
    """
    from ...events.ingestion.placeholder_users import describe_placeholder_id
    from ...events.schema_inference import infer_anonymous_user_ids

    configured_ids = settings.events.anonymous_user_ids
    new_ids = [i for i in infer_anonymous_user_ids(workspace, settings.events) if i not in configured_ids]
    if new_ids:
        events = settings.events.model_copy(update={"anonymous_user_ids": [*configured_ids, *new_ids]})
        settings = settings.model_copy(update={"events": events})
        write_text_atomically(workspace.params_path, render_params_file(settings))
        commit_paths(workspace, "Treat placeholder user ids as anonymous", [workspace.params_path.name])
    return settings, [f"{describe_placeholder_id(i)} It is listed in events.anonymous_user_ids." for i in new_ids]


def _require_no_path_conflicts(root: Path, top_level_names: set[str]) -> None:
    workspace = Workspace(root)
    if is_file(root):
        raise UsageError(f"{root} is a file. Name a directory for the workspace.")
    if path_exists(workspace.marker):
        raise UsageError(f"{root} is a workspace already. Edit its params.yaml, or choose another directory.")
    # A run overwrites these paths without confirmation.
    data_paths = (
        workspace.staging_directory,
        workspace.ingested_directory,
        workspace.log_directory,
        workspace.aggregates_directory,
    )
    output_paths = (
        workspace.models_directory,
        workspace.inputs_directory,
        workspace.evaluation_directory,
        workspace.decisions_path,
    )
    paths = [*data_paths, *output_paths, *(root / name for name in (*top_level_names, *GENERATED_PATHS))]
    if conflicts := sorted(str(path.relative_to(root)) for path in paths if path_exists(path)):
        raise UsageError(
            f"{root} already has {', '.join(conflicts)}, which a workspace needs. Choose another directory."
        )
