"""Returning the working tree to the latest committed day."""

from ...workspace.paths import Workspace
from ..storage import dvc_repository
from ..storage.commits import restore_latest_data
from ..storage.git import check_out_branch_files, require_latest_checkout


def check_out_decisions(workspace: Workspace) -> None:
    """Update the working tree's ledger and experiments in `workspace`. Raise UsageError for an old checkout."""
    require_latest_checkout(workspace)
    check_out_branch_files(workspace, [workspace.decisions_path.name, workspace.experiments_directory.name])


def check_out_latest_data(workspace: Workspace) -> None:
    """Discard the output of an interrupted run, so that `workspace` has the latest committed day's data.

    Raise UsageError if an old commit is checked out. The caller must hold the run lock.
    """
    check_out_decisions(workspace)
    dvc_repository.reset_pipeline(workspace)
    restore_latest_data(workspace)


def check_out_latest_data_if_dirty(workspace: Workspace) -> None:
    """Check out the latest data only if `workspace` has uncommitted outputs, to save a reader DVC's startup time.

    Every run first changes run.yaml, so an interrupted run is always detected.
    """
    require_latest_checkout(workspace)
    if dvc_repository.has_uncommitted_outputs(workspace):
        check_out_latest_data(workspace)
