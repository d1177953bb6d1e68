"""Pushing a workspace to `archive.remote`, and pulling or cloning it from there.

The data is uploaded before the git history, so the history never references data that the remote lacks.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...workspace.errors import MorrowError, UsageError
from ...workspace.files import remove_path, write_text_atomically
from ...workspace.filesystem import is_directory, path_exists
from ...workspace.git import get_branch, run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ...workspace.sections import read_params
from ..console import error_console, redact_credentials, show_progress
from ..credentials import reject_credentials_in_remotes, reject_credentials_in_settings
from . import dvc_repository
from .bundles import BundleStore, create_bundle, has_commit, open_bundle_store
from .git import commit_paths, init_repository
from .remote_config import (
    REMOTE_NAME,
    get_remote_options,
    read_remote_settings,
    set_remote,
    translate_remote_errors,
    update_remote_settings,
)
from .remote_objects import fetch_from_previous_remote, fetch_latest_objects, repair_remote_objects

_NOTES_REFSPEC = "+refs/notes/*:refs/notes/*"


def push_workspace(workspace: Workspace, repair: bool = False) -> None:
    """Commit the settings of `workspace`, and push its new versions to the remote.

    With `repair`, push the old versions too, and verify that the remote has each file. The caller must hold the
    run lock.
    """
    if not (options := get_remote_options(workspace)):
        return
    from ...events.parsing.tombstones import load_unreproducible_versions
    from ..settings import load_settings

    with translate_remote_errors(options["url"]):
        bundles = open_bundle_store(workspace, options)
        reject_credentials_in_settings(read_params(workspace.params_path))
        with dvc_repository.open_dvc_repository(workspace) as repo:
            reject_credentials_in_remotes(repo.config.read("repo")["remote"])
            if (previous_url := repo.config["remote"].get(REMOTE_NAME, options)["url"]) != options["url"]:
                fetch_from_previous_remote(repo, previous_url)
            with repo.config.edit("repo") as config:
                set_remote(config, *read_remote_settings(workspace))
        settings_paths = [".dvc/config"]
        with suppress(UsageError):  # A decision is pushed even if params.yaml is invalid.
            load_settings(workspace)
            settings_paths.append(workspace.params_path.name)
        commit_paths(workspace, "Record the settings", settings_paths)
        remote_head = bundles.commits[-1:]
        pushed_revisions = run_git(workspace, "rev-list", *remote_head).split() if remote_head else []
        # The local cache may still contain the rows of users that another clone erased from the remote.
        erased_versions = load_unreproducible_versions(workspace)
        revisions = [
            revision
            for version, revision in Registry(workspace).list_version_commits().items()
            if revision not in pushed_revisions or (repair and version not in erased_versions)
        ]
        with dvc_repository.open_dvc_repository(workspace) as repo:
            used_objects = repo.used_objs(revs=["HEAD", *revisions], force=True)
            objects = [hash_info for hash_infos in used_objects.values() for hash_info in hash_infos]
            if repo.cloud.push(objects, remote=REMOTE_NAME).failed:
                raise OSError("some files could not be written")
            if repair:
                repair_remote_objects(repo, objects)
        with tempfile.TemporaryDirectory() as temporary_directory:
            bundles.upload_bundle(create_bundle(workspace, temporary_directory))
        write_text_atomically(_get_push_marker_path(workspace), _get_data_signature(workspace, options))


def push_commits(workspace: Workspace) -> None:
    """Push a decision or another small commit of `workspace`.

    The commit has already taken effect locally, so a failure only prints a warning.
    """
    try:
        if not (options := get_remote_options(workspace)):
            return
        with show_progress("Pushing to the archive..."), tempfile.TemporaryDirectory() as temporary_directory:
            # Release the lock before the upload, so that an unresponsive remote cannot block a rollback.
            with acquire_lock(workspace, "registry", "bundling the history"):
                marker_file, bundle_path = (
                    _get_push_marker_path(workspace),
                    create_bundle(workspace, temporary_directory),
                )
                is_data_pushed = (
                    path_exists(marker_file)
                    and marker_file.read_bytes() == _get_data_signature(workspace, options).encode()
                )
            if is_data_pushed:
                with translate_remote_errors(options["url"]):
                    open_bundle_store(workspace, options).upload_bundle(bundle_path)
            else:
                with acquire_lock(workspace, "run", "a push", wait=False):
                    push_workspace(workspace)
    except Exception as error:
        error_console.print(redact_credentials(f"This took effect, but is not in the archive yet. {error}"))


def require_up_to_date(workspace: Workspace) -> None:
    """Raise UsageError if the remote has commits that `workspace` lacks."""
    if options := get_remote_options(workspace):
        with translate_remote_errors(options["url"]):
            open_bundle_store(workspace, options)


def pull_workspace(workspace: Workspace) -> None:
    """Fast-forward `workspace` to the remote's commits, and fetch the latest data.

    The caller must hold the run lock.
    """
    if not (options := get_remote_options(workspace)):
        return
    with translate_remote_errors(options["url"]):
        bundles = BundleStore(options)
        if bundles.commits and not has_commit(workspace, bundles.commits[-1]):
            with bundles.download_latest_bundle() as bundle_path, acquire_lock(workspace, "registry", "a pull"):
                run_git(workspace, "bundle", "unbundle", bundle_path)
                if run_git(workspace, "rev-list", f"{bundles.commits[-1]}..HEAD"):
                    raise UsageError(
                        f"The local git history and archive.remote={options['url']} have diverged. To keep the remote "
                        "history, `morrow clone` it into a new directory. To keep the local one, as after an amend or "
                        f"a rebase, delete history/*-{bundles.commits[-1]}.bundle on the remote."
                    )
                run_git(workspace, "fetch", "--quiet", "--no-tags", bundle_path, _NOTES_REFSPEC, check=False)
                try:
                    run_git(workspace, "merge", "--quiet", "--ff-only", bundles.commits[-1])
                except MorrowError:
                    raise UsageError(
                        "The archive's commits change files that have local edits, such as params.yaml. Merge them "
                        f"with `git stash && git merge {bundles.commits[-1]} && git stash pop`, and run this again."
                    ) from None
        if bundles.commits:
            fetch_latest_objects(workspace, options)


def clone_workspace(remote: str, root: Path) -> None:
    """Create a workspace in the directory `root` from `remote`, a URL or a path.

    The files of older versions are fetched on demand.
    """
    reject_credentials_in_settings({"REMOTE": remote})
    if path_exists(root) and not (is_directory(root) and not any(root.iterdir())):
        raise UsageError(f"{root} exists already. Name a new or empty directory.")
    remote = remote if "://" in remote else str(Path(remote).resolve())
    endpoint = os.environ.get("AWS_ENDPOINT_URL") if remote.startswith("s3://") else None
    options = {"url": remote} | ({"endpointurl": endpoint} if endpoint else {})
    with translate_remote_errors(remote):
        bundles = BundleStore(options)
        if not bundles.commits:
            raise UsageError(f"{remote} contains no workspace history. Give the workspace's archive.remote.")
        # On failure only the contents are removed, since in a container the directory is a mount point.
        root.mkdir(parents=True, exist_ok=True)
        workspace = Workspace(root)
        try:
            init_repository(workspace)
            with bundles.download_latest_bundle() as bundle_path:
                run_git(workspace, "bundle", "unbundle", bundle_path)
                run_git(workspace, "fetch", "--quiet", bundle_path, _NOTES_REFSPEC, check=False)
            run_git(workspace, "reset", "--quiet", "--hard", bundles.commits[-1])
            update_remote_settings(workspace, remote, endpoint)
            fetch_latest_objects(workspace, options)
        except BaseException:
            for path in root.iterdir():
                remove_path(path)
            raise


def _get_push_marker_path(workspace: Workspace) -> Path:
    return workspace.state_directory / "pushed"


def _get_data_signature(workspace: Workspace, options: dict[str, Any]) -> str:
    """Return a string that changes whenever there is data that the last push did not send."""
    branch = f"refs/heads/{get_branch(workspace).name}"
    data_commit = run_git(workspace, "log", "-1", "--format=%H", branch, "--", *dvc_repository.GENERATED_PATHS)
    return f"{options['url']} {data_commit}"
