"""File-level and row-level parse errors, and their messages."""

import json
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

from pydantic import BaseModel

from ..workspace.errors import DataValidationError, MorrowError
from . import limits

UNCHANGED_MESSAGE = "Nothing was changed."


class UnreadableFileError(DataValidationError):
    """A whole file is unreadable.

    `cause` says why, and `advice` what to do. `day` is the earliest day that the file could affect, if known.
    """

    def __init__(self, cause: str, advice: str = "Correct the file.", day: date | None = None) -> None:
        super().__init__(f"{cause}\n{UNCHANGED_MESSAGE} {advice}")
        self.cause, self.advice, self.day = cause, advice, day


class SourceUnavailableError(MorrowError, ConnectionError):
    """A request for a remote source file failed. It is a ConnectionError, so a run retries the stage."""


class RowErrorType(NamedTuple):
    """The message of a row error code, the setting that may fix it, and its effect on the row."""

    text: str  # completes "N rows have ..."
    setting: str | None = None
    drops_row: bool = False  # otherwise only the value becomes null
    counts_as_error: bool = True  # False: an expected exclusion, which does not count towards the error threshold


ROW_ERROR_TYPES = {
    "fields": RowErrorType("more fields than the header", "events.separator", drops_row=True),
    "quote": RowErrorType("a quote that is never closed", drops_row=True),
    "json": RowErrorType("text that is not a JSON object", drops_row=True),
    "bytes": RowErrorType("bytes that are not text in {role}", "events.encoding", drops_row=True),
    "total": RowErrorType("a total of the rows above", drops_row=True, counts_as_error=False),
    "header": RowErrorType("the header again", drops_row=True, counts_as_error=False),
    "time": RowErrorType("a date that cannot be read", "events.timestamp_format", drops_row=True),
    "missing": RowErrorType("no {role}", drops_row=True),
    "long": RowErrorType(f"more than the limit of {limits.MAX_FIELD_BYTES:,} bytes in {{role}}", drops_row=True),
    "rounded": RowErrorType("an id that a spreadsheet has rounded in {role}", drops_row=True),
    "event": RowErrorType("an event that is not impression, view or order", "events.event_values", drops_row=True),
    "ignored": RowErrorType("an event of a kind that is ignored", drops_row=True, counts_as_error=False),
    "again": RowErrorType("a key that comes again", drops_row=True, counts_as_error=False),
    "erased": RowErrorType("a user who was forgotten", drops_row=True, counts_as_error=False),
    "number": RowErrorType("a number that cannot be read in {role}", "events.decimal"),
    "ambiguous": RowErrorType("a number that can be read in two ways in {role}", "events.decimal"),
    "whole": RowErrorType("something other than a small whole number in {role}", "events.columns"),
    "flag": RowErrorType("something other than yes or no in {role}", "events.columns"),
}
# One such row fails the file: it may contain many other rows, or be wrong by a factor of 1,000.
FATAL_ERROR_CODES = ("ambiguous", "quote", "long")


class RowError(BaseModel):
    """The count of rows in one file and day with the same error, and the line and value of the first of them."""

    code: str
    role: str
    rows: int
    line: int
    example: str

    @property
    def error_type(self) -> RowErrorType:
        return ROW_ERROR_TYPES[self.code]

    @property
    def text(self) -> str:
        return self.error_type.text.format(role=self.role)


def quote_text(text: str) -> str:
    """Quote `text` from a file, truncated and with control characters escaped, so that it is safe to print."""
    literal = json.dumps(text if len(text) <= 60 else text[:57] + "...", ensure_ascii=False)
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in literal)


def describe_row_errors(file_name: str, row_errors: list[RowError], row_count: int) -> tuple[str, str]:
    """Return the cause and the advice for the most severe of `row_errors`, in `file_name` of `row_count` rows."""
    counts = {error.text: sum(other.rows for other in row_errors if other.text == error.text) for error in row_errors}
    worst_error = min(
        row_errors, key=lambda error: (error.code not in FATAL_ERROR_CODES, -counts[error.text], error.line)
    )
    cause = f"{file_name}: {counts[worst_error.text]:,} of {row_count:,} rows have {worst_error.text} "
    cause += f"(line {worst_error.line:,}: {quote_text(worst_error.example)})."
    setting = worst_error.error_type.setting
    return cause, f"Correct the file, or set {setting} in params.yaml." if setting else "Correct the file."


def check_row_errors(
    file_name: str, row_errors: Iterable[RowError], row_count: int, max_error_fraction: float
) -> UnreadableFileError | None:
    """Return the exception to raise for `file_name`, or None if its `row_errors` are acceptable.

    They are not if one is fatal, or if they affect more than `max_error_fraction` of the `row_count` rows.
    """
    counted_errors = [row_error for row_error in row_errors if row_error.error_type.counts_as_error]
    if sum(error.rows for error in counted_errors) > max_error_fraction * row_count or any(
        error.code in FATAL_ERROR_CODES for error in counted_errors
    ):
        return UnreadableFileError(*describe_row_errors(file_name, counted_errors, row_count))
    return None
