"""The definition of retention, which labels, churn features and experiment metrics share."""

from datetime import timedelta

import polars as pl

from ..events.columns import Column


def label_retention(orders: pl.DataFrame, horizon: timedelta) -> pl.DataFrame:
    """Return each distinct `user_id` and `day` of `orders`, sorted by day, with the Boolean column `retained`.

    A user is retained if `orders` has an order of theirs on a later day, at most `horizon` later. The caller must
    discard the days whose horizon ends after the period that `orders` covers.
    """
    day = pl.col(Column.DAY)
    order_days = orders.select(Column.USER_ID, Column.DAY).unique().sort(Column.DAY)
    return order_days.with_columns(retained=(day.shift(-1).over(Column.USER_ID) <= day + horizon).fill_null(False))
