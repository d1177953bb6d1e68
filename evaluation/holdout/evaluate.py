"""Evaluate a challenger and the champion on a holdout day that neither was trained on. It needs no workspace."""

from datetime import timedelta

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.assembly import compute_base_features
from ...features.capabilities import LogCapabilities
from ...features.offline.store import OfflineStore
from ...ranking.recommender import Recommender
from ...ranking.version import Version
from ...workspace.errors import UsageError
from ..gate.settings import GateSettings
from ..metrics.aggregation import aggregate_metrics
from ..metrics.drift import compute_feature_drift
from ..metrics.predictions import CHALLENGER, CHAMPION
from ..metrics.results import DriftResult, EvaluationResult
from .pointwise import score_day

MAX_DRIFT_ROWS, MAX_DRIFT_ROWS_PER_USER = 3000, 3
# In a log with fewer days of history, every count feature grows from one week to the next.
MIN_DRIFT_HISTORY_DAYS = 28


def evaluate_version(
    log: EventLog, store: OfflineStore, challenger: Version, champion: Version | None, settings: GateSettings, seed: int
) -> EvaluationResult:
    """Return the metrics of a version on the day of `store`.

    The result has no package check, so the gate is inconclusive on it unless `gate.package` is null.

    Args:
        log: The event log.
        store: The offline store as of the holdout day. UsageError is raised if either version was trained on that day.
        challenger: The version to evaluate.
        champion: The version to compare it with, or None.
        settings: The limits on the sampled users and impressions.
        seed: The seed for sampling users and rows.
    """
    day = from_day_number(store.global_snapshot.day)
    versions = {CHALLENGER: challenger} | ({CHAMPION: champion} if champion else {})
    for role, version in versions.items():
        if version.day > day:
            raise UsageError(
                f"The {role} was trained on {day}, so it cannot be evaluated on that day. Use {version.day} or later."
            )
    recommenders = {role: Recommender(version, store) for role, version in versions.items()}
    return aggregate_metrics(score_day(log, store, recommenders, settings, seed), _measure_drift(log, store, seed))


def _measure_drift(log: EventLog, store: OfflineStore, seed: int) -> DriftResult | None:
    """Return the drift of the base features since the same weekday a week earlier, or None with too little data."""
    holdout_day = from_day_number(store.global_snapshot.day)
    reference_day = max((day for day in log.get_days() if day <= holdout_day - timedelta(7)), default=None)
    if reference_day is None or (reference_day - log.get_days()[0]).days < MIN_DRIFT_HISTORY_DAYS:
        return None
    tables, user_counts = [], []
    for day in (reference_day, holdout_day):
        rows = log.read(day, day, [Column.USER_ID, Column.ITEM_ID]).drop_nulls()
        if rows.is_empty():
            return None
        # Limit the rows per user, so that one very large basket is not reported as drift.
        rows = rows.sample(fraction=1, shuffle=True, seed=seed)
        rows = rows.group_by(Column.USER_ID, maintain_order=True).head(MAX_DRIFT_ROWS_PER_USER).head(MAX_DRIFT_ROWS)
        tables.append(
            compute_base_features(store.get_view_as_of(day), rows, LogCapabilities.from_snapshot(store.global_snapshot))
        )
        user_counts.append(rows[Column.USER_ID].n_unique())
    return DriftResult(reference_day, compute_feature_drift(tables[0], tables[1], (user_counts[0], user_counts[1])))
