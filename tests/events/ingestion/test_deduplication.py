"""Duplicates, late events, corrections and file rotation: each event is stored exactly once."""

import shutil
from datetime import timedelta

import polars as pl
import pytest
from morrow.events.ingestion.completeness import list_complete_days
from morrow.events.parsing import event_files
from morrow.events.sources.discovery import compute_source_hashes
from morrow.workspace.errors import DataValidationError, UsageError

HEADER = "user_id,item_id,timestamp"


def count_rows_by_day(rows):
    return rows["day"].value_counts().sort("day")["count"].to_list()


def make_order_range(harness, first, last):
    return pl.concat(harness.make_orders(day_number) for day_number in range(first, last + 1))


def test_duplicate_file_does_not_change_log(harness):
    harness.write_days([1, 2])
    harness.ingest_through(2)
    before = harness.read_files()
    harness.write_file("again.tsv", harness.make_orders(2).reverse().with_columns(batch=7).write_csv(separator="\t"))
    harness.ingest_through(2)
    assert harness.read_files() == before


def test_duplicate_event_is_dropped_and_repeat_order_retained(harness):
    harness.write_file("2024-03-01.csv", f"{HEADER}\nu,A,2024-03-01 10:00:00\n")
    harness.write_file("2024-03-02.csv", f"{HEADER}\nu,A,2024-03-01 10:00:00\nu,A,2024-03-01 18:00:00\n")
    assert harness.ingest_through()["order_id"].n_unique() == harness.ingest_through().height == 2


def test_rows_differing_in_unmapped_column_are_distinct(harness):
    harness.write_file("log.csv", f"{HEADER},line\nu,A,2024-03-01,1\nu,A,2024-03-01,2\nu,A,2024-03-01,2\n")
    assert harness.ingest_through().height == 2


def test_late_order_changes_only_its_partition(harness):
    harness.write_days(range(1, 5))
    harness.ingest_through(4)
    before = harness.log.get_day_digests()
    harness.write_file(
        "2024-03-05.csv",
        pl.concat([harness.make_orders(5), harness.make_orders(3, 1).with_columns(user_id=pl.lit("late"))]),
    )
    assert count_rows_by_day(harness.ingest_through(5)) == [100, 100, 101, 100, 100]
    assert [day for day in before if before[day] != harness.log.get_day_digests()[day]] == [harness.get_day(3)]


@pytest.mark.parametrize("resent_timestamp", ["2024-03-01 10:00:00", "2024-03-02 09:00:00"])
def test_last_occurrence_of_event_id_is_retained(harness, resent_timestamp):
    harness.write_file(
        "orders.csv", f"{HEADER},event_id,fulfilled\nu,A,2024-03-01 10:00:00,e1,\nu,B,2024-03-01 11:00:00,e2,\n"
    )
    harness.ingest_through(1)
    harness.write_file("fixes.csv", f"{HEADER},event_id,fulfilled\nu,A,{resent_timestamp},e1,yes\n")
    rows = harness.ingest_through(2).sort("item_id")
    assert rows.select("item_id", "fulfilled").rows() == [("A", True), ("B", None)]
    assert str(rows["day"][0]) == resent_timestamp[:10]


def test_history_persists_after_file_deletion_unless_mirrored(harness):
    harness.write_days([1, 2])
    harness.ingest_through(2)
    shutil.rmtree(harness.source_directory)
    shutil.rmtree(harness.workspace.state_directory)
    harness.write_days([3])
    assert count_rows_by_day(harness.ingest_through(3)) == [100] * 3
    harness.options["mirror"] = True
    assert count_rows_by_day(harness.ingest_through(3)) == [100]


def test_file_overwritten_daily_accumulates_history(harness):
    for day_number in range(1, 5):
        late = harness.make_orders(day_number - 1, 1).with_columns(user_id=pl.lit("late")).head(day_number > 1)
        harness.write_file("latest.csv", pl.concat([late, harness.make_orders(day_number)]))
        rows = harness.ingest_through(day_number)
    assert count_rows_by_day(rows) == [101, 101, 101, 100]


