"""Accuracy, diversity, novelty and serendipity of ranked lists (Chen et al. 2021, section 5)."""

from collections.abc import Iterable
from datetime import date, timedelta
from typing import NamedTuple, Self

import polars as pl

from ...events.columns import Column

LIST_LENGTH = 50
SERENDIPITY_DAYS = 365
USER_ITEM_COLUMNS = (Column.USER_ID, Column.ITEM_ID)


class DistinctBuyerCounts(NamedTuple):
    """The number of distinct users with an order: in total, by item and by provider."""

    user_count: int
    items: pl.DataFrame
    providers: pl.DataFrame

    @classmethod
    def from_histories(cls, histories: Iterable[pl.DataFrame], groups: pl.DataFrame) -> Self:
        """Count the buyers in `histories`, order tables with disjoint users. `groups` maps items to providers."""
        provider = pl.col(Column.PROVIDER_ID) if Column.PROVIDER_ID in groups.columns else pl.lit(None, pl.String)
        item_counts: list[pl.DataFrame] = []
        provider_counts: list[pl.DataFrame] = []
        user_count = 0
        for history in histories:
            pairs = history.select(USER_ITEM_COLUMNS).unique()
            user_count += pairs[Column.USER_ID].n_unique()
            provider_pairs = pairs.join(groups.select(Column.ITEM_ID, group=provider), on=Column.ITEM_ID).unique(
                [Column.USER_ID, "group"]
            )
            item_counts = [
                pl.concat([*item_counts, pairs.group_by(Column.ITEM_ID).len()]).group_by(Column.ITEM_ID).sum()
            ]
            provider_counts = [
                pl.concat([*provider_counts, provider_pairs.group_by("group").len()]).group_by("group").sum()
            ]
        return cls(user_count, *item_counts, *provider_counts)


def compute_list_metrics(
    lists: pl.DataFrame,
    truth: pl.DataFrame,
    history: pl.DataFrame,
    groups: pl.DataFrame,
    day: date,
    buyer_counts: DistinctBuyerCounts | None = None,
) -> pl.DataFrame:
    """Return the metrics of the first 50 items of each list, with one row per user of `truth`, sorted by user.

    A user with no list scores 0 on accuracy and serendipity, and null on the other metrics. An item with no group is
    dissimilar to every other item, and is never serendipitous.

    Args:
        lists: `user_id`, `item_id` and `rank` (from 1).
        truth: The (user, item) pairs ordered from `day` on.
        history: The orders of all users, with their `day`. With `buyer_counts`, those of the users of `truth` suffice.
        groups: `item_id`, `topic` and optionally `provider_id`.
        day: The first holdout day.
        buyer_counts: The counts for novelty. The default is computed from `history`.
    """
    truth = truth.select(USER_ITEM_COLUMNS).unique()
    history = history.filter(pl.col(Column.DAY) < day, pl.col(Column.USER_ID).is_not_null())
    pairs, buyer_counts = (
        history.group_by(USER_ITEM_COLUMNS).agg(pl.col(Column.DAY).max()),
        buyer_counts or DistinctBuyerCounts.from_histories([history], groups),
    )
    ranked = mark_hits(lists, truth, LIST_LENGTH)
    metric_tables = [
        _compute_novelty(ranked, buyer_counts.items, Column.ITEM_ID, "novelty_item", buyer_counts.user_count)
    ]
    for name, column in {"topic": "topic", "provider": Column.PROVIDER_ID}.items():
        if column not in groups.columns:
            continue
        item_groups = groups.select(Column.ITEM_ID, group=column)
        grouped = ranked.join(item_groups, on=Column.ITEM_ID, how="left", maintain_order="left")
        last_orders = (
            pairs.join(item_groups, on=Column.ITEM_ID).group_by(Column.USER_ID, "group").agg(pl.col(Column.DAY).max())
        )
        metric_tables += [
            _compute_diversity(grouped, f"diversity_{name}"),
            _compute_serendipity(grouped, last_orders, day, f"serendipity_{name}"),
        ]
        if name == "provider":
            metric_tables.append(
                _compute_novelty(grouped, buyer_counts.providers, "group", "novelty_provider", buyer_counts.user_count)
            )

    user_metrics = compute_accuracy(ranked, truth, LIST_LENGTH).select(Column.USER_ID, map_at_50="map")
    for metric_table in metric_tables:
        user_metrics = user_metrics.join(metric_table, on=Column.USER_ID, how="left")
    return user_metrics.with_columns(pl.col("^serendipity_.*$").fill_null(0)).sort(Column.USER_ID)


