"""Schema inference for `morrow init`, and the summary of the sources that it prints."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ..workspace.errors import DataValidationError, UsageError
from ..workspace.paths import Workspace
from .canonical_columns import (
    EVENT_COLUMN_TYPES,
    FLAG_COLUMNS,
    ITEM_COLUMN_TYPES,
    REQUIRED_COLUMNS,
    SERVER_COLUMNS,
    find_column,
    infer_columns,
    list_aliases,
    list_disabled_capabilities,
)
from .columns import Column
from .dates import get_today
from .errors import UnreadableFileError
from .ingestion.completeness import list_event_days, raise_no_events_error
from .ingestion.manifest import IngestionManifest
from .ingestion.placeholder_users import find_placeholder_ids
from .ingestion.stage import check_column_mapping
from .parsing.dimension_files import DIMENSION_COLUMN_TYPES, list_dimension_header_names, parse_dimension_tables
from .parsing.event_files import parse_sources
from .parsing.fragments import ParsedFile, get_fragment_path, get_parse_cache_directory
from .parsing.timestamps import DATE_ORDERS, parse_timestamps
from .parsing.typed_table import MissingColumnError, TypedTable, format_column_names, resolve_columns
from .readers.formats import RawTable, TableOpener, open_table
from .schema import read_column_names
from .settings import CheckSettings, EventSettings
from .sources.discovery import find_dimension_sources, find_sources, is_source_directory_missing, list_source_warnings
from .sources.paths import to_stored_path

UNMAPPED_COLUMNS_HINT = (
    "To keep one, give it a role in events.columns or list it in events.extra. Names go in events.items."
)
TIMEZONE_HINT = "To cut days at your own midnight, set events.timezone, such as Europe/London."


class MissingColumnAdvice(NamedTuple):
    """How the caller can map a required column of the event log, and of the items table. `{role}` is its name."""

    events: str
    items: str


COMMAND_LINE_ADVICE = MissingColumnAdvice(
    "Name it with --column {role}=NAME.", "Name it with --column items.{role}=NAME."
)


def split_column_options(columns: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Split `columns`, the `--column` options, into the mappings for the event log and for the items table.

    A canonical column that both have belongs to the items table only if it is written as items.ROLE.
    """
    item_columns = {
        canonical_column: name
        for canonical_column, name in columns.items()
        if canonical_column.startswith("items.")
        or canonical_column in ITEM_COLUMN_TYPES.keys() - EVENT_COLUMN_TYPES.keys()
    }
    event_columns = {
        canonical_column: name for canonical_column, name in columns.items() if canonical_column not in item_columns
    }
    return event_columns, {
        canonical_column.removeprefix("items."): name for canonical_column, name in item_columns.items()
    }


def infer_settings(settings: EventSettings, workspace: Path | None = None) -> EventSettings:
    """Return `settings` with the column mappings and the date order inferred from the files.

    Paths become absolute, or relative to the directory `workspace` if they are inside it.
    """
    paths = {
        name: _make_absolute(getattr(settings, name)) for name in ("path", "items", "users") if getattr(settings, name)
    }
    settings = settings.model_copy(
        update=paths
        | {
            "tables": {
                table_name: _make_absolute(table_pattern) for table_name, table_pattern in settings.tables.items()
            }
        }
    )
    current_workspace = Workspace(Path.cwd())
    tables = find_dimension_sources(current_workspace, settings)
    table_paths = {source.path for sources in tables.values() for source in sources}
    sources = [source for source in find_sources(settings.path, Path.cwd(), settings) if source.path not in table_paths]
    warnings = (
        []
        if sources or is_source_directory_missing(current_workspace, settings)
        else list_source_warnings(current_workspace, settings)
    )
    for name, matches in {"path": sources, **tables}.items():
        if not matches:
            advice = "Check the path, and put a glob in quotes."
            pattern = paths.get(name) or settings.tables[name]
            raise UsageError(
                "\n".join([f"There is no CSV, TSV, JSON Lines, Parquet or Excel file at {pattern}.", *warnings, advice])
            )
    settings = infer_table_settings(
        sources[0].name,
        [partial(open_table, source) for source in sources],
        partial(open_table, tables["items"][-1]) if settings.items else None,
        settings,
        COMMAND_LINE_ADVICE,
    )
    if not workspace:
        return settings
    stored_paths = {name: to_stored_path(path, workspace) for name, path in paths.items()}
    stored_tables = {name: to_stored_path(path, workspace) for name, path in settings.tables.items()}
    return settings.model_copy(update=stored_paths | {"tables": stored_tables})


