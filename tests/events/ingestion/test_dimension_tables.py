"""Point-in-time reads of the items table and the custom tables, and the settings that init infers."""

from pathlib import Path

import polars as pl
import pytest
from morrow.events.schema_inference import describe_sources, infer_settings, split_column_options
from morrow.events.settings import CheckSettings, EventSettings
from morrow.events.sources.discovery import find_event_sources
from morrow.workspace.errors import DataValidationError, UsageError


@pytest.fixture
def harness_with_items(harness):
    harness.write_file("log.csv", pl.concat(harness.make_orders(day_number, 3) for day_number in range(1, 6)))
    harness.options["items"] = "source/items.csv"
    harness.write_file("items.csv", "item_id,category,secret\nA,tea,1\nB,tea,2\n")
    return harness


def test_catalog_change_is_valid_from_day_after_ingest(harness_with_items):
    harness_with_items.ingest_through(2)
    harness_with_items.write_file("items.csv", "item_id,category,provider_id\nA,coffee,p\nC,tea,p\n")
    harness_with_items.ingest_through(3)
    assert harness_with_items.log.read_catalog(harness_with_items.get_day(3)).rows() == [
        ("A", None, "tea"),
        ("B", None, "tea"),
    ]
    day_4_rows = (
        harness_with_items.log.read_catalog(harness_with_items.get_day(4))
        .select("item_id", "since", "category", "available")
        .rows()
    )
    assert day_4_rows == [
        ("A", harness_with_items.get_day(4), "coffee", 1),
        ("B", harness_with_items.get_day(4), "tea", 0),
        ("C", harness_with_items.get_day(4), "tea", 1),
    ]
    harness_with_items.ingest_through(4)
    assert sorted(harness_with_items.read_files("data/log/tables/items")) == ["2024-03-04.parquet", "first.parquet"]


def test_current_catalog_does_not_leak_into_earlier_run(harness_with_items):
    harness_with_items.ingest_through(2)
    day_2_files = harness_with_items.read_files()
    harness_with_items.write_file("items.csv", "item_id,category\nA,coffee\nB,tea\n")
    harness_with_items.ingest_through(4)
    harness_with_items.ingest_through(2)
    assert harness_with_items.read_files() == day_2_files


def test_truncated_catalog_is_rejected(harness_with_items):
    harness_with_items.write_file("items.csv", "item_id\n" + "".join(f"i{i}\n" for i in range(100)))
    harness_with_items.ingest_through(2)
    harness_with_items.write_file("items.csv", "item_id\ni1\n")
    with pytest.raises(DataValidationError, match="lost 99 items"):
        harness_with_items.ingest_through(3)


def test_custom_tables_join_as_of_day_and_retain_deleted_rows(harness_with_items):
    harness_with_items.options |= {
        "tables": {"crm": "source/crm.csv"},
        "users": "source/users.csv",
        "user_extra": ["Age"],
    }
    harness_with_items.write_file("users.csv", "user_id,age,email\nb,31,b@example.com\n")
    harness_with_items.write_file(
        "crm.csv", "user_id;date;Risk Score\na;2024-03-01;0,5\na;2024-03-03;0,9\na;2024-03-09;high\n"
    )
    harness_with_items.ingest_through(3)
    harness_with_items.write_file("crm.csv", "user_id,date,risk score\na,2024-03-04,0.1\n")
    harness_with_items.ingest_through(4)
    values_by_day = [
        harness_with_items.log.read_custom_features("user_id", harness_with_items.get_day(day_number)).rows()
        for day_number in (1, 3, 4, 5)
    ]
    assert values_by_day == [[("b", 31)], *([("a", risk, None), ("b", None, 31)] for risk in (0.5, 0.9, 0.1))]
    assert harness_with_items.log.read_custom_features("user_id", harness_with_items.get_day(5)).columns == [
        "user_id",
        "extra_crm_risk_score",
        "extra_users_age",
    ]
    assert harness_with_items.log.read_custom_features("item_id", harness_with_items.get_day(5)).shape == (0, 1)


