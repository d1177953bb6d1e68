"""Selection of the staged days and late rows that stay out of the log.

A failed run stores nothing, so each run derives the selection again: every day that is not published as it is now
staged is checked, oldest first, against the days that passed before it.
"""

from dataclasses import dataclass
from datetime import date, timedelta

from ..ingestion.manifest import IngestionManifest, ManifestEntry, QuarantineRecord
from ..ingestion.stage import IngestionSummary
from ..ingestion.statistics import DayStatistics
from ..parsing.fragments import FragmentStore
from ..settings import CheckSettings
from .checks import (
    LOOKBACK_WEEKS,
    RECENT_DAYS,
    Bound,
    QuarantinedStatistics,
    StatisticsByDay,
    compute_bounds,
    list_failed_bounds,
)
from .late_rows import DayUpdate

# The initial history ends this many days before the first run's day, so that each of its days has later ones.
_MIN_LATER_DAYS = 3
_LEVEL_CHECKS = ("volume", "values", "top item")


@dataclass(frozen=True)
class Quarantine:
    """The `records` of the days that fail, the `history` that the checks read, and the end of the initial history."""

    records: dict[date, QuarantineRecord]
    history: StatisticsByDay
    history_end: date


def compute_quarantine(
    staged: IngestionManifest,
    previous: IngestionManifest,
    day: date,
    settings: CheckSettings,
    summary: IngestionSummary,
    fragment_store: FragmentStore,
) -> Quarantine:
    """Check the days up to `day` that differ between the manifests `staged` and `previous` against `settings`.

    `day` itself gets a record only for rows added after it was published; the caller checks it otherwise. After the
    rewrite that `summary` may report, no day counts as published. Rows are read from `fragment_store`.
    """
    published_entries = {} if summary.rewrite else previous.get_published_entries()
    history_end = (
        previous.history_end or min(published_entries) if published_entries else day - timedelta(_MIN_LATER_DAYS)
    )
    candidates = {d: statistics for d, statistics in sorted(staged.profiles.items()) if d <= day}
    records = {d: record for d, record in staged.quarantine.items() if d > day}
    history: dict[date, DayStatistics] = {}
    for d, statistics in candidates.items():
        history[d] = statistics
        if d in published_entries and (old_statistics := previous.profiles.get(d)) and old_statistics.rows:
            old, new = published_entries[d], staged.days[d]
            inputs_hash = staged.hash_day_inputs(d, summary.settings_digest)
            is_accepted = d in settings.accepted and settings.accepted_inputs.get(d, inputs_hash) == inputs_hash
            if is_accepted or old_statistics.digest == statistics.digest or _list_digests(old) == _list_digests(new):
                continue
            update = DayUpdate(d, old, staged, history, settings, fragment_store)
            added_count, removed_count = update.count_changed_rows(old)
            is_rewritten_today = d == day and (removed_count or not added_count)
            if is_rewritten_today or (not added_count and (summary.mirror or not removed_count)):
                continue
            if record := update.check_rows():
                records[d], history[d] = record, update.compute_statistics(record.published)
        elif d < day and statistics.rows and d not in settings.accepted:
            if d < history_end and not (summary.rewrite and d in previous.quarantine):
                failures = _list_isolated_failures(d, candidates, settings)
            else:
                failures = list_failed_bounds(d, history, settings)
            if failures:
                records[d] = QuarantineRecord(reason=" ".join(bound.format_message(d) for bound in failures))
                is_volume_change = all(bound.name == "volume" or bound.is_shortfall for bound in failures)
                history[d] = QuarantinedStatistics(**dict(statistics) if is_volume_change else {})
    return Quarantine(dict(sorted(records.items())), history, history_end)


def _list_digests(entries: list[ManifestEntry]) -> list[str]:
    return sorted(entry.digest for entry in entries if entry.digest)


def _list_isolated_failures(day: date, history: StatisticsByDay, settings: CheckSettings) -> list[Bound]:
    """Return the checks that `day` fails against both the earlier and the later days of `history`.

    A day of the initial history that resembles either side is part of a lasting change, such as a launch or a new
    currency. One with too few rows, such as a holiday, harms no model.
    """
    failures = list_failed_bounds(day, history, settings)
    is_near_start = (day - next(iter(history))).days < RECENT_DAYS
    if not failures and not is_near_start:
        return []
    later_days = [day + timedelta(lag) for lag in range(7 * LOOKBACK_WEEKS, -1, -1)]
    # Reflection about `day` keeps its weekday, and turns the later days into a history.
    reflected = {day - (d - day): history[d] for d in later_days if d in history}
    reflected_settings = settings.model_copy(update={"accepted": {}})
    later_failures = [
        bound for bound in list_failed_bounds(day, reflected, reflected_settings) if not bound.is_shortfall
    ]
    # A bound that needs no baseline fails in both directions, so it counts only if the next days satisfy it.
    next_days = [d for d in reversed(later_days) if d > day and d in history and history[d].rows][:_MIN_LATER_DAYS]
    lasting_names = {
        bound.name for d in next_days for bound in list_failed_bounds(d, {d: history[d]}, reflected_settings)
    }
    earlier_names, later_names = (
        {bound.name for bound in compute_bounds(day, side, settings)} for side in (history, reflected)
    )
    failed_names = {bound.name for bound in later_failures} - lasting_names
    # Where one side gives no baseline, the other decides alone.
    failed_names |= set(_LEVEL_CHECKS) - later_names
    return [bound for bound in failures if bound.name in failed_names and not bound.is_shortfall] + [
        bound for bound in later_failures if bound.name in _LEVEL_CHECKS and bound.name not in earlier_names
    ]