def infer_table_settings(
    log_name: str,
    event_openers: Sequence[TableOpener],
    items_opener: TableOpener | None,
    settings: EventSettings,
    advice: MissingColumnAdvice,
) -> EventSettings:
    """Return `settings` with the column mappings and the date order inferred from tables.

    `event_openers` open the event log's tables in order, and `items_opener` the items table, if there is one. Errors
    call an empty log `log_name`, and give `advice` for a missing column.
    """
    update: dict[str, object] = {"columns": _infer_event_columns(log_name, event_openers, settings, advice.events)}
    settings = settings.model_copy(update=update)
    if not settings.timestamp_format:
        update["timestamp_format"] = _infer_date_order(event_openers, settings)
    if items_opener:
        update["item_columns"] = _infer_item_columns(items_opener, settings, advice.items)
    return settings.model_copy(update=update)


def _make_absolute(pattern: str) -> str:
    return pattern if "://" in pattern else str(Path(pattern).expanduser().absolute())


def _infer_event_columns(
    log_name: str, openers: Sequence[TableOpener], settings: EventSettings, advice: str
) -> dict[str, str]:
    """Infer the mapping from the first readable table and from the last, which may have columns added later."""
    known_columns = [
        *settings.columns.values(),
        *(name for canonical_column in EVENT_COLUMN_TYPES for name in list_aliases(canonical_column)),
    ]
    canonical_columns = [
        canonical_column for canonical_column in EVENT_COLUMN_TYPES if canonical_column not in SERVER_COLUMNS
    ]
    columns, errors = dict(settings.columns), []
    header: list[str] = []
    for ordered_openers in (openers, openers[:0:-1]):
        for opener in ordered_openers[:5]:
            try:
                with opener(settings, known_columns) as table:
                    if table.header:
                        inferred_columns = infer_columns(canonical_columns, table.header, columns)
                        resolve_columns(table, inferred_columns, REQUIRED_COLUMNS, advice)
                        columns, header = (
                            _disable_implausible_columns(
                                table, inferred_columns, columns, EVENT_COLUMN_TYPES, settings
                            ),
                            header + table.header,
                        )
                        break
            except UnreadableFileError as error:
                errors.append(error)
    if not header:
        if errors and isinstance(errors[0], MissingColumnError):
            raise UsageError(f"{errors[0].cause}\n{errors[0].advice}")
        raise errors[0] if errors else DataValidationError(f"{log_name} is empty. Give a log that has events.")
    for canonical_column, name in [*settings.columns.items(), *(("events.extra", name) for name in settings.extra)]:
        if name and not find_column(name, header):
            formatted_header = format_column_names(list(dict.fromkeys(header)))
            raise UsageError(
                f"There is no column {format_column_names([name])} for {canonical_column}. "
                f"The columns are {formatted_header}. Name one of them."
            )
    if not any(map(columns.get, (Column.EVENT, *FLAG_COLUMNS))):  # in a log of orders only, `row` is a line number
        columns |= {
            canonical_column: ""
            for canonical_column in (Column.ROW, Column.SLOT)
            if canonical_column in columns and canonical_column not in settings.columns
        }
    return {
        canonical_column: columns[canonical_column]
        for canonical_column in EVENT_COLUMN_TYPES
        if canonical_column in columns
    }


