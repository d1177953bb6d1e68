"""The popular and own-history baselines. They are not trained, so they are a fixed reference for every champion."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ...events.columns import Column
from ...features.decay import compute_decay_weights
from ...features.store import Store
from ...ranking.query import iter_batches
from ..metrics.ranking import USER_ITEM_COLUMNS

POPULAR_DAYS = 28
HALF_LIFE_DAYS = 90
# Popularity, scaled to at most 1, only breaks ties in the own-history score.
TIE_BREAK_WEIGHT = 1e-3


def read_order_history(store: Store, users: pl.Series) -> pl.DataFrame:
    """Return a row for each of `users`, day and item ordered before the day of `store`."""
    return pl.concat(_read_batch_orders(store, batch) for batch in iter_batches(users))


def _read_batch_orders(store: Store, users: pl.Series) -> pl.DataFrame:
    orders = store.read_histories(users.to_list()).daily_aggregates.extract_orders(len(users))
    return pl.DataFrame(
        {
            Column.USER_ID: users.gather(orders.user),
            Column.ITEM_ID: store.global_snapshot.items.decode(orders.item),
            Column.DAY: pl.Series(orders.day).cast(pl.Date),
        }
    )


@dataclass(frozen=True)
class HeuristicBaselines:
    """Each item's recent order count, scaled to at most 1, and each (user, item) pair's time-decayed order count."""

    popularity: pl.DataFrame
    decayed_counts: pl.DataFrame

    @classmethod
    def from_store(cls, store: Store, history: pl.DataFrame) -> Self:
        """Compute the baselines as of the day of `store`. `history` is the result of `read_order_history`."""
        snapshot, aggregates = store.global_snapshot, store.global_snapshot.daily_aggregates
        is_recent = aggregates.day >= snapshot.day - POPULAR_DAYS
        order_counts = np.bincount(
            aggregates.item[is_recent], aggregates.get_measure("orders_item")[is_recent], len(snapshot.items)
        )
        popularity = pl.DataFrame(
            {Column.ITEM_ID: snapshot.items.ids, "popular": order_counts / max(order_counts.max(initial=0), 1)}
        )
        weights = compute_decay_weights(snapshot.day - history[Column.DAY].to_physical().to_numpy(), HALF_LIFE_DAYS)
        history = history.with_columns(decayed_count=weights)
        return cls(popularity, history.group_by(USER_ITEM_COLUMNS).agg(pl.col("decayed_count").sum().round(9)))

    def score_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `rows` (`user_id`, `item_id`) in the same order, with the columns `popular` and `own_history`."""
        return (
            rows.join(self.popularity, on=Column.ITEM_ID, how="left", maintain_order="left")
            .join(self.decayed_counts, on=USER_ITEM_COLUMNS, how="left", maintain_order="left")
            .with_columns(pl.col("popular", "decayed_count").fill_null(0))
            .with_columns(own_history=pl.col("decayed_count") + TIE_BREAK_WEIGHT * pl.col("popular"))
            .drop("decayed_count")
        )

    def build_lists(self, users: pl.Series, k: int) -> dict[str, pl.DataFrame]:
        """Return the top `k` items for each of `users`, with their `rank` from 1, by baseline name."""
        top_items = (
            self.popularity.sort("popular", Column.ITEM_ID, descending=[True, False]).head(k).select(Column.ITEM_ID)
        )
        popular_pairs = users.to_frame(Column.USER_ID).join(top_items, how="cross")
        history_pairs = self.decayed_counts.select(USER_ITEM_COLUMNS).join(
            users.to_frame(Column.USER_ID), on=Column.USER_ID, how="semi"
        )
        rows = self.score_rows(pl.concat([popular_pairs, history_pairs]).unique())
        return {
            name: rows.sort(Column.USER_ID, name, Column.ITEM_ID, descending=[False, True, False])
            .select(*USER_ITEM_COLUMNS, rank=pl.int_range(1, pl.len() + 1).over(Column.USER_ID))
            .filter(pl.col(Column.RANK) <= k)
            for name in ("popular", "own_history")
        }
