"""Parsing of dates and timestamps in database, spreadsheet and free-form formats."""

import polars as pl

from ..columns import Column
from ..settings import EventSettings

TIMESTAMP_DTYPE = pl.Datetime("us", "UTC")
DATE_ORDERS = ("day-first", "month-first")
MONTH_ABBREVIATIONS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
ISO_FORMATS = [f"%Y-%m-%d{separator}%H:%M:%S%.f{offset}" for separator in "T " for offset in ("", "%#z")]
FREE_FORM_PATTERN = r"""(?ix)^
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?
    (?<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?<mark>[-/.\s])\s*
    (?<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/.,\s]+
    (?<c>\d{1,4})\.?
    (?:(?:T|_|,?\s+(?:at\s+)?)(?<hour>\d{1,2})[:.](?<minute>\d\d)(?:[:.](?<second>\d\d)(?:[.,](?<fraction>\d+))?)?
        \s*(?:(?<half>[ap])\.?m\.?)?
        \s*(?<utc>Z|UTC|GMT)?\s*(?:(?<sign>[-+])(?<east>\d\d?):?(?<east_minutes>\d\d)?)?
    )?$"""
SHORT_DATE_PATTERN = r"^(?<a>\d\d)[-/.](?<b>\d\d)[-/.](?<c>\d\d)(?:\D|$)"
COMPACT_DATE_PATTERN = r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)(Z|[-+]\d{4})?)?$"


def parse_timestamps(raw_values: pl.Series, settings: EventSettings) -> pl.DataFrame:
    """Parse `raw_values` to UTC timestamps, using the time zones and `timestamp_format` of `settings`.

    The result has one column for each of DATE_ORDERS. They differ only for dates such as 05/10/2020. An unparsable
    value is null.
    """
    timezone = settings.source_timezone or settings.timezone
    if raw_values.dtype == pl.Date:
        return _duplicate_for_date_orders(_convert_to_utc(raw_values.cast(pl.Datetime("us")), settings.timezone))
    if raw_values.dtype == pl.Datetime:
        return _duplicate_for_date_orders(_convert_to_utc(raw_values, timezone))
    raw_values = raw_values.cast(pl.String)
    # Most files use one machine-generated format, which is many times faster to parse with a fixed pattern.
    configured_patterns = [
        timestamp_format
        for timestamp_format in [settings.timestamp_format]
        if timestamp_format and timestamp_format not in DATE_ORDERS
    ]
    timestamps = pl.repeat(None, len(raw_values), dtype=TIMESTAMP_DTYPE, eager=True)
    for pattern in [*configured_patterns, *ISO_FORMATS]:
        if (
            pattern in configured_patterns
            or _parse_with_pattern(raw_values.drop_nulls().head(1), pattern, timezone).is_not_null().any()
        ):
            timestamps = _parse_with_pattern(raw_values, pattern, timezone)
            break
    if timestamps.null_count() > raw_values.null_count():
        timestamps = timestamps.fill_null(_parse_numeric_timestamps(raw_values, timezone))
    if timestamps.null_count() == raw_values.null_count():
        return _duplicate_for_date_orders(timestamps)
    unparsed_values = raw_values.filter(timestamps.is_null()).drop_nulls().unique()
    free_form = _parse_free_form(unparsed_values, timezone, settings).with_columns(cell=unparsed_values)
    parsed = raw_values.to_frame("cell").join(free_form, on="cell", how="left", maintain_order="left")
    return parsed.select(pl.coalesce(timestamps, date_order).alias(date_order) for date_order in DATE_ORDERS)


def can_parse_year_first(date_parts: pl.DataFrame) -> bool:
    """Return whether a file's dates can be parsed with the year first, as 24-03-05 can.

    `date_parts` has the groups a, b and c of each distinct SHORT_DATE_PATTERN match. The result is False if over 1%
    would be invalid dates, or if they would be the same few days in more than ten years.
    """
    year_first_dates = date_parts.select(
        pl.format("20{}-{}-{}", "a", "b", "c").str.to_date("%Y-%m-%d", strict=False)
    ).to_series()
    return year_first_dates.null_count() <= 0.01 * len(year_first_dates) and date_parts["a"].n_unique() <= max(
        10, date_parts["c"].n_unique()
    )


def to_local_date(timestamp: pl.Expr, timezone: str) -> pl.Expr:
    """Return the date of `timestamp` in `timezone`."""
    return timestamp.dt.convert_time_zone(timezone).dt.date()


def _duplicate_for_date_orders(timestamps: pl.Series) -> pl.DataFrame:
    return pl.DataFrame(dict.fromkeys(DATE_ORDERS, timestamps))


def _convert_to_utc(timestamps: pl.Series, timezone: str) -> pl.Series:
    """Convert `timestamps` to UTC, interpreting naive ones in `timezone`.

    An ambiguous local time resolves to its first occurrence, and a nonexistent one to the next hour.
    """
    timestamps = timestamps.dt.cast_time_unit("us")
    timestamps = pl.select(pl.when(timestamps.dt.year().is_between(1900, 2200)).then(timestamps)).to_series()
    if not getattr(timestamps.dtype, "time_zone", None):
        localized = timestamps.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")
        if localized.null_count() > timestamps.null_count():
            shifted = timestamps.dt.offset_by("1h").dt.replace_time_zone(
                timezone, ambiguous="earliest", non_existent="null"
            )
            localized = localized.fill_null(shifted)
        timestamps = localized
    return timestamps.dt.convert_time_zone("UTC")


