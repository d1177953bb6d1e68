"""What a workspace of format 1 keeps outside its own branch.

Its ledger is `.morrow/decisions.jsonl`. That was copied to git afterwards, on whichever commit was checked out.
"""

from ...workspace.files import write_bytes_atomically
from ...workspace.filesystem import find_paths, is_file, path_exists
from ...workspace.git import get_branch, run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import error_console
from ..storage.git import commit_files


def commit_format_1_state(workspace: Workspace) -> None:
    """Put on the own branch of `workspace` any version or decision that was made elsewhere, or never committed."""
    registry, ledger_path = Registry(workspace), workspace.state_directory / workspace.decisions_path.name
    with acquire_lock(workspace, "registry", "reading the decisions"):
        branch = get_branch(workspace)
        is_head_ahead = not branch.is_checked_out and not run_git(workspace, "rev-list", f"HEAD..{branch.tip}")
        tracked_names = workspace.version_metadata_path.name, workspace.decisions_path.name
        if is_head_ahead and run_git(workspace, "rev-list", f"{branch.tip}..HEAD", "--", *tracked_names):
            run_git(workspace, "update-ref", f"refs/heads/{branch.name}", "HEAD")
            error_console.print(f"The branch {branch.name} was moved forward to the checked-out commit.")
        ledger = ledger_path.read_bytes() if path_exists(ledger_path) else b""
        if ledger.endswith(b"}\n") and ledger != (committed := registry.read_ledger()) and ledger.startswith(committed):
            commit_files(workspace, "Record the uncommitted decisions", {ledger_path.name: ledger.decode()})
            error_console.print(f"Decisions that were only in {ledger_path} are now on the branch {branch.name}.")


def migrate_format_1_state(workspace: Workspace) -> None:
    """Delete the copies of the ledger and of the versions' metadata that `workspace` has under `.morrow/`.

    Also replace the versions' files, which are hard links to DVC's cache, with copies.
    """
    for path in filter(is_file, find_paths(workspace.state_directory / "versions", "**")):
        if path.stat().st_nlink > 1:
            write_bytes_atomically(path, path.read_bytes())
    for pattern in ("decisions.*", "records/*.json"):
        for path in find_paths(workspace.state_directory, pattern):
            path.unlink()
