"""Days, late rows and mapping changes that fail validation stay out of the log until corrected or accepted."""

import json
from datetime import datetime, time, timedelta

import polars as pl
import pytest
from loop_dataset import FIRST_DAY, generate_day, get_date
from morrow.events.erasure import contains_users, erase_from_history
from morrow.events.ingestion.completeness import list_complete_days
from morrow.events.ingestion.stage import hash_day_inputs
from morrow.training.datasets.labels import compute_labels
from morrow.workspace.errors import DataValidationError

HISTORY_DAYS = 21
SWAPPED_COLUMNS = {"user_id": "item_id", "item_id": "user_id"}


def get_day_number(harness, day_index):
    return (get_date(day_index) - harness.get_day(0)).days


def write_day(harness, day_index, rows=None):
    harness.write_file(f"{get_date(day_index)}.csv", generate_day(day_index) if rows is None else rows)


def run_day(harness, day_index, **check_settings):
    return harness.validate_day(get_day_number(harness, day_index), **check_settings)


def accept_day(harness, day_index):
    """Return the `checks` settings that `morrow run --accept` writes for `day_index`."""
    day = get_date(day_index)
    return {
        "accepted": {day: "Right"},
        "accepted_inputs": {day: hash_day_inputs(harness.workspace, day, harness.settings)},
    }


def read_day(harness, day_index):
    return harness.log.read(get_date(day_index), get_date(day_index))


def make_test_orders(day_index, row_count, item_id="test"):
    start = datetime.combine(get_date(day_index), time(3))
    return pl.DataFrame(
        {
            "user_id": [f"tester{index}" for index in range(row_count)],
            "item_id": item_id,
            "timestamp": [start + timedelta(seconds=index) for index in range(row_count)],
            "order_id": [f"t{day_index}-{index}" for index in range(row_count)],
            "value": 9.5,
        }
    )


def add_test_orders(day_index, row_count=4000):
    return pl.concat([make_test_orders(day_index, row_count), generate_day(day_index)])


def convert_to_cents(day_index):
    return generate_day(day_index).with_columns(pl.col("value") * 100)


def multiply_volume(day_index, factor):
    rows = generate_day(day_index)
    return pl.concat(rows.with_columns(pl.col("user_id", "order_id") + f"-{copy}") for copy in range(factor))


def post_orders(harness, rows):
    events = rows.with_columns(event=pl.lit("order"), timestamp=pl.col("timestamp").dt.to_string("%FT%T+00:00"))
    path = harness.workspace.server_log_directory / f"{get_date(HISTORY_DAYS)}T09-events.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    events.write_ndjson(path)


@pytest.fixture
def published(harness):
    """A harness that has published the day indices 0 to 20."""
    harness.write_file("history.csv", pl.concat(generate_day(day_index) for day_index in range(HISTORY_DAYS)))
    harness.ingest_through(get_day_number(harness, HISTORY_DAYS - 1))
    return harness


INVALID_DAYS = {
    "order lines, where a usual Monday": lambda: add_test_orders(21),
    "one item on 400 of": lambda: add_test_orders(21, 400),
    "median line value": lambda: convert_to_cents(21),
    "no values in value": lambda: generate_day(21).drop("value"),
    "out-of-range propensity": lambda: generate_day(21).with_columns(propensity=35),
}


@pytest.mark.parametrize("message", INVALID_DAYS)
def test_refused_day_stays_out_until_corrected(published, message):
    write_day(published, 21, INVALID_DAYS[message]())
    with pytest.raises(DataValidationError, match=message):
        run_day(published, 21)
    write_day(published, 22)
    report = run_day(published, 22)
    assert list(report.quarantined) == published.log.get_quarantined_days() == [get_date(21)]
    assert message in report.quarantined[get_date(21)]
    assert f"--date {get_date(21)} --accept" in " ".join(report.format_lines())
    assert read_day(published, 21).is_empty()
    assert (report.rows, report.days, report.oddities) == (published.log.read(None, get_date(22)).height, 22, [])
    write_day(published, 21)
    assert run_day(published, 22).quarantined == {}
    assert read_day(published, 21).height == generate_day(21).height


def test_quarantined_day_survives_rotation_and_joins_when_accepted(published):
    write_day(published, 21, add_test_orders(21))
    write_day(published, 22)
    run_day(published, 22)
    (published.source_directory / f"{get_date(21)}.csv").unlink()
    write_day(published, 23)
    assert list(run_day(published, 23).quarantined) == [get_date(21)]
    assert run_day(published, 23, **accept_day(published, 21)).quarantined == {}
    assert read_day(published, 21).height == add_test_orders(21).height


