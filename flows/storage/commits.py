"""The history of versions in git and DVC. A version is a commit, tagged `v` and its number."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...workspace.digests import compute_file_digests
from ...workspace.errors import MissingArtifactError
from ...workspace.files import create_directory_atomically, sync_tree
from ...workspace.git import run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import VersionMetadata
from ...workspace.registry import Registry, read_version_metadata
from ...workspace.sections import read_params
from ...workspace.version_files import get_model_outputs
from . import dvc_repository
from .git import commit_paths, get_identity_variables

PARTITION_DIGESTS_PATH = "metrics/partitions.json"
_PUBLICATION_NOTES = "--ref=publications"


def commit_version(workspace: Workspace, metadata: VersionMetadata, plugin_files: Sequence[str]) -> None:
    """Commit the outputs, settings and `plugin_files` of `workspace` as the version that `metadata` describes."""
    from ...events.log import EventLog

    partitions = {str(day): digest for day, digest in EventLog(workspace.log_directory).get_day_digests().items()}
    (workspace.root / PARTITION_DIGESTS_PATH).write_text(json.dumps(partitions, indent=1) + "\n", encoding="utf-8")
    files = {
        f"{directory_name}/{name}": digest
        for directory_name in get_model_outputs(workspace, read_params(workspace.root / "dvc.lock"))
        for name, digest in compute_file_digests(workspace.models_directory / directory_name).items()
    }
    workspace.version_metadata_path.write_text(
        metadata.model_copy(update={"files": files}).model_dump_json(indent=1, exclude={"commit"}) + "\n",
        encoding="utf-8",
    )
    message = "\n".join([f"Version {metadata.version}: {metadata.date}, {metadata.verdict}", "", *metadata.reasons])
    # The run wrote run.yaml before any of its objects. File times can be rounded to two seconds.
    sync_tree(workspace.dvc_cache_directory, since=workspace.run_inputs_path.stat().st_mtime - 2)
    plugin_paths = [f"{workspace.plugins_directory.name}/{name}" for name in plugin_files]
    commit_paths(
        workspace, message, [*dvc_repository.GENERATED_PATHS, *plugin_paths, "params.yaml", "dvc.yaml", ".gitignore"]
    )


def tag_versions(workspace: Workspace) -> None:
    """Create the missing `vN` tags for the version commits of `workspace`."""
    with acquire_lock(workspace, "registry", "tagging"):
        tags = run_git(workspace, "tag", "--list").split()
        for version, revision in Registry(workspace).list_version_commits().items():
            if f"v{version}" not in tags:
                run_git(workspace, "tag", f"v{version}", revision)


def save_publication_report(workspace: Workspace, version: int, report_json: str) -> None:
    """Attach `report_json` to the commit of `version` in `workspace` as a git note, unless it has one.

    It records what the run wrote to the online store, which happens after the commit.
    """
    with acquire_lock(workspace, "registry", "a commit"):
        if not read_publication_report(workspace, version):
            commit, identity = Registry(workspace).list_version_commits()[version], get_identity_variables(workspace)
            arguments = ["notes", _PUBLICATION_NOTES, "add", "--file=-", commit]
            run_git(workspace, *arguments, stdin=report_json, environment=identity)


def read_publication_report(workspace: Workspace, version: int) -> dict[str, Any]:
    """Return the report that `save_publication_report` saved for `version` in `workspace`, or an empty dict."""
    commit = Registry(workspace).list_version_commits()[version]
    if note := run_git(workspace, "notes", _PUBLICATION_NOTES, "show", commit, check=False):
        return json.loads(note)
    with suppress(FileNotFoundError, ValueError):  # Format 1 kept it in a file.
        return json.loads((workspace.state_directory / "records" / f"{version}.published").read_bytes())
    return {}


def restore_latest_data(workspace: Workspace) -> None:
    """Restore the latest day's data in `workspace` if its last version is for an earlier day.

    Later runs and all other commands continue from the latest day's data.
    """
    revisions = run_git(workspace, "log", "-2", "--format=%H", "--", workspace.version_metadata_path.name).split()
    if len(revisions) == 2:
        current_date, previous_date = (metadata.date for metadata in read_version_metadata(workspace, revisions))
        if current_date < previous_date:
            dvc_repository.reset_pipeline(workspace, f"{revisions[0]}^")
            commit_paths(workspace, f"Return to {previous_date}", dvc_repository.GENERATED_PATHS)


def fetch_version_directory(workspace: Workspace, version: int, path: str, destination: Path) -> None:
    """Copy the directory `path` of `workspace`, as of `version`, to `destination` from DVC's cache or remote.

    Raise MissingArtifactError if neither has the files.
    """
    from dvc.api import DVCFileSystem
    from dvc_data.index.index import DataIndexDirError

    revision = Registry(workspace).get_version(version).commit
    with (
        dvc_repository.open_dvc_repository(workspace) as repo,
        create_directory_atomically(destination) as temporary_directory,
    ):
        # The commit's own configuration may be older than the remote.
        current_config = {section: repo.config[section] for section in ("core", "remote")}
        try:
            with repo.switch(revision):
                repo.config.merge(current_config)
                DVCFileSystem(repo=repo).get(f"/{path}", str(temporary_directory), recursive=True)
        except (FileNotFoundError, DataIndexDirError) as error:
            if not isinstance(error.__cause__ or error, FileNotFoundError | DataIndexDirError | KeyError):
                raise  # An unreachable remote does not imply that the files are missing.
            raise MissingArtifactError(
                f"{path} of commit {revision} is in neither DVC's cache nor its remote: it was pruned, or not pushed."
            ) from error


def prune_dvc_cache(workspace: Workspace, versions: Collection[VersionMetadata]) -> None:
    """Delete the objects in the DVC cache of `workspace` that neither `versions` nor HEAD use."""
    from dvc_data.hashfile.gc import gc

    with dvc_repository.open_dvc_repository(workspace) as repo, repo.lock:
        used_objects = repo.used_objs(revs=["HEAD", *(metadata.commit for metadata in versions)], force=True)
        gc(repo.cache.local, {hash_info for hash_infos in used_objects.values() for hash_info in hash_infos})
