"""The lists that each recommender would have served to the holdout day's buyers, compared with their orders."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...features.offline.store import OfflineStore
from ...ranking.recommender import Recommender
from ..metrics.ranking import LIST_LENGTH, USER_ITEM_COLUMNS, DistinctBuyerCounts, compute_list_metrics
from ..metrics.results import BASELINES, SampleItem, SampleLists
from .heuristic_baselines import HeuristicBaselines

SAMPLE_COUNT, SAMPLE_LENGTH = 3, 8

TablesByName = dict[str, pl.DataFrame]


class ListScores(NamedTuple):
    """The fields of `HoldoutPredictions` that describe the lists."""

    lists: TablesByName
    exposure: TablesByName
    group_count: int
    exposure_of: Literal["providers", "items"]
    samples: list[SampleLists]


def score_lists(
    recommenders: Mapping[str, Recommender],
    store: OfflineStore,
    baselines: HeuristicBaselines,
    requests: pl.DataFrame,
    orders: pl.DataFrame,
    history: pl.DataFrame,
    topics: pl.DataFrame,
) -> ListScores:
    """Return each ranker's list metrics by buyer, the exposure of each version's lists, and sample lists.

    Args:
        recommenders: The recommenders by model role.
        store: The offline store as of the holdout day.
        baselines: The popular and own-history baselines.
        requests: One row per buyer: `user_id` and the request context.
        orders: The buyers' orders on the holdout day.
        history: Their earlier orders, from `read_order_history`.
        topics: Each `item_id` with its `topic`.
    """
    if requests.is_empty():
        return ListScores({}, {}, 0, "items", [])
    snapshot, day = store.global_snapshot, from_day_number(store.global_snapshot.day)
    item_attributes = snapshot.catalog.select(
        Column.ITEM_ID, *{Column.PROVIDER_ID, Column.NAME} & set(snapshot.catalog.columns)
    )
    items = snapshot.items.ids.to_frame(Column.ITEM_ID).join(item_attributes, on=Column.ITEM_ID, how="left")
    groups = items.drop(Column.NAME, strict=False).join(topics, on=Column.ITEM_ID, how="left")
    # Evaluate the lists as served, including the sampled tail, so that a setting that degrades the tail is detected.
    served_lists = {role: recommender.recommend(requests, LIST_LENGTH) for role, recommender in recommenders.items()}
    policy_lists = {
        f"{role}_policy": recommender.recommend(requests, LIST_LENGTH, ranker="policy")
        for role, recommender in recommenders.items()
    }
    buyer_counts = DistinctBuyerCounts.from_histories(store.iter_orders(), groups)
    metrics = {
        name: compute_list_metrics(ranked, orders, history, groups, day, buyer_counts)
        for name, ranked in (served_lists | policy_lists).items()
    }
    baseline_lists = baselines.build_lists(requests[Column.USER_ID], LIST_LENGTH)
    for name in BASELINES:
        metrics[name] = compute_list_metrics(
            baseline_lists[name], orders, history.clear(), groups.select(Column.ITEM_ID), day
        )

    has_providers = Column.PROVIDER_ID in groups.columns and groups[Column.PROVIDER_ID].count() > 0
    item_groups = groups.select(
        Column.ITEM_ID, group=Column.PROVIDER_ID if has_providers else Column.ITEM_ID
    ).drop_nulls()
    exposure = {
        role: ranked.join(item_groups, on=Column.ITEM_ID).select(Column.USER_ID, "group").unique()
        for role, ranked in served_lists.items()
    }
    return ListScores(
        metrics,
        exposure,
        item_groups["group"].n_unique(),
        "providers" if has_providers else "items",
        _select_samples(served_lists, orders, history, items),
    )


def _select_samples(
    served_lists: TablesByName, orders: pl.DataFrame, history: pl.DataFrame, items: pl.DataFrame
) -> list[SampleLists]:
    """Return the lists of buyers with a short, a median and a long history, selected independently of accuracy."""
    past_pairs = history.select(USER_ITEM_COLUMNS).join(orders, on=Column.USER_ID, how="semi").unique()
    history_sizes = (
        orders.select(Column.USER_ID)
        .unique()
        .join(past_pairs.group_by(Column.USER_ID).len(), on=Column.USER_ID, how="left")
    )
    history_sizes = history_sizes.fill_null(0).sort("len", Column.USER_ID)
    title = pl.coalesce(name for name in (Column.NAME, Column.ITEM_ID) if name in items.columns)
    samples = []
    for index in sorted({len(history_sizes) * (2 * n + 1) // (2 * SAMPLE_COUNT) for n in range(SAMPLE_COUNT)}):
        user, history_size = history_sizes.row(index)
        is_user = pl.col(Column.USER_ID) == user
        is_ordered, is_in_history = (
            pl.col(Column.ITEM_ID).is_in(table.filter(is_user)[Column.ITEM_ID].implode())
            for table in (orders, past_pairs)
        )
        top_items = {
            role: table.filter(is_user)
            .head(SAMPLE_LENGTH)
            .join(items, on=Column.ITEM_ID, how="left", maintain_order="left")
            .select(item=title, ordered=is_ordered, known=is_in_history)
            for role, table in served_lists.items()
        }
        lists = {role: [SampleItem(**row) for row in top.iter_rows(named=True)] for role, top in top_items.items()}
        samples.append(SampleLists(past_items=history_size, lists=lists))
    return samples
