"""Score the same rows of a holdout day with the challenger, the champion and the baselines."""

from collections.abc import Mapping
from datetime import date, timedelta

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.context_encoder import REQUEST_COLUMNS
from ...features.offline.store import OfflineStore
from ...ranking.recommender import Recommender
from ...ranking.scoring.objectives import BUILTIN_OBJECTIVES
from ...ranking.version import Version
from ...training.datasets.labels import compute_labels
from ..gate.settings import GateSettings
from ..metrics.predictions import CHALLENGER, CHAMPION, METRIC_PREFIXES, SLICE_COLUMNS, HoldoutPredictions
from ..metrics.ranking import USER_ITEM_COLUMNS
from ..simulator.settings import ITEM_PREFIX
from .heuristic_baselines import HeuristicBaselines, read_order_history
from .objectives import score_objectives
from .replay import replay_day
from .sampling import drop_user_rows, sample_user_rows, select_excluded_users
from .top_n import score_lists

RecommendersByRole = Mapping[str, Recommender]

# A user is new for this many days after their first order.
NEW_USER_DAYS = 28


def score_day(
    log: EventLog, store: OfflineStore, recommenders: RecommendersByRole, settings: GateSettings, seed: int
) -> HoldoutPredictions:
    """Return the predictions of `recommenders`, keyed by model role, for the events in `log` on the day of `store`.

    `settings` limits the numbers of users and impressions, and `seed` determines the sample.
    """
    day, challenger = from_day_number(store.global_snapshot.day), recommenders[CHALLENGER].version
    objectives = list(challenger.plugins.extend(BUILTIN_OBJECTIVES).values())
    events = compute_labels(log, day, day, day, challenger.retention_days, objectives=objectives)
    excluded_users = select_excluded_users(log, day, events.filter(Column.ORDERED)[Column.USER_ID])
    events, has_impressions = drop_user_rows(events, excluded_users), challenger.impressions
    orders = sample_user_rows(events.filter(Column.ORDERED), settings.max_users, seed)
    # If every impression has an order, the negatives are missing and any version would score badly, so none is used.
    shown = events.filter(pl.col(Column.SHOWN) & (pl.col(Column.SHOWN) & ~pl.col(Column.ORDERED)).any())
    shown = sample_user_rows(
        shown, shown[Column.USER_ID].n_unique() * settings.max_impressions // max(len(shown), 1), seed
    )
    evaluated_users = pl.concat([orders[Column.USER_ID], shown[Column.USER_ID]]).unique().sort()
    store.prefetch_users(evaluated_users)
    history = read_order_history(store, evaluated_users)
    baselines = HeuristicBaselines.from_store(store, history)

    rows = shown if has_impressions else _retrieve_labeled_candidates(recommenders, orders)
    rows, absent_calibration = _predict_conversion(recommenders, rows, has_impressions)
    rows = _add_tenure(baselines.score_rows(rows), history, day)
    # Training on retrieved candidates uses no context, but a page is always requested for a location and an hour.
    context_columns = [name for name in REQUEST_COLUMNS if has_impressions and name in events.columns]
    requests = events.join(orders, on=Column.USER_ID, how="semi", maintain_order="left").select(
        Column.USER_ID, *context_columns
    )
    requests = requests.unique(Column.USER_ID, keep="first", maintain_order=True).sort(Column.USER_ID)
    # All lists are measured under one clustering, the challenger's.
    topics = challenger.policy.items.select(Column.ITEM_ID, "topic").drop_nulls()
    list_scores = score_lists(recommenders, store, baselines, requests, orders, history, topics)
    objective_scores = score_objectives(
        log, store, recommenders, objectives, orders, excluded_users, settings.max_users, seed
    )
    replay = replay_day(log, store, recommenders, excluded_users)
    champion = recommenders.get(CHAMPION)
    absent_champion = {} if champion else {CHAMPION: "There was no champion to compare it with."}
    return HoldoutPredictions(
        conversion=rows,
        objectives=objective_scores.tables,
        lists=list_scores.lists,
        exposure=list_scores.exposure,
        group_count=list_scores.group_count,
        replay=replay.pages,
        counts={"excluded_users": len(excluded_users)}
        | _count_ordered_items(store, orders)
        | _count_served_orders(orders),
        day=day,
        champion_day=champion.version.day if champion else None,
        rows="impressions" if has_impressions else "candidates",
        basis=describe_basis(challenger),
        simulated=store.global_snapshot.items.ids.str.starts_with(ITEM_PREFIX).all(),
        exposure_of=list_scores.exposure_of,
        absent=absent_champion | absent_calibration | objective_scores.absent | replay.absent,
        unsound=replay.errors,
        off_policy=replay.off_policy,
        samples=list_scores.samples,
    )


