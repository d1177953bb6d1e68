"""The Prefect flow of one day: a task for each DVC stage, then the side effects.

The git commit is the transaction's commit point. A failure before it is rolled back. Each step after it is idempotent,
so the next run completes an interrupted one.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import State

from ...events.sources.discovery import compute_source_hashes
from ...events.validation.report import ValidationReport
from ...workspace.errors import (
    GateNotPassedError,
    MissingArtifactError,
    MorrowError,
    RegistryUnavailableError,
    UsageError,
)
from ...workspace.files import write_text_atomically
from ...workspace.paths import Workspace
from ...workspace.records import VersionMetadata
from ...workspace.registry import Registry
from ..console import console, show_progress
from ..registry import approval
from ..registry.auto_rollback import roll_back_if_harmful
from ..registry.checkout import check_out_latest_data
from ..registry.migrations import migrate_workspace
from ..registry.mlflow_sync import sync_mlflow
from ..registry.opening import write_local_config
from ..registry.packages import ensure_version_directory
from ..registry.publication import pick_up_alias_request
from ..registry.restore import get_completion_marker_path
from ..settings import Settings, load_settings
from ..stages.entrypoints import run_stage_range
from ..stages.materialization import materialize_features
from ..stages.provenance import build_version_metadata, compute_input_digest
from ..stages.run_inputs import RunInputs, reject_concurrent_edits, resolve_run_inputs, write_inputs
from ..storage import commits, dvc_repository, remote
from ..storage.remote_config import RemoteUnavailableError
from .prefect_server import wait_for_task_states

RETRY_DELAYS_SECONDS = [2.0, 10.0]


@dataclass(frozen=True)
class DayOutcome:
    """The result of a day's flow: the data `checks`, the `version` number, and `is_new` if this run trained it."""

    checks: ValidationReport
    version: int | None
    """None for a day on which the shop was closed."""
    is_new: bool


class TaskLauncher:
    """Run functions as Prefect tasks, and print the duration of each."""

    def __init__(self) -> None:
        self.task_run_ids: set[UUID] = set()

    def __call__[Result](
        self, name: str, function: Callable[[], Result], is_retryable: Callable[[Any], bool] | None = None
    ) -> Result:
        """Run `function` as the task `name`, and return its result. Retry if `is_retryable(exception)` is true."""

        def run_function() -> Result:
            if context := TaskRunContext.get():
                self.task_run_ids.add(context.task_run.id)
            return function()

        def should_retry(_task: Any, _run: Any, state: State) -> bool:
            will_retry = bool(is_retryable and is_retryable(state.data))
            if will_retry:
                console.print(f"  {name} failed, and is retried: {state.data}")
            return will_retry

        task_decorator = task(
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=should_retry,
        )
        start_time = time.perf_counter()
        with show_progress(f"{name}..."):
            result = task_decorator(run_function)()
        detail = "unchanged" if result is False else result if isinstance(result, str) else ""
        console.print(f"  {name:<12}{time.perf_counter() - start_time:6.1f} s  {detail}".rstrip())
        return result


def _is_transient_error(error: Any) -> bool:
    return isinstance(error, dvc_repository.TransientError)


def _is_external_error(error: Any) -> bool:
    """Return whether `error` is an outage of the store, the registry or the remote, or is not a MorrowError."""
    from ...features.online.errors import StoreUnavailableError

    outage_errors = StoreUnavailableError | RegistryUnavailableError | RemoteUnavailableError
    return isinstance(error, outage_errors) or not isinstance(error, MorrowError)


@flow(name="morrow-day", flow_run_name="{day}", validate_parameters=False)
def run_day(root: str, day: date) -> DayOutcome:
    """Train, evaluate and register a version for `day` in the workspace directory `root`.

    The caller must hold the run lock.
    """
    workspace, run_task = Workspace(Path(root)), TaskLauncher()
    settings, registry = load_settings(workspace), Registry(workspace)
    try:
        try:
            run_inputs = run_task("pin", lambda: _prepare_run_inputs(workspace, settings, day), _is_external_error)
            outcome = _run_stages(workspace, settings, run_inputs, run_task)
        except BaseException:
            # If the reset also fails, the next run resets before it starts.
            with suppress(Exception):
                dvc_repository.reset_pipeline(workspace)
            raise
        if not outcome.is_new:
            dvc_repository.reset_pipeline(workspace)
        if version := outcome.version:
            commits.restore_latest_data(workspace)
            run_task("materialize", lambda: _publish_features(workspace, settings, day, version), _is_external_error)
            run_task("register", lambda: _register_versions(workspace), _is_external_error)
            metadata = registry.get_version(version)
            run_task("approval", lambda: _apply_approval_mode(workspace, settings, metadata), _is_external_error)
            if settings.archive.remote:
                run_task("push", lambda: remote.push_workspace(workspace), _is_external_error)
            write_text_atomically(get_completion_marker_path(workspace, version), "")
        return outcome
    finally:
        wait_for_task_states(run_task.task_run_ids)