def mark_hits(lists: pl.DataFrame, truth: pl.DataFrame, k: int) -> pl.DataFrame:
    """Return the rows of `lists` up to the rank `k`, sorted by user and rank, with the Boolean column `hit`.

    A hit is one of the distinct (user, item) pairs in `truth`. An item that a list repeats keeps only its best rank.
    """
    return (
        lists.select(*USER_ITEM_COLUMNS, Column.RANK)
        .filter(pl.col(Column.RANK) <= k)
        .sort(Column.USER_ID, Column.RANK)
        .unique(USER_ITEM_COLUMNS, keep="first", maintain_order=True)
        .join(truth.with_columns(hit=True), on=USER_ITEM_COLUMNS, how="left", maintain_order="left")
        .with_columns(pl.col("hit").fill_null(False))
    )


def compute_accuracy(ranked: pl.DataFrame, truth: pl.DataFrame, k: int) -> pl.DataFrame:
    """Return each user of `truth` with their terms of `map`, `recall` and `hit_rate` at `k`, in no particular order.

    `ranked` is the result of `mark_hits` for the same `truth` and `k`. Average precision is the sum of the precisions
    at the hits, divided by the smaller of `k` and the user's number of items in `truth`.
    """
    hit, order_count, hit_count = pl.col("hit"), pl.col("len"), pl.col("hit_count").fill_null(0)
    sums = ranked.group_by(Column.USER_ID).agg(
        precision_sum=(hit.cum_sum() / pl.col(Column.RANK) * hit).sum(), hit_count=hit.sum()
    )
    return (
        truth.group_by(Column.USER_ID)
        .len()
        .join(sums, on=Column.USER_ID, how="left")
        .select(
            Column.USER_ID,
            map=pl.col("precision_sum").fill_null(0) / order_count.clip(upper_bound=k),
            recall=hit_count / order_count,
            hit_rate=(hit_count > 0).cast(pl.Float64),
        )
    )


def _compute_diversity(ranked: pl.DataFrame, name: str) -> pl.DataFrame:
    """Return equation 7: the fraction of a list's item pairs whose groups differ."""
    group_size, list_length = pl.col("len").cast(pl.Float64), pl.col("len").sum().cast(pl.Float64)
    same_group_pairs = (group_size * (group_size - 1)).filter(pl.col("group").is_not_null()).sum()
    counts = ranked.group_by(Column.USER_ID, "group").len()
    return counts.group_by(Column.USER_ID).agg(
        (1 - same_group_pairs / (list_length * (list_length - 1))).fill_nan(None).alias(name)
    )


def _compute_novelty(
    ranked: pl.DataFrame, buyer_counts: pl.DataFrame, key: str, name: str, user_count: int
) -> pl.DataFrame:
    """Return equation 8, smoothed and averaged over the list."""
    return (
        ranked.drop_nulls(key)
        .join(buyer_counts, on=key, how="left", maintain_order="left")
        .group_by(Column.USER_ID)
        .agg(((user_count + 1) / (pl.col("len").fill_null(0) + 1)).log().mean().alias(name))
    )


def _compute_serendipity(ranked: pl.DataFrame, last_orders: pl.DataFrame, day: date, name: str) -> pl.DataFrame:
    """Return equations 10 and 11: the fraction of a list that was ordered and is in a group new to the user."""
    recent_orders = last_orders.filter(pl.col(Column.DAY) >= day - timedelta(SERENDIPITY_DAYS))
    return (
        ranked.join(recent_orders, on=[Column.USER_ID, "group"], how="left", maintain_order="left")
        .group_by(Column.USER_ID)
        .agg((pl.col("hit") & pl.col("group").is_not_null() & pl.col(Column.DAY).is_null()).mean().alias(name))
    )
