"""Summary statistics of one day, which are the baseline for the checks on later days."""

import polars as pl
from pydantic import BaseModel

from ..canonical_columns import EXTRA_PREFIX
from ..columns import Column
from ..schema import compute_digest

VALID_RANGES = {
    Column.VALUE: (0, 1e12),
    Column.ROW: (0, None),
    Column.SLOT: (0, None),
    Column.PROPENSITY: (0, 1),
    Column.CANDIDATES: (0, None),
    Column.LATITUDE: (-90, 90),
    Column.LONGITUDE: (-180, 180),
    Column.DELIVERY_MINUTES: (0, None),
}


class DayStatistics(BaseModel):
    """Summary statistics of one day's partition."""

    recipe: str = ""  # cache key: a hash of all inputs of the partition
    digest: str | None = None  # hash of the partition file; None if it has no rows
    rows: int = 0
    orders: int = 0  # order lines
    known_orders: int = 0  # order lines with a user_id
    valued_orders: int = 0
    median_value: float | None = None
    duplicates: float = 0
    reused_ids: float = 0
    top_item: str = ""  # a hash of the id of the item with the most order lines
    top_item_orders: int = 0
    out_of_range: dict[str, int] = {}  # counts of values outside VALID_RANGES by column
    filled: dict[str, int] = {}  # non-null counts by column
    numbers: dict[str, int] = {}  # counts of numeric values by extra column
    # Non-null counts in the source files alone. The checks use these, since the server does not always run.
    exported: dict[str, int] = {}
    left_out: dict[str, int] = {}  # counts of dropped rows by reason


def is_near_duplicate(columns: list[str]) -> pl.Expr:
    """Return an expression that is true for a row with the user, item, timestamp and placement of an earlier row.

    `columns` are the columns of the table, from which exact duplicates have already been dropped.
    """
    key_columns = [
        Column.USER_ID,
        Column.ITEM_ID,
        Column.TIMESTAMP,
        Column.SHOWN,
        Column.ORDERED,
        Column.ORDER_ID,
        Column.SESSION_ID,
        Column.ROW,
        Column.SLOT,
    ]
    return (
        ~pl.struct(name for name in key_columns if name in columns).hash().is_first_distinct()
        & pl.col(Column.USER_ID).is_not_null()
    )


def count_non_null(rows: pl.DataFrame) -> dict[str, int]:
    """Return the non-zero counts of non-null values in `rows` by column. For `shown`, count the true values."""
    counts = {column.name: int(column.sum()) if column.name == Column.SHOWN else column.count() for column in rows}
    return {name: count for name, count in counts.items() if count}


def find_top_item(rows: pl.DataFrame) -> tuple[str, int]:
    """Return the id of the item with the most order lines in `rows` and their count, or ("", 0) with no orders."""
    counts = rows.lazy().filter(Column.ORDERED).group_by(Column.ITEM_ID).len()
    top = counts.top_k(1, by=["len", Column.ITEM_ID]).collect()
    return top.row(0) if top.height else ("", 0)


def count_out_of_range(rows: pl.DataFrame) -> dict[str, int]:
    """Return the non-zero counts of the values in `rows` that are outside VALID_RANGES, by column."""
    counts = {
        str(name): int((rows[name] != rows[name].clip(low, high)).sum())
        for name, (low, high) in VALID_RANGES.items()
        if name in rows.columns
    }
    return {name: count for name, count in counts.items() if count}


def compute_day_statistics(interactions: pl.DataFrame) -> DayStatistics:
    """Return the statistics of one day's `interactions`."""
    value = pl.col(Column.VALUE) if Column.VALUE in interactions.columns else pl.lit(None, pl.Float64)
    ordered = pl.col(Column.ORDERED)
    aggregates = interactions.with_columns(value=value).select(
        orders=ordered.sum(),
        known_orders=(ordered & pl.col(Column.USER_ID).is_not_null()).sum(),
        valued_orders=pl.col(Column.VALUE).count(),
        median_value=pl.col(Column.VALUE).median(),
        duplicates=is_near_duplicate(interactions.columns).mean(),
    )
    extra_columns = [column for column in interactions if column.name.startswith(EXTRA_PREFIX)]
    numeric_counts = {column.name: count_numeric_values(column) for column in extra_columns}
    top_item, top_item_orders = find_top_item(interactions)
    return DayStatistics(
        rows=interactions.height,
        filled=count_non_null(interactions),
        numbers=numeric_counts,
        top_item=compute_digest(top_item) if top_item_orders else "",
        top_item_orders=top_item_orders,
        out_of_range=count_out_of_range(interactions),
        **aggregates.row(0, named=True),
    )


def count_numeric_values(values: pl.Series) -> int:
    """Count the strings in `values` that are finite numbers. Identifiers such as 007 do not count."""
    return int((values.cast(pl.Float64, strict=False).is_finite() & ~values.str.contains(r"^\d{16,}$|^0\d")).sum())


def is_numeric_column(numeric_count: int, non_null_count: int) -> bool:
    """Return whether `numeric_count` is at least 95% of `non_null_count`, which tolerates a few non-numeric values."""
    return numeric_count >= 0.95 * non_null_count
