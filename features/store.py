"""The interface that ranking reads, for both the offline and the online store. It is independent of any version."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from ..events.columns import Column
from .aggregates import DailyAggregates, encode_aggregates
from .vocabulary import Vocabulary
from .windows import WINDOWS


@dataclass(frozen=True)
class GlobalSnapshot:
    """All data that is not per user, as of the start of `day` (day number since 1970).

    `items` and `sources` are sorted, so that ties break identically in both stores. `catalog` and `item_values` (the
    columns of the custom item tables) have at most one row per item.
    """

    day: int
    items: Vocabulary
    sources: Vocabulary
    daily_aggregates: DailyAggregates
    catalog: pl.DataFrame
    item_values: pl.DataFrame


def build_global_snapshot(
    day: int, aggregates: pl.DataFrame, catalog: pl.DataFrame, item_values: pl.DataFrame
) -> GlobalSnapshot:
    """Build the snapshot as of `day` (day number since 1970), with the tables `catalog` and `item_values`.

    `aggregates` are the global daily aggregates before `day`, in day order.
    """
    items = Vocabulary.from_values(
        pl.concat([aggregates[Column.ITEM_ID].unique(), catalog[Column.ITEM_ID], item_values[Column.ITEM_ID]])
    )
    sources = Vocabulary.from_values(aggregates[Column.SOURCE])
    arrays = encode_aggregates(aggregates, np.zeros(len(aggregates), np.int32), items, sources)
    return GlobalSnapshot(day, items, sources, arrays, catalog, item_values)


def build_retention_filter(day: int) -> pl.Expr:
    """Return a predicate for the aggregates that features of `day` (day number since 1970) and later days read.

    Beyond the longest window only rows with orders are read.
    """
    return (pl.col(Column.DAY).to_physical() >= day - max(WINDOWS)) | pl.any_horizontal(
        pl.col("^(orders_item|buyers)$") > 0
    )


@dataclass(frozen=True)
class UserHistories:
    """The requested users' daily aggregates before the snapshot's day, and their rows of the custom user tables.

    A user's index is their index in the request, and `values` has one row per user, in that order.
    """

    daily_aggregates: DailyAggregates
    values: pl.DataFrame


class Store(Protocol):
    """A feature store as of one day: a global snapshot, and per-user histories read on demand."""

    @property
    def global_snapshot(self) -> GlobalSnapshot: ...

    def read_histories(self, users: Sequence[str]) -> UserHistories:
        """Return the histories of the ids `users`. An unknown user has an empty history."""
        ...
