"""Detection of complete days and outlier dates."""

from collections import Counter
from collections.abc import Mapping
from datetime import date, timedelta
from itertools import pairwise
from statistics import median
from typing import NoReturn

from ...workspace.errors import DataValidationError, UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.paths import Workspace
from ..dates import get_today
from ..errors import UnreadableFileError, describe_row_errors
from ..parsing.event_files import parse_sources, raise_file_errors
from ..parsing.fragments import ParsedFile
from ..settings import EventSettings
from ..sources.discovery import SERVER_LOG_PREFIX, find_sources, parse_date_from_path
from .manifest import read_ingestion_manifest

# Outliers are a few rows on a few days, separated from the log by a gap.
# Outliers in the past are dropped permanently, so their gap is longer.
PAST_GAP_DAYS, FUTURE_GAP_DAYS = 366, 31
MAX_OUTLIER_DAYS, MAX_OUTLIER_FRACTION, MAX_OUTLIER_ROWS = 5, 0.01, 3


def find_outlier_days(row_counts: Mapping[date, int]) -> set[date]:
    """Return the days in `row_counts` that are far before the rest of the log."""
    return _find_days_beyond_gap(sorted(row_counts), row_counts, PAST_GAP_DAYS)


def _find_days_beyond_gap(days: list[date], row_counts: Mapping[date, int], gap_days: int) -> set[date]:
    outlier_days: list[date] = []
    for day_count, (outer, inner) in enumerate(pairwise(days[: MAX_OUTLIER_DAYS + 1]), 1):
        outer_row_count = sum(row_counts[day] for day in days[:day_count])
        is_small = outer_row_count <= max(
            MAX_OUTLIER_FRACTION * sum(row_counts.values()), MAX_OUTLIER_ROWS
        ) and 10 * outer_row_count <= sum(row_counts.values())
        if abs((inner - outer).days) > gap_days and is_small:
            outlier_days = days[:day_count]
    return set(outlier_days)


def _find_trailing_outlier_days(row_counts: Mapping[date, int]) -> set[date]:
    """Return the last days in `row_counts` if they follow a day with no rows and each has a negligible row count."""
    days = sorted(row_counts, reverse=True)
    outlier_days = _find_days_beyond_gap(days, row_counts, FUTURE_GAP_DAYS)
    usual_count = median([row_counts[day] for day in days[:FUTURE_GAP_DAYS]] or [0])
    max_count = max(MAX_OUTLIER_FRACTION * usual_count, min(MAX_OUTLIER_ROWS, usual_count / 4))
    for day_count, (outer, inner) in enumerate(pairwise(days[: MAX_OUTLIER_DAYS + 1]), 1):
        if row_counts[outer] > max_count and outer not in outlier_days:
            break
        if (outer - inner).days > 1:
            outlier_days.update(days[:day_count])
    return outlier_days


def list_event_days(
    files: Mapping[str, ParsedFile], ingested_row_counts: Mapping[date, int], today: date
) -> list[date]:
    """Return the sorted days up to `today` with events in `files` or `ingested_row_counts`, except outliers."""
    row_counts: Counter[date] = Counter()
    for file in files.values():
        row_counts.update({day: fragment.rows for day, fragment in file.days.items() if fragment.digest})
    days = {day: count for day, count in {**ingested_row_counts, **row_counts}.items() if day <= today}
    return sorted(set(days) - find_outlier_days(days) - _find_trailing_outlier_days(days))


def find_failed_days(files: Mapping[str, ParsedFile]) -> set[date | None]:
    """Return the days for which one of `files` is empty or unreadable. None represents such a file of unknown date."""
    exports = {name: file for name, file in files.items() if not name.startswith(SERVER_LOG_PREFIX)}
    failed = {
        name: file for name, file in exports.items() if not any(fragment.digest for fragment in file.days.values())
    }
    return {file.fault.day if file.fault else parse_date_from_path(name) for name, file in failed.items()}


def raise_no_events_error(files: Mapping[str, ParsedFile], settings: EventSettings) -> NoReturn:
    """Raise an error that explains why `files`, found at the path in `settings`, contain no events."""
    if not files:
        raise UsageError(f"There is no event file at {settings.path!r}. Set events.path in params.yaml.")
    raise_file_errors(files, date.max)
    for name, file in files.items():
        if row_errors := [row_error for fragment in file.days.values() for row_error in fragment.problems]:
            raise UnreadableFileError(
                *describe_row_errors(name, row_errors, sum(fragment.rows for fragment in file.days.values()))
            )
    raise DataValidationError(
        f"{settings.path} contains no event from before today. Check events.path and events.timestamp_format."
    )


def list_complete_days(
    workspace: Workspace, settings: EventSettings, executor: Executor = THREAD_EXECUTOR
) -> list[date]:
    """Return the days of `workspace` that can be run, oldest first. `executor` parses the files named by `settings`.

    A day is complete if a later day has events or a marker file covers it. A day without data counts as closed and is
    omitted. A day whose file is empty or unreadable is included, so that it fails validation and is reported.
    """
    files = parse_sources(workspace, settings, executor)
    statistics_by_day = read_ingestion_manifest(workspace.ingested_directory).profiles
    ingested_row_counts = {day: statistics.rows for day, statistics in statistics_by_day.items() if statistics.rows}
    today = get_today(settings.timezone)
    days = list_event_days(files, ingested_row_counts, today)
    if not days:
        raise_no_events_error(files, settings)
    markers = find_sources(settings.path, workspace.root, settings, markers_only=True) if settings.path else []
    marked_days = [day for marker in markers if (day := parse_date_from_path(marker.name)) and day <= today]
    last_day = max([days[-1] - timedelta(1), *marked_days])
    # The server logs impressions all day, so they do not imply that the day's orders have arrived.
    exported_days = {day for name, file in files.items() for day in file.days if not name.startswith(SERVER_LOG_PREFIX)}
    order_days = {day for file in files.values() for day, fragment in file.days.items() if fragment.has_orders}
    ready_days = {
        day
        for day in (*days, *marked_days)
        if day in exported_days or day in order_days or (day in ingested_row_counts and statistics_by_day[day].orders)
    }
    return sorted(day for day in {*ready_days, *find_failed_days(files)} if day and days[0] <= day <= last_day)