def test_init_infers_column_mapping_and_date_order(harness):
    header = "InvoiceNo,StockCode,Quantity,InvoiceDate,UnitPrice,CustomerID,Position,Country\n"
    harness.write_file("log/1.csv", header + "1,A,2,03/05/2024 10:00,1.5,17850.0,Manager,UK\n")
    harness.write_file("log/2.csv", header + "2,B,1,03/13/2024 10:00,1.5,,Clerk,UK\n")
    items = harness.source_directory / "items.xlsx"
    pl.DataFrame({"StockCode": ["A"], "Description": ["Mug"], "Maker": [7]}).write_excel(items)
    columns, item_columns = split_column_options({"provider_id": "maker", "city": "Country"})
    initial_settings = EventSettings(
        path=f"{harness.source_directory}/log", items=str(items), columns=columns, item_columns=item_columns
    )
    settings = infer_settings(initial_settings)
    assert settings.columns == {
        **{"user_id": "CustomerID", "item_id": "StockCode", "timestamp": "InvoiceDate", "order_id": "InvoiceNo"},
        **{"price": "UnitPrice", "quantity": "Quantity", "slot": "", "city": "Country"},
    }
    assert settings.item_columns == {"item_id": "StockCode", "provider_id": "maker", "name": "Description"}
    lines = describe_sources(harness.workspace, settings, CheckSettings())
    assert lines[0] == "2 rows in 2 files: 1 users, 2 items, 2 days from 2024-03-05 to 2024-03-13 (UTC)."
    assert {'Not kept: "Position".', "Off: service quality (needs fulfilled)."} <= set(lines)
    assert "needs 14 days" in lines[-1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({}, "--column user_id=NAME"), ({"user_id": "woh"}, '"woh"'), ({"user_id": "who", "value": "sum"}, '"sum"')],
)
def test_init_reports_only_unresolved_columns(harness, columns, message):
    path = harness.write_file("log.csv", "who,sku,date\nu,A,2024-03-01\n")
    with pytest.raises(UsageError, match=message) as error:
        infer_settings(EventSettings(path=str(path), columns=columns))
    assert '"who", "sku", "date"' in str(error.value)


def test_path_inside_workspace_is_stored_as_relative(harness_with_items, tmp_path, monkeypatch):
    monkeypatch.chdir(harness_with_items.source_directory)  # the workspace's name has brackets
    initial_settings = EventSettings(path="l*.csv", items="items.csv")
    inside, outside = (
        infer_settings(initial_settings, Path("..")),
        infer_settings(initial_settings, tmp_path / "elsewhere"),
    )
    assert (inside.path, inside.items) == ("source/l*.csv", "source/items.csv")
    assert outside.path == f"{harness_with_items.source_directory}/l*.csv"
    for settings in (inside, outside):
        assert [source.name for source in find_event_sources(harness_with_items.workspace, settings)] == ["log.csv"]


@pytest.mark.parametrize("path", [".", "..", "**/*", "../**/*.*"])
def test_internal_files_are_excluded_from_sources(harness, path):
    harness.write_days([1, 2, 3])
    harness.write_file("../data/more.csv", harness.make_orders(3, 1).with_columns(user_id=pl.lit("new")))
    for name in ("morrow.json", "params.yaml", "metrics/gate.json", "models/a.parquet", "reports/backtest-1.csv"):
        harness.write_file(f"../{name}", "{}")
    harness.options["path"] = path
    assert harness.ingest_through(3).height == 301
    assert len(find_event_sources(harness.workspace, harness.settings)) == 4
    assert harness.validate_day(3, min_days=3, min_orders=1).warnings == []


def test_warning_lists_skipped_files(harness):
    harness.write_days([1, 2, 3])
    for name in ("_late.csv", "part-00000", "o3.dat", "_SUCCESS", "2024-03-03.done", ".DS_Store"):
        harness.write_file(name, "")
    init_lines = describe_sources(harness.workspace, harness.settings, CheckSettings())
    for lines in (init_lines, harness.validate_day(3, min_days=3, min_orders=1).format_lines()):
        assert any(line.endswith(': "_late.csv", "o3.dat", "part-00000".') for line in lines)
    with pytest.raises(UsageError, match=r'Skipped.*"part-00000"'):
        infer_settings(EventSettings(path=f"{harness.source_directory}/part-*"))


def test_column_names_and_values_are_unicode_normalized(harness_with_items):
    harness_with_items.options |= {"users": "source/users.csv", "user_extra": ["Catégorie"]}
    harness_with_items.write_file("users.csv", "user_id,cate\u0301gorie\na,e\u0301lite\nb,élite\n")
    harness_with_items.ingest_through(2)
    assert harness_with_items.log.read_custom_features("user_id", harness_with_items.get_day(2)).rows() == [
        ("a", "élite"),
        ("b", "élite"),
    ]
