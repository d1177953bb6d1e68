"""Daily aggregates, from which every count and window feature is derived."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from .orders import Orders
from .vocabulary import Vocabulary

BASKET_KEY = (Column.DAY, Column.USER_ID, Column.ORDER_ID)
# An order counts once for a key, however many of its lines match that key. So there is one count, and one sum of
# whole-basket values, for each grouping of an order's lines.
ORDER_GROUPINGS = {
    "": (),
    "_item": (Column.ITEM_ID,),
    "_source": (Column.SOURCE,),
    "_item_source": (Column.ITEM_ID, Column.SOURCE),
}
MEASURES = (
    "impressions",
    "views",
    "value",
    *(f"{m}{suffix}" for m in ("orders", "basket") for suffix in ORDER_GROUPINGS),
)
# buyers: identified users who ordered the item that day. repeaters: buyers who had ordered it before. matured: the
# item's buyers one churn horizon earlier. churned: matured buyers who have ordered nothing since.
BUYER_MEASURES = ("buyers", "repeaters", "matured", "churned")
GLOBAL_MEASURES = (*MEASURES, *BUYER_MEASURES)
PLACEMENT_KEY = (Column.ITEM_ID, Column.SOURCE, Column.ROW, Column.SLOT)
AGGREGATE_KEY_SCHEMA = {Column.DAY: pl.Date, Column.USER_ID: pl.String} | dict(
    zip(PLACEMENT_KEY, (pl.String, pl.String, pl.Int16, pl.Int16), strict=True)
)
NO_SOURCE = ""
NO_POSITION = -1


@dataclass(frozen=True)
class DailyAggregates:
    """Daily aggregates with ids encoded as indices, sorted by user, day, item, source, row and slot.

    Global aggregates have the single user index 0 and the columns GLOBAL_MEASURES; per-user ones have MEASURES.
    """

    user: NDArray[np.int32]
    day: NDArray[np.int32]
    item: NDArray[np.int32]
    source: NDArray[np.int32]
    row: NDArray[np.int16]
    slot: NDArray[np.int16]
    measures: NDArray[np.float32]

    def get_measure(self, name: str) -> NDArray[np.float32]:
        """Return a view of the measure column `name`."""
        return self.measures[:, GLOBAL_MEASURES.index(name)]

    def take(self, index: NDArray[np.integer] | NDArray[np.bool_] | slice) -> Self:
        """Return the rows selected by `index`: row indices, a boolean mask or a slice."""
        if isinstance(index, np.ndarray) and index.dtype == bool:
            index = np.flatnonzero(index)
        return type(self)(
            *(
                column[index] if isinstance(index, slice) else column.take(index, axis=0)
                for column in vars(self).values()
            )
        )

    def has_positions(self) -> bool:
        """Return whether any aggregate has a page row or slot."""
        return bool(max(self.row.max(initial=NO_POSITION), self.slot.max(initial=NO_POSITION)) > NO_POSITION)

    def copy_with_capacity(self, row_count: int) -> Self:
        """Return a copy with `row_count` rows, of which the added ones are uninitialised."""
        columns = [np.empty((row_count, *column.shape[1:]), column.dtype) for column in vars(self).values()]
        for column, values in zip(columns, vars(self).values(), strict=True):
            column[: len(values)] = values
        return type(self)(*columns)

    def extract_orders(self, user_count: int) -> Orders:
        """Return the order histories of the user indices below `user_count`."""
        ordered_rows = np.flatnonzero(self.get_measure("orders_item"))
        user, day, item = self.user[ordered_rows], self.day[ordered_rows], self.item[ordered_rows]
        is_first = np.ones(len(ordered_rows), bool)
        is_first[1:] = (user[1:] != user[:-1]) | (day[1:] != day[:-1]) | (item[1:] != item[:-1])
        return Orders(np.searchsorted(user[is_first], np.arange(user_count + 1)), day[is_first], item[is_first])


def encode_aggregates(
    table: pl.DataFrame, user: NDArray[np.int32], items: Vocabulary, sources: Vocabulary
) -> DailyAggregates:
    """Convert a `table` of daily aggregates to arrays, in the table's order.

    `user` is each row's user index. `items` and `sources` are the vocabularies.
    """
    measures: Sequence[str] = GLOBAL_MEASURES if BUYER_MEASURES[0] in table.columns else MEASURES
    return DailyAggregates(
        user,
        table[Column.DAY].to_physical().to_numpy(),
        items.encode(table[Column.ITEM_ID]),
        sources.encode(table[Column.SOURCE]),
        table[Column.ROW].to_numpy(),
        table[Column.SLOT].to_numpy(),
        table.select(measures).to_numpy(order="c"),
    )


def sum_basket_value() -> pl.Expr:
    """Return an aggregation of one basket's lines: the sum of their ordered values, or null if none has a value."""
    value = pl.when(Column.ORDERED).then(Column.VALUE)
    return pl.when(value.count() > 0).then(value.sum())


def compute_daily_aggregates(events: pl.DataFrame) -> pl.DataFrame:
    """Sum `events` by day, user, item, source, row and slot. Events with no user are kept, under a null user."""
    defaults = {Column.SOURCE: pl.lit(None, pl.String), Column.ROW: None, Column.SLOT: None, Column.VALUE: None}
    ordered = pl.col(Column.ORDERED)
    value = pl.when(ordered).then(pl.col(Column.VALUE).cast(pl.Float64)).fill_null(0)
    events = events.with_columns(**{name: default for name, default in defaults.items() if name not in events.columns})
    events = events.with_columns(
        pl.col(Column.SOURCE).fill_null(NO_SOURCE),
        pl.col(Column.ROW, Column.SLOT).cast(pl.Int16).fill_null(NO_POSITION),
        impressions=Column.SHOWN,
        views=Column.VIEWED,
        value=value,
    )
    # Grouping and sorting by enums takes less than half the time of strings.
    id_columns = (Column.USER_ID, Column.ITEM_ID, Column.SOURCE)
    events = events.cast({name: pl.Enum(events[name].drop_nulls().unique().sort()) for name in id_columns})
    first_line_flags = {
        suffix: pl.struct(*BASKET_KEY, *grouping_columns).is_first_distinct()
        for suffix, grouping_columns in ORDER_GROUPINGS.items()
    }
    order_lines = (
        events.filter(ordered)
        .sort(PLACEMENT_KEY)
        .with_columns(**{f"orders{suffix}": is_first for suffix, is_first in first_line_flags.items()})
        .with_columns(basket=sum_basket_value().over(BASKET_KEY))
        .with_columns(**{f"basket{s}": pl.col(f"orders{s}") * pl.col("basket") for s in ORDER_GROUPINGS})
    )
    keys = (Column.DAY, Column.USER_ID, *PLACEMENT_KEY)
    return (
        pl.concat([order_lines, events.filter(~ordered)], how="diagonal")
        .group_by(keys)
        .agg(pl.col(MEASURES).sum().cast(pl.Float32))
        .sort(keys)
        .cast(dict.fromkeys(id_columns, pl.String))
    )
