"""Conversion of a table's raw values to typed canonical columns, with counts of the parse errors."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date, timedelta
from functools import cached_property

import polars as pl

from .. import limits
from ..canonical_columns import CANONICAL_COLUMN_BY_ALIAS, ColumnType, find_column, normalize_name
from ..columns import Column
from ..errors import ROW_ERROR_TYPES, RowError, UnreadableFileError, quote_text
from ..readers.decoding import INVALID_CHARACTER
from ..readers.formats import ERROR_COLUMN, RECORD_COLUMN, RawTable
from ..schema import OPTIONAL_SCHEMA
from ..settings import EventSettings
from ..sources.discovery import parse_date_from_path
from .timestamps import DATE_ORDERS, SHORT_DATE_PATTERN, can_parse_year_first, parse_timestamps, to_local_date
from .values import (
    DECIMAL_SEPARATORS,
    cast_to_string,
    is_exact_id,
    normalize_nulls,
    parse_booleans,
    parse_ids,
    parse_labels,
    parse_numbers,
)

RAW_HASH_COLUMN = "#raw"
UNPADDED_DATE_PATTERN = r"^\d[-/.]\d\d?[-/.]\d\d(?:\D|$)"
PRINTABLE_PATTERN = rf"^[^\p{{Cc}}{INVALID_CHARACTER}]+$"
TIMESTAMP_LIKE_PATTERN = r"^[\w\s:/.,+-]*\d[\w\s:/.,+-]*$"
TOTAL_LABEL_PATTERN = (
    r"(?i)(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe|ergebnis)?|totale?(?: général| general)?|totaal"
)
# Maps a batch's typed columns to a list of (error code, mask of affected rows, canonical column).
RowCheck = Callable[[pl.DataFrame], list[tuple[str, pl.Series, str]]]


class MissingColumnError(UnreadableFileError):
    """A file lacks a required column."""


def resolve_columns(
    table: RawTable, requested_columns: Mapping[str, str], required_columns: tuple[str, ...], advice: str
) -> dict[str, str]:
    """Map each canonical column in `requested_columns` to the column of `table` that matches its requested name.

    Absent columns are omitted, unless they are in `required_columns`: then MissingColumnError is raised with `advice`,
    in which `{role}` is replaced by each missing name.
    """
    resolved_columns = {
        canonical_column: column
        for canonical_column, name in requested_columns.items()
        if name and (column := find_column(name, table.header))
    }
    if required_columns and not table.header:
        raise UnreadableFileError(f"{table.name} is empty.", "Export it again.")
    if missing_columns := [
        canonical_column for canonical_column in required_columns if canonical_column not in resolved_columns
    ]:
        quoted_names = {
            canonical_column: f"{quote_text(requested_columns[canonical_column])} "
            for canonical_column in missing_columns
            if requested_columns.get(canonical_column, canonical_column) not in (canonical_column, "")
        }
        descriptions = (quoted_names.get(name, "") + f"for {name}" for name in missing_columns)
        cause = f"{table.name} has no column {' or '.join(descriptions)}."
        advice = re.sub(
            r"--column \S+=NAME|[\w.]*\{role\}", lambda match: _format_for_columns(match[0], missing_columns), advice
        )
        if table.is_frame or _is_header(table.header, Column.TIMESTAMP in required_columns):
            raise MissingColumnError(f"{cause} Its columns are {format_column_names(table.header)}.", advice)
        raise MissingColumnError(f"{cause} Its first row may be data.", f"Begin the file with a header row. {advice}")
    for column in resolved_columns.values():
        if any(other.rpartition("#")[0] == column for other in table.header):
            raise UnreadableFileError(f"{table.name} has two columns named {quote_text(column)}.", "Rename one.")
    return resolved_columns


def _format_for_columns(pattern: str, canonical_columns: list[str]) -> str:
    return (" " if pattern.startswith("--") else " and ").join(
        pattern.format(role=canonical_column) for canonical_column in canonical_columns
    )


def _is_header(fields: list[str], has_timestamps: bool) -> bool:
    """Return whether `fields` is certainly a header, and so safe to print. A data row with a timestamp has digits."""
    canonical_columns = {
        CANONICAL_COLUMN_BY_ALIAS.get(name, name)
        for name in map(normalize_name, fields)
        if name in CANONICAL_COLUMN_BY_ALIAS or name == "id"
    }
    if any(re.search(r"@|^\W*\d|\d{4}|\d:\d", field.partition("#")[0]) for field in fields):
        return len(canonical_columns) > 2
    return has_timestamps or bool(canonical_columns)


def format_column_names(header: list[str]) -> str:
    """Format the first 60 names in `header` for an error message."""
    return ", ".join(map(quote_text, header[:60])) + (", ..." if len(header) > 60 else "")


def _has_total_row(batch: pl.DataFrame) -> bool:
    """Return whether the last row of `batch` is a label such as Total followed only by numbers."""
    label, *raw_values = [
        str(value) for value in batch.drop(RECORD_COLUMN, ERROR_COLUMN).row(-1) if value is not None
    ] or [""]
    if not (raw_values and re.fullmatch(TOTAL_LABEL_PATTERN, label.rstrip(": "))):
        return False
    return all(
        any(number is not None for number in parsed)
        for parsed in parse_numbers(pl.Series(raw_values), assume_decimal_point=False).rows()
    )


class TypedTable:
    """An iterable over typed batches of the valid rows of `table`. It collects the other rows' errors by day.

    `columns` maps canonical names to the table's column names, and `column_types` maps them to their types. A row with
    no value in one of the id columns in `required_columns` is dropped. `settings` gives the formats, and `check_rows`
    returns further errors for each batch.

    An ambiguous format is resolved from the earliest evidence in the file, so that appended rows cannot change how
    earlier rows are parsed.
    """

    def __init__(
        self,
        table: RawTable,
        columns: Mapping[str, str],
        column_types: Mapping[str, ColumnType],
        required_columns: tuple[str, ...],
        settings: EventSettings,
        check_rows: RowCheck = lambda rows: [],
    ) -> None:
        self.table, self.columns, self.column_types, self.required_columns = (
            table,
            columns,
            column_types,
            required_columns,
        )
        self.settings, self.check_rows = settings, check_rows
        self.timestamp_column = next(
            (canonical_column for canonical_column in columns if column_types.get(canonical_column) == "time"), None
        )
        self.row_counts: dict[date | None, int] = {}
        # For each id column, the first day with an id that is not formatted like 17850.0.
        self.first_exact_id_days: dict[str, date] = {}
        self._error_frames: list[pl.DataFrame] = []
        self._seen_days: set[date] = set()
        self._last_day: date | None = None
        self._decimal_separators: dict[str, str | None] = {}

    def __iter__(self) -> Iterator[pl.DataFrame]:
        batches = (batch for batch in self.table.iter_batches() if batch.height)
        batch = next(batches, None)
        while batch is not None:
            next_batch = next(batches, None) if (has_total := _has_total_row(batch)) else None
            yield self._convert_batch(batch, has_total=has_total and next_batch is None)
            batch = next_batch if has_total else next(batches, None)

    def get_row_errors(self) -> dict[date | None, list[RowError]]:
        """Return the row errors of the batches read so far, by day. The key None has the errors of undated rows."""
        if not self._error_frames:
            return {}
        groups = pl.concat(self._error_frames).group_by(Column.DAY, "code", "role", maintain_order=True)
        errors = groups.agg(pl.sum("rows"), pl.first(RECORD_COLUMN, "example")).sort(RECORD_COLUMN, "code", "role")
        line_numbers = self.table.get_line_numbers(set(errors[RECORD_COLUMN]))
        errors_by_day: dict[date | None, list[RowError]] = {}
        for row in errors.iter_rows(named=True):
            errors_by_day.setdefault(row[Column.DAY], []).append(RowError(**row, line=line_numbers[row[RECORD_COLUMN]]))
        return errors_by_day

    def _convert_batch(self, batch: pl.DataFrame, *, has_total: bool) -> pl.DataFrame:
        # Examples never quote a user id.
        example_column = Column.ITEM_ID if Column.ITEM_ID in self.columns else next(iter(self.columns))
        raw_values = {
            canonical_column: self._require_scalars(batch[column]) for canonical_column, column in self.columns.items()
        }
        violations = [
            (code, batch[ERROR_COLUMN] == code, example_column)
            for code in batch[ERROR_COLUMN].drop_nulls().unique().sort()
        ]
        if batch[self.columns[example_column]].dtype == pl.String and len(raw_values) > 1:
            header_matches = [
                cast_to_string(raw_values[canonical_column]) == column
                for canonical_column, column in list(self.columns.items())[:2]
            ]
            violations.append(("header", header_matches[0] & header_matches[1], example_column))
        typed_columns = {}
        for canonical_column in sorted(
            raw_values, key=lambda canonical_column: canonical_column != self.timestamp_column
        ):
            typed_columns[canonical_column], error_masks = self._parse_column(
                canonical_column, raw_values[canonical_column]
            )
            if self.table.has_invalid and raw_values[canonical_column].dtype == pl.String:
                violations.insert(
                    0,
                    (
                        "bytes",
                        raw_values[canonical_column].str.contains(INVALID_CHARACTER, literal=True),
                        canonical_column,
                    ),
                )
            violations += [(code, rows, canonical_column) for code, rows in error_masks.items()]
        if has_total and (self.timestamp_column is None or typed_columns[self.timestamp_column][-1] is None):
            violations.insert(0, ("total", batch[RECORD_COLUMN] == batch[RECORD_COLUMN][-1], example_column))
        rows = pl.DataFrame(typed_columns)
        day = (
            to_local_date(pl.col(self.timestamp_column), self.settings.timezone)
            if self.timestamp_column
            else pl.lit(None, pl.Date)
        )
        rows = rows.with_columns(day=day)
        days = self._assign_days(batch, rows[Column.DAY])
        for row_day, row_count in days.value_counts(name="rows").rows():
            self.row_counts[row_day] = self.row_counts.get(row_day, 0) + row_count
        if len(self.row_counts) > limits.MAX_DAYS_PER_FILE:
            raise UnreadableFileError(
                f"{self.table.name} has more than the limit of {limits.MAX_DAYS_PER_FILE:,} different days.",
                "Split it by year.",
            )
        is_valid = pl.repeat(True, batch.height, eager=True)
        for code, mask, canonical_column in sorted(
            violations + self.check_rows(rows), key=lambda violation: not ROW_ERROR_TYPES[violation[0]].drops_row
        ):
            if mask.any() and (mask := mask.fill_null(False) & is_valid).any():
                self._record_errors(code, canonical_column, batch.with_columns(days.alias("#day")).filter(mask))
                is_valid = is_valid & ~mask if ROW_ERROR_TYPES[code].drops_row else is_valid
        scalar_columns = [
            name for name, dtype in batch.schema.items() if name != RECORD_COLUMN and not dtype.is_nested()
        ]
        rows = rows.with_columns(batch.select(scalar_columns).hash_rows().alias(RAW_HASH_COLUMN)).filter(is_valid)
        self._record_exact_ids(rows)
        return rows

    def _assign_days(self, batch: pl.DataFrame, dates: pl.Series) -> pl.Series:
        """Return the day that each row of `batch` is counted in, given the parsed `dates`.

        A row with an unparsable timestamp is assigned the later of its neighbours' dates, so it cannot fail validation
        of an earlier day. Malformed rows at the end of a file that is appended to daily are assigned the day after the
        file's latest day: they were written after that day, and will be among the next day's rows.
        """
        previous_day, parsed_dates = self._last_day, dates.drop_nulls()
        self._last_day = parsed_dates[-1] if len(parsed_dates) else previous_day
        self._seen_days.update(parsed_dates.unique())
        if self.timestamp_column is None or not dates.has_nulls():
            return dates
        day, next_day = pl.col(Column.DAY), pl.col(Column.DAY).backward_fill()
        days = pl.max_horizontal(day.forward_fill().fill_null(pl.lit(previous_day, pl.Date)), next_day)
        if len(self._seen_days) > 2 and not parse_date_from_path(self.table.name):
            raw_timestamps = cast_to_string(batch[self.columns[self.timestamp_column]])
            key_values = self._require_scalars(
                batch[self.columns[next(iter(self.required_columns), self.timestamp_column)]]
            )
            resembles_event = cast_to_string(key_values).str.contains(PRINTABLE_PATTERN) & raw_timestamps.str.contains(
                TIMESTAMP_LIKE_PATTERN
            ).fill_null(True)
            is_malformed = batch[ERROR_COLUMN].is_not_null() | ~resembles_event.fill_null(False)
            days = (
                pl.when((next_day.is_null() & pl.lit(is_malformed)).cum_max())
                .then(max(self._seen_days) + timedelta(1))
                .otherwise(days)
            )
        return dates.to_frame(Column.DAY).select(days).to_series()

    def _require_scalars(self, raw_values: pl.Series) -> pl.Series:
        if raw_values.dtype.is_nested() or raw_values.dtype == pl.Object:
            raise UnreadableFileError(
                f"{self.table.name}: the column {quote_text(raw_values.name)} contains lists or structs.",
                "Export one value in each cell.",
            )
        return raw_values.bin.encode("hex") if raw_values.dtype == pl.Binary else raw_values

    def _parse_column(self, canonical_column: str, raw_values: pl.Series) -> tuple[pl.Series, dict[str, pl.Series]]:
        column_type = self.column_types.get(canonical_column, "extra")
        error_masks = (
            {"long": raw_values.str.len_bytes() > limits.MAX_FIELD_BYTES} if raw_values.dtype == pl.String else {}
        )
        if column_type == "time":
            timestamps = self._parse_timestamps(raw_values)
            return timestamps, error_masks | {"time": timestamps.is_null()}
        if column_type == "id":
            ids = parse_ids(raw_values)
            error_masks["rounded"] = ids.str.contains(r"^\d[.,]\d+[eE]\+\d+$")
            return ids, error_masks | ({"missing": ids.is_null()} if canonical_column in self.required_columns else {})
        if column_type == "text":
            return parse_labels(raw_values), error_masks
        raw_values = normalize_nulls(raw_values)
        if column_type == "flag":
            flags = parse_booleans(raw_values)
            return flags, error_masks | {"flag": flags.is_null() & raw_values.is_not_null()}
        numbers, is_ambiguous = self._parse_numbers(canonical_column, raw_values)
        if column_type == "extra":
            # The column's type is inferred over the whole log, so here it stays a string, with numbers normalized.
            text = parse_labels(raw_values)
            is_number = numbers.is_not_null() & ~text.str.contains(r"^\d{16,}$|^0\d|^[A-Z]{3}|[A-Z]{3}$")
            if 2 * is_number.sum() >= text.count():
                error_masks["ambiguous"] = is_ambiguous
            return cast_to_string(numbers).zip_with(is_number.fill_null(False), text), error_masks
        if column_type == "whole":
            integers = numbers.cast(OPTIONAL_SCHEMA[canonical_column], strict=False).set(
                (numbers % 1 != 0).fill_null(False), None
            )
            return integers, error_masks | {"whole": integers.is_null() & raw_values.is_not_null()}
        return numbers, error_masks | {
            "ambiguous": is_ambiguous,
            "number": numbers.is_null() & raw_values.is_not_null() & ~is_ambiguous,
        }

    def _parse_timestamps(self, raw_values: pl.Series) -> pl.Series:
        if (
            raw_values.dtype == pl.String
            and (is_short_date := raw_values.str.contains(SHORT_DATE_PATTERN)).any()
            and self._is_year_ambiguous
        ):
            raw_values = raw_values.set(is_short_date.fill_null(False), None)
        parsed = parse_timestamps(raw_values, self.settings)
        if parsed[DATE_ORDERS[0]].equals(parsed[DATE_ORDERS[1]]):
            return parsed[DATE_ORDERS[0]]
        if self.date_order:
            return parsed[self.date_order]
        return parsed.select(pl.when(pl.col(DATE_ORDERS[0]) == pl.col(DATE_ORDERS[1])).then(DATE_ORDERS[0])).to_series()

    @cached_property
    def _is_year_ambiguous(self) -> bool:
        """Whether isolated values such as 24-03-05 are unparsable. Raises if at least half of the rows have them."""
        if self.settings.timestamp_format:
            return False
        column, raw_value = self.columns[str(self.timestamp_column)], pl.col("cell")
        samples, row_count, short_date_count = [], 0, 0
        for batch in self.table.iter_batches():
            short_dates = batch.select(RECORD_COLUMN, cell=cast_to_string(batch[column])).filter(
                raw_value.str.contains(SHORT_DATE_PATTERN)
            )
            row_count, short_date_count = row_count + batch.height, short_date_count + short_dates.height
            samples.append(short_dates.filter(raw_value.str.head(8).is_first_distinct()))
        if not short_date_count:
            return False
        distinct_dates = pl.concat(samples)
        if not can_parse_year_first(
            distinct_dates["cell"].str.extract_groups(SHORT_DATE_PATTERN).struct.unnest().unique()
        ):
            return False
        if any(
            cast_to_string(batch[column]).str.contains(UNPADDED_DATE_PATTERN).any()
            for batch in self.table.iter_batches()
        ):
            return False  # 3/15/24 shows that the year is last
        if 2 * short_date_count < row_count:
            return True
        record_index, example = distinct_dates.row(0)
        raise UnreadableFileError(
            f"{self.table.name}: the dates can be read with the year first or last "
            f"(line {self.table.get_line_numbers({record_index})[record_index]:,}: {quote_text(example)}).",
            "Set events.timestamp_format to day-first, month-first or, if the year is first, %y-%m-%d.",
        )

    @cached_property
    def date_order(self) -> str | None:
        """One of DATE_ORDERS, from the settings or the file. Raises UnreadableFileError if the order is ambiguous.

        None if the file has no evidence and only isolated values need the order, because it begins with dates in
        another format.
        """
        if self.settings.timestamp_format in DATE_ORDERS:
            return self.settings.timestamp_format
        if pattern := self.settings.timestamp_format:
            return DATE_ORDERS[pattern.find("%m") < pattern.find("%d")]
        if self._is_year_ambiguous:
            return None
        column = self.columns[str(self.timestamp_column)]
        evidence, ambiguous_rows = [], []
        day_first, month_first = map(pl.col, DATE_ORDERS)
        for batch in self.table.iter_batches():
            parsed = parse_timestamps(batch[column], self.settings).with_columns(
                batch[RECORD_COLUMN], cell=cast_to_string(batch[column])
            )
            parsed = parsed.with_columns(at=pl.min_horizontal(DATE_ORDERS)).sort("at", RECORD_COLUMN)
            evidence += parsed.filter(day_first.is_null() != month_first.is_null()).head(1).rows(named=True)
            ambiguous_rows += parsed.filter(day_first != month_first).head(1).rows(named=True)
        if evidence:
            return DATE_ORDERS[min(evidence, key=lambda row: row["at"])[DATE_ORDERS[0]] is None]
        raw_values = cast_to_string(
            next(batch for batch in self.table.iter_batches() if batch.height)[column]
        ).drop_nulls()
        if raw_values.head(1).str.contains(r"^\d{4}").any():
            return None
        row = min(ambiguous_rows, key=lambda row: row["at"])
        line_number = self.table.get_line_numbers({row[RECORD_COLUMN]})[row[RECORD_COLUMN]]
        raise UnreadableFileError(
            f"{self.table.name}: the dates can be read with the day or the month first "
            f"(line {line_number:,}: {quote_text(row['cell'])}).",
            "Set events.timestamp_format to day-first or month-first.",
            pl.select(to_local_date(pl.lit(row["at"]), self.settings.timezone)).item(),
        )

    def _parse_numbers(self, canonical_column: str, raw_values: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return the parsed numbers, and a mask of the values that are null because their separator is ambiguous."""
        decimal_separator: str | None = self.settings.decimal
        parsed = parse_numbers(
            raw_values,
            assume_decimal_point=decimal_separator == "."
            or (decimal_separator is None and self.table.separator != ";"),
        )
        point_numbers, comma_numbers = parsed
        is_ambiguous = (point_numbers != comma_numbers).fill_null(False)
        if decimal_separator:
            return parsed[decimal_separator], is_ambiguous & False
        if is_ambiguous.any():
            decimal_separator = self._detect_decimal_separator(canonical_column) or next(
                filter(None, map(self._detect_decimal_separator, self._list_columns_of_type("number"))), None
            )
        if decimal_separator:
            return parsed[decimal_separator].fill_null(point_numbers).fill_null(comma_numbers), is_ambiguous & False
        if self.table.separator != ";" and raw_values.dtype == pl.String:
            is_ambiguous &= raw_values.str.contains(",", literal=True)
        return point_numbers.fill_null(comma_numbers).set(is_ambiguous, None), is_ambiguous

    def _list_columns_of_type(self, column_type: ColumnType) -> list[str]:
        return [
            canonical_column
            for canonical_column in self.columns
            if self.column_types.get(canonical_column) == column_type
        ]

    def _detect_decimal_separator(self, canonical_column: str) -> str | None:
        """Return the decimal separator of the column's first value that parses with only one separator."""
        if canonical_column not in self._decimal_separators:
            self._decimal_separators[canonical_column] = None
            for batch in self.table.iter_batches():
                point_numbers, comma_numbers = parse_numbers(
                    batch[self.columns[canonical_column]], assume_decimal_point=False
                )
                if len(unambiguous := point_numbers.filter(point_numbers.is_null() != comma_numbers.is_null())):
                    self._decimal_separators[canonical_column] = DECIMAL_SEPARATORS[unambiguous[0] is None]
                    break
        return self._decimal_separators[canonical_column]

    def _record_errors(self, code: str, canonical_column: str, rows: pl.DataFrame) -> None:
        example = cast_to_string(self._require_scalars(rows[self.columns[canonical_column]])).fill_null("").str.head(61)
        if canonical_column == Column.USER_ID and code in ("bytes", "long"):
            example = example.str.replace_all(f"[^{INVALID_CHARACTER}]", "*")
        rows = rows.select(RECORD_COLUMN, day="#day", example=example)
        first_errors = rows.group_by(Column.DAY).agg(pl.first(RECORD_COLUMN, "example"), rows=pl.len())
        self._error_frames.append(first_errors.with_columns(code=pl.lit(code), role=pl.lit(canonical_column)))

    def _record_exact_ids(self, rows: pl.DataFrame) -> None:
        for canonical_column in self._list_columns_of_type("id"):
            if first_day := rows.select(
                pl.col(Column.DAY).fill_null(date.min).filter(is_exact_id(pl.col(canonical_column))).min()
            ).item():
                self.first_exact_id_days[canonical_column] = min(
                    first_day, self.first_exact_id_days.get(canonical_column, first_day)
                )

    def list_float_id_columns(self, day: date | None) -> list[str]:
        """Return the id columns whose values up to `day` (None: all days) are all formatted like 17850.0."""
        id_columns = self._list_columns_of_type("id")
        return [
            canonical_column
            for canonical_column in id_columns
            if canonical_column not in self.first_exact_id_days
            or (day and day < self.first_exact_id_days[canonical_column])
        ]
