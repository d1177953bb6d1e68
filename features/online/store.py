"""Reading the online store. A snapshot is one committed generation, and is isolated from later writes."""

from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import to_day_number
from ...workspace.errors import UsageError
from ...workspace.paths import Workspace
from ..aggregates import DailyAggregates
from ..offline.files import read_manifest
from ..store import UserHistories, build_global_snapshot
from ..vocabulary import Vocabulary
from .errors import StoreChangedError, StoreCorruptError, StoreUnavailableError
from .key_value_store import USERS_VIEW, KeyValueStore
from .manifest import (
    USER_INDEX_TABLE,
    VOCABULARY_KEYS,
    StoreManifest,
    decode_table,
    read_blobs,
    read_store_manifest,
    read_user_index,
)
from .serialization import RECORD_DTYPE, concatenate_records, unpack_user_row
from .settings import StoreSettings

_NO_RECORDS = np.empty(0, RECORD_DTYPE)


def get_feast_directory(workspace: Workspace) -> Path:
    """Return the Feast repository of `workspace`: feature_store.yaml, the registry and any SQLite store."""
    return workspace.state_directory / "feast"


def read_as_of_date(aggregates_directory: Path) -> date:
    """Return the day after the last one in `aggregates_directory`. Raise UsageError if it has no aggregates."""
    if not (until := read_manifest(aggregates_directory).get("until")):
        raise UsageError(f"There are no daily aggregates in {aggregates_directory}. `morrow run` creates them.")
    return date.fromisoformat(until["day"]) + timedelta(1)


class OnlineSnapshot:
    """A `Store` for the generation in `manifest`: the global snapshot in memory, user rows in `key_value_store`."""

    def __init__(self, key_value_store: KeyValueStore, manifest: StoreManifest) -> None:
        self._key_value_store, self.manifest = key_value_store, manifest
        blob_keys = {**manifest.tables, **dict(zip(VOCABULARY_KEYS, VOCABULARY_KEYS, strict=True))}
        blob_keys.pop(USER_INDEX_TABLE, None)
        tables = dict(
            zip(blob_keys, map(decode_table, read_blobs(key_value_store, list(blob_keys.values()))), strict=True)
        )
        aggregates = decode_table(
            read_blobs(key_value_store, [manifest.market[day] for day in sorted(manifest.market)])
        )
        self.global_snapshot = build_global_snapshot(
            to_day_number(manifest.as_of), aggregates, tables["catalogue"], tables["item_values"]
        )
        self._item_index = self.global_snapshot.items.encode(tables[Column.ITEM_ID].to_series())
        self._source_index = self.global_snapshot.sources.encode(tables[Column.SOURCE].to_series())
        self._user_values = tables["user_values"]
        self._users_with_values = Vocabulary(self._user_values[Column.USER_ID])
        self.user_index = read_user_index(key_value_store, manifest)

    def read_histories(self, users: Sequence[str]) -> UserHistories:
        """Return the histories of the ids `users`.

        Raise StoreChangedError if this generation is no longer readable, and StoreCorruptError if a user's row is
        corrupt or lost.
        """
        packed = self._key_value_store.read_values(USERS_VIEW, users)
        rows = [self._unpack_records(row) if row else _NO_RECORDS for row in packed]
        if absent_ids := [user_id for user_id, row in zip(users, rows, strict=True) if row is _NO_RECORDS and user_id]:
            self._check_absent_users(pl.Series(absent_ids, dtype=pl.String))
        records, user = concatenate_records(rows)
        visible_rows = np.flatnonzero(
            (records["born"] <= self.manifest.generation) & (records["dies"] > self.manifest.generation)
        )
        day, item, source, row, slot, measures = (
            records[name][visible_rows] for name in ("day", "item", "source", "row", "slot", "measures")
        )
        aggregates = DailyAggregates(
            user[visible_rows], day, self._item_index[item], self._source_index[source], row, slot, measures
        )
        values = pl.Series(Column.USER_ID, users, pl.String).to_frame()
        if self._user_values.width > 1:
            index = self._users_with_values.encode(values[Column.USER_ID])
            value_indices = pl.Series(index).scatter(np.flatnonzero(index == len(self._user_values)), None)
            values = values.hstack(
                [column.gather(value_indices) for column in self._user_values if column.name != Column.USER_ID]
            )
        return UserHistories(aggregates, values)

    def _check_absent_users(self, user_ids: pl.Series) -> None:
        """Raise unless each of `user_ids`, who have no row, is unknown to this generation or has since been erased."""
        if not (is_indexed := self.user_index.contains(user_ids)).any():
            return
        current = read_store_manifest(self._key_value_store)
        if current and current.store != self.manifest.store:
            raise StoreChangedError
        if (
            current is None
            or current == self.manifest
            or read_user_index(self._key_value_store, current).contains(user_ids.filter(is_indexed)).any()
        ):
            raise StoreCorruptError.from_cause("a user's row is missing")
        if current.erasures == self.manifest.erasures:
            raise StoreChangedError

    def _unpack_records(self, packed: bytes) -> np.ndarray:
        row = unpack_user_row(packed)
        if row.store_id == self.manifest.store and row.min_generation <= self.manifest.generation:
            return row.records
        if (
            row.store_id != self.manifest.store
            and (current_manifest := read_store_manifest(self._key_value_store))
            and current_manifest.store == self.manifest.store
        ):
            return _NO_RECORDS  # A stale row with an earlier store id: the current store has no such user.
        raise StoreChangedError


class OnlineStore:
    """Opens snapshots of the online store of `workspace`, on the backend that `settings` configures."""

    def __init__(self, workspace: Workspace, settings: StoreSettings) -> None:
        self._key_value_store = KeyValueStore(get_feast_directory(workspace), settings)
        self._latest_snapshot: OnlineSnapshot | None = None

    def snapshot(self) -> OnlineSnapshot:
        """Return the latest committed generation. If unchanged, this costs one read and returns the same object."""
        while True:
            manifest = read_store_manifest(self._key_value_store)
            if manifest is None:
                raise StoreUnavailableError(
                    f"The online store at {self._key_value_store.location} is empty. "
                    "`morrow run` or `morrow restore` populates it."
                )
            try:
                if self._latest_snapshot is None or self._latest_snapshot.manifest != manifest:
                    self._latest_snapshot = OnlineSnapshot(self._key_value_store, manifest)
                return self._latest_snapshot
            except StoreChangedError:
                if read_store_manifest(self._key_value_store) == manifest:
                    raise StoreCorruptError.from_cause(f"{self._key_value_store.location} has missing rows") from None