def _parse_with_pattern(raw_values: pl.Series, pattern: str, timezone: str) -> pl.Series:
    return _convert_to_utc(raw_values.str.to_datetime(pattern, time_unit="us", strict=False, cache=False), timezone)


def _parse_numeric_timestamps(raw_values: pl.Series, timezone: str) -> pl.Series:
    """Parse Unix times in s, ms, us or ns, distinguished by magnitude, and spreadsheet serial dates."""
    integers, floats = raw_values.cast(pl.Int64, strict=False), raw_values.cast(pl.Float64, strict=False)
    floats = pl.select(pl.when(~raw_values.str.contains(COMPACT_DATE_PATTERN)).then(floats)).to_series()
    scale = pl.when(floats < 1e11).then(1_000_000).when(floats < 1e14).then(1_000).otherwise(1).cast(pl.Int64)
    microseconds = (
        pl.when(floats >= 1e17)
        .then(pl.coalesce(integers // 1000, (pl.lit(floats) / 1000).cast(pl.Int64, strict=False)))
        .when((floats >= 1e8) | (floats == 0))
        .then(pl.coalesce(scale * integers, (scale * floats).round().cast(pl.Int64, strict=False)))
    )
    serial_microseconds = pl.when(floats.is_between(20_000, 80_000)).then(
        ((floats - 25_569) * 86_400).round() * 1_000_000
    )
    timestamps = pl.select(pl.when(microseconds < 7.29e15).then(microseconds).cast(TIMESTAMP_DTYPE)).to_series()
    return timestamps.fill_null(
        _convert_to_utc(pl.select(serial_microseconds.cast(pl.Int64).cast(pl.Datetime("us"))).to_series(), timezone)
    )


def _parse_free_form(raw_values: pl.Series, timezone: str, settings: EventSettings) -> pl.DataFrame:
    if (settings.timestamp_format or "").startswith("%y"):  # the pattern may omit the time of day
        raw_values = raw_values.str.replace(r"^(\d\d[-/.]\d\d[-/.]\d\d(?:\D|$))", "20$1")
    expanded = raw_values.str.replace(COMPACT_DATE_PATTERN, "$1-$2-$3 $4:$5:$6$7").str.strip_suffix(" ::")
    groups = expanded.str.extract_groups(FREE_FORM_PATTERN).struct.unnest()
    a, b, c = pl.col("a"), pl.col("b"), pl.col("c")
    numbers = {name: pl.col(name).cast(pl.Int64, strict=False) for name in groups.columns}
    named_months = {
        name: pl.col(name)
        .str.to_lowercase()
        .str.head(3)
        .replace_strict(MONTH_ABBREVIATIONS, list(range(1, 13)), default=None)
        for name in "ab"
    }
    year_first = a.str.contains(r"^\d{4}$")
    short_year = numbers["c"] + pl.when(numbers["c"] < 70).then(2000).otherwise(1900)
    year = pl.when(year_first).then(numbers["a"]).when(c.str.len_chars() == 2).then(short_year).otherwise(numbers["c"])
    # Only day-first locales separate date fields with dots.
    is_dotted = (pl.col("mark") == ".") & pl.lit(settings.timestamp_format != "month-first")
    meridiem = pl.col("half").str.to_lowercase()
    hour = (
        pl.when(meridiem.is_null())
        .then(numbers[Column.HOUR])
        .otherwise(numbers[Column.HOUR] % 12 + 12 * (meridiem == "p"))
    )
    time_of_day = pl.format(
        "{}:{}:{}", hour.fill_null(0), numbers["minute"].fill_null(0), numbers["second"].fill_null(0)
    )
    fraction = pl.col("fraction").str.pad_end(6, "0").str.head(6).fill_null("0")
    signed_minutes = (numbers["east"] * 60 + numbers["east_minutes"].fill_null(0)) * pl.when(
        pl.col("sign") == "-"
    ).then(-1).otherwise(1)
    offset_minutes = groups.select(
        pl.coalesce(signed_minutes, pl.when(pl.col("utc").is_not_null()).then(0))
    ).to_series()
    parsed = {}
    for date_order in DATE_ORDERS:
        day_first = named_months["a"].is_null() & (
            named_months["b"].is_not_null() | is_dotted | pl.lit(date_order == "day-first")
        )
        second_field, first_field = (pl.coalesce(named_months[name], numbers[name]) for name in "ba")
        month = pl.when(year_first | day_first).then(second_field).otherwise(first_field)
        day = pl.when(year_first).then(c).when(day_first).then(a).otherwise(b)
        text = pl.format("{}-{}-{} {}.{}", year, month, day, time_of_day, fraction)
        naive = groups.select(text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)).to_series()
        parsed[date_order] = (
            pl.when(offset_minutes.is_not_null())
            .then(pl.lit(_convert_to_utc(naive, "UTC")) - pl.duration(minutes=pl.lit(offset_minutes)))
            .when(pl.col(Column.HOUR).is_null())  # a date with no time is a day in events.timezone
            .then(_convert_to_utc(naive, settings.timezone))
            .otherwise(_convert_to_utc(naive, timezone))
        )
    return groups.select(**parsed)
