"""The reader for every input table. It yields batches of named raw values from any supported format."""

import csv
import itertools
import lzma
import re
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from compression import zstd
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import ParseError

import duckdb
import fastexcel
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .. import limits
from ..canonical_columns import CANONICAL_COLUMN_BY_ALIAS, normalize_name
from ..errors import SourceUnavailableError, UnreadableFileError
from ..settings import EventSettings
from ..sources.discovery import Source, fetch_source
from .arrow_types import convert_array, drop_nested_values
from .decoding import INVALID_CHARACTER, check_decompressed_size, copy_bytes, copy_text, make_decoding_error
from .spreadsheets import check_workbook

RECORD_COLUMN, ERROR_COLUMN = "#record", "#fault"
VALUES_PER_BATCH = 4_000_000
JSON_BATCH_CHARACTERS = 16_000_000
OVERFLOW_FIELD_COUNT = 3
CORRUPT_FILE_ERRORS = (
    *(
        duckdb.InvalidInputException,
        duckdb.OutOfMemoryException,
        pa.ArrowException,
        fastexcel.FastExcelError,
        csv.Error,
        ParseError,
    ),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, OSError),
)
_thread_state = threading.local()


@dataclass(frozen=True)
class RawTable:
    """An open input table. `get_line_numbers` maps zero-based record indices to one-based line numbers."""

    name: str
    header: list[str]
    iter_raw_batches: Callable[[], Iterator[pl.DataFrame]]
    get_line_numbers: Callable[[Collection[int]], dict[int, int]] = lambda records: {
        record: record + 1 for record in records
    }
    separator: str | None = None
    has_invalid: bool = False  # some values may contain INVALID_CHARACTER
    is_frame: bool = False  # the header is certainly not data, and line numbers are zero-based row indices

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield batches of the non-empty rows, with strings trimmed.

        RECORD_COLUMN has each row's index, and ERROR_COLUMN the code of its structural error, if any.
        """
        offset = 0
        trimmed = pl.col(pl.String).str.strip_chars().replace("", None)
        for batch in self.iter_raw_batches():
            batch = batch.with_columns(pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String)).with_columns(trimmed)
            if ERROR_COLUMN not in batch.columns:
                batch = batch.with_columns(pl.lit(None, pl.String).alias(ERROR_COLUMN))
            yield batch.with_row_index(RECORD_COLUMN, offset).filter(
                pl.any_horizontal(pl.exclude(RECORD_COLUMN).is_not_null())
            )
            offset += batch.height


type TableOpener = Callable[[EventSettings, Collection[str]], AbstractContextManager[RawTable]]
"""Opens one table. It takes the parameters of `open_table` after `source`."""


@contextmanager
def open_table(source: Source, settings: EventSettings, known_columns: Collection[str]) -> Iterator[RawTable]:
    """Open `source` as a RawTable, with the format options in `settings`.

    `known_columns` are column names that the caller expects. They distinguish the header from a title above it.
    """
    opener = {"parquet": _open_parquet, "sheet": _open_spreadsheet, "json": _open_json_lines}.get(
        source.format or "text", _open_delimited
    )
    check_decompressed_size(source.name, source.size, source.size)
    with tempfile.TemporaryDirectory(prefix="morrow-") as directory:
        try:
            with fetch_source(source, Path(directory)) as local_source:
                table = opener(
                    local_source, settings, set(map(normalize_name, known_columns)), Path(directory, "table")
                )
            yield table
        except SourceUnavailableError:
            raise
        except CORRUPT_FILE_ERRORS as error:
            if isinstance(error, OSError) and error.errno:  # a system error, such as a full disk
                raise
            cause = str(error).replace(directory, "").splitlines() or [type(error).__name__]
            raise UnreadableFileError(
                f"{source.name} is corrupt or truncated: {cause[0][:200]}", "Export or copy it again."
            ) from error


def wrap_frame(name: str, frame: pl.DataFrame) -> RawTable:
    """Wrap `frame` as a RawTable, which error messages refer to as `name`."""
    return RawTable(
        name,
        frame.columns,
        lambda: frame.iter_slices(_compute_batch_size(frame.columns)),
        lambda record_indices: {index: index for index in record_indices},
        is_frame=True,
    )


def _compute_batch_size(header: Sequence[str]) -> int:
    return VALUES_PER_BATCH // max(len(header), 8)


def _execute_query(sql: str, *parameters: object, lines: pa.Table | None = None) -> duckdb.DuckDBPyConnection:
    if not hasattr(_thread_state, "database"):
        # Without a limit, DuckDB caches every block of a file that it has read.
        memory_config = {"memory_limit": "400MB", "temp_directory": ""}
        _thread_state.database = duckdb.connect(
            config={"threads": 1, "autoinstall_known_extensions": False, **memory_config}
        )
        _thread_state.database.execute("SET enable_progress_bar = false")
    cursor = _thread_state.database.cursor()
    return (cursor if lines is None else cursor.register("lines", lines)).execute(sql, parameters)


def make_column_names(table_name: str, fields: Sequence[str | None]) -> list[str]:
    """Return unique column names for the header `fields` of the table `table_name`.

    An empty or duplicate name gets the suffix `#` and its one-based position.
    """
    if len(fields) > limits.MAX_COLUMNS:
        raise UnreadableFileError(
            f"{table_name} has {len(fields):,} columns; the limit is {limits.MAX_COLUMNS:,}.", "Export fewer columns."
        )
    names = [(cell or "").strip().lstrip("#^").strip() for cell in fields]
    return [name if name.strip("*") and name not in names[:i] else f"{name}#{i + 1}" for i, name in enumerate(names)]


def _find_header_index(rows: Sequence[Sequence[str | None]], known_columns: set[str]) -> int:
    """Return the index of the first of `rows` that names the most canonical columns.

    If none names any, return the first that is not much shorter than the others. A data row may contain words such as
    `user` and `customer`, so an earlier row of the same width is preferred if it also names a canonical column, or if
    the later row matches in only one of several fields.
    """
    known_counts = [_count_known_columns(row, known_columns) for row in rows]
    non_empty_counts = [sum(bool(normalize_name(field or "")) for field in row) for row in rows]
    best_index = max(range(len(rows)), key=lambda i: (known_counts[i], 2 * non_empty_counts[i] > max(non_empty_counts)))
    same_width_indices = [i for i in range(best_index + 1) if non_empty_counts[i] == non_empty_counts[best_index]]
    matching_indices = [i for i in same_width_indices if known_counts[i]]
    return (
        same_width_indices
        if matching_indices == [best_index] and known_counts[best_index] == 1 < non_empty_counts[best_index]
        else matching_indices or same_width_indices
    )[0]


def _count_known_columns(row: Sequence[str | None], known_columns: set[str]) -> int:
    return len(
        {
            CANONICAL_COLUMN_BY_ALIAS.get(name, name)
            for name in known_columns.intersection(normalize_name(field or "") for field in row)
        }
    )


def _open_delimited(source: Source, settings: EventSettings, known_columns: set[str], file: Path) -> RawTable:
    line_count, has_quotes, has_invalid = copy_text(source, settings.encoding, file)
    with file.open(encoding="utf-8", newline="\n") as text:
        first_lines = list(itertools.islice(text, limits.MAX_HEADER_LINE))
    if not any(line.strip() for line in first_lines):
        if line_count > len(first_lines):
            raise UnreadableFileError(
                f"{source.name} has no header in its first {limits.MAX_HEADER_LINE} lines.",
                "Remove the empty lines above it.",
            )
        return RawTable(source.name, [], lambda: iter(()))
    separator_pattern = f"[,;\t|{re.escape(settings.separator or ',')}]"
    skip_lines = (
        _find_header_index(
            [re.split(separator_pattern, line, maxsplit=limits.MAX_COLUMNS) for line in first_lines], known_columns
        )
        + 1
    )
    if INVALID_CHARACTER in "".join(first_lines) and not _count_known_columns(
        re.split(separator_pattern, first_lines[skip_lines - 1]), known_columns
    ):
        raise make_decoding_error(source)
    separator = settings.separator or _detect_separator(first_lines[skip_lines - 1])
    csv.field_size_limit(limits.MAX_LINE_CHARACTERS)
    fields = next(csv.reader([first_lines[skip_lines - 1]], delimiter=separator, skipinitialspace=True))
    while fields and not fields[-1].strip():
        fields.pop()
    header = make_column_names(source.name, fields)
    overflow_columns = [f"#spare{i}" for i in range(OVERFLOW_FIELD_COUNT)]
    error_code: pl.Expr = pl.when(pl.any_horizontal(pl.col(overflow_columns).str.strip_chars() != "")).then(
        pl.lit("fields")
    )
    if has_quotes:
        # An unclosed quote merges the following rows into one field.
        unclosed_quote_pattern = f"\n(?:[^\n]*?\\x{{{ord(separator):x}}}){{{min(max(len(header) - 1, 1), 20)}}}"
        error_code = (
            pl.when(pl.any_horizontal(pl.all().str.contains(unclosed_quote_pattern)))
            .then(pl.lit("quote"))
            .otherwise(error_code)
        )
    record_count = 0

    def iter_batches() -> Iterator[pl.DataFrame]:
        nonlocal record_count
        record_count = 0
        result = _execute_query(
            """FROM read_csv(?, columns = ?, delim = ?, skip = ?, max_line_size = ?, quote = '"', escape = '"',
            header = false, auto_detect = false, null_padding = true, strict_mode = false, parallel = false)""",
            *(
                str(file),
                {f"c{i}": "VARCHAR" for i in range(len(header) + OVERFLOW_FIELD_COUNT)},
                separator,
                skip_lines,
            ),
            4 * limits.MAX_LINE_CHARACTERS,
        )
        for batch in result.to_arrow_reader(_compute_batch_size(header)):
            record_count += batch.num_rows
            yield (
                pl.DataFrame(batch.rename_columns(header + overflow_columns))
                .with_columns(error_code.alias(ERROR_COLUMN))
                .drop(overflow_columns)
            )

    def get_line_numbers(record_indices: Collection[int]) -> dict[int, int]:
        if not record_indices or record_count + skip_lines == line_count:
            return {record_index: record_index + skip_lines + 1 for record_index in record_indices}
        start_lines = enumerate(
            itertools.islice(_iter_record_start_lines(file, separator, skip_lines), max(record_indices) + 1)
        )
        return {record_index: record_index + skip_lines + 1 for record_index in record_indices} | {
            index: line for index, line in start_lines if index in record_indices
        }

    return RawTable(source.name, header, iter_batches, get_line_numbers, separator, has_invalid)


@lru_cache(maxsize=16)
def _detect_separator(header: str) -> str:
    """Detect the separator from `header` only, so that a malformed row cannot change how other rows are split."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as sample:
        Path(sample.name).write_text(header, encoding="utf-8")
        return _execute_query("SELECT Delimiter FROM sniff_csv(?, all_varchar = true)", sample.name).fetchall()[0][0]


