"""The git history in the archive, as one bundle.

A bundle is named after its commit, so a directory listing shows whether another clone is ahead, and concurrent pushes
never overwrite each other.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...workspace.errors import UsageError
from ...workspace.git import get_branch, run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace


class BundleStore:
    """The remote's `history` directory, whose files are named COMMIT_COUNT-COMMIT.bundle.

    `options` is the DVC configuration of the remote.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        from dvc.fs import get_cloud_fs

        filesystem_class, config, path = get_cloud_fs({}, **options)
        self._filesystem = filesystem_class(**config)
        self._directory = self._filesystem.join(path, "history")
        self._filesystem.fs.invalidate_cache()  # A long-running process would read a stale listing.
        self._file_names: list[str] = []
        with suppress(FileNotFoundError):
            file_names = map(self._filesystem.name, self._filesystem.ls(self._directory))
            self._file_names = sorted(name for name in file_names if name.endswith(".bundle"))

    @property
    def commits(self) -> list[str]:
        """The commit hash of each bundle, oldest first."""
        return [name.removesuffix(".bundle").partition("-")[2] for name in self._file_names]

    def upload_bundle(self, bundle_path: Path) -> None:
        """Upload the file at `bundle_path`, then delete the bundles that it supersedes."""
        if bundle_path.name not in self._file_names:
            self._filesystem.makedirs(self._directory, exist_ok=True)
            self._filesystem.put_file(str(bundle_path), self._filesystem.join(self._directory, bundle_path.name))
        for superseded_name in (name for name in self._file_names if name < bundle_path.name):
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._filesystem.join(self._directory, superseded_name))

    @contextmanager
    def download_latest_bundle(self) -> Iterator[str]:
        """Download the latest bundle to a temporary file, and yield its path."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            self._filesystem.get_file(
                self._filesystem.join(self._directory, self._file_names[-1]), f"{temporary_directory}/history.bundle"
            )
            yield f"{temporary_directory}/history.bundle"


def open_bundle_store(workspace: Workspace, options: dict[str, Any]) -> BundleStore:
    """Return the bundles of the remote with `options`. Raise UsageError if `workspace` lacks the commit of one."""
    bundles = BundleStore(options)
    if unknown_revisions := [revision for revision in bundles.commits if not has_commit(workspace, revision)]:
        raise UsageError(
            f"{options['url']} has commits that this copy lacks. If they come from another copy of this workspace, "
            "`morrow restore` pulls them. If from another workspace, give each its own archive.remote. If you "
            f"amended or rebased them here, delete history/*-{unknown_revisions[-1]}.bundle there."
        )
    return bundles


def create_bundle(workspace: Workspace, directory: str) -> Path:
    """Write the git history of `workspace` to a bundle in `directory`, and return its path."""
    with acquire_lock(workspace, "registry", "bundling the history"):
        commits = _list_branch_commits(workspace)
        bundle_path = Path(directory, f"{len(commits):08}-{commits[0]}.bundle")
        run_git(workspace, "bundle", "create", str(bundle_path), "--branches", "--tags", "--glob=refs/notes")
    return bundle_path


def has_commit(workspace: Workspace, revision: str) -> bool:
    """Return whether the own branch of `workspace` contains the commit `revision`."""
    return revision in _list_branch_commits(workspace)


def _list_branch_commits(workspace: Workspace) -> list[str]:
    return run_git(workspace, "rev-list", f"refs/heads/{get_branch(workspace).name}").split()
