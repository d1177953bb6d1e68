"""The workspace's DVC pipeline. Callers must hold the run lock."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...workspace.errors import DataValidationError, MorrowError, UsageError
from ...workspace.files import remove_path
from ...workspace.filesystem import path_exists
from ...workspace.git import run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ..stage_process import StageFailure, get_failure_path, get_stage_log_path
from ..subprocesses import PARENT_PID_VARIABLE, build_child_environment

if TYPE_CHECKING:
    from dvc.repo import Repo

# The tracked files that a run writes.
GENERATED_PATHS = ("run.yaml", "sources.json", "version.json", "dvc.lock", "inputs.dvc", "metrics")
# An output and its cache object are hard links to one read-only file.
_HARDLINK_CONFIG = {"cache": {"type": "hardlink,copy"}}


class TransientError(MorrowError):
    """A stage failure that a retry may resolve."""


@contextlib.contextmanager
def open_dvc_repository(workspace: Workspace) -> Iterator[Repo]:
    """Yield the DVC repository of `workspace`, whose root is the working directory during the `with` block."""
    from dvc.repo import Repo
    from dvc_data.index import DataIndex

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    # DVC resolves targets against the working directory.
    with contextlib.chdir(workspace.root), Repo(str(workspace.root), config=_HARDLINK_CONFIG) as repo:
        # DVC would copy a persistent output, the whole history, in case its stage wrote in place. None of ours does.
        repo.cache.local.unprotect = lambda *_, **__: None
        # On disk, this index would keep a listing of the whole history for each day.
        repo._data_index = DataIndex()
        yield repo


def list_stage_names(workspace: Workspace) -> list[str]:
    """Return the stage names in the dvc.yaml of `workspace`, in topological order."""
    from dvc.repo.reproduce import plan_repro

    with open_dvc_repository(workspace) as repo:
        return [stage.name for stage in plan_repro(repo.index.graph) if stage.cmd]


def track_inputs(workspace: Workspace) -> None:
    """Add the `inputs` directory of `workspace` to DVC."""
    with open_dvc_repository(workspace) as repo:
        repo.add(workspace.inputs_directory.name)


def reproduce_stage(workspace: Workspace, name: str) -> bool:
    """Run the stage `name` of `workspace` if it is out of date, and return whether it was."""
    from dvc.exceptions import ReproductionError
    from dvc.stage.exceptions import StageCmdFailedError

    failure_path = get_failure_path(workspace)
    failure_path.parent.mkdir(parents=True, exist_ok=True)
    failure_path.unlink(missing_ok=True)
    # DVC runs a stage in $SHELL, which for a service account is nologin.
    os.environ.update(build_child_environment(), SHELL="/bin/sh")
    try:
        with open_dvc_repository(workspace) as repo:
            # Ingest also reads the manifest of earlier runs, which is not part of the run cache's key.
            return bool(repo.reproduce(name, single_item=True, run_cache=name != "ingest"))
    except ReproductionError as error:
        if not isinstance(error.__cause__, StageCmdFailedError):
            raise MorrowError(f"DVC could not run the {name} stage: {error.__cause__}") from error
        if not path_exists(failure_path) or not failure_path.stat().st_size:
            message = (
                f"The {name} stage died ({error.__cause__}). Its output is in {get_stage_log_path(workspace, name)}."
            )
            raise TransientError(message) from None
        raise _build_stage_error(StageFailure.model_validate_json(failure_path.read_bytes())) from None
    finally:
        del os.environ[PARENT_PID_VARIABLE]


def _build_stage_error(failure: StageFailure) -> BaseException:
    error_classes = {
        UsageError.exit_code: UsageError,
        DataValidationError.exit_code: DataValidationError,
        130: KeyboardInterrupt,
    }
    return error_classes.get(failure.exit_code, TransientError if failure.transient else MorrowError)(failure.message)


def has_uncommitted_outputs(workspace: Workspace) -> bool:
    """Return whether the generated files of `workspace` have uncommitted changes."""
    return bool(run_git(workspace, "status", "--porcelain", "--", *GENERATED_PATHS))


def reset_pipeline(workspace: Workspace, revision: str = "HEAD") -> None:
    """Reset the generated files and the data of `workspace` to git `revision`, discarding a failed run's output."""
    # DVC would honour a dead run's locks if its process id had been reused.
    (workspace.root / ".dvc" / "tmp" / "rwlock").unlink(missing_ok=True)
    with acquire_lock(workspace, "registry", "a checkout"):
        committed_paths = run_git(workspace, "ls-tree", "--name-only", revision, "--", *GENERATED_PATHS).split()
        for name in set(GENERATED_PATHS) - set(committed_paths):
            remove_path(workspace.root / name)
        run_git(workspace, "reset", "--quiet", "--", *GENERATED_PATHS)
        if committed_paths:
            run_git(workspace, "checkout", "--quiet", revision, "--", *committed_paths)
    if committed_paths:
        _check_out_dvc_outputs(workspace)
    else:
        data_directories = (
            workspace.staging_directory,
            workspace.ingested_directory,
            workspace.log_directory,
            workspace.aggregates_directory,
        )
        for directory in (
            *data_directories,
            workspace.models_directory,
            workspace.inputs_directory,
            workspace.evaluation_directory,
        ):
            remove_path(directory)


def _check_out_dvc_outputs(workspace: Workspace) -> None:
    from dvc.exceptions import CheckoutError

    with open_dvc_repository(workspace) as repo:
        try:
            repo.checkout(force=True)
        except CheckoutError as error:
            missing = ", ".join(sorted(error.target_infos))
            raise MorrowError(f"DVC's cache lacks {missing}. Run `dvc pull` in {workspace.root}.") from error
