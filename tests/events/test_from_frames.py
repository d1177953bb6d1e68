"""An in-memory log, compared with the one that `morrow init` and ingest make from the same table in a file."""

import subprocess
import sys
import tempfile
from datetime import UTC, date, datetime, timedelta, timezone
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pytest
from loop_dataset import generate_days, get_date
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import build_event_log
from morrow.events.ingestion.stage import ingest_sources, publish_staged_log
from morrow.events.log import EventLog
from morrow.events.readers.frames import convert_table
from morrow.events.schema_inference import infer_settings
from morrow.events.settings import CheckSettings, EventSettings
from morrow.features.offline.stage import build_offline_store, update_daily_aggregates
from morrow.features.offline.store import OfflineStore
from morrow.features.settings import FeatureSettings
from morrow.training.policy.actions import add_impressions, read_orders
from morrow.workspace.errors import DataValidationError, UsageError
from morrow.workspace.executor import THREAD_EXECUTOR
from morrow.workspace.file_tree import load_file_tree
from morrow.workspace.paths import Workspace
from polars.testing import assert_frame_equal

LAST_DAY = date(2024, 3, 20)
ITEMS = pl.DataFrame(
    {
        "StockCode": [f"i{index}" for index in (*range(40), 3)],
        "Description": [f"Item {index}" for index in range(41)],
        "Category Name": [f"c{index % 4}" for index in range(41)],
        "Weight": np.linspace(1, 5, 41),
    }
)