def _iter_record_start_lines(file: Path, separator: str, skip_lines: int) -> Iterator[int]:
    """Yield the line number at which each record starts, allowing for empty lines and quoted newlines."""
    with file.open(encoding="utf-8", newline="\n") as text:
        reader = csv.reader(itertools.islice(text, skip_lines, None), delimiter=separator)
        start_line = 1
        for row in reader:
            if row:
                yield skip_lines + start_line
            start_line = reader.line_num + 1


def _open_json_lines(source: Source, settings: EventSettings, known_columns: set[str], file: Path) -> RawTable:
    text_statistics = copy_text(source, "utf-8" if source.is_server_log else settings.encoding, file)
    objects_sql = "(SELECT line, CASE WHEN line LIKE '{%' AND json_valid(line) THEN line END AS object FROM lines)"

    def iter_line_chunks() -> Iterator[pa.Table]:
        with file.open(encoding="utf-8", newline="\n") as text:
            while lines := text.readlines(JSON_BATCH_CHARACTERS):
                yield pl.Series("line", lines).str.strip_chars().to_frame().to_arrow()

    keys: set[str] = set()
    for lines in iter_line_chunks():
        key_rows = _execute_query(
            f"SELECT DISTINCT unnest(json_keys(object)) FROM {objects_sql}", lines=lines
        ).fetchall()
        keys.update(key for (key,) in key_rows)
        if len(keys) > limits.MAX_COLUMNS:
            break
    header = make_column_names(source.name, sorted(keys))
    if not header and any(pc.any(pc.not_equal(lines["line"], "")).as_py() for lines in iter_line_chunks()):
        raise UnreadableFileError(f"{source.name} has no line that is a JSON object.", "Write one on each line.")

    def iter_batches() -> Iterator[pl.DataFrame]:
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in sorted(keys)]
        sql = f"""SELECT {", ".join(f"cells[{i + 1}]" for i in range(len(keys)))}, fault FROM (
            SELECT json_extract_string(object, ?::VARCHAR[]) AS cells,
            CASE WHEN object IS NULL AND line != '' THEN 'json' END AS fault FROM {objects_sql})"""
        for lines in iter_line_chunks():
            for batch in _execute_query(sql, pointers, lines=lines).to_arrow_reader(_compute_batch_size(header)):
                yield pl.DataFrame(batch.rename_columns([*header, ERROR_COLUMN]))

    return RawTable(
        source.name, header, iter_batches if header else lambda: iter(()), has_invalid=text_statistics.has_invalid
    )


