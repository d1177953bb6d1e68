"""Arrow types that databases export and Polars does not support."""

from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from morrow.events.parsing.table_io import read_prediction_rows, read_user_ids
from morrow.events.readers.arrow_types import convert_array
from morrow.events.readers.frames import convert_table

BIGNUMERIC, INDIA_TIMESTAMP = pa.decimal256(76, 38), pa.timestamp("us", "+05:30")
TIMESTAMP = datetime(2024, 3, 1, 20, tzinfo=UTC)
USER_IDS = ["123456789012345678901234567890", "70"]
TABLE = pa.table(
    {
        "user_id": pa.array(map(Decimal, USER_IDS), BIGNUMERIC),
        "item_id": pa.array([Decimal(10), Decimal(0)], pa.decimal256(40, 0)),
        "timestamp": pa.array([TIMESTAMP] * 2, INDIA_TIMESTAMP),
        "value": pa.array([Decimal("1.234"), Decimal(0)], BIGNUMERIC),
        "unused_decimal": pa.array([Decimal("-1e-30"), None], BIGNUMERIC),
        "unused_list": pa.array([[Decimal(1)], None], pa.list_(BIGNUMERIC)),
        "unused_struct": pa.array([{"at": TIMESTAMP}, None], pa.struct({"at": INDIA_TIMESTAMP})),
        "unused_map": pa.array([{"a": Decimal(1)}, None], pa.map_(pa.string(), BIGNUMERIC)),
        "unused_decimal32": pa.array([Decimal(1), None], pa.decimal32(5, 2)),
        "unused_uuid": pa.array([bytes(16), None], pa.uuid()),
        "unused_json": pa.array(["{}", None], pa.json_()),
    }
)
EXPECTED_ROWS = [(USER_IDS[0], "10", TIMESTAMP), (USER_IDS[1], "0", TIMESTAMP)]


@pytest.mark.parametrize("decimal", [None, ","])
def test_log_and_tables_are_read(harness, decimal):
    pq.write_table(TABLE, harness.write_file("log.parquet", b""))
    items = TABLE.drop_columns(["user_id", "timestamp"]).rename_columns({"value": "latitude"})
    pq.write_table(items, harness.write_file("items.parquet", b""))
    harness.options = {"items": "source/items.parquet", "decimal": decimal}
    rows = harness.ingest_through(1).sort("user_id")
    assert rows.select("user_id", "item_id", "timestamp").rows() == EXPECTED_ROWS
    assert rows["value"].to_list() == [1.234, 0]
    items = harness.log.read_catalog(harness.get_day(1))
    assert dict(items.select("item_id", "latitude").rows()) == {"10": 1.234, "0": 0}


def test_command_inputs_are_read(harness):
    pq.write_table(TABLE, path := harness.write_file("rows.parquet", b""))
    assert read_user_ids(path).to_list() == USER_IDS
    assert read_prediction_rows(path, harness.settings).drop("day").rows() == EXPECTED_ROWS


def test_pandas_decimals_beyond_128_bits_are_read():
    frame = pd.DataFrame({"user_id": TABLE["user_id"].to_pandas()})
    assert convert_table(frame, "users")["user_id"].to_list() == USER_IDS


def test_decimals_are_formatted_exactly():
    array = pa.array([None, *map(Decimal, ["0", "-100", "1.5", "-0.01"])], pa.decimal256(50, 2))
    assert convert_array(array).to_list() == [None, "0", "-100", "150e-2", "-1e-2"]
