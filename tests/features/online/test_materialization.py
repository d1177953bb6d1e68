import itertools
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from morrow.events.log import EventLog
from morrow.features.online import writer
from morrow.features.online.errors import StoreChangedError, StoreUnavailableError
from morrow.features.online.key_value_store import BLOBS_VIEW, USERS_VIEW, KeyValueStore
from morrow.features.online.manifest import read_store_manifest
from morrow.features.online.materialization import erase_online_users
from morrow.features.online.settings import PASSWORD_VARIABLE, StoreSettings
from morrow.features.online.store import OnlineSnapshot, OnlineStore, get_feast_directory
from morrow.features.online.writer import RETAINED_GENERATIONS, commit_generation, write_pending_generation
from morrow.workspace.errors import MorrowError
from morrow.workspace.files import remove_path
from morrow.workspace.paths import Workspace
from pydantic import ValidationError


def open_key_value_store(harness):
    return KeyValueStore(get_feast_directory(harness.workspace), harness.settings)


def write_generation(harness, day):
    """Write and commit `day` without the consistency check, whose rebuild would mask a bug in the writer."""
    key_value_store = open_key_value_store(harness)
    commit_generation(
        key_value_store,
        write_pending_generation(
            key_value_store,
            EventLog(harness.workspace.log_directory),
            harness.workspace.aggregates_directory,
            harness.get_date(day),
        ).manifest,
    )


def test_earlier_day_is_skipped_and_corrected_day_is_rewritten(harness):
    events = harness.generate_events(range(6))
    first_result = harness.materialize_events(events, 5)
    assert first_result.checked_rows > 20 and first_result.checked_features > 200
    before = harness.compute_features(harness.open_snapshot())

    assert harness.materialize_events(events, 3).skipped
    assert harness.open_snapshot().manifest.as_of == harness.get_date(6)
    assert harness.compute_features(harness.open_snapshot()).equals(before)

    corrected = harness.materialize_events(
        pl.concat([events.head(60), harness.generate_events([5], seed=1, user_count=2)]), 5
    )
    assert (corrected.days_written, corrected.rebuilt) == (1, False)
    assert harness.matches_offline(5)
    assert not harness.compute_features(harness.open_snapshot()).equals(before)


def test_only_users_active_on_new_day_are_written(sqlite_harness):
    harness, users = sqlite_harness, [f"u{n}" for n in range(6)]
    events = pl.concat([harness.generate_events(range(5)), harness.generate_events([5], user_count=2)])
    harness.materialize_events(events, 4)
    before = open_key_value_store(harness).read_values(USERS_VIEW, users)
    assert harness.materialize_events(events, 5).users_written == 2
    assert [
        a != b for a, b in zip(before, open_key_value_store(harness).read_values(USERS_VIEW, users), strict=True)
    ] == [True] * 2 + [False] * 4
    assert harness.materialize_events(events, 5).users_written == 0


def test_user_inactive_for_121_days_has_zero_counts(sqlite_harness):
    harness = sqlite_harness
    events = pl.concat(
        [harness.generate_events([0], events_per_day=40), harness.generate_events([60, 119, 121], user_count=1)]
    )
    harness.materialize_events(events, 119)
    assert harness.compute_features(harness.open_snapshot()).filter(user_id="u3")["user_orders_120d"].min() > 0
    assert not harness.materialize_events(events, 121).rebuilt
    inactive = harness.compute_features(harness.open_snapshot()).filter(user_id="u3")
    assert inactive.select("^user_(item_)?(source_)?(orders|views|impressions)_.*$").to_numpy().max() == 0
    assert inactive["user_recency"].unique().to_list() == [122]
    assert harness.matches_offline(121)


@pytest.mark.parametrize("seed", range(2))
def test_online_equals_offline_after_random_corrections(sqlite_harness, seed):
    harness, rng, days, today = sqlite_harness, np.random.default_rng(seed), {}, 0
    previous = None
    for step in range(RETAINED_GENERATIONS + 2):
        today += int(rng.integers(0, 45))
        if len(days) > 2 and rng.random() < 0.4:
            del days[rng.choice(list(days))]
        for day in (today, rng.choice([*days, rng.integers(today + 1)])):
            days[int(day)] = harness.generate_events(
                [int(day)], seed=rng.integers(1000), user_count=rng.integers(1, 9), events_per_day=6
            )
        harness.ingest_events(pl.concat(days.values()), today)
        write_generation(harness, today)
        assert harness.matches_offline(today), step
        if previous:
            assert harness.compute_features(previous[0]).equals(previous[1]), "the previous snapshot must be unchanged"
        previous = harness.open_snapshot(), harness.compute_features(harness.open_offline_store(today))


def test_expired_snapshot_raises_store_changed_error(sqlite_harness):
    harness = sqlite_harness
    harness.materialize_events(harness.generate_events([0], user_count=1), 0)
    old_snapshot = harness.open_snapshot()
    for seed in range(RETAINED_GENERATIONS + 1):
        old_snapshot.read_histories(["u0"])
        harness.ingest_events(harness.generate_events([0], seed + 1, user_count=1), 0)
        write_generation(harness, 0)
    with pytest.raises(StoreChangedError):
        old_snapshot.read_histories(["u0"])