def _open_parquet(source: Source, settings: EventSettings, known_columns: set[str], file: Path) -> RawTable:
    copy_bytes(source, file)
    metadata = pq.read_metadata(file)
    uncompressed_bytes = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    # Run-length encoded rows have almost no uncompressed size, so each row counts as at least 16 bytes.
    check_decompressed_size(source.name, max(uncompressed_bytes, 16 * metadata.num_rows), source.size)
    header = make_column_names(source.name, metadata.schema.to_arrow_schema().names)

    def iter_batches() -> Iterator[pl.DataFrame]:
        # With dictionary encoding, a long string that every row repeats is in memory only once.
        string_columns = [column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"]
        with pq.ParquetFile(
            file, read_dictionary=[column_name for column_name in string_columns if "." not in column_name]
        ) as parquet:
            for batch in parquet.iter_batches(_compute_batch_size(header), use_threads=False):
                dictionary_columns = [column for column in batch.columns if pa.types.is_dictionary(column.type)]
                sizes = (
                    pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
                    for array in dictionary_columns
                )
                if sum(sizes) > limits.MAX_BATCH_BYTES:
                    raise UnreadableFileError(
                        f"{source.name} has over 1 GB of text in {batch.num_rows:,} rows.",
                        "Export it without its long text columns.",
                    )
                yield pl.DataFrame(
                    [
                        convert_array(drop_nested_values(array)).alias(name)
                        for name, array in zip(header, batch.columns, strict=True)
                    ]
                )

    return RawTable(source.name, header, iter_batches)


def _open_spreadsheet(source: Source, settings: EventSettings, known_columns: set[str], file: Path) -> RawTable:
    """Open the first sheet that has the most `known_columns`."""
    copy_bytes(source, file)
    check_workbook(source, file)
    workbook = fastexcel.read_excel(file.read_bytes())
    sheets = [
        workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        for name in workbook.sheet_names
    ]
    sheet_previews = [(sheet, sheet.head(limits.MAX_HEADER_LINE).rows()) for sheet in sheets if sheet.height]
    if not sheet_previews:
        return RawTable(source.name, [], lambda: iter(()))
    sheet, first_rows = max(
        sheet_previews, key=lambda pair: max(_count_known_columns(fields, known_columns) for fields in pair[1])
    )
    header_index = _find_header_index(first_rows, known_columns)
    fields = first_rows[header_index]
    header = make_column_names(source.name, fields)
    body = sheet.slice(header_index + 1).rename(dict(zip(sheet.columns, header, strict=True)))
    return RawTable(
        source.name,
        header,
        lambda: iter([body]),
        lambda record_indices: {index: index + header_index + 2 for index in record_indices},
    )
