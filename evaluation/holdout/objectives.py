"""Each side objective's labels and predictions on the holdout day's orders."""

from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from typing import NamedTuple

import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.offline.store import OfflineStore
from ...ranking.recommender import Recommender
from ...ranking.scoring.objectives import Objective, get_metric_name
from ...ranking.version import Version
from ...training.datasets.labels import compute_labels
from ..metrics.predictions import CHALLENGER, CHAMPION, METRIC_PREFIXES
from .sampling import drop_user_rows, sample_user_rows


class ObjectiveScores(NamedTuple):
    """By metric name, a table of `user_id`, `label` and each model role's prediction, or the reason for its absence."""

    tables: dict[str, pl.DataFrame]
    absent: dict[str, str]


def score_objectives(
    log: EventLog,
    store: OfflineStore,
    recommenders: Mapping[str, Recommender],
    objectives: Iterable[Objective],
    orders: pl.DataFrame,
    excluded_users: pl.Series,
    max_users: int,
    seed: int,
) -> ObjectiveScores:
    """Return the labels and predictions of each of the challenger's objectives.

    Args:
        log: The event log.
        store: The offline store as of the holdout day.
        recommenders: The recommenders by model role.
        objectives: The challenger's objectives, enabled or not. Their labels also score the champion.
        orders: The holdout day's sampled order lines, with a label column for each of `objectives`.
        excluded_users: The user ids that are left out of an earlier day's rows, as they are of `orders`.
        max_users: The maximum number of users for a label that depends on retention, which uses an earlier day.
        seed: The seed for sampling those users.
    """
    holdout_day, challenger = from_day_number(store.global_snapshot.day), recommenders[CHALLENGER].version
    tables, absent = {}, {}
    for objective in objectives:
        name = objective.name
        metric, display_name = get_metric_name(name, objective.link), name.replace("_", " ")
        if name not in challenger.objectives:
            reason = challenger.models.summary.off.get(name, "was added after this version")
            absent[metric] = f"The {display_name} objective is off: it {reason}."
            continue
        comparable = {
            role: recommender
            for role, recommender in recommenders.items()
            if role == CHALLENGER or _has_same_objective(recommender.version, objective, challenger)
        }
        if len(comparable) < len(recommenders):
            absent[METRIC_PREFIXES[CHAMPION] + metric] = f"The champion does not predict the same {display_name}."
        day, rows = holdout_day, orders
        if _depends_on_retention(objective):
            # Use the day whose retention horizon ends on the holdout day: neither version was trained on its labels.
            day -= timedelta(challenger.retention_days)
            rows = compute_labels(
                log, day, day, holdout_day, challenger.retention_days, pl.col(Column.ORDERED), [objective]
            )
            rows = sample_user_rows(drop_user_rows(rows, excluded_users), max_users, seed)
            rows = rows.sample(fraction=1, shuffle=True, seed=seed)
            rows = rows.unique(Column.USER_ID, keep="first", maintain_order=True)
        if (rows := rows.drop_nulls(name)).is_empty():
            absent[metric] = f"No order of {day} has a known {display_name}."
        else:
            tables[metric] = _predict_objective(store, comparable, objective, rows, day)
    return ObjectiveScores(tables, absent)


def _predict_objective(
    store: OfflineStore, recommenders: Mapping[str, Recommender], objective: Objective, rows: pl.DataFrame, day: date
) -> pl.DataFrame:
    """Return the label of `objective` on `rows`, and each role's prediction from the features as of `day`."""
    store.prefetch_users(rows[Column.USER_ID])
    if day != from_day_number(store.global_snapshot.day):
        recommenders = {
            role: Recommender(recommender.version, store.get_view_as_of(day))
            for role, recommender in recommenders.items()
        }
    label = rows[objective.name].cast(pl.Boolean if objective.link == "logit" else pl.Float64)
    predictions = {role: recommender.predict(rows)[objective.name] for role, recommender in recommenders.items()}
    return rows.select(Column.USER_ID, label=label, **predictions)


def _depends_on_retention(objective: Objective) -> bool:
    return "retained" in objective.build_label().meta.root_names()


def _has_same_objective(champion: Version, objective: Objective, challenger: Version) -> bool:
    """Return whether `champion` has a model with the name and link of `objective`, and any horizon that it uses."""
    fit = champion.models.summary.fits.get(objective.name)
    has_same_horizon = champion.retention_days == challenger.retention_days or not _depends_on_retention(objective)
    return fit is not None and fit.link == objective.link and has_same_horizon
