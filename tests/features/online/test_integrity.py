"""A corrupt online store gives the same data or an error that names `morrow restore`, and is rebuilt."""

import polars as pl
import pytest
from morrow.features.online import key_value_store as key_value_module
from morrow.features.online.errors import StoreChangedError, StoreCorruptError, StoreUnavailableError
from morrow.features.online.key_value_store import BLOBS_VIEW, USERS_VIEW, KeyValueStore
from morrow.features.online.manifest import USER_INDEX_TABLE, write_store_manifest
from morrow.features.online.materialization import erase_online_users, list_online_users, materialize_generation
from morrow.features.online.store import get_feast_directory

USER_IDS = [f"u{n}" for n in range(10)]
ERASED_USER = "someone-to-forget"


def open_key_value_store(harness):
    return KeyValueStore(get_feast_directory(harness.workspace), harness.settings)


def repair_store(harness, day):
    return materialize_generation(harness.workspace, harness.get_date(day), harness.settings, 0, repair=True)


def read_content(harness):
    snapshot = harness.open_snapshot()
    aggregates = snapshot.global_snapshot.daily_aggregates, snapshot.read_histories(USER_IDS).daily_aggregates
    return [column.tobytes() for table in aggregates for column in vars(table).values()]


def test_zeroed_block_at_any_offset_never_changes_data(sqlite_harness):
    harness = sqlite_harness
    # This user's row is longer than a page, and SQLite does not check the content of overflow pages.
    events = harness.generate_events([0], 1, 1, 1200).with_columns(slot=pl.int_range(pl.len()) % 50)
    harness.materialize_events(pl.concat([harness.generate_events([0], user_count=8), events]), 0)
    assert len(open_key_value_store(harness).read_values(USERS_VIEW, ["u0"])[0]) > 4096
    expected, path = read_content(harness), get_feast_directory(harness.workspace) / "online.db"
    content, error_count = path.read_bytes(), 0
    blocks = [(offset, 4096) for offset in range(0, len(content), 4096)]
    for offset, size in blocks + [(offset - 64, 64) for offset in range(4096, len(content) + 1, 4096)]:
        open_key_value_store(harness).clear_store()
        path.write_bytes(content[:offset] + bytes(size) + content[offset + size :])
        try:
            assert read_content(harness) == expected, (offset, size)
        except StoreUnavailableError as error:
            assert "`morrow restore`" in str(error), (offset, size)
            error_count += 1
    assert error_count > 10


def test_lost_row_is_detected_and_repair_rebuilds_store(harness):
    harness.materialize_events(harness.generate_events(range(3)), 2)
    harness.settings = harness.settings.model_copy(update={"check_users": 1})
    snapshot = harness.open_snapshot()
    assert not repair_store(harness, 2).rebuilt
    open_key_value_store(harness).delete_keys(USERS_VIEW, ["u1"])
    for reader in (snapshot, harness.open_snapshot()):
        assert len(reader.read_histories(["u0", "unknown", ""]).daily_aggregates.day)
        with pytest.raises(StoreCorruptError, match="morrow restore"):
            reader.read_histories(["u0", "u1"])
    assert repair_store(harness, 2).rebuilt and harness.matches_offline(2)
    with pytest.raises(StoreChangedError):
        snapshot.read_histories(["u1"])


def test_store_without_checksums_is_served_and_upgraded_in_place(sqlite_harness, monkeypatch):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(4))
    with monkeypatch.context() as patch:
        patch.setattr(key_value_module, "add_checksum", lambda key, value: value)
        harness.materialize_events(events, 2)
        manifest, key_value_store = harness.open_snapshot().manifest, open_key_value_store(harness)
        key_value_store.delete_keys(BLOBS_VIEW, [manifest.tables.pop(USER_INDEX_TABLE)])
        write_store_manifest(key_value_store, manifest)
    old_snapshot, expected = harness.open_snapshot(), harness.compute_features(harness.open_offline_store(2))
    assert not harness.materialize_events(events, 3).rebuilt
    assert harness.compute_features(old_snapshot).equals(expected) and harness.matches_offline(3)
    assert harness.open_snapshot().user_index.ids.to_list() == USER_IDS[:6]
    for view in (USERS_VIEW, BLOBS_VIEW):
        rows = key_value_store._execute_sql(f"SELECT value FROM morrow_{view.name}")
        assert all(b"MORROW" in value[:16] for (value,) in rows)


