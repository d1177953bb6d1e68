"""Detection of user ids that hold too many of the baskets to be one customer."""

from datetime import date, timedelta

import polars as pl

from .columns import Column
from .log import EventLog

MAX_BASKET_SHARE, MIN_BASKET_COUNT, WINDOW_DAYS = 0.05, 100, 28
BASKET_COLUMNS = (Column.USER_ID, Column.ORDER_ID, Column.TIMESTAMP, Column.ORDERED)


def get_basket_key() -> pl.Expr:
    """Return an expression that identifies a line's basket: its user and order id, or else its user and timestamp."""
    order_id = pl.col(Column.ORDER_ID)
    return pl.struct(Column.USER_ID, order_id, pl.when(order_id.is_null()).then(Column.TIMESTAMP))


def count_dominant_baskets(events: pl.LazyFrame) -> pl.DataFrame:
    """Return the `user_id`, `baskets` and `share` of each dominant user in `events`, which have BASKET_COLUMNS.

    A dominant user has over MAX_BASKET_SHARE of all baskets, and at least MIN_BASKET_COUNT. The largest is first.
    """
    baskets = pl.col("baskets")
    return (
        events.filter(Column.ORDERED)
        .group_by(Column.USER_ID)
        .agg(baskets=get_basket_key().n_unique())
        .with_columns(share=baskets / baskets.sum())
        .filter(pl.col(Column.USER_ID).is_not_null(), baskets >= MIN_BASKET_COUNT, pl.col("share") > MAX_BASKET_SHARE)
        .sort("baskets", Column.USER_ID, descending=[True, False])
        .collect()
    )


def find_dominant_users(log: EventLog, last_day: date) -> pl.DataFrame:
    """Return `count_dominant_baskets` for the WINDOW_DAYS days of `log` that end on `last_day`."""
    first_day = last_day - timedelta(WINDOW_DAYS - 1)
    return count_dominant_baskets(log.scan_interactions(first_day, last_day, BASKET_COLUMNS))


def describe_dominant_users(log: EventLog, last_day: date) -> list[str]:
    """Return a line for each dominant user of `log` up to `last_day`. It has the user id, so it must not be stored."""
    return [
        f"The user {user_id!r} has {share:.0%} of the last {WINDOW_DAYS} days' baskets ({basket_count:,}). "
        "If the id stands for guests, add it to events.anonymous_user_ids."
        for user_id, basket_count, share in find_dominant_users(log, last_day).rows()
    ]
