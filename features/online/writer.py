"""Writing the next generation of the online store, which is invisible to readers until it is committed."""

import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import to_day_number
from ...events.log import EventLog
from ...events.schema import serialize_parquet
from ..aggregates import MEASURES
from ..offline.files import read_manifest, scan_daily_aggregates
from ..store import build_retention_filter
from ..vocabulary import Vocabulary
from ..windows import WINDOWS
from .errors import StoreCorruptError, translate_decoding_errors
from .key_value_store import BLOBS_VIEW, USERS_VIEW, KeyValueStore
from .manifest import (
    PENDING_KEY,
    USER_INDEX_TABLE,
    VOCABULARY_KEYS,
    StoreManifest,
    decode_table,
    read_blobs,
    read_store_manifest,
    read_user_index,
    write_store_manifest,
)
from .serialization import MAX_GENERATION, RECORD_DTYPE, UserRow, concatenate_records, pack_user_row, unpack_user_row
from .user_partitions import partition_by_user

# A snapshot stays readable until this many more generations have been committed.
RETAINED_GENERATIONS = 7
_USER_BATCH_SIZE, _RECORD_BATCH_SIZE = 1000, 1_000_000
_ORDERS_INDEX = MEASURES.index("orders_item")


@dataclass(frozen=True)
class PendingGeneration:
    """An uncommitted generation: its manifest, the days that changed and the ids of the users rewritten."""

    manifest: StoreManifest
    days: list[date]
    users: pl.Series


