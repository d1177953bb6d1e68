"""The schema of interactions, and the layout of a log directory."""

import hashlib
import io
from datetime import date
from pathlib import Path

import polars as pl

from .columns import Column

BASE_SCHEMA = pl.Schema(
    {
        Column.DAY: pl.Date(),
        Column.TIMESTAMP: pl.Datetime("us", "UTC"),
        Column.HOUR: pl.Int8(),
        Column.USER_ID: pl.String(),
        Column.ITEM_ID: pl.String(),
        Column.SHOWN: pl.Boolean(),
        Column.VIEWED: pl.Boolean(),
        Column.ORDERED: pl.Boolean(),
        Column.ORDER_ID: pl.String(),
    }
)
OPTIONAL_SCHEMA = pl.Schema(
    {
        Column.VALUE: pl.Float64(),
        Column.SESSION_ID: pl.String(),
        Column.SOURCE: pl.String(),
        Column.ROW: pl.Int16(),
        Column.SLOT: pl.Int16(),
        Column.RANDOM: pl.Boolean(),
        Column.PROPENSITY: pl.Float64(),
        Column.CANDIDATES: pl.Int32(),
        Column.FULFILLED: pl.Boolean(),
        Column.CITY: pl.String(),
        Column.DEVICE: pl.String(),
        Column.LANGUAGE: pl.String(),
        Column.LATITUDE: pl.Float64(),
        Column.LONGITUDE: pl.Float64(),
        Column.DELIVERY_FEE: pl.Float64(),
        Column.BUSY_FEE: pl.Float64(),
        Column.SERVICE_FEE: pl.Float64(),
        Column.DELIVERY_MINUTES: pl.Float64(),
        Column.VERSION: pl.Int32(),
        Column.ARM: pl.String(),
    }
)
INTERACTION_SCHEMA = pl.Schema(BASE_SCHEMA | OPTIONAL_SCHEMA)
MANIFEST_FILE = "manifest.json"


def get_partition_name(day: date) -> str:
    """Return the name of the partition for `day`, relative to the log directory."""
    return f"days/{day}.parquet"


def get_partition_path(log_directory: Path, day: date) -> Path:
    """Return the path of the partition for `day` in `log_directory`."""
    return log_directory / get_partition_name(day)


def list_non_null_columns(table: pl.DataFrame) -> list[str]:
    """Return the names of the columns of `table` that have a non-null value."""
    return [column.name for column in table if column.null_count() < table.height]


def read_column_names(file: Path) -> list[str]:
    """Return the column names of the Parquet `file`."""
    return pl.scan_parquet(file, glob=False, hive_partitioning=False).collect_schema().names()


def compute_digest(content: bytes | str) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 hash of `content`."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:32]


def serialize_parquet(table: pl.DataFrame, row_group_size: int = 1 << 20) -> bytes:
    """Serialize `table` to Parquet, with `row_group_size` rows in each row group.

    Equal tables give equal bytes, regardless of their chunks and the thread count.
    """
    buffer = io.BytesIO()
    table.rechunk().write_parquet(buffer, compression_level=1, row_group_size=row_group_size)
    return buffer.getvalue()
