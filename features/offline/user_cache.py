"""An in-memory cache of per-user daily aggregates."""

import threading
from typing import NamedTuple

import numpy as np
import polars as pl

from ...events.columns import Column
from ..aggregates import DailyAggregates, encode_aggregates
from ..store import GlobalSnapshot
from ..vocabulary import Vocabulary
from .user_reader import UserAggregateReader


class CachedUsers(NamedTuple):
    """The sorted ids of the cached users, and their aggregates sorted by user and day."""

    user_ids: Vocabulary
    daily_aggregates: DailyAggregates
    sort_keys: np.ndarray  # Each row's `(user << 32) + day`, ascending.


class UserCache:
    """Caches aggregates from `reader`: all users' if they fit in memory, otherwise those of the last cache miss.

    Items and sources are encoded with the vocabularies of `snapshot`.
    """

    def __init__(self, reader: UserAggregateReader, snapshot: GlobalSnapshot) -> None:
        self._reader, self._global_snapshot, self._lock = reader, snapshot, threading.Lock()
        self._cached_users: CachedUsers | None = None

    def prefetch_users(self, users: pl.Series) -> CachedUsers:
        """Return the cached users, first replacing them with the ids `users` if any of those is not cached."""
        with self._lock:
            if self._cached_users is None or not (
                self._reader.fits_in_memory or self._contains_users(self._cached_users, users)
            ):
                self._cached_users = None
                self._cached_users = (
                    self._read_all_users()
                    if self._reader.fits_in_memory
                    else self._read_users(users.drop_nulls().unique().sort())
                )
            return self._cached_users

    @staticmethod
    def _contains_users(cached_users: CachedUsers, users: pl.Series) -> bool:
        return bool(cached_users.user_ids.contains(users.drop_nulls()).all())

    def _read_all_users(self) -> CachedUsers:
        table = self._reader.scan_aggregates().collect()
        user_ids = table[Column.USER_ID].unique().sort()
        return _build_cached_users(user_ids, self._encode_sorted_by_user(table, user_ids))

    def _read_users(self, user_ids: pl.Series) -> CachedUsers:
        first_partition, *other_partitions = self._reader.partition_users(user_ids)
        aggregates = self._encode_sorted_by_user(self._reader.scan_aggregates(first_partition).collect(), user_ids)
        if other_partitions:
            # Preallocated: concatenating the partitions would double the peak memory.
            combined, filled_count = (
                aggregates.copy_with_capacity(self._reader.get_row_counts(user_ids).sum()),
                len(aggregates.day),
            )
            for partition in other_partitions:
                aggregates = self._encode_sorted_by_user(self._reader.scan_aggregates(partition).collect(), user_ids)
                for column, values in zip(vars(combined).values(), vars(aggregates).values(), strict=True):
                    column[filled_count : filled_count + len(values)] = values
                filled_count += len(aggregates.day)
            aggregates = combined
        return _build_cached_users(user_ids, aggregates)

    def _encode_sorted_by_user(self, table: pl.DataFrame, user_ids: pl.Series) -> DailyAggregates:
        user = Vocabulary(user_ids).encode(table[Column.USER_ID])
        aggregates = encode_aggregates(table, user, self._global_snapshot.items, self._global_snapshot.sources)
        del table
        return aggregates.take(np.argsort(user, kind="stable"))


def _build_cached_users(user_ids: pl.Series, aggregates: DailyAggregates) -> CachedUsers:
    return CachedUsers(Vocabulary(user_ids), aggregates, (aggregates.user.astype(np.int64) << 32) + aggregates.day)
