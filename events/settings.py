"""The `events` and `checks` sections of params.yaml."""

import codecs
import re
from datetime import date
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, ValidationInfo, field_validator

from ..workspace.sections import SettingsSection
from .canonical_columns import EVENT_COLUMN_TYPES, ITEM_COLUMN_TYPES


class EventSettings(SettingsSection):
    """The `events` section: the source files, their column mapping and their formats."""

    path: str = Field("", description="The event log: a file, a directory or a glob, local or s3://.")
    columns: dict[str, str] = Field(
        {}, description='Role: column name. A column named like a role needs no entry; "" switches a role off.'
    )
    extra: list[str] = Field([], description="Further columns of the log to use as features.")
    event_values: dict[str, Literal["impression", "view", "order", "return", "ignore"]] = Field(
        {}, description="What the values of the event column mean, beyond the usual words."
    )
    anonymous_user_ids: list[Annotated[str, Field(strict=False, coerce_numbers_to_str=True)]] = Field(
        [], description="User ids that stand for guests. Their rows count as anonymous."
    )
    timezone: str = Field("UTC", description="The zone in which days are cut, such as America/New_York.")
    source_timezone: str | None = Field(None, description="The zone of times with no offset. Default: `timezone`.")
    timestamp_format: str | None = Field(
        None, description="day-first, month-first, or a strftime pattern such as %d/%m/%Y %H:%M. Default: detected."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal separator of text files. Default: detected."
    )
    separator: str | None = Field(
        None, min_length=1, max_length=1, description="The field separator of text files. Default: detected."
    )
    encoding: str | None = Field(None, description="The encoding of text files. Default: detected.")
    mirror: bool = Field(
        False, description="Drop the history that the source files no longer hold. By default it is kept."
    )
    items: str | None = Field(None, description="The items table.")
    item_columns: dict[str, str] = Field({}, description="Role: column name, for the items table.")
    item_extra: list[str] = Field([], description="Further columns of the items table to use as features.")
    users: str | None = Field(None, description="A table of users.")
    user_extra: list[str] = Field([], description="The columns of the users table to use as features.")
    tables: dict[str, str] = Field(
        {}, description="Name: path of your own feature tables, each with user_id or item_id, date, and features."
    )
    s3_endpoint: str | None = Field(None, description="The address of S3-compatible storage other than Amazon's.")

    @field_validator("columns", "item_columns")
    @classmethod
    def _validate_canonical_columns(cls, columns: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        canonical_columns = EVENT_COLUMN_TYPES if info.field_name == "columns" else ITEM_COLUMN_TYPES
        if unknown := sorted(set(columns) - set(canonical_columns)):
            raise ValueError(f"{', '.join(unknown)} is not a role. The roles are {', '.join(canonical_columns)}")
        return columns

    @field_validator("event_values", mode="before")
    @classmethod
    def _stringify_event_values(cls, values: object) -> object:
        return (
            {str(raw_value): event_type for raw_value, event_type in values.items()}
            if isinstance(values, dict)
            else values
        )

    @field_validator("timezone", "source_timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str | None) -> str | None:
        try:
            return None if timezone is None else ZoneInfo(timezone).key
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"{timezone!r} is not a time zone. Give a name such as UTC or Europe/London") from None

    @field_validator("timestamp_format")
    @classmethod
    def _validate_timestamp_format(cls, pattern: str | None) -> str | None:
        if pattern not in (None, "day-first", "month-first") and "%" not in str(pattern):
            raise ValueError("give day-first, month-first, or a pattern such as %d/%m/%Y %H:%M")
        return pattern

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding. Give a name such as utf-8 or cp1252") from None

    @field_validator("tables")
    @classmethod
    def _validate_table_names(cls, tables: dict[str, str]) -> dict[str, str]:
        for name in tables:
            if name in ("items", "users") or not re.fullmatch("[a-z][a-z0-9_]*", name):
                raise ValueError(f"{name!r} cannot name a table: use a-z, 0-9 and _, and neither items nor users")
        return tables


class CheckSettings(SettingsSection):
    """The `checks` section: the thresholds of data validation."""

    min_days: int = Field(
        14, ge=3, description="The minimum number of days, from the first event to the run's day, to train on."
    )
    min_orders: int = Field(1000, ge=1, description="The minimum number of order lines of known users to train on.")
    max_unreadable: float = Field(
        0.01, ge=0, le=1, description="The share of a file's or a day's rows that may be unreadable."
    )
    min_volume: float = Field(0.15, ge=0, le=1, description="The minimum volume, as a share of that weekday's median.")
    max_volume: float = Field(8, gt=1, description="The maximum volume, as a multiple of that weekday's median.")
    max_value_shift: float = Field(
        10, gt=1, description="The factor by which the median line's value may differ from recent days'."
    )
    max_duplicates: float = Field(
        0.25, ge=0, le=1, description="How far the share of near-duplicate rows may rise above recent days'."
    )
    max_item_share: float = Field(
        0.25,
        ge=0,
        le=1,
        description="How far one item's share of the order lines may rise above recent days' top item.",
    )
    accepted: dict[date, str] = Field({}, description="Day: the reason why it is accepted although a check fails.")
    accepted_inputs: dict[date, str] = Field(
        {}, description="Day: a hash of the column mapping and the rows that were accepted. `--accept` writes it."
    )
