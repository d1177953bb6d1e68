"""Parsing of the items table and the custom tables into fragments, cached so that each file is parsed once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from ...workspace.errors import UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.paths import Workspace
from ..canonical_columns import (
    EXTRA_PREFIX,
    ITEM_COLUMN_TYPES,
    ColumnType,
    find_column,
    infer_columns,
    list_aliases,
    make_extra_name,
)
from ..columns import Column
from ..errors import RowError, UnreadableFileError, check_row_errors
from ..readers.formats import RawTable, open_table
from ..schema import compute_digest
from ..settings import EventSettings
from ..sources.discovery import Source, compute_content_hashes, find_dimension_sources, parse_date_from_path
from .fragments import (
    FileError,
    Fragment,
    FragmentStore,
    ParsedFile,
    get_parse_cache_directory,
    hash_parser_code,
    run_cached,
    save_fragment,
)
from .table_io import read_typed_table
from .tombstones import Tombstones, load_tombstones
from .typed_table import format_column_names, resolve_columns

UNDATED = date.min
DIMENSION_COLUMN_TYPES: dict[str, ColumnType] = {Column.USER_ID: "id", **ITEM_COLUMN_TYPES}
MAX_UNREADABLE_FRACTION = 0.01


@dataclass(frozen=True)
class ParsedDimensionTable:
    """The content of a dimension table's files up to some day.

    Keys are unique within a fragment, which has the column `since` if its rows are dated.
    """

    key: str
    days: dict[date, str]  # date or UNDATED -> fragment digest
    row_count: int
    excluded_counts: Counter[str]


def get_dimension_cache_directories(workspace: Workspace) -> tuple[Path, Path]:
    """Return the cache directories in `workspace` for the fragments of single files and for merged fragments."""
    return get_parse_cache_directory(workspace) / "tables", get_parse_cache_directory(workspace) / "merged"


def parse_dimension_tables(
    workspace: Workspace, day: date, settings: EventSettings, executor: Executor = THREAD_EXECUTOR
) -> dict[str, ParsedDimensionTable | None]:
    """Parse each dimension table in `settings` up to `day`, on `executor`, using the parse cache of `workspace`.

    The result is keyed by table name. A table that has no file maps to None.
    """
    file_cache_directory, merge_cache_directory = get_dimension_cache_directories(workspace)
    history_directory = workspace.ingested_directory.absolute()
    tombstones, tables = load_tombstones(workspace), find_dimension_sources(workspace, settings)
    context_digest = compute_digest(hash_parser_code() + settings.model_dump_json() + "".join(tombstones.users))
    jobs, job_sources = {}, []
    for name, sources in tables.items():
        for source, content_hash in zip(sources, compute_content_hashes(workspace, sources), strict=True):
            file_day = parse_date_from_path(source.name) if len(sources) > 1 or name not in ("items", "users") else None
            is_latest = name == "items" and source is sources[-1]
            cache_key = compute_digest(f"{context_digest} {name} {source.name} {content_hash} {file_day} {is_latest}")
            jobs[cache_key] = partial(
                _parse_file, name, source, file_day, is_latest, settings, tombstones, file_cache_directory
            )
            job_sources.append((name, source.name))
    files = dict(zip(job_sources, run_cached(file_cache_directory, history_directory, jobs, executor), strict=True))
    key_columns: dict[str, str] = {}
    fragments: dict[tuple[str, date], list[Fragment]] = {}
    for (name, file_name), parsed_file in files.items():
        for fragment_day, fragment in _select_fragments_until(day, file_name, parsed_file).items():
            if key_columns.setdefault(name, parsed_file.roles[0]) != parsed_file.roles[0]:
                raise UsageError(f"The {name} table has files of users and of items. Give each its own events.tables.")
            fragments.setdefault((name, fragment_day), []).append(fragment)
    merge_keys = {
        table_and_day: compute_digest(f"{context_digest} {table_and_day} {day_fragments}")
        for table_and_day, day_fragments in fragments.items()
        if len(day_fragments) > 1
    }
    merge_jobs = {
        cache_key: partial(
            _merge_fragments,
            fragment_day,
            key_columns[table_name],
            fragments[table_name, fragment_day],
            FragmentStore((history_directory, file_cache_directory)),
            merge_cache_directory,
        )
        for (table_name, fragment_day), cache_key in merge_keys.items()
    }
    for (name, fragment_day), parsed_file in zip(
        merge_keys, run_cached(merge_cache_directory, history_directory, merge_jobs, executor), strict=True
    ):
        fragments[name, fragment_day] = [parsed_file.days[fragment_day]]
    return {
        name: _summarize_fragments(
            name,
            key_columns.get(name, ""),
            {
                fragment_day: fragment
                for (table_name, fragment_day), (fragment,) in fragments.items()
                if table_name == name
            },
        )
        if sources
        else None
        for name, sources in tables.items()
    }


def parse_items_table(table: RawTable, day: date, settings: EventSettings, directory: Path) -> ParsedDimensionTable:
    """Parse `table` up to `day` as the only items file, with `settings`, and save its fragments in `directory`."""
    parsed_file = _parse_table("items", table, None, True, settings, Tombstones(), directory)
    return _summarize_fragments("items", parsed_file.roles[0], _select_fragments_until(day, table.name, parsed_file))


def _select_fragments_until(day: date, file_name: str, parsed_file: ParsedFile) -> dict[date, Fragment]:
    """Return a file's fragments up to `day`. Raise UnreadableFileError if too many of their rows are unparsable."""
    if parsed_file.fault and (parsed_file.fault.day or day) <= day:
        raise UnreadableFileError(parsed_file.fault.cause, parsed_file.fault.advice)
    fragments = {fragment_day: fragment for fragment_day, fragment in parsed_file.days.items() if fragment_day <= day}
    row_errors = (row_error for fragment in fragments.values() for row_error in fragment.problems)
    if validation_error := check_row_errors(
        file_name, row_errors, sum(fragment.rows for fragment in fragments.values()), MAX_UNREADABLE_FRACTION
    ):
        raise validation_error
    return fragments


