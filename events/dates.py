"""Conversion between dates and day numbers. Arrays store a date as days since 1970-01-01, as Polars does."""

from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

EPOCH = date(1970, 1, 1)


def to_day_number(day: date) -> int:
    """Return `day` as the number of days since 1970-01-01."""
    return (day - EPOCH).days


def from_day_number(days_since_epoch: int) -> date:
    """Return the date that is `days_since_epoch` days after 1970-01-01."""
    return EPOCH + timedelta(int(days_since_epoch))


def get_today(timezone: str) -> date:
    """Return the current date in `timezone`, an IANA name."""
    return datetime.now(ZoneInfo(timezone)).date()