@pytest.mark.parametrize("name", ["window.csv", "export-{}.csv"])
def test_rolling_export_stores_each_row_once(harness, name):
    for day_number in range(3, 8):
        shutil.rmtree(harness.source_directory, ignore_errors=True)
        harness.write_file(
            name.format(harness.get_day(day_number)),
            make_order_range(harness, day_number - 2, day_number).slice(30 * (day_number > 3)),
        )
        rows = harness.ingest_through(day_number)
    assert count_rows_by_day(rows) == [100] * 7
    assert (
        sum(pl.read_parquet(fragment).height for fragment in harness.read_files("data/delivered/slices").values())
        == 700
    )


@pytest.mark.parametrize(
    "apply_correction",
    [
        lambda rows: rows.with_columns(pl.col("value") * 2),
        lambda rows: rows.with_columns(pl.col("timestamp") + timedelta(minutes=5)),
        lambda rows: rows.slice(20),
    ],
)
@pytest.mark.parametrize("daily", [True, False])
def test_in_place_correction_matches_full_ingest(harness, other_harness, apply_correction, daily):
    def write_sources(target_harness, days):
        for name, rows in days.items() if daily else [("all", pl.concat(days.values()))]:
            target_harness.write_file(f"{name}.csv", rows)

    days = {harness.get_day(day_number): harness.make_orders(day_number) for day_number in (1, 2, 3)}
    write_sources(harness, days)
    harness.ingest_through(3)
    days[harness.get_day(2)] = apply_correction(days[harness.get_day(2)])
    for target_harness in (harness, other_harness):
        write_sources(target_harness, days)
        target_harness.ingest_through(3)
    assert harness.read_files() == other_harness.read_files()


def test_rerun_of_earlier_day_restores_its_log_and_retains_later_days(harness):
    harness.write_days(range(1, 6))
    harness.ingest_through(3)
    day_3_files = harness.read_files()
    harness.ingest_through(5)
    shutil.rmtree(harness.source_directory)
    harness.ingest_through(3)
    assert harness.read_files() == day_3_files
    assert count_rows_by_day(harness.ingest_through(5)) == [100] * 5


FUTURE_ROWS = [
    "u,A,2024-03-04 10:00:00,1.5\nrubbish\n\0\0,,,,,,,\nu,A,31/02/2024,x\n",
    'word,A,2024-03-04 10:00:00,"1,5"\n1.0,A,01/02/2024,1\n1.0,"open,2024-03-05\n1.0,A,2024-03-05,1\n',
    "1.0,A,2099-01-01 00:00:00,1e9\n",
]


@pytest.mark.parametrize("future_rows", FUTURE_ROWS)
def test_future_rows_do_not_change_log(harness, other_harness, future_rows):
    past = make_order_range(harness, 1, 3).with_columns(pl.col("user_id").str.slice(1) + ".0")
    harness.write_file("log.csv", past)
    other_harness.write_file("log.csv", past.write_csv() + future_rows)
    other_harness.write_file("2024-03-04.csv", b"\x81\xff\x00" * 50)
    other_harness.write_file("2024-04-03.csv", f"{HEADER}\nu,A,03/04/2024\n")
    other_harness.write_file("2024-03-05.csv", "other,columns\n1,2\n")
    other_harness.write_file("new.csv", f"{HEADER},city,event\nu,A,2024-03-06,Oslo,impression\n")
    assert harness.validate_day(3, min_days=3, min_orders=1) == other_harness.validate_day(3, min_days=3, min_orders=1)
    assert harness.read_files() == other_harness.read_files()