def _summarize_fragments(name: str, key: str, fragments: dict[date, Fragment]) -> ParsedDimensionTable:
    row_errors = [row_error for fragment in fragments.values() for row_error in fragment.problems]
    excluded_counts = Counter[str]()
    for row_error in row_errors:
        excluded_counts[f"{row_error.text} in the {name} table"] += row_error.rows
    valid_row_count = sum(fragment.rows for fragment in fragments.values()) - sum(
        error.rows for error in row_errors if error.error_type.drops_row
    )
    return ParsedDimensionTable(
        key,
        {fragment_day: fragment.digest for fragment_day, fragment in sorted(fragments.items()) if fragment.digest},
        valid_row_count,
        excluded_counts,
    )


def _parse_file(
    name: str,
    source: Source,
    file_day: date | None,
    is_latest: bool,
    settings: EventSettings,
    tombstones: Tombstones,
    directory: Path,
) -> ParsedFile:
    try:
        with open_table(source, settings, list_dimension_header_names(settings)) as table:
            return _parse_table(name, table, file_day, is_latest, settings, tombstones, directory)
    except UnreadableFileError as error:
        return ParsedFile(fault=FileError(cause=error.cause, advice=error.advice, day=file_day))


def _parse_table(
    name: str,
    table: RawTable,
    file_day: date | None,
    is_latest: bool,
    settings: EventSettings,
    tombstones: Tombstones,
    directory: Path,
) -> ParsedFile:
    columns = resolve_dimension_columns(name, table, settings)
    configured_columns = [*settings.item_columns.values(), *settings.item_extra] if is_latest else []
    if missing_columns := [column for column in configured_columns if column and not find_column(column, table.header)]:
        raise UnreadableFileError(
            f"{table.name} has no column {format_column_names(missing_columns)}. "
            f"Its columns are {format_column_names(table.header)}.",
            "Correct the file, or events.item_columns or events.item_extra in params.yaml.",
        )
    key = next(iter(columns))
    rows, typed_table = read_typed_table(table, columns, DIMENSION_COLUMN_TYPES, (key,), settings)
    row_errors = typed_table.get_row_errors()
    rows = rows.sort(Column.DATE, maintain_order=True) if Column.DATE in columns else rows
    rows = rows.filter(~tombstones.get_erased_mask(rows[key])) if key == Column.USER_ID else rows
    groups = rows.drop(Column.DATE, strict=False).partition_by(Column.DAY, as_dict=True, include_key=False)
    fragments = {}
    for fragment_day, row_count in typed_table.row_counts.items():
        effective_day = fragment_day or (None if file_day in typed_table.row_counts else file_day)
        day_rows = groups.get((fragment_day,), rows.select(key).clear())
        day_rows = day_rows.with_columns(since=pl.lit(effective_day and effective_day + timedelta(1), pl.Date))
        fragments[effective_day or UNDATED] = _save_deduplicated(
            day_rows, key, row_count, row_errors.get(fragment_day, []), directory
        )
    return ParsedFile(roles=list(columns), days=fragments)


