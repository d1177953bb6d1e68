"""A key-value store of bytes, in two Feast views on Feast's built-in SQLite or Redis store."""

import itertools
import json
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from feast import Entity, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.infra.key_encoding_utils import serialize_entity_key
from feast.infra.online_stores.helpers import get_online_store_from_config
from feast.infra.online_stores.online_store import OnlineStore
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.types import Bytes, String
from google.protobuf.message import DecodeError

from ...events.columns import Column
from ...workspace.errors import UsageError
from ...workspace.filesystem import path_exists
from .checksums import add_checksum, strip_checksum
from .errors import StoreCorruptError, StoreUnavailableError, translate_decoding_errors
from .settings import PASSWORD_VARIABLE, StoreSettings

if TYPE_CHECKING:
    from redis import Redis

KEY_SERIALIZATION_VERSION = 3
_REDIS_BATCH_SIZE = 10_000
# SQLITE_ERROR is the code of a missing table, and the default for text that the sqlite3 module cannot decode.
_SQLITE_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
AGGREGATES_SOURCE = FileSource(name="daily_totals", path="../../data/totals", timestamp_field=Column.DAY)
ENTITIES = {
    name: Entity(name=name, join_keys=[f"{name}_id" if name in ("user", "item") else name], value_type=ValueType.STRING)
    for name in ("user", "item", "source", "part")
}


def _build_packed_view(name: str, entity: Entity, description: str) -> FeatureView:
    schema = [Field(name=entity.join_key, dtype=String), Field(name="packed", dtype=Bytes)]
    return FeatureView(name=name, entities=[entity], schema=schema, source=AGGREGATES_SOURCE, description=description)


USERS_VIEW = _build_packed_view("packed_users", ENTITIES["user"], "One user's daily totals and order history.")
BLOBS_VIEW = _build_packed_view(
    "packed_parts", ENTITIES["part"], "The as-of date, the market's daily totals and the dated tables."
)