def test_erased_user_is_unknown_to_open_snapshot(sqlite_harness):
    sqlite_harness.materialize_events(sqlite_harness.generate_events(range(3)), 2)
    snapshot = sqlite_harness.open_snapshot()
    erase_online_users(sqlite_harness.workspace, sqlite_harness.settings, ["u1"])
    assert not len(snapshot.read_histories(["u1"]).daily_aggregates.day)
    assert "u1" not in sqlite_harness.open_snapshot().user_index.ids
    assert sorted(list_online_users(sqlite_harness.workspace, sqlite_harness.settings)) == ["u0", *USER_IDS[2:6]]


def test_clearing_redis_keeps_other_projects(redis_harness):
    directory, settings = get_feast_directory(redis_harness.workspace), redis_harness.settings
    other_settings = settings.model_copy(update={"project": f"other_{settings.project}"})
    stores = KeyValueStore(directory, settings), KeyValueStore(directory, other_settings)
    for store in stores:
        store.write_values(USERS_VIEW, {"ü*": b"row"})
        store.write_values(BLOBS_VIEW, {"head": b"blob"})
    stores[0].clear_store()
    assert [store.list_keys(USERS_VIEW) + store.list_keys(BLOBS_VIEW) for store in stores] == [[], ["ü*", "head"]]


def test_redis_with_eviction_policy_is_refused_without_config_command(start_redis_harness):
    harness, client = start_redis_harness("--maxmemory-policy", "allkeys-lru", "--rename-command", "CONFIG", "")
    for connect in (harness.open_snapshot, lambda: repair_store(harness, 0)):
        with pytest.raises(StoreUnavailableError, match=r"maxmemory-policy allkeys-lru\. Set it to noeviction"):
            connect()
    assert not client.dbsize()


def test_erasure_leaves_no_trace_in_redis_files(start_redis_harness, tmp_path):
    harness, client = start_redis_harness("--appendonly", "yes", "--appendfsync", "always", "--rdbcompression", "no")
    harness.materialize_events(
        harness.generate_events(range(3)).with_columns(pl.col("user_id").replace("u0", ERASED_USER)), 2
    )
    client.save()

    def find_files_with_user():
        files = (path for path in (tmp_path / "redis").rglob("*") if path.is_file())
        return {path.suffix for path in files if ERASED_USER.encode() in path.read_bytes()}

    assert find_files_with_user() == {".aof", ".rdb"}
    # This snapshot forks before the deletion, and is still being written after it.
    client.config_set("rdb-key-save-delay", 30_000)
    client.bgsave()
    erase_online_users(harness.workspace, harness.settings, [ERASED_USER])
    assert not client.info("persistence")["rdb_bgsave_in_progress"] and find_files_with_user() == set()


def test_erasure_writes_no_file_for_redis_without_persistence(start_redis_harness, tmp_path):
    harness, _ = start_redis_harness()
    erase_online_users(harness.workspace, harness.settings, [ERASED_USER])
    assert not list((tmp_path / "redis").iterdir())


def test_erasure_warns_if_redis_denies_snapshots(start_redis_harness, caplog):
    harness, _ = start_redis_harness("--rename-command", "CONFIG", "", "--rename-command", "BGSAVE", "")
    erase_online_users(harness.workspace, harness.settings, [ERASED_USER])
    assert "may still contain the erased users" in caplog.text
