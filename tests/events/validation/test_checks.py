"""Which days fail validation, and the state of the workspace after a failure."""

import polars as pl
import pytest
from morrow.events.validation.checks import Bound
from morrow.events.validation.expectations import check_rows
from morrow.workspace.errors import DataValidationError

DAY_15_FILE = "2024-03-15.csv"


@pytest.fixture
def harness_with_history(harness):
    harness.write_file("history.csv", pl.concat(harness.make_orders(day_number) for day_number in range(1, 15)))
    harness.ingest_through(14)
    return harness


def corrupt_dates(rows):
    unreadable = pl.when(pl.int_range(100) % 2 == 1).then(pl.lit("31/02/2024"))
    return rows.with_columns(timestamp=unreadable.otherwise(pl.col("timestamp").cast(str)))


INVALID_DAYS = {
    "has no events": lambda rows: rows.head(0),
    "5 order lines, where a usual Friday has 100": lambda rows: rows.head(5),
    "1,000 order lines": lambda rows: pl.concat(rows.with_columns(pl.col("user_id") + str(i)) for i in range(10)),
    "median line value of [45]": lambda rows: rows.with_columns(pl.col("value") * 100),
    "median line value of 0.0": lambda rows: rows.with_columns(pl.col("value") / 100),
    "no values in value": lambda rows: rows.drop("value"),
    "user_id on 3 of 100": lambda rows: rows.with_columns(pl.when(pl.int_range(100) < 3).then("user_id")),
    "50% of rows with the user, item and time": lambda rows: pl.concat(rows.with_columns(load=i) for i in (1, 2)),
    "100 rows with an out-of-range propensity, such as 35": lambda rows: rows.with_columns(propensity=35),
    "share their event_id": lambda rows: rows.with_columns(event_id=pl.int_range(100) // 2),
    r'2024-03-15.csv: 50 of 100 rows have a date that cannot be read \(line 3: "31/02/2024"\)': corrupt_dates,
}


@pytest.mark.parametrize("message", INVALID_DAYS)
def test_invalid_day_is_rejected_without_changing_log(harness_with_history, message):
    before = harness_with_history.read_files(), harness_with_history.read_files("data/delivered")
    harness_with_history.write_file(DAY_15_FILE, INVALID_DAYS[message](harness_with_history.make_orders(15)))
    with pytest.raises(DataValidationError, match=f"(?s){message}.*Nothing was changed"):
        harness_with_history.validate_day(15)
    assert (harness_with_history.read_files(), harness_with_history.read_files("data/delivered")) == before


def test_valid_day_passes_and_reports_dropped_rows(harness_with_history):
    rows = harness_with_history.make_orders(15, 200).write_csv()
    extra = ["u,A,2024-03-15,-3", "u,,2024-03-15,1", "u,B,2024-03-15,lots", rows.split()[1]]
    harness_with_history.write_file(DAY_15_FILE, rows + "\n".join(extra))
    report = harness_with_history.validate_day(15)
    assert report.left_out == {"a return or a cancellation": 1, "no item_id": 1, "a repeat of another row": 1}
    assert report.emptied == {"a number that cannot be read in value": 1}
    assert report.rows_of_day == 201 == harness_with_history.log.read(report.day, report.day).height
    assert report.off["service quality"] == "fulfilled"
    assert "basket value" not in report.off


def test_rejected_day_can_be_accepted_and_does_not_block_later_days(harness_with_history):
    harness_with_history.write_file(DAY_15_FILE, harness_with_history.make_orders(15, 5))
    harness_with_history.write_days([16])
    assert harness_with_history.validate_day(16).quarantined == {
        harness_with_history.get_day(15): "2024-03-15 has 5 order lines, where a usual Friday has 100."
    }
    accepted = {harness_with_history.get_day(15): "Snow"}
    report = harness_with_history.validate_day(15, accepted=accepted)
    assert (report.accepted, report.refused, report.rows_of_day) == ("Snow", False, 5)
    assert harness_with_history.validate_day(16, accepted=accepted).quarantined == {}


def test_volume_bounds_adapt_to_sustained_drop(harness_with_history):
    for day_number in (15, 16, 17):
        harness_with_history.write_file(f"{day_number}.csv", harness_with_history.make_orders(day_number, 10))
    assert not harness_with_history.validate_day(17).refused


def test_ingested_day_is_rejected_after_file_truncation(harness_with_history):
    harness_with_history.write_file(DAY_15_FILE, harness_with_history.make_orders(15))
    harness_with_history.ingest_through(15)
    harness_with_history.write_file(DAY_15_FILE, harness_with_history.make_orders(15).head(0))
    with pytest.raises(DataValidationError, match="has no events"):
        harness_with_history.validate_day(15)


def test_regularly_empty_weekday_counts_as_closed(harness):
    harness.write_days(day_number for day_number in range(1, 16) if day_number % 7 != 2)
    harness.write_file("2024-03-16.csv", harness.make_orders(16).head(0))
    assert harness.validate_day(16).closed
    harness.write_days([17])
    report = harness.validate_day(17)
    assert (report.closed, report.oddities) == (False, [])


def test_missing_day_is_rejected_until_later_day_has_events(harness_with_history):
    with pytest.raises(DataValidationError, match="--accept"):
        harness_with_history.validate_day(15)
    harness_with_history.write_days([16])
    assert harness_with_history.validate_day(15).closed


def test_validation_requires_14_days_and_1000_orders(harness):
    harness.write_file(
        "log.csv", pl.concat(harness.make_orders(day_number, 71 + (day_number > 8)) for day_number in range(1, 15))
    )
    with pytest.raises(DataValidationError, match=r"spans 13 days.*needs 14 days.*1,000 orders"):
        harness.validate_day(13, accepted={harness.get_day(13): "It cannot be accepted"})
    assert harness.validate_day(14).rows == 1000


@pytest.mark.parametrize("is_missing", [True, False], ids=["missing", "all-null"])
def test_bound_on_column_without_values_fails_with_cause(harness, is_missing):
    rows = harness.make_orders(1).with_columns(ordered=True, shown=False, value=pl.lit(None, pl.Float64))
    bounds = [Bound(name, "value", name, 0, None, 10, "a value of {:.2f}") for name in ("sum", "mean", "median")]
    results = check_rows(harness.get_day(1), rows.drop("value") if is_missing else rows, [], bounds)
    assert {result.name: result.message for result in results if not result.passed} == {
        bound.name: "2024-03-01 has no values in value." for bound in bounds
    }