@pytest.fixture(scope="module")
def orders():
    """Return 20 days of order lines with a retailer's column names, float ids, guests, returns and repeated rows."""
    rng, row_count = np.random.default_rng(0), 2000
    table = pl.DataFrame(
        {
            "Invoice No": np.arange(row_count) // 4,
            "StockCode": [f"i{index}" for index in rng.integers(40, size=row_count)],
            "Quantity": rng.choice([1, 2, 3, -1], row_count, p=[0.5, 0.3, 0.18, 0.02]),
            "InvoiceDate": [datetime(2024, 3, 1) + timedelta(seconds=3456 * (i // 4)) for i in range(row_count)],
            "UnitPrice": rng.integers(100, 900, row_count) / 100,
            "Customer ID": np.repeat(rng.choice([np.nan, *range(17850, 17900)], row_count // 4), 4),
            "Country": rng.choice(["UK", "FR"], row_count),
        },
        nan_to_null=True,
    )
    return pl.concat([table, table[::50]])


def build_log(events, items=None, checks=None, **settings):
    return build_event_log(events, items, EventSettings(**settings), CheckSettings(**checks or {}))


def ingest_files(directory, events, items, suffix, last_day=LAST_DAY, **settings):
    """Save the tables in `directory`, and return the log that init's inference and ingest make from the files."""
    for name, table in {"path": events, "items": items}.items():
        if table is not None:
            settings[name] = path = str(directory / f"{name}.{suffix}")
            if isinstance(table, pd.DataFrame):
                getattr(table, f"to_{suffix}")(path, index=False)
            else:
                getattr(table, f"write_{suffix}")(path)
    workspace = Workspace(directory / "workspace")
    ingest_sources(workspace, last_day, infer_settings(EventSettings(**settings)))
    publish_staged_log(workspace)
    return EventLog(workspace.log_directory)


def assert_logs_equal(actual, expected):
    assert actual.files == load_file_tree(expected.files)
    last_day = expected.get_days()[-1]
    assert_frame_equal(actual.read(None, last_day), expected.read(None, last_day), check_exact=True)
    assert_frame_equal(actual.read_catalog(last_day), expected.read_catalog(last_day), check_exact=True)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_pandas])
def test_order_log_matches_ingested_file(orders, tmp_path, convert, suffix):
    settings = {"timezone": "Asia/Tokyo", "extra": ["Country"], "item_extra": ["Weight"]}
    log = build_log(convert(orders), convert(ITEMS), **settings)
    assert_logs_equal(log, ingest_files(tmp_path, orders, ITEMS, suffix, **settings))
    rows = log.read(None, LAST_DAY)
    assert rows.height == orders.unique().filter(pl.col("Quantity") > 0).height
    assert "17850" in rows["user_id"] and set(rows["extra_country"]) == {"UK", "FR"}
    assert log.read_catalog(LAST_DAY).columns == ["item_id", "since", "name", "category", "extra_weight"]


def test_impression_log_matches_ingested_file(tmp_path):
    simulation = simulate(days=15, users=100, items=30, seed=0)
    log = build_log(simulation.events, simulation.items, {"min_orders": 1})
    last_day = simulation.events["timestamp"].max().date()
    expected = ingest_files(tmp_path, simulation.events, simulation.items, "parquet", last_day)
    assert_logs_equal(log, expected)
    assert log.read(None, last_day)["shown"].any()
    assert_stores_equal(log, expected, last_day, tmp_path / "aggregates")
    actual_actions, expected_actions = (
        add_impressions(read_orders(each, last_day), each, None, last_day, 0, THREAD_EXECUTOR)
        for each in (log, expected)
    )
    assert_frame_equal(actual_actions, expected_actions, check_exact=True)


def assert_stores_equal(log, expected_log, day, directory):
    store = build_offline_store(log, day, FeatureSettings(churn_days=7))
    update_daily_aggregates(expected_log, directory, day - timedelta(1), FeatureSettings(churn_days=7))
    assert store.files == load_file_tree(directory)
    expected = OfflineStore(expected_log, directory, day)
    assert len(store.users) and store.users.equals(expected.users)
    np.testing.assert_equal(*(vars(each.global_snapshot.daily_aggregates) for each in (store, expected)))
    histories = (each.read_histories([*expected.users, "unknown"]) for each in (store, expected))
    np.testing.assert_equal(*(vars(each.daily_aggregates) for each in histories))


@pytest.mark.parametrize("offset", [-5, 1, 4])
def test_offline_store_matches_directory(orders, tmp_path, offset):
    expected_log = ingest_files(tmp_path, orders, ITEMS, "csv")
    assert_stores_equal(build_log(orders, ITEMS), expected_log, LAST_DAY + timedelta(offset), tmp_path / "aggregates")


def test_pandas_dtypes_match_csv(orders, tmp_path):
    table = orders.to_pandas().astype({"Customer ID": "Int64", "Country": "category", "UnitPrice": "Float64"})
    table["InvoiceDate"] = table["InvoiceDate"].dt.tz_localize(timezone(timedelta(hours=5, minutes=30)))
    table["StockCode"] = [int(code[1:]) if code < "i2" else code for code in table["StockCode"]]
    table.loc[:2, "StockCode"] = [None, np.nan, pd.NA]
    table["Invoice No"] = table["Invoice No"].astype("category")
    table[7] = [{"a": 1}, "text"] * (len(table) // 2)
    table.index = pd.Index(np.arange(len(table))[::-1], name="user_id")
    settings = {"extra": ["Country"], "timezone": "Asia/Kolkata"}
    assert_logs_equal(build_log(table, **settings), ingest_files(tmp_path, table, None, "csv", **settings))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([1, "a", None, np.nan, pd.NaT]), ["1", "a", None, None, None]),
        (pd.Series([1, 2.5, None], dtype=object), [1, 2.5, None]),
        (pd.Series([True, pd.NA], dtype=object), [True, None]),
        (pd.Series([2**70, 1]), [str(2**70), "1"]),
        (pd.Series([None, None]), [None, None]),
        (pd.Series([UUID(int=1)]), [str(UUID(int=1))]),
        (pd.Series([[1], None]), [[1], None]),
        (pd.Series([date(2024, 3, 1), datetime(2024, 3, 1, 9)]), ["2024-03-01", "2024-03-01 09:00:00"]),
        (
            pd.Series([datetime(2024, 3, 1, tzinfo=UTC), datetime(2024, 3, 1)]),
            ["2024-03-01 00:00:00+00:00", "2024-03-01 00:00:00"],
        ),
        (pd.Series([1, "a", None], dtype="category"), ["1", "a", None]),
        (pd.Series([None, None], dtype="category"), [None, None]),
        (pd.Series(["a", None], dtype="string[pyarrow]"), ["a", None]),
        (pd.Series([1.5, None], dtype="Sparse[float]"), [1.5, None]),
        (pd.Series(["2024-03-01", None], dtype="period[D]"), ["2024-03-01", None]),
    ],
)
def test_pandas_column_keeps_its_values(column, expected):
    assert convert_table(column.to_frame("column"), "events")["column"].to_list() == expected


def test_polars_object_column_is_read_as_text(orders):
    user_ids = pl.Series("Customer ID", [UUID(int=index % 9) for index in range(orders.height)], pl.Object)
    assert str(UUID(int=1)) in build_log(orders.with_columns(user_ids)).read(None, LAST_DAY)["user_id"]


def test_settings_override_inference_and_date_order_is_inferred(orders, tmp_path):
    table = orders.with_columns(pl.col("InvoiceDate").dt.strftime("%d/%m/%Y %H:%M"), position=pl.lit("manager"))
    items = ITEMS.with_columns(day=pl.date(2024, 3, pl.int_range(pl.len()) % 25 + 1))
    settings = {"columns": {"user_id": "Country", "order_id": ""}, "item_columns": {"category": "Description"}}
    log = build_log(table, items, **settings)
    assert_logs_equal(log, ingest_files(tmp_path, table, items, "csv", **settings))
    assert set(log.read(None, LAST_DAY)["user_id"]) == {"UK", "FR"}


def test_outlier_dates_do_not_extend_log(orders, tmp_path):
    outliers = [datetime(1970, 1, 1), datetime(2025, 1, 1), datetime(2150, 1, 1)]
    table = pl.concat([orders, orders.head(3).with_columns(InvoiceDate=pl.Series(outliers), Quantity=pl.lit(1, int))])
    log = build_log(table)
    assert (log.get_days()[0], log.get_days()[-1]) == (date(2024, 3, 1), LAST_DAY)
    assert_logs_equal(log, ingest_files(tmp_path, table, None, "parquet"))


def corrupt_timestamps(orders, first_index):
    is_valid = pl.int_range(pl.len()) < first_index
    return orders.with_columns(pl.when(is_valid).then(pl.col("InvoiceDate").cast(str)).otherwise(pl.lit("unknown")))


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda orders: build_log("orders.csv"), UsageError, "events must be a Polars .* not str"),
        (lambda orders: build_log(orders, ITEMS["StockCode"]), UsageError, "items must be .* not Series"),
        (lambda orders: build_log(orders.clear()), DataValidationError, "events is empty"),
        (lambda orders: build_log(pd.DataFrame()), DataValidationError, "events is empty"),
        (lambda orders: build_log(orders, pl.DataFrame()), DataValidationError, "items is empty"),
        (lambda orders: build_log(orders.drop("Customer ID")), UsageError, "events.columns.user_id in settings"),
        (lambda orders: build_log(pd.DataFrame([[1, 2, 3]])), UsageError, 'Its columns are "0", "1", "2"'),
        (lambda orders: build_log(orders, ITEMS.drop("StockCode")), UsageError, "events.item_columns.item_id"),
        (lambda orders: build_log(orders, columns={"value": "Total"}), UsageError, 'no column "Total" for value'),
        (lambda orders: build_log(orders, ITEMS, item_extra=["Size"]), DataValidationError, 'no column "Size"'),
        (lambda orders: build_log(orders, users="users.csv"), UsageError, "events.users"),
        (
            lambda orders: build_log(orders.to_pandas().rename(columns={"Country": "StockCode"})),
            DataValidationError,
            'two columns named "StockCode"',
        ),
        (
            lambda orders: build_log(corrupt_timestamps(orders, 1900)),
            DataValidationError,
            r'(?s)140 of 2,040 rows .* \(row index 1,900: "unknown"\).*events.timestamp_format in settings',
        ),
        (lambda orders: build_log(corrupt_timestamps(orders, 0)), DataValidationError, "a date that cannot be read"),
        (lambda orders: build_log(orders.with_columns(event=pl.lit("cart"))), DataValidationError, "no impression"),
        (lambda orders: build_log(orders, columns={"event_id": "Invoice No"}), DataValidationError, "to order_id"),
        (lambda orders: build_log(orders.head(1200)), DataValidationError, "(?s)spans 12 days.*checks.min_days"),
        (lambda orders: build_log(orders[::3]), DataValidationError, "(?s)1,000 orders.*checks.min_orders"),
    ],
)
def test_invalid_input_raises_with_advice_for_python(orders, call, error_type, message):
    with pytest.raises(error_type, match=message) as raised:
        call(orders)
    assert not any(text in str(raised.value) for text in ("params.yaml", "--column", "the file", "Nothing was changed"))