def _disable_implausible_columns(
    table: RawTable,
    inferred_columns: dict[str, str],
    explicit_columns: Mapping[str, str],
    column_types: Mapping,
    settings: EventSettings,
) -> dict[str, str]:
    """Unmap each inferred column whose values mostly have another type, such as a `position` column of job titles."""
    candidate_columns = {
        canonical_column: column
        for canonical_column, column in inferred_columns.items()
        if canonical_column not in explicit_columns and column_types[canonical_column] in ("number", "whole", "flag")
    }
    if not candidate_columns:
        return inferred_columns
    typed_table = TypedTable(table, candidate_columns, column_types, (), settings)
    rows = next(iter(typed_table), None)
    row_errors = [
        row_error
        for row_error in typed_table.get_row_errors().get(None, [])
        if row_error.code in ("number", "whole", "flag")
    ]
    return inferred_columns | {
        error.role: "" for error in row_errors if rows is not None and error.rows > 9 * rows[error.role].count()
    }


def _infer_date_order(openers: Sequence[TableOpener], settings: EventSettings) -> str | None:
    """Infer one date order for all tables: a daily file for 05/10 is ambiguous, but the one for the 13th is not."""
    column = settings.columns[Column.TIMESTAMP]
    for opener in openers[:40]:
        try:
            with opener(settings, list(settings.columns.values())) as table:
                typed_table = TypedTable(
                    table,
                    resolve_columns(table, {Column.TIMESTAMP: column}, (Column.TIMESTAMP,), ""),
                    EVENT_COLUMN_TYPES,
                    (),
                    settings,
                )
                if (batch := next(table.iter_batches(), None)) is None or batch.is_empty():
                    continue
                raw_values = batch[typed_table.columns[Column.TIMESTAMP]]
                if raw_values.dtype != pl.String or not raw_values.str.contains(r"^\d\d?[-/]\d\d?[-/]").any():
                    return None
                if (
                    not parse_timestamps(raw_values, settings)
                    .select(pl.col(DATE_ORDERS[0]).eq_missing(pl.col(DATE_ORDERS[1])).all())
                    .item()
                ):
                    return typed_table.date_order
        except UnreadableFileError:
            continue
    return None


def _infer_item_columns(opener: TableOpener, settings: EventSettings, advice: str) -> dict[str, str]:
    with opener(settings, list_dimension_header_names(settings)) as table:
        log_key_columns = resolve_columns(table, {Column.ITEM_ID: settings.columns[Column.ITEM_ID]}, (), "")
        inferred_columns = infer_columns(ITEM_COLUMN_TYPES, table.header, log_key_columns | settings.item_columns)
        if Column.ITEM_ID not in inferred_columns and (column := find_column("id", table.header)):
            inferred_columns[Column.ITEM_ID] = column
        try:
            resolve_columns(
                table,
                inferred_columns,
                (Column.ITEM_ID, *filter(inferred_columns.get, settings.item_columns)),
                advice,
            )
        except MissingColumnError as error:
            raise UsageError(f"{error.cause}\n{error.advice}") from error
        return _disable_implausible_columns(
            table, inferred_columns, settings.item_columns, DIMENSION_COLUMN_TYPES, settings
        )


def _parse_fragments(
    workspace: Workspace, settings: EventSettings
) -> tuple[dict[str, ParsedFile], dict[date, list[Path]]]:
    """Parse the sources in `settings` into the cache of `workspace`. Return them, and each day's fragment paths."""
    files = parse_sources(workspace, settings)
    days = list_event_days(files, {}, get_today(settings.timezone))
    if not days:
        raise_no_events_error(files, settings)
    check_column_mapping(files, settings, IngestionManifest())
    cache_directory = get_parse_cache_directory(workspace)
    return files, {
        day: [
            get_fragment_path(cache_directory, fragment.digest)
            for file in files.values()
            if (fragment := file.days.get(day)) and fragment.digest
        ]
        for day in days
    }


def infer_anonymous_user_ids(workspace: Workspace, settings: EventSettings) -> list[str]:
    """Return the dominant placeholder user ids in the sources of `settings`, parsed into the cache of `workspace`."""
    return find_placeholder_ids(_parse_fragments(workspace, settings)[1], include_history=True)


