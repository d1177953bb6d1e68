"""Daily counts of each item's buyers, repeat buyers and churned buyers."""

from datetime import date, timedelta
from functools import partial

import polars as pl

from ...events.columns import Column
from ...workspace.executor import Executor
from ..aggregates import BUYER_MEASURES, NO_POSITION, NO_SOURCE
from ..retention import label_retention
from .user_reader import UserAggregateReader


def compute_buyer_counts(
    reader: UserAggregateReader, first_day: date, last_day: date, churn_days: int, executor: Executor
) -> pl.DataFrame:
    """Return the BUYER_MEASURES from `first_day` to `last_day` inclusive, as rows of the global aggregates.

    A buyer has churned after `churn_days` days without an order. The counts are additive over users, so `executor`
    computes them per user partition of `reader`.
    """
    partitions = [None] if reader.fits_in_memory else reader.partition_users(reader.user_row_counts[Column.USER_ID])
    tasks = (reader.scan_aggregates(users) for users in partitions)
    merged_counts = pl.DataFrame()
    for counts in executor.map(partial(_count_buyers, first_day, last_day, timedelta(churn_days)), tasks):
        merged_counts = pl.concat([merged_counts, counts]).group_by(Column.DAY, Column.ITEM_ID).sum()
    no_position = dict.fromkeys((Column.ROW, Column.SLOT), pl.lit(NO_POSITION, pl.Int16))
    return merged_counts.with_columns(pl.col(BUYER_MEASURES).cast(pl.Float32), source=pl.lit(NO_SOURCE), **no_position)


def _count_buyers(first_day: date, last_day: date, horizon: timedelta, aggregates: pl.LazyFrame) -> pl.DataFrame:
    day, pair = pl.col(Column.DAY), (Column.USER_ID, Column.ITEM_ID)
    orders = aggregates.filter(pl.col("orders_item") > 0).select(Column.DAY, *pair).collect()
    recent_orders = orders.filter(day + horizon >= first_day).unique()
    orders_in_range = recent_orders.filter(day >= first_day)
    first_orders = orders.join(orders_in_range, on=pair, how="semi").group_by(pair).agg(first=day.min())
    buyers = orders_in_range.join(first_orders, on=pair).select(
        Column.DAY, Column.ITEM_ID, buyers=True, repeaters=day > pl.col("first")
    )
    matured = (
        recent_orders.filter(day + horizon <= last_day)
        .join(label_retention(recent_orders, horizon), on=[Column.USER_ID, Column.DAY])
        .select(day + horizon, Column.ITEM_ID, matured=True, churned=~pl.col("retained"))
    )
    return (
        pl.concat([buyers, matured], how="diagonal")
        .group_by(Column.DAY, Column.ITEM_ID)
        .agg(pl.col(BUYER_MEASURES).sum())
    )