@pytest.mark.parametrize("separate_file", [False, True])
def test_removing_test_orders_from_undated_file_corrects_day(published, separate_file):
    history = [generate_day(day_index) for day_index in range(23)]
    published.write_file("history.csv", pl.concat(history + [make_test_orders(21, 4000)] * (not separate_file)))
    extra_file = published.write_file("extra.csv", make_test_orders(21, 4000).head(4000 * separate_file))
    assert list(run_day(published, 22).quarantined) == [get_date(21)]
    published.write_file("history.csv", pl.concat(history))
    extra_file.unlink()
    assert run_day(published, 22).quarantined == {}
    assert read_day(published, 21).height == generate_day(21).height


def test_log_equals_one_without_the_quarantined_day(published, other_harness):
    """The quarantined day resends an event id, which must not remove the published row."""
    days = {index: generate_day(index).with_row_index("event_id", index * 10_000) for index in (21, 23)}
    other_harness.write_file("history.csv", (published.source_directory / "history.csv").read_bytes())
    for harness in (published, other_harness):
        for day_index, rows in days.items():
            write_day(harness, day_index, rows)
    write_day(published, 22, convert_to_cents(22).with_row_index("event_id", 21 * 10_000))
    for harness in (published, other_harness):
        run_day(harness, 23)
    assert published.log.get_day_digests() == other_harness.log.get_day_digests()


def test_later_days_do_not_change_an_earlier_run(published):
    for day_index in range(21, 27):
        write_day(published, day_index, multiply_volume(day_index, 10) if day_index != 22 else None)
    report, files = run_day(published, 22), published.read_files()
    run_day(published, 26)
    assert (run_day(published, 22), published.read_files()) == (report, files)


@pytest.mark.parametrize("change", [lambda index: multiply_volume(index, 10), lambda index: generate_day(index)[:40]])
def test_volume_bounds_follow_change_after_two_quarantined_days(published, change):
    for day_index in range(21, 31):
        write_day(published, day_index, change(day_index))
    assert list(run_day(published, 30).quarantined) == [get_date(21), get_date(22)]


def test_repeated_test_orders_do_not_move_bounds(published):
    for day_index in range(21, 25):
        write_day(published, day_index, add_test_orders(day_index))
    write_day(published, 25)
    assert len(run_day(published, 25).quarantined) == 4


def test_accepting_one_day_is_enough_for_new_currency(published):
    for day_index in range(21, 56):
        write_day(published, day_index, convert_to_cents(day_index))
    with pytest.raises(DataValidationError, match="median line value"):
        run_day(published, 40)
    assert run_day(published, 55, **accept_day(published, 21)).quarantined == {}


def test_quarantined_weekday_is_not_usually_closed(published):
    for day_index in range(21, 49):
        write_day(published, day_index, None if day_index % 7 else add_test_orders(day_index, 400))
    write_day(published, 49, generate_day(49).head(0))
    with pytest.raises(DataValidationError, match="has no events"):
        run_day(published, 49)


@pytest.mark.slow
def test_first_run_keeps_lasting_changes_and_holidays_but_not_isolated_days(harness):
    days = {index: multiply_volume(index, 1).head(30 if index < 15 else 1000) for index in range(70)}
    days |= {index: convert_to_cents(index).with_columns(city=pl.lit("Oslo")) for index in range(40, 70)}
    days |= {30: generate_day(30).head(4), 2: add_test_orders(2), 25: add_test_orders(25), 20: convert_to_cents(20)}
    for day_index, rows in days.items():
        write_day(harness, day_index, rows)
    expected_days = [get_date(2), get_date(20), get_date(25)]
    assert list(run_day(harness, 68).quarantined) == list(run_day(harness, 69).quarantined) == expected_days


def test_day_published_without_checks_stays_and_takes_late_rows(published):
    write_day(published, 21, convert_to_cents(21))
    published.ingest_through(get_day_number(published, 21))
    write_day(published, 22, pl.concat([make_test_orders(21, 2), generate_day(22)]))
    report = run_day(published, 22)
    assert (report.quarantined, report.held_back) == ({}, {})
    assert read_day(published, 21).height == generate_day(21).height + 2


def test_retention_horizon_skips_quarantined_day(published):
    write_day(published, 21, convert_to_cents(21))
    write_day(published, 22)
    run_day(published, 22)
    labels = compute_labels(published.log, get_date(20), get_date(20), get_date(22), 1)
    assert labels["retention"].to_list() == labels["user_id"].is_in(generate_day(22)["user_id"].implode()).to_list()
    assert compute_labels(published.log, get_date(20), get_date(20), get_date(21), 1)["retention"].count() == 0


