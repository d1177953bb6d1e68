"""The validate stage: check the staged days, and publish those that pass if the run's own day does."""

from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

from ...workspace.errors import DataValidationError
from ...workspace.file_tree import scan_parquet_files
from ...workspace.files import write_text_atomically
from ...workspace.paths import Workspace
from ..canonical_columns import list_disabled_capabilities
from ..errors import UNCHANGED_MESSAGE, UnreadableFileError, check_row_errors
from ..ingestion.manifest import IngestionManifest, ManifestEntry, read_ingestion_manifest
from ..ingestion.stage import SUMMARY_FILENAME, IngestionSummary, publish_staged_log
from ..ingestion.statistics import DayStatistics
from ..log import EventLog
from ..parsing.fragments import FragmentStore
from ..schema import get_partition_name
from ..settings import CheckSettings
from .checks import (
    MAX_REUSED_ID_FRACTION,
    QuarantinedStatistics,
    StatisticsByDay,
    compute_bounds,
    get_expected_columns,
    is_usually_closed,
)
from .quarantine import Quarantine, compute_quarantine
from .report import DataCheckResult, HeldBackRows, ValidationReport


def validate_day(workspace: Workspace, day: date, settings: CheckSettings, report_path: Path) -> None:
    """Check the staged `day` of `workspace` against `settings`, and write the report to `report_path`.

    If the day passes, publish the staged log without the days and late rows that fail. Otherwise, or if a change of
    settings that was not accepted rewrites the log, raise DataValidationError.
    """
    staging_directory = workspace.staging_directory
    summary = IngestionSummary.model_validate_json((staging_directory / SUMMARY_FILENAME).read_bytes())
    _check_history_rewrite(summary, day, settings)
    manifest = read_ingestion_manifest(staging_directory / "delivered")
    quarantine = compute_quarantine(
        manifest,
        read_ingestion_manifest(workspace.ingested_directory),
        day,
        settings,
        summary,
        FragmentStore((staging_directory / "delivered", workspace.ingested_directory)),
    )
    manifest.quarantine, manifest.history_end = quarantine.records, quarantine.history_end
    report, advice = _check_staged_day(
        EventLog(staging_directory / "log"), manifest, summary, quarantine, day, settings
    )
    write_text_atomically(report_path, report.model_dump_json(indent=1))
    if report.refused:
        failed = "\n".join(check.message for check in report.checks if not check.passed)
        raise DataValidationError(f"{failed}\n{UNCHANGED_MESSAGE} {advice}")
    publish_staged_log(workspace, manifest)


def _check_history_rewrite(summary: IngestionSummary, day: date, settings: CheckSettings) -> None:
    """Raise DataValidationError if `summary` reports a rewrite, unless `day` was accepted with the same mapping."""
    is_accepted = day in settings.accepted and settings.accepted_inputs.get(day, "").startswith(summary.settings_digest)
    if summary.rewrite and not is_accepted:
        raise DataValidationError(
            f"The change to {', '.join(summary.rewrite.settings)} would rewrite {summary.rewrite.day_count:,} "
            f"published days.\n{UNCHANGED_MESSAGE} Restore params.yaml. If the change is intended: "
            f'morrow run --date {day} --accept "REASON"'
        )


def _check_staged_day(
    log: EventLog,
    manifest: IngestionManifest,
    summary: IngestionSummary,
    quarantine: Quarantine,
    day: date,
    settings: CheckSettings,
) -> tuple[ValidationReport, str]:
    """Check `day` in the staged `log` against `settings`. Return the report, and the advice to show on failure."""
    history, records = quarantine.history, {d: record for d, record in quarantine.records.items() if d <= day}
    quarantined = {d: record.reason for d, record in records.items() if not record.published}
    published = {d: statistics for d, statistics in history.items() if d not in quarantined}
    current = history.get(day, DayStatistics())
    file_error, size_error = (
        next(_iter_file_errors(manifest, day, settings), None),
        check_log_size(published, day, settings),
    )
    if size_error and quarantined:
        size_error += f" {len(quarantined):,} more days are quarantined: {' '.join(quarantined.values())}"
    if day in records:
        day_checks = []  # only its late rows fail, and its earlier content has passed
    elif current.rows:
        day_checks = list(_check_day(log, day, history, settings))
    else:
        day_checks = [_check_empty_day(day, history, summary)]
    checks = [
        DataCheckResult(
            name="readable", passed=not file_error, message=file_error.cause if file_error else "The files can be read."
        ),
        *day_checks,
    ]
    failed = not all(check.passed for check in checks)
    acceptance_reason = settings.accepted.get(day) if failed and not size_error else None
    is_rejected = bool(size_error) or (failed and not acceptance_reason)
    checks.append(
        DataCheckResult(name="enough", passed=not size_error, message=size_error or "There is enough training data.")
    )
    dropped_counts, nulled_counts = _count_row_errors(manifest, published)
    report = ValidationReport(
        day=day,
        refused=is_rejected,
        closed=not is_rejected and not current.rows,
        accepted=acceptance_reason,
        rows=sum(statistics.rows for statistics in published.values()),
        rows_of_day=current.rows,
        days=sum(bool(statistics.rows) for statistics in published.values()),
        checks=checks,
        left_out=dict(dropped_counts.most_common()) | summary.left_out,
        emptied=dict(nulled_counts.most_common()),
        oddities=list(_iter_anomalies(history, day, settings)),
        outlived=summary.outlived,
        quarantined=quarantined,
        held_back={
            d: HeldBackRows(rows=record.rows, reason=record.reason) for d, record in records.items() if record.published
        },
        warnings=summary.warnings,
        off=list_disabled_capabilities(name for statistics in published.values() for name in statistics.filled),
    )
    default_advice = f'Correct the files. If the day is right as it is: morrow run --date {day} --accept "REASON"'
    return (
        report,
        file_error.advice if file_error else "Run a later day, or give a longer log." if size_error else default_advice,
    )


