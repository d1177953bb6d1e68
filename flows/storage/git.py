"""Commits to the workspace's own branch."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ...workspace.errors import MorrowError, UsageError
from ...workspace.files import sync_path
from ...workspace.filesystem import find_paths
from ...workspace.git import DEFAULT_BRANCH, REPOSITORY_CONFIG, get_branch, run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import error_console

# Git normally holds a lock for milliseconds.
_STALE_LOCK_SECONDS = 5


def init_repository(workspace: Workspace) -> None:
    """Create an empty git repository in `workspace`, in the formats that DVC's git libraries read."""
    formats = {"GIT_DEFAULT_HASH": "sha1", "GIT_DEFAULT_REF_FORMAT": "files"}
    run_git(workspace, "init", "--quiet", "--template=", f"--initial-branch={DEFAULT_BRANCH}", environment=formats)
    configure_repository(workspace)


def configure_repository(workspace: Workspace) -> None:
    """Override, in the repository of `workspace`, the global git settings that would break DVC."""
    current_lines = run_git(workspace, "config", "--local", "--list").splitlines()
    for key, value in REPOSITORY_CONFIG.items():
        if f"{key.lower()}={value}" not in current_lines:
            run_git(workspace, "config", "--local", key, value)


def require_latest_checkout(workspace: Workspace) -> None:
    """Raise UsageError unless the own branch of `workspace` is checked out and has every tagged version."""
    branch = get_branch(workspace)
    if not branch.is_checked_out:
        raise UsageError(
            f"The workspace's branch {branch.name} is not checked out, so this would fork its history. "
            f"Nothing was changed. Return to it first: git switch {branch.name}"
        )
    tags = run_git(workspace, "tag", "--list", "--format=%(refname:lstrip=2) %(subject)")
    tagged_versions = re.findall(r"^v(\d+) Version \1: ", tags, re.MULTILINE)
    latest_tagged_version = max(map(int, tagged_versions), default=0)
    if latest_tagged_version > max(Registry(workspace).list_version_numbers(), default=0):
        raise UsageError(
            f"The branch {branch.name} lacks version {latest_tagged_version}, as after a `git reset`, so this would "
            f"fork its history. Nothing was changed. Move it back to its latest commit, which `git reflog` shows, or "
            f"abandon that version: git tag --delete v{latest_tagged_version}"
        )


def commit_paths(workspace: Workspace, message: str, paths: Sequence[str]) -> None:
    """Commit only `paths`, relative to the root of `workspace`, with `message`. Do nothing if they are unchanged."""
    with acquire_lock(workspace, "registry", "a commit"):
        require_latest_checkout(workspace)
        _remove_stale_locks(workspace)
        run_git(workspace, "add", "--all", "--force", "--", *paths)
        if run_git(workspace, "diff", "--cached", "--name-only", "--", *paths):
            identity = get_identity_variables(workspace)
            run_git(workspace, "commit", "--quiet", "--file=-", "--", *paths, stdin=message, environment=identity)
            _sync_repository_directories(workspace)


def commit_files(workspace: Workspace, message: str, contents: Mapping[str, str]) -> None:
    """Commit the text `contents`, by path, to the own branch of `workspace` with `message`, whatever is checked out.

    The commit is on disk when this returns, and has not happened if this raises MorrowError.
    """
    with acquire_lock(workspace, "registry", "a commit"), tempfile.TemporaryDirectory() as temporary_directory:
        branch, index = get_branch(workspace), {"GIT_INDEX_FILE": f"{temporary_directory}/index"}
        run_git(workspace, "read-tree", branch.tip or "--empty", environment=index)
        for path, text in contents.items():
            blob = run_git(workspace, "hash-object", "-w", "--stdin", stdin=text).strip()
            run_git(workspace, "update-index", "--add", "--cacheinfo", f"100644,{blob},{path}", environment=index)
        tree = run_git(workspace, "write-tree", environment=index).strip()
        parents, identity = ["-p", branch.tip] if branch.tip else [], get_identity_variables(workspace)
        commit = run_git(workspace, "commit-tree", tree, *parents, stdin=f"{message}\n", environment=identity).strip()
        _remove_stale_locks(workspace)
        run_git(workspace, "update-ref", f"refs/heads/{branch.name}", commit, branch.tip or "", environment=identity)
        _sync_repository_directories(workspace)
        try:
            check_out_branch_files(workspace, list(contents))
        except MorrowError as error:
            error_console.print(
                f"This took effect, but git's index is behind, so a commit of your own would undo it ({error}). "
                f"The next run updates the index, as does: git checkout HEAD -- {shlex.join(contents)}"
            )


def check_out_branch_files(workspace: Workspace, paths: Sequence[str]) -> None:
    """Update `paths` in the working tree of `workspace` from its own branch, if that is checked out."""
    with acquire_lock(workspace, "registry", "a checkout"):
        _remove_stale_locks(workspace)
        if get_branch(workspace).is_checked_out and (
            committed_paths := run_git(workspace, "ls-tree", "--name-only", "HEAD", "--", *paths).splitlines()
        ):
            run_git(workspace, "checkout", "--quiet", "HEAD", "--", *committed_paths)


def get_current_actor(workspace: Workspace) -> str:
    """Return the current user's git identity in `workspace`, or else the login name."""
    name, email = _get_git_identity(workspace)
    return f"{name} <{email}>" if email else name


def get_login_name() -> str:
    """Return the login name, or the numeric user id for a container's user that has no name."""
    return os.environ.get("LOGNAME") or psutil.Process().username()


def get_identity_variables(workspace: Workspace) -> dict[str, str]:
    """Return the environment variables that give git the current user's identity in `workspace`."""
    name, email = _get_git_identity(workspace)
    return {
        (variable := f"GIT_{role}_{key}"): os.environ.get(variable) or value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (("NAME", name), ("EMAIL", email or name))
    }


def _get_git_identity(workspace: Workspace) -> tuple[str, str]:
    # The only call of git that reads the user's configuration.
    command = ["git", "--git-dir=.git", "config", "--get-regexp", r"^user\.(name|email)$"]
    output = subprocess.run(command, cwd=workspace.root, capture_output=True, encoding="utf-8").stdout
    values = dict(line.partition(" ")[::2] for line in output.splitlines())
    return values.get("user.name") or get_login_name(), values.get("user.email", "")


def _remove_stale_locks(workspace: Workspace) -> None:
    """Delete the lock files that a killed git left in `workspace`. They would fail every later command."""

    def list_lock_files() -> list[Path]:
        return [
            path for pattern in ("*.lock", "refs/**/*.lock") for path in find_paths(workspace.root / ".git", pattern)
        ]

    deadline = time.monotonic() + _STALE_LOCK_SECONDS
    while lock_files := list_lock_files():
        if time.monotonic() > deadline:
            # `git commit` holds the index's lock for as long as its editor is open.
            processes = (process.info for process in psutil.process_iter(["name", "cwd"]))
            if {"name": "git", "cwd": str(workspace.root)} not in processes:
                for path in lock_files:
                    path.unlink(missing_ok=True)
            return
        time.sleep(0.05)


def _sync_repository_directories(workspace: Workspace) -> None:
    """Flush the renames of a commit. Git's `core.fsync` flushes only the files' contents."""
    for pattern in ("objects/??", "objects", "refs/heads"):
        for directory in find_paths(workspace.root / ".git", pattern):
            with suppress(FileNotFoundError):  # `git gc` removes empty directories.
                sync_path(directory)