def _merge_fragments(
    day: date, key: str, fragments: Sequence[Fragment], fragment_store: FragmentStore, directory: Path
) -> ParsedFile:
    frames = (fragment_store.read_fragment(fragment.digest) for fragment in fragments if fragment.digest)
    rows = pl.concat([pl.DataFrame(schema={key: pl.String}), *frames], how="diagonal")
    row_errors = [row_error for fragment in fragments for row_error in fragment.problems]
    return ParsedFile(
        days={day: _save_deduplicated(rows, key, sum(fragment.rows for fragment in fragments), row_errors, directory)}
    )


def _save_deduplicated(
    rows: pl.DataFrame, key: str, row_count: int, row_errors: list[RowError], directory: Path
) -> Fragment:
    unique_rows = rows.unique(key, keep="last")
    if duplicate_count := rows.height - unique_rows.height:
        row_errors = [*row_errors, RowError(code="again", role=key, rows=duplicate_count, line=0, example="")]
    return Fragment(
        digest=save_fragment(sort_canonically(unique_rows, key), directory), rows=row_count, problems=row_errors
    )


def sort_canonically(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Sort one date's `rows` by `key` and order the columns canonically, so that equal tables give equal files."""
    column_order = dict.fromkeys([key, Column.SINCE, *ITEM_COLUMN_TYPES, *sorted(rows.columns)])
    return rows.select(name for name in column_order if name in rows.columns).sort(key)


def resolve_dimension_columns(table_name: str, table: RawTable, settings: EventSettings) -> dict[str, str]:
    """Map canonical column names to the columns of `table`, with the key column first.

    `table_name` is "items", "users" or the name of a custom table in `settings`.
    """
    advice = (
        "Correct the file, or set events.item_columns.{role} in params.yaml."
        if table_name == "items"
        else "Name it {role}."
    )
    key_columns = {"items": [Column.ITEM_ID], "users": [Column.USER_ID]}.get(
        table_name, [Column.USER_ID, Column.ITEM_ID]
    )
    log_key_columns = resolve_columns(table, {key: settings.columns.get(key, key) for key in key_columns}, (), advice)
    if table_name == "items":
        requested_columns = (
            {canonical_column: canonical_column for canonical_column in ITEM_COLUMN_TYPES}
            | log_key_columns
            | settings.item_columns
        )
        extras = {make_extra_name(column): column for column in settings.item_extra}
        return resolve_columns(table, requested_columns | extras, (Column.ITEM_ID,), advice)
    inferred_columns = infer_columns([*key_columns, Column.DATE], table.header, log_key_columns)
    if inferred_columns.keys() >= {Column.USER_ID, Column.ITEM_ID}:
        raise UnreadableFileError(
            f"{table.name} has both a user and an item column; a table has one key.", "Remove one of them."
        )
    key = next((key for key in key_columns if key in inferred_columns), key_columns[0])
    other_columns = [
        column for column in table.header if column not in inferred_columns.values() and not column.startswith("#")
    ]
    features = settings.user_extra if table_name == "users" else other_columns
    extras = {
        f"{EXTRA_PREFIX}{table_name}_{make_extra_name(column).removeprefix(EXTRA_PREFIX)}": column
        for column in features
    }
    return resolve_columns(table, {key: key} | inferred_columns | extras, (key, *extras), advice)


def list_dimension_header_names(settings: EventSettings) -> list[str]:
    """Return the column names that identify a dimension table's header: those in `settings`, and the aliases."""
    mapped_columns = [
        *settings.item_columns.values(),
        *(settings.columns.get(key, key) for key in (Column.USER_ID, Column.ITEM_ID)),
    ]
    return [
        *mapped_columns,
        *(name for canonical_column in DIMENSION_COLUMN_TYPES for name in list_aliases(canonical_column)),
    ]
