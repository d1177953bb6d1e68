"""Parsing of an event file into fragments, one for each day."""

import tempfile
from collections.abc import Mapping
from datetime import date
from functools import partial
from pathlib import Path

import polars as pl

from ...workspace.errors import UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.paths import Workspace
from ..canonical_columns import (
    EVENT_COLUMN_TYPES,
    EVENT_VALUES,
    EXTRA_PREFIX,
    FLAG_COLUMNS,
    REQUIRED_COLUMNS,
    SERVER_COLUMNS,
    make_extra_name,
    normalize_name,
)
from ..columns import Column
from ..errors import UNCHANGED_MESSAGE, UnreadableFileError, describe_row_errors
from ..readers.formats import RawTable, open_table
from ..schema import OPTIONAL_SCHEMA, compute_digest
from ..settings import EventSettings
from ..sources.discovery import (
    SERVER_LOG_PREFIX,
    Source,
    compute_content_hashes,
    find_event_sources,
    parse_date_from_path,
)
from .fragments import (
    FileError,
    Fragment,
    ParsedFile,
    get_parse_cache_directory,
    hash_parser_code,
    run_cached,
    save_fragment,
)
from .tombstones import Tombstones, load_tombstones
from .typed_table import RAW_HASH_COLUMN, MissingColumnError, TypedTable, resolve_columns
from .values import strip_zero_fraction

PARSING_SETTINGS = {"columns", "extra", "event_values", "timezone", "source_timezone", "timestamp_format"}
PARSING_SETTINGS |= {"decimal", "separator", "encoding"}


def hash_parsing_settings(settings: EventSettings) -> str:
    """Return a digest of the fields of `settings` that affect parsing."""
    return compute_digest(settings.model_dump_json(include=PARSING_SETTINGS))


def parse_sources(
    workspace: Workspace,
    settings: EventSettings,
    executor: Executor = THREAD_EXECUTOR,
    cache_directory: Path | None = None,
) -> dict[str, ParsedFile]:
    """Parse each event file that `settings` and `workspace` name on `executor`, and return the results by file name.

    Results and fragments are cached in `cache_directory`, by default the workspace's, so no file is parsed twice.
    A fragment that the workspace has ingested is read from its history instead.
    """
    directory, sources, tombstones = (
        cache_directory or get_parse_cache_directory(workspace),
        find_event_sources(workspace, settings),
        load_tombstones(workspace),
    )
    context_digest = compute_digest(hash_parser_code() + hash_parsing_settings(settings) + "".join(tombstones.users))
    jobs = {
        compute_digest(context_digest + source.name + content_hash): partial(
            _parse_file, source, settings, tombstones, directory
        )
        for source, content_hash in zip(sources, compute_content_hashes(workspace, sources), strict=True)
    }
    return {
        source.name: parsed_file
        for source, parsed_file in zip(
            sources, run_cached(directory, workspace.ingested_directory, jobs, executor), strict=True
        )
    }


def raise_file_errors(files: Mapping[str, ParsedFile], day: date) -> None:
    """Raise if one of `files` is unreadable and may have days up to `day`.

    The error is a UsageError if there are several exports and all lack a required column.
    """
    exports = [file for name, file in files.items() if not name.startswith(SERVER_LOG_PREFIX)]
    for file_error in filter(None, (file.fault for file in files.values())):
        if (
            file_error.missing_column
            and len(exports) > 1
            and all(export.fault and export.fault.missing_column for export in exports)
        ):
            raise UsageError(f"{file_error.cause}\n{UNCHANGED_MESSAGE} {file_error.advice}")
        if file_error.day is None or file_error.day <= day:
            raise UnreadableFileError(file_error.cause, file_error.advice)


