"""Materializing a day to the online store, and erasing users from it."""

import itertools
from collections.abc import Collection
from datetime import date, timedelta

import polars as pl
from pydantic import BaseModel

from ...events.columns import Column
from ...events.log import EventLog
from ...events.schema import serialize_parquet
from ...workspace.errors import MorrowError
from ...workspace.paths import Workspace
from ..offline.store import OfflineStore
from .consistency import compare_stores, sample_rows
from .definitions import write_feast_repository
from .errors import StoreChangedError, StoreCorruptError
from .key_value_store import BLOBS_VIEW, USERS_VIEW, KeyValueStore
from .manifest import USER_INDEX_TABLE, StoreManifest, read_blobs, read_store_manifest, write_store_manifest
from .settings import StoreSettings
from .store import OnlineSnapshot, get_feast_directory
from .writer import commit_generation, read_pending_keys, read_tables, write_pending_generation

_VERIFICATION_BATCH_SIZE = 1000


class MaterializationResult(BaseModel):
    """The result of a materialization. All checked values were equal online and offline, since a mismatch raises."""

    as_of: date
    skipped: bool = False
    rebuilt: bool = False
    days_written: int = 0
    users_written: int = 0
    checked_rows: int = 0
    checked_features: int = 0

    @property
    def summary(self) -> str:
        if self.skipped:
            return f"The online store was not updated: its as-of date, {self.as_of}, is later."
        return (
            f"The online store {'was corrupt, has been rebuilt and ' * self.rebuilt}is as of {self.as_of}: "
            f"{self.users_written:,} users written; {self.checked_features} features of {self.checked_rows:,} "
            "sampled rows equal the offline ones."
        )


def materialize_generation(
    workspace: Workspace, day: date, settings: StoreSettings, seed: int, *, repair: bool = False
) -> MaterializationResult:
    """Advance the online store of `workspace` to the day after `day`, if a sample matches the offline store.

    `settings` configures the store and the sample size, and `seed` draws the sample. After a mismatch every day is
    rewritten once; a second mismatch raises MorrowError. If a value that is read is corrupt or missing, the store is
    cleared and rebuilt. With `repair`, every value is read. The caller must hold the run lock.
    """
    key_value_store = KeyValueStore(get_feast_directory(workspace), settings)
    try:
        key_value_store.create_tables()
        if repair:
            _verify_store(key_value_store)
        return _advance_store(key_value_store, workspace, day, settings, seed)
    except StoreCorruptError, StoreChangedError:  # Under the run lock, only a loss changes the store.
        key_value_store.clear_store()
    key_value_store.create_tables()
    return _advance_store(key_value_store, workspace, day, settings, seed).model_copy(update={"rebuilt": True})


def _verify_store(key_value_store: KeyValueStore) -> None:
    """Read every value of the committed generation of `key_value_store`, which raises if one is corrupt or missing."""
    key_value_store.check_structure()
    if manifest := read_store_manifest(key_value_store):
        snapshot = OnlineSnapshot(key_value_store, manifest)
        for key in manifest.users.values():
            read_blobs(key_value_store, [key])
        user_ids = {*snapshot.user_index.ids, *key_value_store.list_keys(USERS_VIEW)}
        for batch in itertools.batched(sorted(user_ids), _VERIFICATION_BATCH_SIZE, strict=False):
            snapshot.read_histories(batch)


def _advance_store(
    key_value_store: KeyValueStore, workspace: Workspace, day: date, settings: StoreSettings, seed: int
) -> MaterializationResult:
    log, as_of = EventLog(workspace.log_directory), day + timedelta(1)
    if (current_manifest := read_store_manifest(key_value_store)) and current_manifest.as_of > as_of:
        return MaterializationResult(as_of=current_manifest.as_of, skipped=True)
    offline = OfflineStore(log, workspace.aggregates_directory, as_of)
    for rebuilt in (False, True):
        pending = write_pending_generation(
            key_value_store, log, workspace.aggregates_directory, day, rewrite_all=rebuilt
        )
        sample = sample_rows(offline, pending.users, settings.check_users, seed + day.toordinal())
        features, mismatches = compare_stores(OnlineSnapshot(key_value_store, pending.manifest), offline, sample)
        if not mismatches:
            write_feast_repository(
                get_feast_directory(workspace),
                settings,
                log.timezone,
                features,
                log.read_custom_features(Column.USER_ID, as_of).columns,
            )
            commit_generation(key_value_store, pending.manifest)
            return MaterializationResult(
                as_of=as_of,
                rebuilt=rebuilt,
                days_written=len(pending.days),
                users_written=len(pending.users),
                checked_rows=len(sample),
                checked_features=len(features),
            )
    raise MorrowError(
        f"Online features differ from offline ones even after a rebuild ({', '.join(mismatches[:5])}). "
        f"The store was not advanced to {as_of}. Check that no other workspace writes to {key_value_store.location}."
    )


def list_online_users(workspace: Workspace, settings: StoreSettings) -> list[str]:
    """Return the id of each user row in the online store that `workspace` and `settings` locate."""
    return KeyValueStore(get_feast_directory(workspace), settings).list_keys(USERS_VIEW)


def erase_online_users(workspace: Workspace, settings: StoreSettings, users: Collection[str]) -> int:
    """Delete the rows of the ids `users`, and those ids from every blob. Return the number of rows deleted.

    `workspace` and `settings` locate the online store. The caller must hold the run lock.
    """
    key_value_store, ids = KeyValueStore(get_feast_directory(workspace), settings), list(set(users))
    key_value_store.create_tables()
    manifest = read_store_manifest(key_value_store) or StoreManifest()
    deleted_count = sum(row is not None for row in key_value_store.read_values(USERS_VIEW, ids))
    keys_with_user_ids = [
        key
        for key in manifest.blob_keys | read_pending_keys(key_value_store)
        if key.startswith(("users/", "user_values/", f"{USER_INDEX_TABLE}/"))
    ]
    for key, table in read_tables(key_value_store, keys_with_user_ids).items():
        if len(remaining := table.filter(~pl.col(Column.USER_ID).is_in(ids))) < len(table):
            key_value_store.write_values(BLOBS_VIEW, {key: serialize_parquet(remaining)})
    if manifest.generation:
        write_store_manifest(key_value_store, manifest.model_copy(update={"erasures": manifest.erasures + 1}))
    # Last, so that no reader takes an erased row for a lost one.
    key_value_store.delete_keys(USERS_VIEW, ids)
    key_value_store.purge_deleted_rows()
    return deleted_count
