"""Aggregate the log by user and day, and from that compute each metric's numerator and denominator terms."""

from datetime import date, timedelta
from typing import NamedTuple

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...features.aggregates import BASKET_KEY, sum_basket_value
from ...features.retention import label_retention

USER_DAY_COLUMNS = (Column.USER_ID, Column.DAY)
OPTIONAL_COLUMN_TYPES = {
    Column.SESSION_ID: pl.String,
    Column.VALUE: pl.Float64,
    Column.FULFILLED: pl.Boolean,
    Column.ARM: pl.String,
}
# Each metric's numerator and denominator. `users` is 1 for each user, once.
EXPERIMENT_METRICS = {
    "conversion": ("orders", "sessions"),
    "basket_value": ("money", "priced"),
    "bookings_per_user": ("money", "users"),
    "retention": ("retained", "closed"),
    "orders_per_user": ("orders", "users"),
    "unfulfilled_orders": ("unfulfilled", "known"),
    "providers_shown": ("providers", "users"),
    "days_active": ("active", "users"),
}


class UserActivity(NamedTuple):
    """Tables keyed by `user_id` and `day`."""

    days: pl.DataFrame
    providers: pl.DataFrame  # Each `provider_id` that was shown.
    items: pl.DataFrame  # Each `item_id` that was ordered.
    arms: pl.DataFrame  # Each `arm` that the server logged.


def aggregate_activity(interactions: pl.DataFrame, catalog: pl.DataFrame) -> UserActivity:
    """Aggregate `interactions` by user and day. An item with no provider in `catalog` counts as its own provider."""
    missing_columns = {
        name: pl.lit(None, dtype) for name, dtype in OPTIONAL_COLUMN_TYPES.items() if name not in interactions.columns
    }
    rows = interactions.with_columns(**missing_columns).drop_nulls(Column.USER_ID)
    shown, ordered = rows.filter(Column.SHOWN), rows.filter(Column.ORDERED)
    session = pl.coalesce(Column.SESSION_ID, pl.col(Column.TIMESTAMP).dt.epoch().cast(pl.String))
    baskets = ordered.group_by(BASKET_KEY).agg(
        money=sum_basket_value(),
        priced=sum_basket_value().is_not_null(),
        unfulfilled=~pl.col(Column.FULFILLED).all(),
        known=pl.col(Column.FULFILLED).count() > 0,
    )
    days = (
        rows.select(USER_DAY_COLUMNS)
        .unique()
        .join(shown.group_by(USER_DAY_COLUMNS).agg(sessions=session.n_unique()), on=USER_DAY_COLUMNS, how="left")
        .join(
            baskets.group_by(USER_DAY_COLUMNS).agg(pl.exclude(Column.ORDER_ID).sum(), orders=pl.len()),
            on=USER_DAY_COLUMNS,
            how="left",
        )
        .with_columns(pl.exclude(USER_DAY_COLUMNS).cast(pl.Float64).fill_null(0), active=1.0)
    )
    provider = pl.col(Column.ITEM_ID)
    if Column.PROVIDER_ID in catalog.columns:
        items_with_provider = catalog.drop_nulls(Column.PROVIDER_ID)
        provider = provider.replace(items_with_provider[Column.ITEM_ID], items_with_provider[Column.PROVIDER_ID])
    return UserActivity(
        days,
        shown.select(*USER_DAY_COLUMNS, provider_id=provider).unique(),
        ordered.select(*USER_DAY_COLUMNS, Column.ITEM_ID),
        rows.select(*USER_DAY_COLUMNS, Column.ARM).drop_nulls().unique(),
    )


def read_activity(log: EventLog, first_day: date, last_day: date) -> UserActivity:
    """Return the activity in `log` from `first_day` to `last_day`, inclusive.

    It is aggregated one day at a time, since the impressions of a whole experiment may not fit in memory.
    """
    requested_columns = (
        *USER_DAY_COLUMNS,
        Column.TIMESTAMP,
        Column.ITEM_ID,
        Column.SHOWN,
        Column.ORDERED,
        Column.ORDER_ID,
        *OPTIONAL_COLUMN_TYPES,
    )
    columns, catalog = (
        [name for name in requested_columns if name in log.get_columns()],
        log.read_catalog(last_day + timedelta(1)),
    )
    days = [day for day in log.get_days() if first_day <= day <= last_day] or [first_day]
    daily_activity = [aggregate_activity(log.read(day, min(day, last_day), columns), catalog) for day in days]
    return UserActivity(*(pl.concat(tables) for tables in zip(*daily_activity, strict=True)))


def compute_metric_terms(
    activity: UserActivity,
    users: pl.DataFrame,
    first_day: date,
    last_day: date,
    label_cutoff: date,
    retention_days: int,
) -> dict[str, pl.DataFrame]:
    """Return each metric's terms from `first_day` to `last_day`, in the format of `sequential.compare_arms`.

    `users` (`user_id`, `entered`) selects the rows of `activity`. A retention label has a horizon of `retention_days`,
    and counts if that ends by the date `label_cutoff`. A term's `look` is the index, from 0, of the day on which it was
    observed. Metrics whose columns the log lacks are omitted.
    """
    day, horizon = pl.col(Column.DAY), timedelta(retention_days)
    users = users.select(Column.USER_ID, "entered").with_row_index("user")

    def filter_to_period(table: pl.DataFrame) -> pl.DataFrame:
        return table.join(users, on=Column.USER_ID).filter(
            day.is_between(first_day, last_day), day >= pl.col("entered")
        )

    order_days = label_retention(activity.days.filter(pl.col("orders") > 0), horizon)
    tables = [
        filter_to_period(activity.days),
        filter_to_period(order_days).with_columns(day + horizon, closed=1.0).filter(day <= label_cutoff),
        filter_to_period(activity.providers)
        .group_by("user", Column.PROVIDER_ID)
        .agg(day.min())
        .with_columns(providers=1.0),
        users.with_columns(day=pl.max_horizontal("entered", first_day), users=1.0),
    ]
    table = pl.concat(tables, how="diagonal").with_columns(look=(day - first_day).dt.total_days())
    terms = {}
    for name, (numerator, denominator) in EXPERIMENT_METRICS.items():
        values = table.select("user", "look", numerator=pl.col(numerator).cast(pl.Float64), denominator=denominator)
        values = values.filter(pl.any_horizontal(pl.col("numerator", "denominator") != 0)).fill_null(0)
        if values["denominator" if denominator != "users" else "numerator"].sum():
            terms[name] = values
    return terms