def test_interrupted_write_is_invisible_and_rolled_back(sqlite_harness, tmp_path, monkeypatch):
    harness, base_events = sqlite_harness, sqlite_harness.generate_events(range(4))
    harness.materialize_events(base_events, 3)
    before, original_method = harness.compute_features(harness.open_snapshot()), KeyValueStore.write_values
    harness.ingest_events(pl.concat([base_events.slice(12), harness.generate_events([0, 4], seed=1, user_count=9)]), 4)
    interrupted = shutil.copytree(harness.workspace.root, tmp_path / "interrupted")
    # The second attempt has different data, so it must roll back users that it would not otherwise write.
    harness.ingest_events(pl.concat([base_events, harness.generate_events([4], seed=2, user_count=1)]), 4)
    log, aggregates_directory, expected = (
        EventLog(harness.workspace.log_directory),
        harness.workspace.aggregates_directory,
        harness.compute_features(harness.open_offline_store(4)),
    )

    for write_limit in itertools.count(1):
        harness.workspace = Workspace(shutil.copytree(interrupted, tmp_path / str(write_limit)))
        write_counter = itertools.count(1)

        def write_then_interrupt(self, view, values_by_key, write_counter=write_counter, write_limit=write_limit):
            original_method(self, view, values_by_key)
            if next(write_counter) == write_limit:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(KeyValueStore, "write_values", write_then_interrupt)
            write_generation(harness, 4)
        switched = harness.open_snapshot().manifest.as_of == harness.get_date(5)
        assert (
            harness.matches_offline(4) if switched else harness.compute_features(harness.open_snapshot()).equals(before)
        )
        commit_generation(
            open_key_value_store(harness),
            write_pending_generation(
                open_key_value_store(harness), log, aggregates_directory, harness.get_date(4)
            ).manifest,
        )
        assert harness.compute_features(harness.open_snapshot()).equals(expected)
        if switched:
            break
    assert write_limit > 5


KILL_BEFORE_COMMIT_SCRIPT = """
import datetime, os, pathlib, sys
from morrow.features.online import materialization, settings
from morrow.workspace.paths import Workspace
materialization.commit_generation = lambda *_: os.kill(os.getpid(), 9)
store = settings.StoreSettings.model_validate_json(sys.argv[2])
materialization.materialize_generation(Workspace(pathlib.Path(sys.argv[1])), datetime.date(2024, 1, 5), store, 0)
"""


@pytest.mark.slow
def test_sigkill_before_commit_preserves_previous_generation(harness):
    harness.materialize_events(harness.generate_events(range(4)), 3)
    before, events = harness.compute_features(harness.open_snapshot()), harness.generate_events(range(5), seed=1)
    harness.ingest_events(events, 4)
    command = [
        sys.executable,
        "-c",
        KILL_BEFORE_COMMIT_SCRIPT,
        harness.workspace.root,
        harness.settings.model_dump_json(),
    ]
    assert subprocess.run(command).returncode == -9
    assert harness.compute_features(harness.open_snapshot()).equals(before)
    assert not harness.materialize_events(events, 4).rebuilt
    assert harness.matches_offline(4)


@pytest.mark.parametrize("deleted_row", ["user", "market"])
def test_consistency_check_detects_missing_rows_and_rebuilds_store(sqlite_harness, deleted_row):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(5))
    harness.materialize_events(events, 3)
    key_value_store = open_key_value_store(harness)
    if deleted_row == "user":
        key_value_store.delete_keys(USERS_VIEW, ["u1"])
    else:
        key_value_store.delete_keys(BLOBS_VIEW, [read_store_manifest(key_value_store).market[harness.get_date(1)]])
        with pytest.raises(StoreUnavailableError, match="missing rows"):
            harness.open_snapshot()
    assert harness.materialize_events(events, 4).rebuilt
    assert harness.matches_offline(4)


def test_generation_failing_consistency_check_is_not_committed(sqlite_harness, monkeypatch):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(5))
    harness.materialize_events(events, 3)
    original_method = OnlineSnapshot.read_histories
    monkeypatch.setattr(OnlineSnapshot, "read_histories", lambda self, users: original_method(self, users[::-1]))
    with pytest.raises(MorrowError, match=r"differ from offline ones.*user_orders_7d"):
        harness.materialize_events(events, 4)
    assert harness.open_snapshot().manifest.as_of == harness.get_date(4)


def test_replaced_blobs_are_deleted(sqlite_harness):
    harness = sqlite_harness
    harness.materialize_events(harness.generate_events(range(3)), 2)
    old_snapshot = harness.open_snapshot().manifest.blob_keys
    harness.materialize_events(harness.generate_events(range(3), seed=1), 2)
    replaced_keys = list(old_snapshot - harness.open_snapshot().manifest.blob_keys)
    assert open_key_value_store(harness).read_values(BLOBS_VIEW, replaced_keys) == [None] * 7