def _check_day(
    log: EventLog, day: date, history: StatisticsByDay, settings: CheckSettings
) -> Iterator[DataCheckResult]:
    from .expectations import check_rows  # takes seconds to import

    rows = scan_parquet_files(log.files, [get_partition_name(day)]).collect()
    yield from check_rows(day, rows, get_expected_columns(day, history), compute_bounds(day, history, settings))
    if message := check_event_ids(history, day):
        yield DataCheckResult(name="event ids", passed=False, message=message)


def check_event_ids(history: StatisticsByDay, day: date) -> str | None:
    """Return an error message if, on `day` in `history`, too many rows share an `event_id` with another item's row."""
    if (reused_fraction := history[day].reused_ids) <= MAX_REUSED_ID_FRACTION:
        return None
    return (
        f"On {day}, {reused_fraction:.0%} of rows share their event_id with another item's row. "
        "If it identifies orders, map it to order_id."
    )


def _check_empty_day(day: date, history: StatisticsByDay, summary: IngestionSummary) -> DataCheckResult:
    closed = is_usually_closed(day, history) or (summary.skipped and day not in history)
    return DataCheckResult(
        name="volume", passed=closed, message=" ".join([f"{day} has no events.", *summary.unread * (not closed)])
    )


def check_log_size(history: StatisticsByDay, day: date, settings: CheckSettings) -> str | None:
    """Return an error message if `history` up to `day` has fewer days or orders than `settings` requires."""
    days = [d for d, statistics in history.items() if statistics.rows]
    span_days, order_count = (
        (day - days[0]).days + 1 if days else 0,
        sum(statistics.known_orders for statistics in history.values()),
    )
    if (
        span_days >= settings.min_days
        and order_count >= settings.min_orders
        and 2 * len(days) >= min(settings.min_days, 14)
    ):
        return None
    return (
        f"Up to {day} the log spans {span_days:,} days, {len(days):,} of them with events, and has {order_count:,} "
        f"order lines of known users. Morrow needs {settings.min_days:,} days, half of them with events, and "
        f"{settings.min_orders:,} orders."
    )


def _iter_file_errors(manifest: IngestionManifest, day: date, settings: CheckSettings) -> Iterator[UnreadableFileError]:
    """Yield an error for each file with too many malformed rows, on `day` or in total since the last accepted day."""
    last_accepted_day = max((d for d in settings.accepted if d < day), default=date.min)
    entries_by_file: dict[tuple[str, bool], list[ManifestEntry]] = {}
    for d, entries in manifest.days.items():
        for entry in entries:
            if last_accepted_day < d <= day and not entry.is_from_server:
                for only_today in {False, d == day}:
                    entries_by_file.setdefault((entry.file, only_today), []).append(entry)
    for (file, _), file_entries in entries_by_file.items():
        row_errors = (row_error for file_entry in file_entries for row_error in file_entry.problems)
        if error := check_row_errors(
            file, row_errors, sum(file_entry.rows for file_entry in file_entries), settings.max_unreadable
        ):
            yield error


def _count_row_errors(manifest: IngestionManifest, history: StatisticsByDay) -> tuple[Counter[str], Counter[str]]:
    dropped_counts: Counter[str] = Counter()
    nulled_counts: Counter[str] = Counter()
    for day, statistics in history.items():
        dropped_counts.update(statistics.left_out)
        for row_error in (row_error for entry in manifest.days[day] for row_error in entry.problems):
            (dropped_counts if row_error.error_type.drops_row else nulled_counts)[row_error.text] += row_error.rows
    return dropped_counts, nulled_counts


def _iter_anomalies(history: StatisticsByDay, day: date, settings: CheckSettings) -> Iterator[str]:
    """Yield the messages of the checks that the published days before `day` fail, such as past holidays."""
    first_day = next((d for d, statistics in history.items() if statistics.rows), day)
    for earlier_day in (first_day + timedelta(offset) for offset in range((day - first_day).days)):
        if earlier_day in settings.accepted or isinstance(history.get(earlier_day), QuarantinedStatistics):
            continue
        if earlier_day in history and history[earlier_day].rows:
            failed = [bound for bound in compute_bounds(earlier_day, history, settings) if not bound.is_satisfied]
            yield from (bound.format_message(earlier_day) for bound in failed)
        elif (earlier_day - first_day).days >= 7 and not is_usually_closed(earlier_day, history):
            yield f"{earlier_day} has no events."