def test_unreadable_rows_within_limit_are_dropped(orders, tmp_path):
    table = corrupt_timestamps(orders, 2030)
    assert_logs_equal(build_log(table), ingest_files(tmp_path, table, None, "csv"))


def test_no_file_is_left(orders, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    store = build_offline_store(build_log(orders, ITEMS), LAST_DAY, FeatureSettings())
    with pytest.raises(DataValidationError):
        build_log(orders.head(100))
    assert not list(tmp_path.iterdir()) and len(store.users) == 50


def test_pipeline_libraries_are_not_imported(orders, tmp_path):
    orders.write_parquet(path := tmp_path / "orders.parquet")
    script = f"""
import sys
import polars as pl
from morrow.events.from_frames import build_event_log
from morrow.events.settings import CheckSettings, EventSettings
from morrow.features.offline.stage import build_offline_store
from morrow.features.settings import FeatureSettings
log = build_event_log(pl.read_parquet({str(path)!r}), None, EventSettings(), CheckSettings())
build_offline_store(log, log.get_days()[-1], FeatureSettings())
print(sorted(sys.modules.keys() & {{"great_expectations", "feast", "dvc", "mlflow", "prefect"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_day_that_a_run_would_quarantine_is_left_out_unless_accepted():
    day = get_date(10)
    events = generate_days(20).with_columns(
        pl.col("value") * pl.when(pl.col("timestamp").dt.date() == day).then(100).otherwise(1)
    )
    with pytest.warns(UserWarning, match=f"{day} has .*checks.accepted"):
        log = build_event_log(events, None, EventSettings(), CheckSettings())
    assert (len(log.get_days()), log.get_quarantined_days()) == (19, [day])
    assert day in build_event_log(events, None, EventSettings(), CheckSettings(accepted={day: "A sale"})).get_days()