def describe_sources(workspace: Workspace, settings: EventSettings, checks: CheckSettings) -> list[str]:
    """Return the lines that summarize the sources in `settings`, and whether they meet the minimums in `checks`.

    This fills the parse cache of `workspace`, so the first run does not parse the files again.
    """
    files, fragment_paths = _parse_fragments(workspace, settings)
    days, paths = list(fragment_paths), sorted({path for paths in fragment_paths.values() for path in paths})
    non_null_columns = {name for path in paths for name in read_column_names(path)}
    schema = {
        Column.USER_ID: pl.String,
        Column.ITEM_ID: pl.String,
        Column.SHOWN: pl.Boolean,
        Column.ORDERED: pl.Boolean,
    }
    scan = pl.scan_parquet(paths, schema=schema, extra_columns="ignore", glob=False, hive_partitioning=False)
    user_id = pl.col(Column.USER_ID)
    row_count, user_count, item_count, impression_count, order_count = (
        scan.select(
            pl.len(),
            user_id.filter(~user_id.is_in(settings.anonymous_user_ids)).n_unique(),
            pl.n_unique(Column.ITEM_ID),
            pl.sum(Column.SHOWN, Column.ORDERED),
        )
        .collect(engine="streaming")
        .row(0)
    )
    disabled_capabilities = list_disabled_capabilities(
        non_null_columns if impression_count else non_null_columns - {Column.SHOWN}
    )
    mapped_columns = [name for name in (*settings.columns.values(), *settings.extra) if name]
    header = list(dict.fromkeys(name for file in files.values() for name in file.header))
    unmapped_columns = [name for name in header if not find_column(name, mapped_columns)]
    lines = [
        f"{row_count:,} rows in {len(files):,} file{'s' * (len(files) > 1)}: "
        f"{user_count:,} users, {item_count:,} items, "
        f"{len(days):,} days from {days[0]} to {days[-1]} ({settings.timezone}).",
        f"Roles: {_format_column_mapping(settings.columns)}.",
        *([f"Not kept: {format_column_names(unmapped_columns)}.", UNMAPPED_COLUMNS_HINT] if unmapped_columns else []),
        *([TIMEZONE_HINT] if settings.timezone == "UTC" else []),
        *list_source_warnings(workspace, settings),
    ]
    for name, table in parse_dimension_tables(workspace, days[-1], settings).items():
        mapping_text = f": {_format_column_mapping(settings.item_columns)}" if name == "items" else ""
        lines.append(f"The {name} table has {table.row_count if table else 0:,} rows{mapping_text}.")
    lines.append(
        "On: "
        + ", ".join(
            [
                "conversion",
                "retention",
                *(
                    capability
                    for capability in list_disabled_capabilities(())
                    if capability not in disabled_capabilities
                ),
            ]
        )
        + "."
    )
    lines += [f"Off: {capability} (needs {hint})." for capability, hint in disabled_capabilities.items()]
    lines += [f"Cannot be read: {file.fault.cause} {file.fault.advice}" for file in files.values() if file.fault][:3]
    row_errors = [
        error
        for file in files.values()
        for fragment in file.days.values()
        for error in fragment.problems
        if error.error_type.counts_as_error
    ]
    if row_errors:
        most_frequent = max(row_errors, key=lambda row_error: row_error.rows)
        setting = f" See {most_frequent.error_type.setting}." if most_frequent.error_type.setting else ""
        lines.append(
            f"{sum(error.rows for error in row_errors):,} rows cannot be read, "
            f"such as those with {most_frequent.text}.{setting}"
        )
    if (days[-1] - days[0]).days + 1 < checks.min_days or order_count < checks.min_orders:
        lines.append(f"Too little to run yet: Morrow needs {checks.min_days:,} days and {checks.min_orders:,} orders.")
    return lines


def _format_column_mapping(columns: Mapping[str, str]) -> str:
    return ", ".join(
        canonical_column if name == canonical_column else f"{canonical_column} = {format_column_names([name])}"
        for canonical_column, name in columns.items()
        if name
    )
