"""The history of the items table and the custom tables, so that current values do not leak into past rows."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from ...workspace.files import link_file
from ..canonical_columns import EXTRA_PREFIX
from ..columns import Column
from ..errors import UnreadableFileError
from ..parsing.dimension_files import UNDATED, ParsedDimensionTable, sort_canonically
from ..parsing.fragments import FragmentStore
from .manifest import TableHistory
from .statistics import count_numeric_values, is_numeric_column

INITIAL_FRAGMENT_KEY = "first"


def update_table_history(
    name: str,
    previous: TableHistory | None,
    parsed_table: ParsedDimensionTable,
    day: date,
    fragment_store: FragmentStore,
) -> TableHistory:
    """Return the history `previous` of the table `name`, updated with `parsed_table` from the run for `day`.

    Dated rows are added unchanged. Undated rows are added if they differ from `previous`, and are valid from the day
    after `day`. Only fragments that changed since the last run are read from `fragment_store`.
    """
    key, snapshot = parsed_table.key, parsed_table.days.get(UNDATED)
    dated_fragments = {str(d + timedelta(1)): fragment for d, fragment in parsed_table.days.items() if d != UNDATED}
    if previous is None or previous.key != key:
        fragments = ({INITIAL_FRAGMENT_KEY: snapshot} if snapshot else {}) | dated_fragments
        return TableHistory(key=key, seen=day, snapshot=None if dated_fragments else snapshot, parts=fragments)
    table = previous.model_copy(update={"seen": max(day, previous.seen)})
    fragments = dict(previous.parts)
    # An undated table is a current snapshot, so it does not apply to a day before the latest run.
    if snapshot and day >= previous.seen and (dated_fragments or snapshot != previous.snapshot):
        since = day + timedelta(1)
        fragments.pop(str(since), None)
        previous_rows = _read_latest_rows(
            (fragments[start] for start in _sort_start_dates(fragments)), key, fragment_store
        )
        changes = _find_changed_rows(name, previous_rows, fragment_store.read_fragment(snapshot)).with_columns(
            since=since
        )
        if fragment := fragment_store.save(sort_canonically(changes, key)):
            fragments[str(since)] = fragment
    if day >= previous.seen or dated_fragments:
        table.snapshot = None if dated_fragments else snapshot
    for start, fragment in dated_fragments.items():
        if fragments.setdefault(start, fragment) != fragment:
            fragments[start] = str(
                fragment_store.save(
                    sort_canonically(_read_latest_rows([fragments[start], fragment], key, fragment_store), key)
                )
            )
    table.parts = {start: fragments[start] for start in _sort_start_dates(fragments)}
    return table


def _sort_start_dates(starts: Iterable[str]) -> list[str]:
    return sorted(starts, key=lambda start: (start != INITIAL_FRAGMENT_KEY, start))


def _read_latest_rows(fragments: Iterable[str], key: str, fragment_store: FragmentStore) -> pl.DataFrame:
    """Return the row of each `key` value from the last of `fragments` that contains it."""
    empty = pl.DataFrame(schema={key: pl.String, Column.SINCE: pl.Date})
    return pl.concat([empty, *map(fragment_store.read_fragment, fragments)], how="diagonal").unique(key, keep="last")


def _find_changed_rows(name: str, previous: pl.DataFrame, current: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `current` that are new or differ from `previous`. A removed item is marked unavailable."""
    key = current.columns[0]
    removed = previous.join(current, on=key, how="anti")
    if name == "items" and removed.height:
        was_available = (
            pl.col(Column.AVAILABLE).fill_null(True) if Column.AVAILABLE in previous.columns else pl.lit(True)
        )
        if (removed_count := removed.filter(was_available).height) > max(current.height, 20):
            raise UnreadableFileError(
                f"The items table has lost {removed_count:,} items and keeps {current.height:,}: it may be truncated.",
                "Correct the file. To withdraw so many items, keep their rows and mark them in a column `available`.",
            )
        current = pl.concat([current, removed.with_columns(available=False)], how="diagonal")
    combined = pl.concat([previous.with_columns(new=False), current.with_columns(new=True)], how="diagonal").drop(
        Column.SINCE
    )
    return combined.filter(pl.col("new") & ~combined.drop("new").is_duplicated()).drop("new")


def publish_table(
    name: str, table: TableHistory, day: date, fragment_store: FragmentStore, output_directory: Path
) -> dict[str, Any]:
    """Link the fragments of `table` known by the end of `day` from `fragment_store` into the log `output_directory`.

    Return the entry for the table `name` in the log's manifest.
    """
    table.cells = {
        fragment: table.cells[fragment]
        if fragment in table.cells
        else _count_extra_values(fragment_store.read_fragment(fragment))
        for fragment in table.parts.values()
    }
    fragments = {
        since: fragment
        for since, fragment in table.parts.items()
        if since == INITIAL_FRAGMENT_KEY or since <= str(day + timedelta(1))
    }
    numeric_counts, non_null_counts = Counter[str](), Counter[str]()
    for since, fragment in fragments.items():
        link_file(fragment_store.find_path(fragment), output_directory / "tables" / name / f"{since}.parquet")
        for column, counts in table.cells[fragment].items():
            numeric_counts[column] += counts[0]
            non_null_counts[column] += counts[1]
    return {
        "key": table.key,
        "parts": {f"{since}.parquet": fragment for since, fragment in fragments.items()},
        "numbers": [
            column for column in non_null_counts if is_numeric_column(numeric_counts[column], non_null_counts[column])
        ],
    }


def _count_extra_values(rows: pl.DataFrame) -> dict[str, tuple[int, int]]:
    return {
        column.name: (count_numeric_values(column), column.count())
        for column in rows
        if column.name.startswith(EXTRA_PREFIX)
    }
