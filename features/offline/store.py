"""The offline store: daily aggregates in Parquet files, with point-in-time reads as of any day."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Self

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number, to_day_number
from ...events.log import EventLog
from ...workspace.file_tree import FileTree
from ..position_bias import sum_over_positions
from ..store import UserHistories, build_global_snapshot
from ..vocabulary import Vocabulary
from .files import read_manifest, scan_daily_aggregates
from .user_cache import UserCache
from .user_reader import UserAggregateReader


class OfflineStore:
    """Reads the aggregates in `files` for the days before `day`, and the dimension tables of `log` as of `day`.

    `files` is the directory that `update_daily_aggregates` wrote, or its content in memory.

    A large log does not fit in memory, and every cache miss scans its files. A caller that will read many users in
    sequence should call `prefetch_users` or `iter_user_partitions`.
    """

    def __init__(self, log: EventLog, files: FileTree, day: date) -> None:
        self.log, self.files = log, files
        user_days, global_days = (
            [d for d in read_manifest(files)[level] if d < day.isoformat()] for level in ("users", "market")
        )
        aggregates = scan_daily_aggregates(files, "market", global_days).collect()
        self.global_snapshot = build_global_snapshot(
            to_day_number(day), aggregates, log.read_catalog(day), log.read_custom_features(Column.ITEM_ID, day)
        )
        self._reader, self._user_values = (
            UserAggregateReader(files, user_days),
            log.read_custom_features(Column.USER_ID, day),
        )
        self._user_cache = UserCache(self._reader, self.global_snapshot)

    @property
    def users(self) -> pl.Series:
        """The sorted ids of the users with an event before the store's day."""
        return self._reader.user_row_counts.filter(pl.col("first") < from_day_number(self.global_snapshot.day))[
            Column.USER_ID
        ]

    def prefetch_users(self, users: pl.Series) -> None:
        """Cache the aggregates of the ids `users` in one scan, for this store and all its views."""
        self._user_cache.prefetch_users(users)

    def iter_user_partitions(self, users: pl.Series) -> Iterator[pl.Series]:
        """Yield the sorted ids `users` in partitions, prefetching each. A log that fits in memory gives one."""
        for partition in self._reader.partition_users(users):
            self.prefetch_users(partition)
            yield partition

    def iter_orders(self) -> Iterator[pl.DataFrame]:
        """Yield the distinct ordered (user_id, item_id, day) rows, in one table per user partition."""
        for partition in self._reader.partition_users(self.users):
            ordered = self._reader.scan_aggregates(partition).filter(
                pl.col("orders_item") > 0, pl.col(Column.DAY) < from_day_number(self.global_snapshot.day)
            )
            yield ordered.select(Column.USER_ID, Column.ITEM_ID, Column.DAY).unique().collect()

    def get_view_as_of(self, day: date) -> Self:
        """Return a view of the store as of `day`, which must not be after the store's. Indices are unchanged."""
        view, view_day = copy.copy(self), to_day_number(day)
        if view_day > self.global_snapshot.day:
            raise ValueError(
                f"day={day} is after the offline store's as-of date, {from_day_number(self.global_snapshot.day)}."
            )
        view.global_snapshot = replace(
            self.global_snapshot,
            day=view_day,
            daily_aggregates=self.global_snapshot.daily_aggregates.take(
                slice(np.searchsorted(self.global_snapshot.daily_aggregates.day, view_day))
            ),
            catalog=_align_schema(self.global_snapshot.catalog, self.log.read_catalog(day)),
            item_values=_align_schema(
                self.global_snapshot.item_values, self.log.read_custom_features(Column.ITEM_ID, day)
            ),
        )
        view._user_values = _align_schema(self._user_values, self.log.read_custom_features(Column.USER_ID, day))
        return view

    def apply_position_weights(self, position_weights: np.ndarray | None) -> Self:
        """Return a view whose global aggregates are summed over positions once, rather than for each day's features.

        `position_weights`, if not None, adds the normalised measures.
        """
        view = copy.copy(self)
        view.global_snapshot = replace(
            self.global_snapshot,
            daily_aggregates=sum_over_positions(self.global_snapshot.daily_aggregates, position_weights),
        )
        return view

    def read_histories(self, users: Sequence[str]) -> UserHistories:
        """Return the aggregates and custom table values of the ids `users`, as of the store's day."""
        requested_ids = pl.Series(Column.USER_ID, users, pl.String)
        cached_ids, aggregates, sort_keys = self._user_cache.prefetch_users(requested_ids)
        user_keys = cached_ids.encode(requested_ids).astype(np.int64) << 32
        start, stop = (
            np.searchsorted(sort_keys, user_keys),
            np.searchsorted(sort_keys, user_keys + self.global_snapshot.day),
        )
        row_counts = stop - start
        index = np.arange(row_counts.sum()) + np.repeat(start - (np.cumsum(row_counts) - row_counts), row_counts)
        selected = replace(
            aggregates.take(index), user=np.repeat(np.arange(len(requested_ids), dtype=np.int32), row_counts)
        )
        value_index = Vocabulary(self._user_values[Column.USER_ID]).encode(requested_ids)
        values = self._user_values[np.unique(value_index[value_index < len(self._user_values)])]
        return UserHistories(
            selected, requested_ids.to_frame().join(values, on=Column.USER_ID, how="left", maintain_order="left")
        )


def _align_schema(reference: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with any missing columns of `reference` as nulls, so that every day has the same features."""
    return pl.concat([reference.clear(), table], how="diagonal_relaxed")