def test_custom_tables_are_served_point_in_time(sqlite_harness):
    harness = sqlite_harness
    days = [harness.get_date(0), harness.get_date(3)]
    harness.tables = {
        "crm": pl.DataFrame({"user_id": ["u1", "u1"], "date": days, "tier": ["bronze", "gold"]}),
        "stock": pl.DataFrame({"item_id": ["i1", "i1"], "date": days, "left": [5.0, 2.0]}),
    }
    for day, expected in ((2, ("bronze", 5.0)), (3, ("gold", 2.0))):
        harness.materialize_events(harness.generate_events(range(4)), day)
        row = harness.compute_features(harness.open_snapshot()).filter(user_id="u1", item_id="i1")
        assert row.select("extra_crm_tier", "extra_stock_left").row(0) == expected
        assert harness.matches_offline(day)


def test_erasure_removes_user_id_from_rows_blobs_and_files(harness, redis_server):
    user_id, events = "someone-to-forget", harness.generate_events(range(4))
    harness.tables = {"crm": pl.DataFrame({"user_id": [user_id, "u1"], "date": harness.get_date(0), "tier": "gold"})}
    events = events.with_columns(pl.col("user_id").replace("u0", user_id))
    harness.materialize_events(events, 3)
    store = OnlineStore(harness.workspace, harness.settings)
    assert len(store.snapshot().read_histories([user_id]).daily_aggregates.day)

    assert erase_online_users(harness.workspace, harness.settings, [user_id, "nobody"]) == 1
    erased_history = store.snapshot().read_histories([user_id])
    assert len(erased_history.daily_aggregates.day) == 0 and erased_history.values["extra_crm_tier"].to_list() == [None]
    assert len(store.snapshot().read_histories(["u1"]).daily_aggregates.day)
    manifest = store.snapshot().manifest
    assert all(
        user_id not in pl.read_parquet(blob)["user_id"]
        for blob in open_key_value_store(harness).read_values(BLOBS_VIEW, [*manifest.users.values()])
    )
    assert all(user_id.encode() not in path.read_bytes() for path in get_feast_directory(harness.workspace).iterdir())
    assert not redis_server[1].keys(f"*{user_id}*")

    harness.tables = None
    assert not harness.materialize_events(events.filter(pl.col("user_id") != user_id), 3).rebuilt
    assert harness.matches_offline(3)


def test_empty_or_unreachable_store_raises_store_unavailable_error(redis_harness, find_free_port, monkeypatch):
    with pytest.raises(StoreUnavailableError, match="is empty"):
        redis_harness.open_snapshot()
    for settings in (StoreSettings(), StoreSettings(redis=f"127.0.0.1:{find_free_port()}")):
        with pytest.raises(StoreUnavailableError):
            OnlineStore(redis_harness.workspace, settings).snapshot()
    assert not redis_harness.workspace.root.exists()
    monkeypatch.setenv(PASSWORD_VARIABLE, "not-the-password")
    with pytest.raises(StoreUnavailableError, match="is unavailable") as error_info:
        redis_harness.open_snapshot()
    assert "not-the-password" not in str(error_info.value)


@pytest.mark.parametrize("address", ["redis://:secret@host:6379", "host:6379,password=secret"])
def test_settings_reject_credentials_in_redis_address(address):
    with pytest.raises(ValidationError):
        StoreSettings(redis=address)


def test_store_without_manifest_is_repopulated(sqlite_harness):
    harness = sqlite_harness
    harness.materialize_events(harness.generate_events(range(3)), 2)
    old_snapshot = harness.open_snapshot()
    open_key_value_store(harness).delete_keys(BLOBS_VIEW, ["head"])
    assert not harness.materialize_events(harness.generate_events(range(3), user_count=2), 2).rebuilt
    assert harness.matches_offline(2)
    with pytest.raises(StoreChangedError):
        old_snapshot.read_histories(["u0"])


def test_written_rows_are_independent_of_batch_sizes(sqlite_harness, monkeypatch):
    harness, users = sqlite_harness, [f"u{n}" for n in range(9)]
    harness.ingest_events(harness.generate_events([0, 1, 2, 125, 126, 130], user_count=9), 130)
    results = []
    for user_batch_size, record_batch_size in ((1000, 1000), (2, 1000), (1000, 20)):
        monkeypatch.setattr(writer, "_USER_BATCH_SIZE", user_batch_size)
        monkeypatch.setattr(writer, "_RECORD_BATCH_SIZE", record_batch_size)
        remove_path(get_feast_directory(harness.workspace))
        write_generation(harness, 130)
        results.append(
            [
                column.tolist()
                for column in vars(harness.open_snapshot().read_histories(users).daily_aggregates).values()
            ]
        )
    assert results[0] == results[1] == results[2] and harness.matches_offline(130)