def _parse_file(source: Source, settings: EventSettings, tombstones: Tombstones, directory: Path) -> ParsedFile:
    if source.is_server_log:
        settings = EventSettings(timezone=settings.timezone, source_timezone="UTC", decimal=".")
    try:
        with open_table(
            source,
            settings,
            [settings.columns.get(canonical_column, canonical_column) for canonical_column in EVENT_COLUMN_TYPES],
        ) as table:
            return parse_table(table, settings, tombstones, directory, is_internal=source.is_server_log)
    except UnreadableFileError as error:
        day = max(filter(None, [error.day, parse_date_from_path(source.name)]), default=None)
        is_missing_column = isinstance(error, MissingColumnError)
        return ParsedFile(
            fault=FileError(cause=error.cause, advice=error.advice, day=day, missing_column=is_missing_column)
        )


def parse_table(
    table: RawTable, settings: EventSettings, tombstones: Tombstones, directory: Path, *, is_internal: bool
) -> ParsedFile:
    """Parse the events of `table` with `settings`, and save one fragment for each day in `directory`.

    Rows of the users in `tombstones` are dropped. `is_internal` means that Morrow wrote the table, so every column with
    a canonical name or the extra prefix is mapped.
    """
    if not table.header:
        return ParsedFile()
    mapped_names = set(map(normalize_name, settings.columns.values()))
    default_columns = {
        canonical_column: canonical_column
        for canonical_column in EVENT_COLUMN_TYPES
        if (is_internal or canonical_column not in SERVER_COLUMNS)
        and normalize_name(canonical_column) not in mapped_names
    }
    requested_columns = {
        canonical_column: name
        for canonical_column in EVENT_COLUMN_TYPES
        if (name := settings.columns.get(canonical_column, default_columns.get(canonical_column)))
    }
    extras = [*settings.extra, *(name for name in table.header if is_internal and name.startswith(EXTRA_PREFIX))]
    requested_columns |= {make_extra_name(name): name for name in sorted(extras, key=make_extra_name)}
    columns = resolve_columns(
        table,
        requested_columns,
        REQUIRED_COLUMNS[is_internal:],
        "Correct the file, or set events.columns.{role} in params.yaml.",
    )
    event_type_by_value = EVENT_VALUES | {
        normalize_name(raw_value): event_type for raw_value, event_type in settings.event_values.items()
    }

    def check_rows(rows: pl.DataFrame) -> list[tuple[str, pl.Series, str]]:
        violations = (
            [("erased", tombstones.get_erased_mask(rows[Column.USER_ID]), Column.ITEM_ID)]
            if Column.USER_ID in columns
            else []
        )
        if (event_types := _map_event_types(rows, event_type_by_value)) is not None:
            violations += [
                (Column.EVENT, event_types.is_null(), Column.EVENT),
                ("ignored", event_types == "ignore", Column.EVENT),
            ]
        return violations

    typed_table = TypedTable(table, columns, EVENT_COLUMN_TYPES, (Column.ITEM_ID,), settings, check_rows)
    with tempfile.TemporaryDirectory(prefix="morrow-") as spill_directory:
        # A file may be unsorted or larger than memory, so each batch is first partitioned by day on disk.
        spill_files: dict[date, list[Path]] = {}
        for batch_index, batch in enumerate(typed_table):
            events = _normalize_events(batch, _map_event_types(batch, event_type_by_value))
            for (day,), rows in events.partition_by(Column.DAY, as_dict=True, include_key=False).items():
                spill_files.setdefault(day, []).append(Path(spill_directory) / f"{day}-{batch_index}")
                rows.write_ipc(spill_files[day][-1], compression="lz4")
        row_errors = typed_table.get_row_errors()
        if undated_errors := row_errors.get(None):
            raise UnreadableFileError(*describe_row_errors(table.name, undated_errors, typed_table.row_counts[None]))
        fragments = {
            day: Fragment(digest=None, rows=typed_table.row_counts[day], problems=row_errors.get(day, []))
            for day in sorted(filter(None, typed_table.row_counts))
        }
        for day, files in spill_files.items():
            rows = pl.concat(pl.read_ipc(file.read_bytes()) for file in files)
            rows = _add_copy_index(
                rows.with_columns(strip_zero_fraction(pl.col(typed_table.list_float_id_columns(day))))
            )
            fragments[day].digest, fragments[day].has_orders = (
                save_fragment(rows, directory),
                rows[Column.ORDERED].any(),
            )
    return ParsedFile(header=table.header, roles=list(columns), days=fragments)


