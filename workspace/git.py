"""Running git in a workspace, and reading the workspace's own branch, whatever is checked out."""

import io
import os
import subprocess
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from .errors import MorrowError, UsageError
from .paths import Workspace

DEFAULT_BRANCH = "main"
REPOSITORY_CONFIG = {
    # Git reads the user's ignore and attributes files from default paths, even with no global configuration.
    "core.excludesFile": os.devnull,
    "core.attributesFile": os.devnull,
    "core.autocrlf": "false",
    "core.splitIndex": "false",
}
"""Settings that also go into `.git/config`, since DVC's git libraries read the user's global configuration."""
_COMMAND_CONFIG = REPOSITORY_CONFIG | {
    "core.hooksPath": os.devnull,
    "core.fsync": "all",
    # An unattended run cannot unlock a signing key. A detached `git gc` would outlive the run.
    "commit.gpgsign": "false",
    "gc.autoDetach": "false",
    "maintenance.autoDetach": "false",
}


class Branch(NamedTuple):
    """A branch's `name`, the hash of its `tip` (None before the first commit), and whether it `is_checked_out`."""

    name: str
    tip: str | None
    is_checked_out: bool


def run_git(
    workspace: Workspace,
    *arguments: str,
    stdin: str = "",
    check: bool = True,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run git with `arguments` in `workspace`, without the user's configuration, and return its standard output.

    `stdin` is sent to its standard input, and `environment` has further variables. With `check`, a non-zero exit code
    raises MorrowError.
    """
    return _run_git_binary(workspace, arguments, stdin, check, environment or {}).decode()


def get_branch(workspace: Workspace) -> Branch:
    """Return the own branch of `workspace`: `main`, or the only branch if it was renamed."""
    listing = run_git(workspace, "for-each-ref", "--format=%(refname:lstrip=2) %(objectname) %(HEAD)", "refs/heads")
    branches = {name: Branch(name, tip, bool(mark)) for name, tip, *mark in map(str.split, listing.splitlines())}
    if not branches and (unborn_name := run_git(workspace, "branch", "--show-current").strip()):
        return Branch(unborn_name, None, is_checked_out=True)
    if DEFAULT_BRANCH not in branches and len(branches) != 1:
        raise UsageError(
            f"The git repository in {workspace.root} has no branch {DEFAULT_BRANCH}, which holds the versions and "
            f"decisions. Create it at the latest commit: git branch {DEFAULT_BRANCH} COMMIT"
        )
    return branches.get(DEFAULT_BRANCH) or next(iter(branches.values()))


def read_blobs(workspace: Workspace, names: Sequence[str]) -> list[bytes]:
    """Return the content of each of `names`, of the form REVISION:PATH, in the repository of `workspace`."""
    request = "".join(f"{name}\n" for name in names)
    stream, contents = io.BytesIO(_run_git_binary(workspace, ["cat-file", "--batch"], request, True, {})), []
    for name in names:
        if not (size := stream.readline().split()[-1]).isdigit():
            raise MorrowError(f"The git repository in {workspace.root} lacks {name}. `git fsck` shows what is damaged.")
        contents.append(stream.read(int(size) + 1)[:-1])
    return contents


def read_file_at_revision(workspace: Workspace, revision: str | None, path: str) -> str:
    """Return the content of the tracked file `path` of `workspace` at git `revision`."""
    return read_blobs(workspace, [f"{revision}:{path}"])[0].decode()


def read_branch_files(workspace: Workspace, path: str) -> Mapping[str, bytes]:
    """Return the file `path`, or the files under it, at the tip of the own branch of `workspace`, by path."""
    return _read_commit_files(workspace, tip, path) if (tip := get_branch(workspace).tip) else {}


@lru_cache(maxsize=16)
def _read_commit_files(workspace: Workspace, commit: str, path: str) -> Mapping[str, bytes]:
    paths = run_git(workspace, "ls-tree", "-r", "--name-only", commit, "--", path).splitlines()
    return dict(zip(paths, read_blobs(workspace, [f"{commit}:{name}" for name in paths]), strict=True))


def _run_git_binary(
    workspace: Workspace, arguments: Sequence[str], stdin: str, check: bool, environment: Mapping[str, str]
) -> bytes:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    # With GIT_DIR, git neither searches parent directories nor needs the user's safe.directory.
    isolation = {"GIT_DIR": ".git", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    isolation["GIT_OPTIONAL_LOCKS"] = "0"  # `git status` would lock the index against a concurrent commit.
    options = [argument for key, value in _COMMAND_CONFIG.items() for argument in ("-c", f"{key}={value}")]
    result = subprocess.run(
        ["git", *options, *arguments],
        cwd=workspace.root,
        env={**inherited, **isolation, **environment},
        input=stdin.encode(),
        capture_output=True,
    )
    if check and result.returncode:
        message = (result.stderr.strip() or result.stdout.strip()).decode(errors="replace")
        raise MorrowError(f"git failed in {workspace.root}: {message}")
    return result.stdout
