"""Off-policy evaluation of each version on the holdout day's randomly ranked pages."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.context_encoder import REQUEST_COLUMNS
from ...features.offline.store import OfflineStore
from ...ranking.recommender import Recommender
from .. import offpolicy
from ..metrics.predictions import CHALLENGER
from .sampling import drop_user_rows

# A row with this propensity has an importance weight of one million.
MIN_PROPENSITY = 1e-6
REPLAY_METRIC = "replay_conversion"


class ReplayResult(NamedTuple):
    """The replay of one day.

    Attributes:
        pages: Each random page's `user_id`, `reward` and importance weight by model role. None if there is no replay.
        off_policy: The challenger's estimates, by reward.
        absent: The reason why there is no replay, if there is none, by metric name.
        errors: The error that invalidates the replay, if there is one, by metric name.
    """

    pages: pl.DataFrame | None
    off_policy: dict[str, offpolicy.OffPolicyEstimates]
    absent: dict[str, str]
    errors: dict[str, str]


def replay_day(
    log: EventLog, store: OfflineStore, recommenders: Mapping[str, Recommender], excluded_users: pl.Series
) -> ReplayResult:
    """Replay `recommenders`, keyed by model role, on the random pages in `log` on the day of `store`.

    The pages of `excluded_users` are left out.
    """
    day, columns = from_day_number(store.global_snapshot.day), log.get_columns()
    events, errors = drop_user_rows(log.read(day, day), excluded_users), {}
    if Column.PROPENSITY in columns:
        random_events = events.filter(pl.col(Column.RANDOM).fill_null(True)) if Column.RANDOM in columns else events
        if invalid_count := (~random_events[Column.PROPENSITY].is_between(MIN_PROPENSITY, 1, closed="right")).sum():
            errors[REPLAY_METRIC] = _describe_invalid_propensities(int(invalid_count))
    if missing := offpolicy.describe_missing_replay_columns(columns):
        return ReplayResult(None, {}, {REPLAY_METRIC: f"There is no replay: {missing}."}, errors)
    pages = offpolicy.first_entries(events)
    if pages.is_empty():
        return ReplayResult(None, {}, {REPLAY_METRIC: f"There was no random traffic on {day}."}, errors)
    # Fees and delivery times describe the logged item, so they must not affect the recommender's choice.
    unknown_user_id = "\0" + pl.int_range(pl.len()).cast(pl.String)
    requests = pages.select(
        pl.col(Column.USER_ID).fill_null(unknown_user_id), *(name for name in REQUEST_COLUMNS if name in columns)
    )
    first_items = _recommend_first_items(store, recommenders, requests)
    weights = {
        role: offpolicy.compute_replay_weights(pages, items[Column.ITEM_ID]) for role, items in first_items.items()
    }
    off_policy = _estimate_off_policy(pages, first_items[CHALLENGER])
    if invalid_count := np.isnan(weights[CHALLENGER]).sum():
        errors[REPLAY_METRIC] = _describe_invalid_propensities(int(invalid_count))
    if reason := off_policy["conversion"].inconclusive:
        absent = {REPLAY_METRIC: f"The day's random traffic cannot support a replay: {reason}."}
        return ReplayResult(None, off_policy, absent, errors)
    weighted_pages = pages.select(
        user_id=pl.coalesce(Column.USER_ID, Column.SESSION_ID), reward="conversion", **weights
    )
    return ReplayResult(weighted_pages, off_policy, {}, errors)


def _recommend_first_items(
    store: OfflineStore, recommenders: Mapping[str, Recommender], requests: pl.DataFrame
) -> dict[str, pl.DataFrame]:
    """Return each request's first item. Sessions differ in context, and `recommend` takes one request per user."""
    numbered = requests.with_columns(request_index=pl.int_range(pl.len(), dtype=pl.Int32).over(Column.USER_ID))
    responses: dict[str, list[pl.DataFrame]] = {role: [] for role in recommenders}
    for users in store.iter_user_partitions(numbered[Column.USER_ID].unique().sort()):
        for batch in numbered.filter(pl.col(Column.USER_ID).is_in(users.implode())).partition_by("request_index"):
            for role, recommender in recommenders.items():
                responses[role].append(
                    recommender.recommend(batch, k=1, greedy=True).with_columns(request_index=batch["request_index"][0])
                )
    keys = numbered.select(Column.USER_ID, "request_index")
    return {
        role: keys.join(pl.concat(tables), on=keys.columns, how="left", maintain_order="left")
        for role, tables in responses.items()
    }


def _estimate_off_policy(pages: pl.DataFrame, first_items: pl.DataFrame) -> dict[str, offpolicy.OffPolicyEstimates]:
    expected = {"conversion": first_items["conversion"]}
    if "bookings" in pages.columns and "basket_value" in first_items.columns:
        expected["bookings"] = first_items["conversion"] * first_items["basket_value"]
    return {
        reward: offpolicy.replay(pages, first_items[Column.ITEM_ID], reward, prediction.fill_null(0).to_numpy())
        for reward, prediction in expected.items()
    }


def _describe_invalid_propensities(row_count: int) -> str:
    return (
        f"Rows whose propensity is missing, above 1 or at most {MIN_PROPENSITY:g}: {row_count:,}. "
        "The replay estimate is invalid. Correct the log, or set gate.replay to null."
    )