def test_erasure_covers_quarantined_and_held_back_rows(published):
    write_day(published, 21, add_test_orders(21))
    write_day(published, 22)
    post_orders(published, make_test_orders(18, 999))
    run_day(published, 22)
    users = pl.Series(["tester1", generate_day(18)["user_id"][0]])
    erase_from_history(published.workspace, users, get_date(22))
    assert not any(contains_users(file, users) for file in (published.workspace.root / "data").rglob("*.parquet"))
    assert published.log.read(None, get_date(22)).filter(item_id="test").is_empty()


def test_posted_flood_is_held_back_while_ordinary_late_rows_join(published):
    post_orders(published, make_test_orders(18, 999))
    write_day(published, 21, pl.concat([make_test_orders(18, 3, "i001"), generate_day(21)]))
    report = run_day(published, 21)
    assert {day: held.rows for day, held in report.held_back.items()} == {get_date(18): 999}
    assert "Held back 999 late" in " ".join(report.format_lines())
    assert (report.quarantined, read_day(published, 18).height) == ({}, generate_day(18).height + 3)
    assert run_day(published, 21) == report
    assert run_day(published, 21, **accept_day(published, 18)).held_back == {}
    assert read_day(published, 18).filter(item_id="test").height == 999


LATE_ROWS = {
    "one item on 30 of 30": lambda: make_test_orders(20, 30),
    "median line value": lambda: convert_to_cents(20).head(30),
    "order lines, where a usual Sunday": lambda: multiply_volume(20, 10),
}


@pytest.mark.parametrize("message", LATE_ROWS)
def test_invalid_late_rows_leave_log_unchanged_despite_earlier_acceptance(published, message):
    acceptance, files = accept_day(published, 20), published.read_files()
    published.write_file("late.csv", LATE_ROWS[message]())
    assert message in run_day(published, 20, **acceptance).held_back[get_date(20)].reason
    assert published.read_files() == files


def test_invalid_correction_of_published_day_is_held_back(published):
    write_day(published, 21)
    run_day(published, 21)
    expected_rows = read_day(published, 21)
    write_day(published, 21, convert_to_cents(21))
    with pytest.raises(DataValidationError, match="median line value"):
        run_day(published, 21)
    write_day(published, 22)
    assert list(run_day(published, 22).held_back) == [get_date(21)]
    assert read_day(published, 21).equals(expected_rows)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"columns": SWAPPED_COLUMNS}, "events.columns.item_id, events.columns.user_id"),
        ({"columns": {"value": ""}}, "events.columns.value"),
        ({"timezone": "Asia/Tokyo"}, "events.timezone"),
    ],
)
def test_mapping_change_is_refused_until_accepted_again(published, options, names):
    earlier_acceptance = accept_day(published, 20)
    before = published.read_files(), published.read_files("data/delivered")
    published.options = options
    with pytest.raises(DataValidationError, match=f"{names} would rewrite 21 published days"):
        run_day(published, 20, **earlier_acceptance)
    assert (published.read_files(), published.read_files("data/delivered")) == before
    report = run_day(published, 20, **accept_day(published, 20))
    assert (report.quarantined, report.held_back) == ({}, {})
    assert published.read_files() != before[0]
    write_day(published, 21)
    assert not run_day(published, 21).refused


def test_swap_is_refused_in_manifest_without_parsing_settings(published):
    path = published.workspace.ingested_directory / "manifest.json"
    content = {key: value for key, value in json.loads(path.read_bytes()).items() if key != "parsing"}
    path.unlink()
    path.write_text(json.dumps(content))
    published.options = {"columns": SWAPPED_COLUMNS}
    with pytest.raises(DataValidationError, match="would rewrite 21 published days"):
        run_day(published, 20)


def test_added_column_with_corrected_file_is_not_a_rewrite(published):
    rows = pl.concat(generate_day(day_index) for day_index in range(22))
    published.write_file("history.csv", rows.with_columns(pl.col("value") + 1, channel=pl.lit("web")))
    published.options = {"extra": ["channel"]}
    assert run_day(published, 21).held_back == {}
    assert read_day(published, 0)["extra_channel"].null_count() == 0


def test_isolated_later_row_does_not_complete_partial_day(harness):
    partial_day = generate_day(20).filter(pl.col("timestamp").dt.hour() < 12)
    harness.write_file("log.csv", pl.concat([*map(generate_day, range(20)), partial_day, generate_day(31).head(1)]))
    assert list_complete_days(harness.workspace, harness.settings) == [FIRST_DAY + timedelta(n) for n in range(20)]
    write_day(harness, 31)
    assert list_complete_days(harness.workspace, harness.settings)[-1] == get_date(20)
