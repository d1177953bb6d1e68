"""Removal of order lines and baskets that are too large to be real, judged against the rest of their day."""

import polars as pl

from ..columns import Column
from ..dominant_users import get_basket_key

# Wholesale orders in public retail data reach 11,000 times the day's median line. A barcode is millions of times it.
MAX_VALUE_RATIO = 25_000
# The same data's baskets reach 10 times the day's 90th percentile of lines.
MAX_BASKET_RATIO, MIN_OUTLIER_BASKET_LINES = 25, 200
OUTLIER_VALUE_REASON = f"a value over {MAX_VALUE_RATIO:,} times the day's median"
OUTLIER_BASKET_REASON = f"a basket over {MAX_BASKET_RATIO} times the size of the day's large ones"


def drop_outlier_orders(events: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return one day's `events` without outlier order lines and baskets, and the dropped row counts by reason."""
    plausible_values = _drop_outlier_values(events)
    plausible_baskets = _drop_outlier_baskets(plausible_values)
    return plausible_baskets, {
        OUTLIER_VALUE_REASON: events.height - plausible_values.height,
        OUTLIER_BASKET_REASON: plausible_values.height - plausible_baskets.height,
    }


def _drop_outlier_values(events: pl.DataFrame) -> pl.DataFrame:
    if Column.VALUE not in events.columns:
        return events
    value, ordered = pl.col(Column.VALUE), pl.col(Column.ORDERED)
    median = value.filter(ordered & (value > 0)).quantile(0.5, "lower")
    return events.remove(ordered & (value > MAX_VALUE_RATIO * median))


def _drop_outlier_baskets(events: pl.DataFrame) -> pl.DataFrame:
    # Without a user or an order id, the lines of different guests cannot be told apart.
    has_basket = pl.col(Column.ORDERED) & pl.any_horizontal(pl.col(Column.USER_ID, Column.ORDER_ID).is_not_null())
    sizes = events.filter(has_basket).group_by(basket=get_basket_key().hash()).len()
    size = pl.col("len")
    is_outlier = (size >= MIN_OUTLIER_BASKET_LINES) & (size > MAX_BASKET_RATIO * size.quantile(0.9, "lower"))
    outliers = sizes.filter(is_outlier)["basket"]
    return (
        events if outliers.is_empty() else events.remove(has_basket & get_basket_key().hash().is_in(outliers.implode()))
    )