def _map_event_types(rows: pl.DataFrame, event_type_by_value: dict[str, str]) -> pl.Series | None:
    if Column.EVENT not in rows.columns:
        return None
    replacements = {
        raw_value: event_type_by_value.get(normalize_name(raw_value))
        for raw_value in rows[Column.EVENT].drop_nulls().unique()
    }
    return rows[Column.EVENT].replace_strict(replacements, default=None, return_dtype=pl.String)


def _normalize_events(rows: pl.DataFrame, event_types: pl.Series | None) -> pl.DataFrame:
    """Return `rows` with the three FLAG_COLUMNS and a value.

    A return has no flag set. It is retained because it may replace an earlier event.
    """
    default_dtypes = {
        Column.USER_ID: pl.String,
        Column.VALUE: pl.Float64,
        Column.PRICE: pl.Float64,
        Column.QUANTITY: pl.Float64,
    }
    present_columns = set(rows.columns)
    rows = rows.with_columns(
        pl.lit(None, dtype).alias(name) for name, dtype in default_dtypes.items() if name not in present_columns
    )
    flags = {flag: pl.col(flag).fill_null(False) if flag in present_columns else pl.lit(False) for flag in FLAG_COLUMNS}
    if event_types is not None:
        event_type_by_flag = dict(zip(FLAG_COLUMNS, ("impression", "view", "order"), strict=True))
        flags = {
            flag: (flags[flag] & (event_types == "impression")) | (event_types == event_type_by_flag[flag])
            for flag in FLAG_COLUMNS
        }
    elif present_columns.isdisjoint(FLAG_COLUMNS):
        flags[Column.ORDERED] = pl.lit(True)
    elif Column.SHOWN not in present_columns:
        flags[Column.SHOWN] = pl.lit(True)
    quantity = pl.col(Column.QUANTITY)
    value = pl.coalesce(
        Column.VALUE, (pl.col(Column.PRICE) * (quantity if Column.QUANTITY in present_columns else 1)).round(8)
    )
    is_return = pl.any_horizontal(value < 0, quantity < 0, (quantity == 0) & (value.fill_null(0) == 0))
    rows = rows.with_columns(
        **flags | {Column.ORDERED: flags[Column.ORDERED] & ~is_return.fill_null(False)}, value=value
    )
    rows = rows.with_columns(
        pl.when(Column.ORDERED).then(name) for name in (Column.VALUE, Column.FULFILLED) if name in rows.columns
    )
    output_columns = [Column.DAY, *REQUIRED_COLUMNS, *FLAG_COLUMNS, Column.EVENT_ID, Column.ORDER_ID, *OPTIONAL_SCHEMA]
    return rows.select(
        *(name for name in output_columns if name in rows.columns),
        pl.selectors.starts_with(EXTRA_PREFIX),
        RAW_HASH_COLUMN,
    )


def _add_copy_index(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `copy`, which numbers rows that differ only in unmapped columns, so that deduplication retains them."""
    mapped_rows = rows.drop(RAW_HASH_COLUMN)
    duplicates = pl.DataFrame({"kept": mapped_rows.hash_rows(), "raw": rows[RAW_HASH_COLUMN]}).with_row_index()
    duplicates = duplicates.filter(pl.col("kept").is_duplicated())
    if duplicates.is_empty():
        return mapped_rows
    duplicates = duplicates.with_columns(first=pl.col("raw").is_first_distinct())
    duplicates = duplicates.with_columns(copy=pl.col("first").cum_sum().over("kept") - 1)
    duplicates = duplicates.with_columns(pl.col("copy").first().over("raw")).filter(pl.col("copy") > 0)
    copy_indices = pl.repeat(None, rows.height, dtype=pl.UInt32, eager=True)
    return mapped_rows.with_columns(copy=copy_indices.scatter(duplicates["index"], duplicates["copy"]))