class KeyValueStore:
    """Checksummed bytes by view and string key, in Redis if `settings.redis` is set, else in SQLite in `directory`."""

    def __init__(self, directory: Path, settings: StoreSettings) -> None:
        self._sqlite_path = None if settings.redis else directory.resolve() / "online.db"
        self._error_types: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
        store_config: dict[str, object] = {"type": "sqlite", "path": str(self._sqlite_path)}
        if settings.redis:
            try:
                from redis import RedisError
            except ImportError:
                raise UsageError("store.redis needs the Redis client: pip install 'feast[redis]'.") from None
            self._error_types = (RedisError, OSError)
            store_config = {
                "type": "redis",
                "connection_string": _build_connection_string(settings),
                "skip_dedup": True,
            }
        self._config = RepoConfig(
            project=settings.project,
            registry="",
            online_store=store_config,
            offline_store="duckdb",  # Unused. If omitted, Feast spends seconds importing its default.
            entity_key_serialization_version=KEY_SERIALIZATION_VERSION,
        )
        self.location = settings.redis or str(self._sqlite_path)
        self._thread_local = threading.local()

    def create_tables(self) -> None:
        """Create the tables of both views, and the SQLite file, if they do not exist."""
        if self._sqlite_path:
            self._sqlite_path.parent.mkdir(parents=True, exist_ok=True)
            if not path_exists(self._sqlite_path) or not self._sqlite_path.stat().st_size:
                self.clear_store()  # A server may still have the lost database's write-ahead log open.
            self._sqlite_path.touch()
        with self._connect_store() as store:
            if self._sqlite_path:
                # With a write-ahead log, readers are not blocked by a materialization.
                self._execute_sql("PRAGMA journal_mode=WAL")
            store.update(self._config, [], [USERS_VIEW, BLOBS_VIEW], [], [], partial=True)

    def read_values(self, view: FeatureView, keys: Sequence[str]) -> list[bytes | None]:
        """Return the value of each of `keys` in `view`, or None for a missing key.

        Raise StoreCorruptError if a value is corrupt.
        """
        entity_keys = _build_entity_keys(view, keys)
        with (
            self._connect_store() as store,
            translate_decoding_errors(DecodeError, ValueError, TypeError, AttributeError, KeyError, OverflowError),
        ):
            results = store.online_read(self._config, view, entity_keys) if keys else []
            stored_values = [values["packed"].bytes_val if values else None for _, values in results]
        return [strip_checksum(key, value) if value else None for key, value in zip(keys, stored_values, strict=True)]

    def write_values(self, view: FeatureView, values_by_key: Mapping[str, bytes]) -> None:
        """Insert or replace `values_by_key` in `view`."""
        now = datetime.now(UTC)
        values = ({"packed": Value(bytes_val=add_checksum(key, value))} for key, value in values_by_key.items())
        pairs = zip(_build_entity_keys(view, values_by_key), values, strict=True)
        with self._connect_store() as store:
            store.online_write_batch(self._config, view, [(key, value, now, None) for key, value in pairs], None)

    def delete_keys(self, view: FeatureView, keys: Collection[str]) -> None:
        """Delete `keys` from `view`. Feast has no API for this, so it relies on Feast's documented key layout."""
        if not (serialized_keys := _serialize_keys(view, keys)):
            return
        with self._connect_store() as store:
            if self._sqlite_path:
                with closing(sqlite3.connect(self._sqlite_path)) as connection, connection:
                    table = f"{self._config.project}_{view.name}"
                    connection.executemany(f'DELETE FROM "{table}" WHERE entity_key = ?', zip(serialized_keys))
            else:
                for batch in itertools.batched(serialized_keys, _REDIS_BATCH_SIZE, strict=False):
                    self._get_redis_client(store).delete(*(key + self._config.project.encode() for key in batch))

    def list_keys(self, view: FeatureView) -> list[str]:
        """Return every key of `view`. Feast has no API for this either."""
        # A serialized key is this prefix, the length of the string in 4 bytes, and the string.
        prefix, project = _serialize_keys(view, [""])[0][:-4], self._config.project.encode()
        with self._connect_store() as store:
            if self._sqlite_path:
                rows = self._execute_sql(f'SELECT entity_key FROM "{self._config.project}_{view.name}"')
                serialized_keys = [key for (key,) in rows]
            else:
                matches = self._get_redis_client(store).scan_iter(prefix + b"*" + project, _REDIS_BATCH_SIZE)
                serialized_keys = [key.removesuffix(project) for key in matches]
        start = len(prefix) + 4
        # The length excludes the keys of another project whose name ends with this one's.
        return [
            key[start:].decode()
            for key in serialized_keys
            if int.from_bytes(key[len(prefix) : start], "little") == len(key) - start
        ]

    def clear_store(self) -> None:
        """Delete every key, even if the store is corrupt. Call `create_tables` before the next write."""
        if self._sqlite_path:
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._sqlite_path}{suffix}").unlink(missing_ok=True)
        else:
            for view in (BLOBS_VIEW, USERS_VIEW):
                self.delete_keys(view, self.list_keys(view))

    def check_structure(self) -> None:
        """Raise StoreCorruptError if a page or an index of SQLite's file is corrupt."""
        if self._sqlite_path:
            with self._connect_store():
                if self._execute_sql("PRAGMA integrity_check(1)") != [("ok",)]:
                    raise StoreCorruptError.from_cause(f"{self.location} fails SQLite's integrity check")

    def flush_writes(self) -> None:
        """Move SQLite's write-ahead log into its database file, so that losing the log cannot undo a commit."""
        if self._sqlite_path:
            with self._connect_store():
                self._execute_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def purge_deleted_rows(self) -> None:
        """Remove the remaining bytes of deleted rows from the files of SQLite or Redis."""
        with self._connect_store() as store:
            if self._sqlite_path:
                self._execute_sql("VACUUM")
                ((is_blocked, *_),) = self._execute_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                if is_blocked:
                    raise StoreUnavailableError(f"A reader blocks compacting {self.location}. End its transaction.")
            else:
                from .redis_admin import rewrite_persistence_files

                rewrite_persistence_files(self._get_redis_client(store), self.location)

    def _execute_sql(self, statement: str) -> list[tuple]:
        with closing(sqlite3.connect(str(self._sqlite_path))) as connection:
            return connection.execute(statement).fetchall()

    def _get_redis_client(self, store: OnlineStore) -> Redis:
        return store._get_client(self._config.online_store)  # type: ignore[attr-defined]

    @contextmanager
    def _connect_store(self) -> Iterator[OnlineStore]:
        """Yield this thread's connection, reopened if the inode changed: SQLite keeps reading an unlinked file."""
        try:
            inode = self._sqlite_path.stat().st_ino if self._sqlite_path else 0
            if getattr(self._thread_local, "identity", None) != inode:
                self._thread_local.store = get_online_store_from_config(self._config.online_store)
                if not self._sqlite_path:
                    from .redis_admin import check_eviction_policy

                    check_eviction_policy(self._get_redis_client(self._thread_local.store), self.location)
                self._thread_local.identity = inode
            yield self._thread_local.store
        except self._error_types as error:
            self._thread_local.identity = None
            error_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if isinstance(error, sqlite3.Error) and error_code in _SQLITE_CORRUPTION_CODES:
                raise StoreCorruptError.from_cause(f"{self.location}: {error}") from error
            advice = ". If it was lost, `morrow restore` rebuilds it." if self._sqlite_path else ""
            message = f"The online store at {self.location} is unavailable: {error}{advice}"
            raise StoreUnavailableError(message) from error


def _serialize_keys(view: FeatureView, keys: Collection[str]) -> list[bytes]:
    return [serialize_entity_key(key, KEY_SERIALIZATION_VERSION) for key in _build_entity_keys(view, keys)]


def _build_entity_keys(view: FeatureView, keys: Collection[str]) -> list[EntityKey]:
    join_keys = view.join_keys
    return [EntityKey(join_keys=join_keys, entity_values=[Value(string_val=key)]) for key in keys]


def _build_connection_string(settings: StoreSettings) -> str:
    options = {
        "password": os.environ.get(PASSWORD_VARIABLE),
        "ssl": settings.redis_tls,
        "socket_timeout": settings.timeout,
        "socket_connect_timeout": settings.timeout,
        "retry": None,
    }
    # Feast splits this string at commas, then reads each value as JSON.
    pairs = (f"{name}={json.dumps(value)}".replace(",", "\\u002c") for name, value in options.items())
    return ",".join([str(settings.redis), *pairs])
