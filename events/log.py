"""Read access to the validated event log."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from ..workspace.file_tree import FileTree, get_file_size, read_file, scan_parquet_files
from .columns import Column
from .schema import BASE_SCHEMA, INTERACTION_SCHEMA, MANIFEST_FILE, get_partition_name, list_non_null_columns


class EventLog:
    """The day partitions and dated dimension tables in `files`: a directory, or its content in memory.

    A partition has one row for each impression, with its attributed view and order, and one for each view or order line
    that has no impression.

    To read the log in a task, pass `log.files` and open it again there. For a log on disk that is an absolute path.
    """

    def __init__(self, files: FileTree) -> None:
        self.files: FileTree = files if isinstance(files, Mapping) else Path(files).absolute()
        self._table_cache: dict[str, pl.DataFrame] = {}

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return json.loads(read_file(self.files, MANIFEST_FILE))

    @cached_property
    def schema(self) -> pl.Schema:
        extra_dtypes = {"number": pl.Float64(), "text": pl.String()}
        columns = self._manifest["columns"]
        return pl.Schema(
            {name: INTERACTION_SCHEMA.get(name) or extra_dtypes[column_type] for name, column_type in columns.items()}
        )

    @property
    def timezone(self) -> str:
        return self._manifest["timezone"]

    def get_columns(self) -> list[str]:
        """Return the column names of the interactions."""
        return self.schema.names()

    def get_days(self) -> list[date]:
        """Return the days that have events, oldest first."""
        return list(self._day_digests)

    def get_quarantined_days(self) -> list[date]:
        """Return the days whose events failed validation and are not in the log, oldest first. They are not closed."""
        return [date.fromisoformat(day) for day in self._manifest.get("quarantined", [])]

    def get_day_digests(self) -> dict[date, str]:
        """Return the content digest of each day's partition."""
        return dict(self._day_digests)

    def get_partition_size(self, day: date) -> int:
        """Return the stored size in bytes of the partition for `day`, which must have events."""
        return get_file_size(self.files, get_partition_name(day))

    @cached_property
    def _day_digests(self) -> dict[date, str]:
        return {date.fromisoformat(day): partition_digest for day, partition_digest in self._manifest["days"].items()}

    def read(self, first_day: date | None, last_day: date, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Return the interactions from `first_day` (None: the start of the log) to `last_day`, inclusive.

        Rows are sorted by time, then by user, page and position. `columns` defaults to all columns.
        """
        return self.scan_interactions(first_day, last_day, columns).collect()

    def scan_interactions(
        self, first_day: date | None, last_day: date, columns: Sequence[str] | None = None
    ) -> pl.LazyFrame:
        """Return a lazy frame of the rows that `read` returns for `first_day`, `last_day` and `columns`."""
        schema = pl.Schema({name: self.schema[name] for name in columns or self.schema})
        names = [get_partition_name(day) for day in self.get_days() if (first_day or day) <= day <= last_day]
        if not names:
            return schema.to_frame(eager=False)
        # A partition stores only columns with a non-null value, and extra columns as strings.
        stored_schema = {name: INTERACTION_SCHEMA.get(name, pl.String) for name in (*BASE_SCHEMA, *self.schema)}
        interactions = scan_parquet_files(self.files, names, schema=stored_schema, missing_columns="insert")
        return interactions.select(schema.names()).cast(schema, strict=False)

    def read_catalog(self, day: date) -> pl.DataFrame:
        """Return the items table as of the start of `day`. The column `since` is the day from which a row is valid."""
        if "items" not in self._manifest["tables"]:
            return pl.DataFrame(schema={Column.ITEM_ID: pl.String, Column.SINCE: pl.Date})
        items = self._read_table_as_of("items", day)
        return (
            items.with_columns(pl.col(Column.AVAILABLE).fill_null(True)) if Column.AVAILABLE in items.columns else items
        )

    def read_custom_features(self, key: str, day: date) -> pl.DataFrame:
        """Return the columns of the custom tables keyed by `key`: for each id, the latest row dated before `day`."""
        result = pl.DataFrame(schema={key: pl.String})
        for name, table in self._manifest["tables"].items():
            if name != "items" and table["key"] == key:
                result = result.join(
                    self._read_table_as_of(name, day).drop(Column.SINCE), on=key, how="full", coalesce=True
                )
        return result.sort(key)

    def _read_table_as_of(self, name: str, day: date) -> pl.DataFrame:
        table = self._manifest["tables"][name]
        key = table["key"]
        if name not in self._table_cache:
            fragments = [
                scan_parquet_files(self.files, [f"tables/{name}/{file_name}"]).collect() for file_name in table["parts"]
            ]
            empty = pl.DataFrame(schema={key: pl.String, Column.SINCE: pl.Date})
            history = pl.concat([empty, *fragments], how="diagonal").sort(key, Column.SINCE)
            self._table_cache[name] = history.cast(dict.fromkeys(table["numbers"], pl.Float64), strict=False)
        visible_rows = self._table_cache[name].filter(pl.col(Column.SINCE).is_null() | (pl.col(Column.SINCE) <= day))
        # Omit columns that were added after `day`.
        columns = dict.fromkeys([key, Column.SINCE, *list_non_null_columns(visible_rows)])
        return visible_rows.filter(pl.col(key).ne_missing(pl.col(key).shift(-1))).select(list(columns))