def write_pending_generation(
    key_value_store: KeyValueStore, log: EventLog, aggregates_directory: Path, day: date, *, rewrite_all: bool = False
) -> PendingGeneration:
    """Write the days up to `day` that differ from those in `key_value_store`, rewriting only those days' users.

    Aggregates are read from `aggregates_directory` and dimension tables from `log`. `rewrite_all` treats every day as
    changed. The keys of the blobs that will change are recorded first. If the process is killed, the next attempt reads
    from those blobs which users may have been modified, and rolls back the writes to their rows.

    Raise StoreCorruptError or StoreChangedError if data that the new generation builds on is corrupt or missing.
    """
    key_value_store.create_tables()
    previous, as_of, offline_manifest = (
        read_store_manifest(key_value_store) or StoreManifest(),
        day + timedelta(1),
        read_manifest(aggregates_directory),
    )
    if previous.generation:
        vocabularies = dict(zip(VOCABULARY_KEYS, read_blobs(key_value_store, VOCABULARY_KEYS), strict=True))
        if USER_INDEX_TABLE not in previous.tables:  # 0.2.0 wrote the store, without checksums.
            key_value_store.write_values(BLOBS_VIEW, {**vocabularies})
            rewrite_all = True
    user_keys, global_keys = (
        {
            date.fromisoformat(d): f"{level}/{d}/{digest}"
            for d, digest in offline_manifest[level].items()
            if d <= str(day)
        }
        for level in ("users", "market")
    )
    tables = {
        "catalogue": serialize_parquet(log.read_catalog(as_of)),
        "item_values": serialize_parquet(log.read_custom_features(Column.ITEM_ID, as_of)),
        "user_values": serialize_parquet(log.read_custom_features(Column.USER_ID, as_of)),
    }
    table_keys = {name: f"{name}/{hashlib.sha256(content).hexdigest()[:16]}" for name, content in tables.items()}
    changes = {
        "generation": previous.generation + 1,
        "as_of": as_of,
        "users": user_keys,
        "market": global_keys,
        "tables": table_keys | {USER_INDEX_TABLE: f"{USER_INDEX_TABLE}/{previous.store}/{previous.generation + 1}"},
    }
    manifest = previous.model_copy(update=changes)
    changed_days = sorted(
        d for d in user_keys.keys() | previous.users.keys() if rewrite_all or user_keys.get(d) != previous.users.get(d)
    )
    pending_keys = read_pending_keys(key_value_store) | (
        manifest.blob_keys | previous.blob_keys if rewrite_all else manifest.blob_keys ^ previous.blob_keys
    )
    key_value_store.write_values(BLOBS_VIEW, {PENDING_KEY: json.dumps(sorted(pending_keys)).encode()})

    key_value_store.write_values(BLOBS_VIEW, {table_keys[name]: content for name, content in tables.items()})
    for d, key in global_keys.items():
        if key in pending_keys:
            key_value_store.write_values(
                BLOBS_VIEW, {key: (aggregates_directory / "market" / f"{d}.parquet").read_bytes()}
            )
    new_days = [d for d in changed_days if d in user_keys]
    record_counts = {
        d: _write_active_users(key_value_store, user_keys[d], _scan_user_aggregates(aggregates_directory, [d]))
        for d in new_days
    }
    list_keys = {key for key in pending_keys if key.startswith("users/")}
    committed_keys = list_keys & previous.blob_keys
    user_lists = read_blobs(key_value_store, list(committed_keys))
    user_lists += filter(None, key_value_store.read_values(BLOBS_VIEW, list(list_keys - committed_keys)))
    user_ids, previous_index = _read_distinct_users(user_lists), read_user_index(key_value_store, previous)
    had_row, has_records = previous_index.contains(user_ids), np.zeros(len(user_ids), bool)

    retained = (
        _scan_user_aggregates(aggregates_directory, day_batch)
        .filter(build_retention_filter(to_day_number(as_of)))
        .collect()
        for day_batch in _iter_day_batches(record_counts)
    )
    chunks = (
        (
            Vocabulary(user_ids).encode(table[Column.USER_ID]),
            _encode_records(key_value_store, table, manifest.generation),
        )
        for table in retained
    )
    # The batch size decreases as the mean record count per user increases.
    batch_size = int(
        np.clip(_RECORD_BATCH_SIZE // 4 * len(user_ids) // max(sum(record_counts.values()), 1), 1, _USER_BATCH_SIZE)
    )
    bounds = np.arange(0, len(user_ids) + batch_size, batch_size)
    for start, (user, records) in zip(
        bounds[:-1].tolist(), partition_by_user(chunks, bounds, aggregates_directory.parent), strict=True
    ):
        batch = slice(start, start + batch_size)
        has_records[batch] = _rewrite_user_rows(
            key_value_store, manifest, changed_days, user_ids[batch].to_list(), had_row[batch], records, user - start
        )
    unchanged_ids = previous_index.ids.filter(~Vocabulary(user_ids).contains(previous_index.ids))
    user_index = pl.concat([unchanged_ids, user_ids.filter(has_records)]).sort().to_frame()
    key_value_store.write_values(BLOBS_VIEW, {manifest.tables[USER_INDEX_TABLE]: serialize_parquet(user_index)})
    return PendingGeneration(manifest, changed_days, user_ids)


def _scan_user_aggregates(aggregates_directory: Path, days: Iterable[date]) -> pl.LazyFrame:
    return scan_daily_aggregates(aggregates_directory, "users", [str(day) for day in days]).drop_nulls(Column.USER_ID)


def _write_active_users(key_value_store: KeyValueStore, key: str, aggregates: pl.LazyFrame) -> int:
    """Write the distinct users of one day's `aggregates` to the blob `key`, and return the record count."""
    user_ids = aggregates.select(Column.USER_ID).collect()
    key_value_store.write_values(BLOBS_VIEW, {key: serialize_parquet(user_ids.unique(maintain_order=True))})
    return len(user_ids)


def _read_distinct_users(user_lists: list[bytes]) -> pl.Series:
    user_ids = pl.scan_parquet(user_lists) if user_lists else pl.LazyFrame(schema={Column.USER_ID: pl.String})
    with translate_decoding_errors(pl.exceptions.PolarsError):
        return user_ids.unique().collect(engine="streaming").to_series().sort()


def _iter_day_batches(record_counts: Mapping[date, int]) -> Iterator[list[date]]:
    """Return the days in order, in batches of about _RECORD_BATCH_SIZE records. Empty input gives one empty batch."""
    batch_index = np.cumsum([0, *record_counts.values()])[:-1] // _RECORD_BATCH_SIZE
    return (
        days.tolist()
        for days in np.split(np.array(list(record_counts), object), np.flatnonzero(np.diff(batch_index)) + 1)
    )


def commit_generation(key_value_store: KeyValueStore, manifest: StoreManifest) -> None:
    """Switch the readers of `key_value_store` to `manifest`, then delete the blobs that it does not reference."""
    write_store_manifest(key_value_store, manifest)
    key_value_store.delete_keys(BLOBS_VIEW, read_pending_keys(key_value_store) - manifest.blob_keys)
    key_value_store.delete_keys(BLOBS_VIEW, [PENDING_KEY])
    key_value_store.flush_writes()


def read_pending_keys(key_value_store: KeyValueStore) -> set[str]:
    """Return the blob keys that uncommitted writes to `key_value_store` may have changed."""
    return set(json.loads(key_value_store.read_values(BLOBS_VIEW, [PENDING_KEY])[0] or "[]"))


def read_tables(key_value_store: KeyValueStore, keys: Collection[str]) -> Mapping[str, pl.DataFrame]:
    """Return the Parquet blobs at `keys` in `key_value_store` as tables, omitting missing keys."""
    return {
        key: decode_table(blob)
        for key, blob in zip(keys, key_value_store.read_values(BLOBS_VIEW, list(keys)), strict=True)
        if blob
    }


def _encode_records(key_value_store: KeyValueStore, table: pl.DataFrame, generation: int) -> np.ndarray:
    """Return the aggregates in `table` as records, after adding their items and sources to the vocabularies."""
    records, stored_vocabularies = np.empty(len(table), RECORD_DTYPE), read_tables(key_value_store, VOCABULARY_KEYS)
    for column, field in zip(VOCABULARY_KEYS, ("item", "source"), strict=True):
        previous_vocabulary = stored_vocabularies.get(column, table.select(column).clear()).to_series()
        vocabulary = pl.concat([previous_vocabulary, table[column].unique().sort()]).unique(maintain_order=True)
        if column not in stored_vocabularies or len(vocabulary) > len(previous_vocabulary):
            key_value_store.write_values(BLOBS_VIEW, {column: serialize_parquet(vocabulary.to_frame())})
        records[field] = Vocabulary(vocabulary).encode(table[column])
    records["born"], records["dies"] = generation, MAX_GENERATION
    for name in (Column.DAY, Column.ROW, Column.SLOT):
        records[name] = table[name].to_physical().to_numpy()
    records["measures"] = table.select(MEASURES).to_numpy()
    return records


def _rewrite_user_rows(
    key_value_store: KeyValueStore,
    manifest: StoreManifest,
    days: Iterable[date],
    user_ids: list[str],
    had_row: np.ndarray,
    new_records: np.ndarray,
    new_record_user: np.ndarray,
) -> np.ndarray:
    """In the rows of `user_ids`, invalidate the records of `days` and the expired ones, and add `new_records`.

    `had_row` marks the users whose row must exist. Return a mask of the users with a record in the new generation.
    """
    empty_row, generation = UserRow(manifest.store, 0, new_records[:0]), manifest.generation
    stored_rows = (
        unpack_user_row(packed) if packed else empty_row for packed in key_value_store.read_values(USERS_VIEW, user_ids)
    )
    previous_rows = [row if row.store_id == manifest.store else empty_row for row in stored_rows]
    if any(row is empty_row for row in itertools.compress(previous_rows, had_row)):
        raise StoreCorruptError.from_cause("a user's row is missing")
    records, user = concatenate_records([*(row.records for row in previous_rows), new_records])
    previous_count = len(records) - len(new_records)
    user[previous_count:] = new_record_user

    day, valid_to = records["day"][:previous_count], records["dies"][:previous_count]
    valid_to[valid_to >= generation] = MAX_GENERATION
    expired = (day < to_day_number(manifest.as_of) - max(WINDOWS)) & (
        records["measures"][:previous_count, _ORDERS_INDEX] == 0
    )
    valid_to[(valid_to == MAX_GENERATION) & (expired | np.isin(day, [to_day_number(d) for d in days]))] = generation
    purged = np.flatnonzero(valid_to <= generation - RETAINED_GENERATIONS)
    min_generations = np.array([row.min_generation for row in previous_rows])
    np.maximum.at(min_generations, user[purged], valid_to[purged])
    is_retained = np.append(records["born"][:previous_count] < generation, np.ones(len(new_records), bool))
    is_retained[purged] = False

    order = np.flatnonzero(is_retained)
    order = order[np.argsort((user[order].astype(np.int64) << 32) + records["day"][order], kind="stable")]
    records_by_user = np.split(records.take(order), np.searchsorted(user[order], np.arange(1, len(user_ids))))
    updated_rows = {
        user_id: UserRow(manifest.store, int(min_generation), user_records)
        for user_id, min_generation, user_records in zip(user_ids, min_generations, records_by_user, strict=True)
    }
    key_value_store.write_values(
        USERS_VIEW, {user_id: pack_user_row(row) for user_id, row in updated_rows.items() if len(row.records)}
    )
    key_value_store.delete_keys(USERS_VIEW, [user_id for user_id, row in updated_rows.items() if not len(row.records)])
    return np.bincount(user[is_retained & (records["dies"] == MAX_GENERATION)], minlength=len(user_ids)) > 0
