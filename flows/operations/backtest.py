"""Backtesting: replay past days in a temporary workspace that has its own champion."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from ...events.log import EventLog
from ...events.validation.report import ValidationReport
from ...workspace.errors import UsageError
from ...workspace.files import link_tree
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import Decision, VersionMetadata
from ...workspace.registry import Registry
from ..registry.checkout import check_out_latest_data
from ..settings import Settings
from ..stages.entrypoints import replay_stages, run_stages
from ..stages.executors import create_temporary_directory
from ..stages.provenance import build_version_metadata
from ..stages.run_inputs import read_plugins, resolve_run_inputs, validate_plugins
from ..storage import dvc_repository

_PROVISIONAL_ACCEPTANCE = "The last day of a backtest."


def run_backtest(
    workspace: Workspace, settings: Settings, first_day: date, last_day: date
) -> Iterator[VersionMetadata]:
    """Yield a version's metadata for each day with events from `first_day` to `last_day`, inclusive.

    The versions are trained with `settings` on a copy of the log, so `workspace` is not modified. Days that fail
    validation and were not accepted are skipped.
    """
    if first_day > last_day:
        raise UsageError(f"--from {first_day} is after --to {last_day}. Swap them.")
    validate_plugins(workspace, settings)
    with create_temporary_directory(workspace, settings.cluster) as directory:
        temporary_workspace = Workspace(Path(directory))
        read_plugins(workspace, settings).write_files(temporary_workspace.plugins_directory)
        invalid_days = _copy_log(workspace, settings, last_day, temporary_workspace.log_directory)
        log_days = EventLog(temporary_workspace.log_directory).get_days()
        earliest_day = log_days[0] + timedelta(settings.checks.min_days - 1)
        if first_day < earliest_day:
            raise UsageError(
                f"The log starts on {log_days[0]}, so the first day with enough history is {earliest_day}."
            )
        days = [day for day in log_days if first_day <= day <= last_day and day not in invalid_days]
        if not days:
            raise UsageError(
                f"The log has no events from {first_day} to {last_day}. It runs from {log_days[0]} to {log_days[-1]}."
            )
        yield from replay_days(temporary_workspace, settings, days)


def replay_days(workspace: Workspace, settings: Settings, days: Sequence[date]) -> Iterator[VersionMetadata]:
    """Train and evaluate each of `days` on the log of `workspace` with `settings`, and yield the version's metadata.

    Training uses warm starts, and each version that passes the gate becomes the champion for the next day. Version V's
    files are kept in .morrow/replayed/V.
    """
    versions: list[VersionMetadata] = []
    approvals: list[Decision] = []
    versions_directory = workspace.state_directory / "replayed"
    for day in days:
        run_inputs = resolve_run_inputs(day, versions, approvals)
        parent_directory, champion_directory = (
            versions_directory / str(version) if version else None for version in (run_inputs.parent, run_inputs.rival)
        )
        history = [versions[version - 1] for version in run_inputs.history]
        run_stages(workspace, settings, day, parent_directory, champion_directory, history, first="features")
        metadata = build_version_metadata(workspace, run_inputs, len(versions) + 1)
        link_tree(workspace.models_directory, versions_directory / str(metadata.version))
        versions.append(metadata)
        if metadata.verdict == "passed":
            now = datetime.now(UTC)
            approvals.append(Decision(action="approve", who="backtest", when=now, reason="", version=metadata.version))
        yield metadata


def _copy_log(workspace: Workspace, settings: Settings, last_day: date, destination: Path) -> set[date]:
    """Copy the log to `destination` as a run for `last_day` would read it, then discard anything newly ingested.

    Return the days in the copy that fail validation: at most `last_day`, which must not block the earlier days.
    """
    with acquire_lock(workspace, "run", "a backtest's ingest"):
        check_out_latest_data(workspace)
        try:
            invalid_days = set()
            if all(metadata.date < last_day for metadata in Registry(workspace).list_versions()):
                accepted = {last_day: _PROVISIONAL_ACCEPTANCE} | settings.checks.accepted
                checks = settings.checks.model_copy(update={"accepted": accepted})
                replay_stages(workspace, settings.model_copy(update={"checks": checks}), last_day, "ingest", "validate")
                report = ValidationReport.model_validate_json(
                    (workspace.metrics_directory / "checks.json").read_bytes()
                )
                if report.accepted == _PROVISIONAL_ACCEPTANCE:
                    invalid_days.add(last_day)
            link_tree(workspace.log_directory, destination)
            return invalid_days
        finally:
            dvc_repository.reset_pipeline(workspace)
