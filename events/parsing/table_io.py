"""Reading and writing of the small tables that commands take as input and produce as output."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from ...workspace.errors import DataValidationError, UsageError
from ...workspace.files import write_atomically
from ...workspace.filesystem import is_directory
from .. import limits
from ..canonical_columns import (
    EVENT_COLUMN_TYPES,
    ITEM_COLUMN_TYPES,
    REQUIRED_COLUMNS,
    ColumnType,
    infer_columns,
    list_aliases,
)
from ..columns import Column
from ..errors import UnreadableFileError, check_row_errors
from ..readers.formats import RawTable, open_table
from ..settings import EventSettings
from ..sources.discovery import get_file_source
from .typed_table import RAW_HASH_COLUMN, TypedTable, resolve_columns
from .values import strip_zero_fraction

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
ID_COLUMNS = [
    canonical_column
    for canonical_column, column_type in (EVENT_COLUMN_TYPES | ITEM_COLUMN_TYPES).items()
    if column_type == "id"
]


def read_typed_table(
    table: RawTable,
    columns: Mapping[str, str],
    column_types: Mapping[str, ColumnType],
    required_columns: tuple[str, ...],
    settings: EventSettings,
) -> tuple[pl.DataFrame, TypedTable]:
    """Load all of `table` into memory, with canonical column names and a `day` column.

    `columns`, `column_types`, `required_columns` and `settings` are those of TypedTable. The TypedTable is returned
    too, and the caller must check its row errors.
    """
    typed_table = TypedTable(table, columns, column_types, required_columns, settings)
    batches = []
    for batch in typed_table:
        batches.append(batch.drop(RAW_HASH_COLUMN))
        if sum(typed_table.row_counts.values()) > limits.MAX_TABLE_ROWS:
            raise UnreadableFileError(
                f"{table.name} has more than the limit of {limits.MAX_TABLE_ROWS:,} rows.", "Split the file."
            )
    if not batches:
        dtypes = {
            canonical_column: pl.Datetime("us", "UTC")
            if canonical_column == typed_table.timestamp_column
            else pl.String()
            for canonical_column in columns
        }
        return pl.DataFrame(schema=dtypes | {Column.DAY: pl.Date()}), typed_table
    rows = pl.concat(batches)
    return rows.with_columns(strip_zero_fraction(pl.col(typed_table.list_float_id_columns(None)))), typed_table


def _read_input_file(
    path: Path, canonical_columns: tuple[str, ...], required_columns: tuple[str, ...], settings: EventSettings
) -> pl.DataFrame:
    """Read a command's input file. No row may be skipped, so any row error raises UsageError."""
    known_columns = [
        name
        for canonical_column in canonical_columns
        for name in (*list_aliases(canonical_column), settings.columns.get(canonical_column, canonical_column))
    ]
    try:
        with open_table(get_file_source(path), settings, known_columns) as table:
            mapped_columns = resolve_columns(
                table,
                {
                    canonical_column: settings.columns.get(canonical_column, "")
                    for canonical_column in canonical_columns
                },
                (),
                "",
            )
            requested_columns = infer_columns(
                canonical_columns,
                table.header,
                mapped_columns
                | resolve_columns(
                    table, {canonical_column: canonical_column for canonical_column in canonical_columns}, (), ""
                ),
            )
            columns = resolve_columns(
                table,
                {
                    canonical_column: requested_columns.get(canonical_column, canonical_column)
                    for canonical_column in canonical_columns
                },
                required_columns,
                "Name it {role}.",
            )
            rows, typed_table = read_typed_table(table, columns, EVENT_COLUMN_TYPES, (Column.ITEM_ID,), settings)
            row_errors = itertools.chain(*typed_table.get_row_errors().values())
            if validation_error := check_row_errors(
                table.name, row_errors, sum(typed_table.row_counts.values()), max_error_fraction=0
            ):
                raise validation_error
    except DataValidationError as error:
        raise UsageError(str(error)) from error
    return rows


def read_user_ids(path: Path, settings: EventSettings | None = None) -> pl.Series:
    """Return the user ids in the file at `path`, in file order. `settings` gives the column mapping and format."""
    return _read_input_file(path, (Column.USER_ID,), (Column.USER_ID,), settings or EventSettings())[
        Column.USER_ID
    ].drop_nulls()


def read_prediction_rows(path: Path, settings: EventSettings) -> pl.DataFrame:
    """Return user_id, item_id, timestamp, source (if present) and day from the file at `path`, in file order.

    `settings` gives the column mapping and format.
    """
    rows = _read_input_file(path, (*REQUIRED_COLUMNS, Column.SOURCE), REQUIRED_COLUMNS, settings)
    return rows.select(name for name in (*REQUIRED_COLUMNS, Column.SOURCE, Column.DAY) if name in rows.columns)


def validate_output_path(path: Path) -> None:
    """Raise UsageError if `path` is a directory or has an unsupported extension."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UsageError(f"{path.name}: the output's name must end in {', '.join(OUTPUT_SUFFIXES)}.")
    if is_directory(path):
        raise UsageError(f"{path} is a directory. Give a file name.")


def write_table(rows: pl.DataFrame | Iterable[pl.DataFrame], path: Path) -> None:
    """Write `rows`, a frame or a non-empty stream of frames, to `path` in the format that its extension names."""
    validate_output_path(path)
    suffix = path.suffix.lower()
    batches = iter([rows] if isinstance(rows, pl.DataFrame) else rows)
    first_batch = next(batches)
    batches = itertools.chain([first_batch], batches)
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            if suffix == ".parquet":
                with pq.ParquetWriter(file, first_batch.clear().to_arrow().schema, compression="zstd") as writer:
                    for batch in batches:
                        writer.write_table(batch.to_arrow())
            elif suffix == ".jsonl":
                for batch in batches:
                    file.write(batch.write_ndjson().encode())
            else:
                separator = "\t" if suffix == ".tsv" else ","
                for batch_index, batch in enumerate(batches):
                    text = _escape_formulas(batch).write_csv(include_header=not batch_index, separator=separator)
                    file.write(text.encode())
    except OSError as error:
        if not error.errno:  # not a file system error: the batches may come from a cluster
            raise
        raise UsageError(
            f"{path} cannot be written: {error.strerror}. Free disk space or choose another path."
        ) from error


def _escape_formulas(rows: pl.DataFrame) -> pl.DataFrame:
    """Prefix `'` to strings that a spreadsheet would evaluate as formulas. Ids are exempt, as they are join keys."""
    text = pl.col(pl.String).exclude(ID_COLUMNS)
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(r"^[-+]?[\w.-]*$")
    return rows.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())
