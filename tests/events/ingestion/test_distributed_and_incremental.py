"""Ingest on workers that share only the file system, and incremental ingest of a new day."""

import pickle
import random
from collections import Counter

import polars as pl
import pytest
from morrow.events.ingestion import deduplication
from morrow.events.ingestion.stage import ingest_sources, publish_staged_log
from morrow.events.parsing import dimension_files
from morrow.events.parsing.fragments import FragmentStore
from morrow.workspace.errors import DataValidationError
from morrow.workspace.executor import Executor
from morrow.workspace.files import write_atomically, write_text_atomically


class RetryingExecutor(Executor):
    """Pickles each task and runs it twice. The first attempt leaves a partial file at `temporary_path`."""

    def __init__(self, temporary_path):
        self.temporary_path = temporary_path

    def map(self, function, values):
        for value in values:
            task, argument = pickle.loads(pickle.dumps((function, value)))
            task(argument)
            self.temporary_path.parent.mkdir(parents=True, exist_ok=True)
            self.temporary_path.write_bytes(b"half")
            yield pickle.loads(pickle.dumps(task(argument)))


def write_day(harness, day_number):
    ids = pl.format("e{}", pl.int_range(100) + 100 * day_number)
    harness.write_file(
        f"log/{harness.get_day(day_number)}.csv", harness.make_orders(day_number).with_columns(event_id=ids)
    )
    harness.write_file(f"crm/{harness.get_day(day_number)}.csv", f"user_id,score\nu1,{day_number}\n")


def write_sources(harness):
    harness.options = {"path": "source/log", "items": "source/items", "tables": {"crm": "source/crm"}}
    harness.write_file("items/a.csv", "item_id,category\nA,tea\nB,tea\n")
    harness.write_file("items/b.csv", "item_id,category\nB,coffee\n")
    for day_number in (1, 2, 3):
        write_day(harness, day_number)


def test_tasks_are_picklable_and_idempotent(harness, other_harness):
    for target_harness in (harness, other_harness):
        write_sources(target_harness)
        target_harness.write_file("log/late.csv", "user_id,item_id,timestamp,event_id\nu,A,2024-03-02,e100\n")
    harness.ingest_through(3)
    executor = RetryingExecutor(other_harness.workspace.staging_directory / "log/days/.2024-03-01.parquet.1.draft")
    ingest_sources(other_harness.workspace, other_harness.get_day(3), other_harness.settings, executor)
    publish_staged_log(other_harness.workspace)
    assert harness.read_files("data") == other_harness.read_files("data")
    assert other_harness.log.read_catalog(other_harness.get_day(3)).drop("since").rows() == [
        ("A", "tea"),
        ("B", "coffee"),
    ]


def test_incremental_ingest_opens_only_new_files(harness, monkeypatch):
    write_sources(harness)
    harness.ingest_through(3)
    existing_digests = {name.removesuffix(".parquet") for name in harness.read_files("data/delivered/slices")}
    opened, tables, open_table = [], [], dimension_files.open_table
    read_fragment, scan = FragmentStore.read_fragment, deduplication._scan_event_ids
    monkeypatch.setattr(
        FragmentStore,
        "read_fragment",
        lambda fragment_store, fragment_digest: (
            opened.append(fragment_digest) or read_fragment(fragment_store, fragment_digest)
        ),
    )
    monkeypatch.setattr(
        deduplication,
        "_scan_event_ids",
        lambda fragment_store, fragment_digest: opened.append(fragment_digest) or scan(fragment_store, fragment_digest),
    )
    monkeypatch.setattr(dimension_files, "open_table", lambda f, *rest: tables.append(f.name) or open_table(f, *rest))
    write_day(harness, 4)
    assert harness.ingest_through(4).height == 400
    assert opened
    assert existing_digests.isdisjoint(opened)
    assert tables == ["2024-03-04.csv"]
    assert harness.log.read_custom_features("user_id", harness.get_day(5)).rows() == [("u1", 4)]


def test_event_id_is_stored_on_day_of_last_occurrence(harness, monkeypatch):
    monkeypatch.setattr(deduplication, "HASH_BATCH_SIZE", 40)
    rng, expected_days = random.Random(0), {}
    for day_number in range(1, 5):
        rows = [(f"e{event}", harness.get_day(rng.randint(1, day_number))) for event in rng.sample(range(150), 60)]
        expected_days |= dict(rows)
        lines = "".join(f"u,{event},{day},{event}\n" for event, day in rows)
        harness.write_file(f"{harness.get_day(day_number)}.csv", f"user_id,item_id,timestamp,event_id\n{lines}")
        assert Counter(harness.ingest_through(day_number).select("item_id", "day").rows()) == Counter(
            expected_days.items()
        )


def test_event_ids_that_reset_daily_are_rejected(harness):
    for day_number in (1, 2, 3):
        harness.write_file(
            f"{harness.get_day(day_number)}.csv", harness.make_orders(day_number, 600).with_row_index("event_id")
        )
    with pytest.raises(DataValidationError, match=r"(?s)recur on other days.*events.columns.event_id"):
        harness.ingest_through(3)


def test_table_history_records_changes_and_reverts(harness):
    harness.write_file("log.csv", harness.make_orders(1))
    harness.options["items"] = "source/items.csv"
    runs = [(1, "tea"), (2, "tea"), (2, "soup"), (2, "tea"), (3, "jam"), (4, "jam"), (2, "tea"), (5, "tea")]
    for day_number, category in runs:
        harness.write_file("items.csv", f"item_id,category\nA,{category}\n")
        harness.ingest_through(day_number)
    assert [harness.log.read_catalog(harness.get_day(n))["category"].item() for n in (3, 4, 5, 6)] == [
        "tea",
        "jam",
        "jam",
        "tea",
    ]


def test_concurrent_writers_use_distinct_temporary_files(tmp_path):
    with write_atomically(tmp_path / "day") as temporary_path:
        temporary_path.write_text("slow")
        write_text_atomically(tmp_path / "day", "quick")
        assert (tmp_path / "day").read_text() == "quick"
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"day": "slow"}