def test_unchanged_file_is_not_reparsed(harness, monkeypatch):
    harness.write_days([1, 2])
    harness.ingest_through(2)
    hashes, first_partition = (
        compute_source_hashes(harness.workspace, harness.settings),
        harness.workspace.log_directory / "days/2024-03-01.parquet",
    )
    inode, opened, open_table = first_partition.stat().st_ino, [], event_files.open_table
    monkeypatch.setattr(
        event_files, "open_table", lambda file, *rest: opened.append(file.name) or open_table(file, *rest)
    )
    harness.write_days([1, 3])
    harness.ingest_through(3)
    assert opened == ["2024-03-03.csv"]
    assert first_partition.stat().st_ino == inode
    assert hashes.items() < compute_source_hashes(harness.workspace, harness.settings).items()


def test_corrupt_partition_is_rebuilt(harness):
    harness.write_days([1])
    rows = harness.ingest_through(1)
    (harness.workspace.log_directory / "days/2024-03-01.parquet").write_bytes(b"half")
    assert harness.ingest_through(1).equals(rows)


def test_timezone_change_repartitions_only_if_source_files_exist(harness, other_harness):
    harness.write_days([1, 2, 3])
    other_harness.write_days([1, 2, 3])
    harness.ingest_through()
    harness.options = other_harness.options = {"timezone": "Asia/Tokyo", "source_timezone": "UTC"}
    assert harness.ingest_through().equals(other_harness.ingest_through())
    (harness.source_directory / "2024-03-01.csv").unlink()
    harness.options = {}
    with pytest.raises(UsageError, match=r"2024-03-01.csv no longer contains"):
        harness.ingest_through()


def test_day_is_complete_after_later_events_or_marker_file(harness):
    harness.write_days([1, 2, 4, 6])
    harness.write_file("2024-03-05.csv", HEADER)
    assert list_complete_days(harness.workspace, harness.settings) == [
        harness.get_day(day_number) for day_number in (1, 2, 4, 5)
    ]
    harness.write_file("2024-03-06.done", "")
    assert list_complete_days(harness.workspace, harness.settings)[-1] == harness.get_day(6)


def test_outlier_dates_do_not_affect_default_day_or_log_start(harness):
    harness.write_days([1, 2, 3])
    harness.write_file("strays.csv", f"{HEADER}\nu,A,1970-01-01\nu,A,2099-12-31\nu,A,2025-03-01\n")
    assert list_complete_days(harness.workspace, harness.settings) == [harness.get_day(1), harness.get_day(2)]
    assert harness.validate_day(3, min_days=3, min_orders=1).left_out == {"a stray date, far before the rest": 1}
    assert harness.log.get_days() == [harness.get_day(1), harness.get_day(2), harness.get_day(3)]


def test_file_overwritten_with_late_row_appends_row(harness):
    harness.write_file("o.csv", harness.make_orders(1))
    harness.ingest_through(1)
    harness.write_file("o.csv", f"{HEADER}\nlate,A,2024-03-01 20:00:00\n")
    assert harness.ingest_through(1).height == harness.ingest_through(1).height == 101


def test_current_day_is_corrected_in_place(harness):
    harness.write_file("o.csv", harness.make_orders(1).with_columns(user_id=pl.lit("a"), item_id=pl.lit("wrong")))
    with pytest.raises(DataValidationError):
        harness.validate_day(1)
    for rows in (
        harness.make_orders(1),
        harness.make_orders(1).with_columns(value=1.0),
        harness.make_orders(1).tail(10),
    ):
        harness.write_file("o.csv", rows)
        assert harness.ingest_through(1).select("item_id", "value").equals(rows.select("item_id", "value"))


def test_missing_source_directory_allows_only_ingested_days(harness):
    harness.write_days([1, 2, 3])
    harness.ingest_through(3)
    before = harness.read_files()
    shutil.rmtree(harness.source_directory)
    for path in ("source", "source/*.csv", "source/log.csv"):
        harness.options["path"] = path
        assert "events.path does not exist" in " ".join(
            harness.validate_day(3, min_days=3, min_orders=1).format_lines()
        )
        with pytest.raises(UsageError, match=r"events.path does not exist.*2024-03-04"):
            harness.ingest_through(4)
    assert harness.read_files() == before