def describe_basis(challenger: Version) -> str:
    """Return how the rows that evaluate `challenger` are selected. AUCs are comparable only on an equal basis."""
    if challenger.impressions:
        return "impressions"
    retrievers = [component.name for component in challenger.plugins.components if component.kind == "retriever"]
    return f"candidates {challenger.settings.candidates}" + (f" + {', '.join(retrievers)}" if retrievers else "")


def _count_ordered_items(store: OfflineStore, orders: pl.DataFrame) -> dict[str, int]:
    """Return the number of distinct items in `orders`, and of those that have an order before the day of `store`."""
    snapshot, items = store.global_snapshot, orders[Column.ITEM_ID].unique()
    aggregates = snapshot.daily_aggregates
    sold_items = snapshot.items.decode(np.unique(aggregates.item[aggregates.get_measure("orders_item") > 0]))
    return {"ordered_items": len(items), "reordered_items": int(items.is_in(sold_items.implode()).sum())}


def _count_served_orders(orders: pl.DataFrame) -> dict[str, int]:
    """Return the number of `orders` that came from the server's lists, and of all, if there are any of the first."""
    served_count = orders[Column.VERSION].count() if Column.VERSION in orders.columns else 0
    return {"served_order_lines": served_count, "order_lines": len(orders)} if served_count else {}


def _retrieve_labeled_candidates(recommenders: RecommendersByRole, orders: pl.DataFrame) -> pl.DataFrame:
    """Return the union of all versions' candidates for the buyers in `orders`, labelled by whether each was ordered."""
    buyers = orders.select(Column.USER_ID, *(name for name in SLICE_COLUMNS if name in orders.columns))
    buyers = buyers.unique(Column.USER_ID, keep="first", maintain_order=True).sort(Column.USER_ID)
    retrieved = pl.concat(
        recommender.retrieve_candidates(buyers[Column.USER_ID]).with_columns(role=pl.lit(role))
        for role, recommender in recommenders.items()
    )
    flagged = retrieved.with_columns(**{f"{role}_own": pl.col("role") == role for role in recommenders})
    return (
        flagged.group_by(USER_ITEM_COLUMNS)
        .agg(pl.col("^.*_own$").any())
        .join(orders.select(*USER_ITEM_COLUMNS, Column.ORDERED).unique(), on=USER_ITEM_COLUMNS, how="left")
        .join(buyers, on=Column.USER_ID)
        .with_columns(pl.col(Column.ORDERED).fill_null(False))
        .sort(USER_ITEM_COLUMNS)
    )


def _predict_conversion(
    recommenders: RecommendersByRole, rows: pl.DataFrame, has_impressions: bool
) -> tuple[pl.DataFrame, dict[str, str]]:
    """Return the labels and predictions of `rows`, and the reason for each calibration metric that does not apply."""
    absent = {}
    requests = rows if has_impressions else rows.select(USER_ITEM_COLUMNS)
    columns = [
        rows[Column.ORDERED].alias("label"),
        _encode_sessions(rows).alias("session_index"),
        *(rows[name] for name in (*USER_ITEM_COLUMNS, *SLICE_COLUMNS) if name in rows.columns),
    ]
    for role, recommender in recommenders.items():
        probabilities = recommender.predict(requests)["conversion"]
        is_retrieved = pl.repeat(True, len(rows), eager=True) if has_impressions else rows[f"{role}_own"]
        columns += [probabilities.alias(role), is_retrieved.alias(f"{role}_own")]
        if recommender.version.impressions != has_impressions:
            row_kind = "impressions" if has_impressions else "candidates"
            absent[f"{METRIC_PREFIXES[role]}calibration"] = f"The {role}'s probabilities are not those of {row_kind}."
        elif has_impressions and recommender.version.models.summary.inputs.position:
            columns.append(recommender.predict(requests, logged_positions=True)["conversion"].alias(f"{role}_placed"))
        else:
            columns.append(probabilities.alias(f"{role}_placed"))
    return pl.DataFrame(columns), absent


def _encode_sessions(rows: pl.DataFrame) -> pl.Series:
    if Column.SESSION_ID not in rows.columns:
        return pl.zeros(len(rows), pl.UInt32, eager=True)
    return rows[Column.SESSION_ID].rank("dense").fill_null(0)


def _add_tenure(rows: pl.DataFrame, history: pl.DataFrame, day: date) -> pl.DataFrame:
    established_users = history.filter(pl.col(Column.DAY) < day - timedelta(NEW_USER_DAYS))[Column.USER_ID].unique()
    is_established = pl.col(Column.USER_ID).is_in(established_users.implode())
    return rows.with_columns(tenure=pl.when(is_established).then(pl.lit("established")).otherwise(pl.lit("new")))