def _prepare_run_inputs(workspace: Workspace, settings: Settings, day: date) -> RunInputs:
    write_local_config(workspace)
    with suppress(RemoteUnavailableError):  # An unreachable remote must not block training.
        remote.require_up_to_date(workspace)
    check_out_latest_data(workspace)
    migrate_workspace(workspace)
    workspace.plugins_directory.mkdir(exist_ok=True)  # DVC requires every dependency to exist.
    with suppress(RegistryUnavailableError):  # The `register` task reports it, after the features are published.
        pick_up_alias_request(workspace)
    registry = Registry(workspace)
    run_inputs = resolve_run_inputs(day, registry.list_versions(), registry.read_decisions())
    try:
        parent_directory = ensure_version_directory(workspace, run_inputs.parent) if run_inputs.parent else None
    except MissingArtifactError:
        console.print(f"  Version {run_inputs.parent} was pruned, so the policy is trained from scratch.")
        parent_directory, run_inputs.parent = None, None
    try:
        champion_directory = ensure_version_directory(workspace, run_inputs.rival) if run_inputs.rival else None
    except MissingArtifactError as error:
        console.print(f"  {error} The new version is not compared with it, so replacing it needs --override.")
        champion_directory, run_inputs.rival = None, None
    write_inputs(
        workspace,
        parent_directory,
        champion_directory,
        [registry.get_version(version) for version in run_inputs.history],
    )
    sources = compute_source_hashes(workspace, settings.events)
    workspace.sources_path.write_text(json.dumps(sources, indent=1, sort_keys=True) + "\n", encoding="utf-8")
    run_inputs.save(workspace)
    dvc_repository.track_inputs(workspace)
    return run_inputs


def _run_stages(workspace: Workspace, settings: Settings, run_inputs: RunInputs, run_task: TaskLauncher) -> DayOutcome:
    stage_names = dvc_repository.list_stage_names(workspace)

    def run_stage(stage: str) -> None:
        run_task(stage, lambda: dvc_repository.reproduce_stage(workspace, stage), _is_transient_error)

    run_stage_range(stage_names, stage_names[0], "validate", run_stage)
    checks = ValidationReport.model_validate_json((workspace.metrics_directory / "checks.json").read_bytes())
    if checks.closed:
        return DayOutcome(checks, None, is_new=False)
    if reason := roll_back_if_harmful(workspace, settings, run_inputs.date):
        console.print(f"  The champion was rolled back. {reason}", style="yellow")
    registry, input_digest = Registry(workspace), compute_input_digest(workspace, settings, run_inputs)
    for metadata in registry.list_versions():
        if metadata.provenance.identity == input_digest:
            return DayOutcome(checks, metadata.version, is_new=False)
    with reject_concurrent_edits(workspace, settings):
        run_stage_range(stage_names, stage_names[stage_names.index("validate") + 1], stage_names[-1], run_stage)
    metadata = build_version_metadata(
        workspace, run_inputs, max(registry.list_version_numbers(), default=0) + 1, input_digest
    )
    run_task("commit", lambda: commits.commit_version(workspace, metadata, settings.plugins))
    return DayOutcome(checks, metadata.version, is_new=True)


def _publish_features(workspace: Workspace, settings: Settings, day: date, version: int) -> str:
    if settings.store.redis:
        # Other clones share this store, and an outdated clone would restore the users that they have erased.
        remote.require_up_to_date(workspace)
    publication = materialize_features(workspace, settings, day)
    commits.save_publication_report(workspace, version, publication.model_dump_json())
    return publication.summary


def _register_versions(workspace: Workspace) -> None:
    commits.tag_versions(workspace)
    sync_mlflow(workspace, accept_request=True)


def _apply_approval_mode(workspace: Workspace, settings: Settings, metadata: VersionMetadata) -> None:
    """Approve the version `metadata` if approval.mode is auto, it passed, and no decision or champion supersedes it."""
    registry = Registry(workspace)
    champion = registry.get_champion()
    is_decided = any(
        decision.version == metadata.version and decision.action != "judge" for decision in registry.read_decisions()
    )
    is_superseded = champion is not None and registry.get_version(champion).date > metadata.date
    if settings.approval.mode == "auto" and metadata.verdict == "passed" and not is_decided and not is_superseded:
        try:
            approval.approve_version(workspace, metadata.version, "approval.mode: auto", "It passed the gate.")
        except (GateNotPassedError, MissingArtifactError, UsageError) as error:  # Such as a concurrent rejection.
            console.print(error)
