"""Construction of an event log from in-memory tables, with the same code as ingest."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import date, timedelta
from pathlib import Path

import polars as pl

from ..workspace.errors import DataValidationError, UsageError
from ..workspace.file_tree import load_file_tree
from ..workspace.paths import Workspace
from .canonical_columns import EXTRA_PREFIX
from .columns import Column
from .dates import get_today
from .errors import UnreadableFileError, check_row_errors
from .ingestion.completeness import list_event_days
from .ingestion.dimension_history import INITIAL_FRAGMENT_KEY, update_table_history
from .ingestion.manifest import IngestionManifest, TableHistory, merge_fragments
from .ingestion.stage import IngestionSummary, publish_staged_log, sync_directory, write_staged_log
from .log import EventLog
from .parsing.dimension_files import (
    DIMENSION_COLUMN_TYPES,
    parse_items_table,
    resolve_dimension_columns,
    sort_canonically,
)
from .parsing.event_files import parse_table
from .parsing.fragments import FragmentStore, ParsedFile
from .parsing.table_io import read_typed_table
from .parsing.tombstones import Tombstones
from .parsing.typed_table import resolve_columns
from .readers.formats import RawTable, TableOpener, wrap_frame
from .readers.frames import Table, convert_table
from .schema_inference import MissingColumnAdvice, infer_table_settings
from .settings import CheckSettings, EventSettings
from .validation.quarantine import compute_quarantine
from .validation.stage import check_event_ids, check_log_size

_PYTHON_ADVICE = MissingColumnAdvice(
    "Name it with events.columns.{role} in settings.", "Name it with events.item_columns.{role} in settings."
)


def build_event_log(events: Table, items: Table | None, settings: EventSettings, checks: CheckSettings) -> EventLog:
    """Return the in-memory log that `morrow init` and ingest make from `events` and `items` as files.

    Each is a Polars or pandas table, and replaces `settings.path` or `settings.items`. Columns that `settings` does not
    map are inferred. The log ends on the last day with events, ignoring outlier dates and those after today.
    Earlier days that a first run would quarantine are left out, each with a warning.

    Raise UsageError for an argument of another type or a missing column. Raise DataValidationError if more rows are
    unreadable, or there are fewer days or orders, than `checks` allows.
    """
    if settings.users or settings.tables:
        raise UsageError(
            "events.users and events.tables name files, which only a workspace reads. "
            "Remove them from settings, or use `morrow init`."
        )
    with _rephrase_file_errors(), _create_temporary_workspace(None) as (workspace, fragment_store):
        event_table = _wrap_table("events", events, min_rows=1)
        item_table = None if items is None else _wrap_table("items", items, min_rows=0)
        item_opener = _make_opener(item_table) if item_table else None
        settings = infer_table_settings("events", [_make_opener(event_table)], item_opener, settings, _PYTHON_ADVICE)
        parsed = _parse_events(event_table, settings, fragment_store, checks.max_unreadable, is_internal=False)
        today = get_today(settings.timezone)
        if not (days := list_event_days({"events": parsed}, {}, today)):
            raise DataValidationError(
                f"events has no impression, view or order up to today, {today}. "
                "Check events.columns, events.event_values and events.timestamp_format in settings."
            )
        last_day, tables = days[-1], {}
        if item_table:
            parsed_items = parse_items_table(item_table, last_day, settings, fragment_store.directories[0])
            if parsed_items.days:
                tables["items"] = update_table_history("items", None, parsed_items, last_day, fragment_store)
        manifest = _stage_log(parsed, tables, last_day, settings, fragment_store, workspace)
        quarantine = compute_quarantine(
            manifest, IngestionManifest(), last_day, checks, IngestionSummary(), fragment_store
        )
        history = {day: statistics for day, statistics in manifest.profiles.items() if day not in quarantine.records}
        if message := check_event_ids(history, last_day):
            raise DataValidationError(f'{message}\nSet events.columns.event_id to "" in settings to ignore it.')
        if message := check_log_size(history, last_day, checks):
            raise DataValidationError(
                f"{message}\nPass more events, or lower checks.min_days and checks.min_orders in settings."
            )
        for record in quarantine.records.values():
            warnings.warn(f"{record.reason} It is left out, unless checks.accepted lists it.", stacklevel=3)
        publish_staged_log(workspace, manifest.model_copy(update={"quarantine": quarantine.records}))
        return EventLog(load_file_tree(workspace.log_directory))


def write_log(
    events: pl.DataFrame,
    catalog: pl.DataFrame | None,
    output_directory: Path,
    *,
    timezone: str = "UTC",
    tables: Mapping[str, pl.DataFrame] | None = None,
) -> EventLog:
    """Write `events` as a log in `output_directory`, with days in `timezone`, and return it.

    Columns must have their canonical names. `catalog` is the items table, and may have a `since` column. Each of
    `tables` has a key column and may have `date`.
    """
    settings = EventSettings(timezone=timezone)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with _rephrase_file_errors(), _create_temporary_workspace(output_directory.parent) as (workspace, fragment_store):
        parsed = _parse_events(wrap_frame("events", events), settings, fragment_store, 0, is_internal=True)
        last_day = date(9999, 1, 1)
        histories = {
            name: _save_table_history(_parse_dated_table(name, frame, settings), last_day, fragment_store)
            for name, frame in {"items": catalog, **(tables or {})}.items()
            if frame is not None and frame.height
        }
        _stage_log(parsed, histories, last_day, settings, fragment_store, workspace)
        sync_directory(workspace.staging_directory / "log", output_directory)
    return EventLog(output_directory)


@contextmanager
def _rephrase_file_errors() -> Iterator[None]:
    """Reword an UnreadableFileError for a caller who passed a table and settings, and has no file or params.yaml."""
    try:
        yield
    except UnreadableFileError as error:
        cause = error.cause.replace("(line ", "(row index ", 1)
        advice = error.advice.replace("the file", "the table").replace("params.yaml", "settings")
        raise DataValidationError(f"{cause}\n{advice}") from None


@contextmanager
def _create_temporary_workspace(parent_directory: Path | None) -> Iterator[tuple[Workspace, FragmentStore]]:
    with tempfile.TemporaryDirectory(prefix="morrow-", dir=parent_directory) as directory:
        workspace = Workspace(Path(directory))
        yield workspace, FragmentStore((workspace.staging_directory / "delivered",))


def _wrap_table(name: str, table: Table, *, min_rows: int) -> RawTable:
    frame = convert_table(table, name)
    if not frame.width or frame.height < min_rows:
        raise DataValidationError(f"{name} is empty: it has {frame.height:,} rows and {frame.width:,} columns.")
    return wrap_frame(name, frame)


def _make_opener(table: RawTable) -> TableOpener:
    return lambda settings, known_columns: nullcontext(table)


def _parse_events(
    table: RawTable,
    settings: EventSettings,
    fragment_store: FragmentStore,
    max_error_fraction: float,
    *,
    is_internal: bool,
) -> ParsedFile:
    """Parse `table` into `fragment_store`. Raise if over `max_error_fraction` of its rows are unreadable."""
    parsed = parse_table(table, settings, Tombstones(), fragment_store.directories[0], is_internal=is_internal)
    row_errors = (row_error for fragment in parsed.days.values() for row_error in fragment.problems)
    row_count = sum(fragment.rows for fragment in parsed.days.values())
    if error := check_row_errors(table.name, row_errors, row_count, max_error_fraction):
        raise error
    return parsed


def _stage_log(
    parsed: ParsedFile,
    tables: dict[str, TableHistory],
    last_day: date,
    settings: EventSettings,
    fragment_store: FragmentStore,
    workspace: Workspace,
) -> IngestionManifest:
    """Stage the log of `parsed` and `tables` up to `last_day` in `workspace`, and return its manifest."""
    manifest = merge_fragments(IngestionManifest(tables=tables), {"events": parsed}, last_day, settings, fragment_store)
    write_staged_log(manifest, last_day, fragment_store, workspace)
    return manifest


def _save_table_history(history: pl.DataFrame, last_run_day: date, fragment_store: FragmentStore) -> TableHistory:
    key, rows_by_date = history.columns[0], history.sort(Column.SINCE).partition_by(Column.SINCE, as_dict=True)
    fragments = {
        str(since or INITIAL_FRAGMENT_KEY): str(fragment_store.save(sort_canonically(rows, key)))
        for (since,), rows in rows_by_date.items()
    }
    return TableHistory(key=key, seen=last_run_day, parts=fragments)


def _parse_dated_table(name: str, frame: pl.DataFrame, settings: EventSettings) -> pl.DataFrame:
    table = wrap_frame(name, frame)
    columns = resolve_dimension_columns(name, table, settings)
    if name == "items":
        columns |= resolve_columns(
            table, {column: column for column in frame.columns if column.startswith(EXTRA_PREFIX)}, (), ""
        )
    rows, _ = read_typed_table(table, columns, DIMENSION_COLUMN_TYPES, (), settings)
    since = frame[Column.SINCE].cast(pl.Date) if Column.SINCE in frame.columns else pl.col(Column.DAY) + timedelta(1)
    return rows.select(next(iter(columns)), pl.exclude(next(iter(columns)), Column.DAY, Column.DATE), since=since)
