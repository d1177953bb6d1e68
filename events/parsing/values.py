"""Parsing of ids, numbers and Booleans from raw values of any dtype."""

import polars as pl

# The null markers that databases and data frames write. `NA` is a valid id.
NULL_ID_STRINGS = ["\\N", "NULL", "null", "NaN", "nan"]
ZERO_FRACTION_PATTERN = r"^(\d+)[.,]0+$"
NULL_VALUE_PATTERN = r"(?i)^(?:\\N|null|none|nan|#?n/?a|<na>|\p{Pd})$"
TRUE_STRINGS = [
    "true",
    "t",
    "yes",
    "y",
    "on",
    "x",
    "1",
    "1.0",
    "1,0",
    "ja",
    "wahr",
    "oui",
    "vrai",
    "si",
    "sí",
    "verdadero",
]
FALSE_STRINGS = ["false", "f", "no", "n", "off", "0", "0.0", "0,0", "nein", "falsch", "non", "faux", "falso"]
DECIMAL_SEPARATORS = (".", ",")
FULL_WIDTH_TO_ASCII = {
    chr(ord(character) + 0xFEE0): character for character in "0123456789.,+-"
}  # full-width forms, as typed in East Asia
CURRENCY_PATTERN = r"(?:[A-Z]{0,3}\p{Sc}|[A-Z]{3}|kr\.?|zł|Kč|Fr\.?)"


def cast_to_string(raw_values: pl.Series) -> pl.Series:
    """Cast `raw_values` to strings. An integral float has no fractional part, and NaN becomes null."""
    if raw_values.dtype.is_float():
        raw_values = raw_values.fill_nan(None)
        integers = raw_values.cast(pl.Int64, strict=False)
        return pl.select(
            pl.when(integers == raw_values).then(integers.cast(pl.String)).otherwise(raw_values.cast(pl.String))
        ).to_series()
    return raw_values.cast(pl.String)


def parse_ids(raw_values: pl.Series) -> pl.Series:
    """Return `raw_values` as string ids, with NULL_ID_STRINGS as null."""
    text = cast_to_string(raw_values)
    return _nullify_where(text, text.is_in(NULL_ID_STRINGS)) if raw_values.dtype == pl.String else text


def parse_labels(raw_values: pl.Series) -> pl.Series:
    """Return `raw_values` as labels with normalized accents and spaces, so that equivalent encodings compare equal."""
    text = parse_ids(raw_values)
    if not text.str.contains(r"[^ -~]").any():
        return text
    return text.str.normalize("NFC").str.replace_many(["\xa0", "\0"], [" ", ""])


def normalize_nulls(raw_values: pl.Series) -> pl.Series:
    """Return `raw_values` with NaN and the matches of NULL_VALUE_PATTERN as null."""
    if raw_values.dtype != pl.String:
        return raw_values.fill_nan(None) if raw_values.dtype.is_float() else raw_values
    return _nullify_where(raw_values, raw_values.str.contains(NULL_VALUE_PATTERN))


def is_exact_id(ids: pl.Expr) -> pl.Expr:
    """Return which `ids` are not formatted like 17850.0, which proves that their column was not written from floats."""
    return ~ids.str.contains(ZERO_FRACTION_PATTERN)


def strip_zero_fraction(ids: pl.Expr) -> pl.Expr:
    """Strip an all-zero fractional part from `ids`, so that 17850.0 becomes 17850."""
    return ids.str.replace(ZERO_FRACTION_PATTERN, "$1")


def parse_booleans(raw_values: pl.Series) -> pl.Series:
    """Parse `raw_values` as Booleans. A value in neither TRUE_STRINGS nor FALSE_STRINGS is null."""
    if raw_values.dtype == pl.Boolean:
        return raw_values
    lowercase = cast_to_string(raw_values).str.to_lowercase()
    is_true = lowercase.is_in(TRUE_STRINGS)
    return _nullify_where(is_true, ~is_true & ~lowercase.is_in(FALSE_STRINGS))


def parse_numbers(raw_values: pl.Series, *, assume_decimal_point: bool) -> pl.DataFrame:
    """Parse `raw_values` as floats, with one result column for each of DECIMAL_SEPARATORS.

    The columns are both non-null and different only for values such as 1,234. With `assume_decimal_point`, a value such
    as 1.234 is known to be an ordinary float literal.
    """
    if raw_values.dtype != pl.String:
        numbers = (
            raw_values.cast(pl.Float64, strict=False)
            if not raw_values.dtype.is_temporal()
            else raw_values.clear(len(raw_values))
        )
        return pl.DataFrame(dict.fromkeys(DECIMAL_SEPARATORS, _nullify_non_finite(numbers.cast(pl.Float64))))
    numbers = raw_values.cast(pl.Float64, strict=False)
    if assume_decimal_point and numbers.null_count() == raw_values.null_count():
        return pl.DataFrame(dict.fromkeys(DECIMAL_SEPARATORS, _nullify_non_finite(numbers)))
    stripped = (
        raw_values.str.replace_all("[\\s'\u2019]", "")
        .str.replace_many(FULL_WIDTH_TO_ASCII | {"\u2212": "-"})
        .str.replace(f"^([-+(]?){CURRENCY_PATTERN}", "$1")
        .str.replace(f"{CURRENCY_PATTERN}(\\)?)$", "$1")
        .str.replace(r"^\((.+)\)$|^(.+)-$", "-$1$2")
    )
    parsed = {}
    for decimal_separator, group_separator in (DECIMAL_SEPARATORS, DECIMAL_SEPARATORS[::-1]):
        grouped_pattern = rf"[1-9]\d{{0,2}}(?:[{group_separator}]\d{{2,3}})*[{group_separator}]\d{{3}}"
        is_match = stripped.str.contains(
            rf"^[-+]?(?:{grouped_pattern}|\d*)(?:[{decimal_separator}]\d*)?(?:[eE][-+]?\d+)?$"
        )
        text = (
            _nullify_where(stripped, ~is_match)
            .str.replace_all(group_separator, "", literal=True)
            .str.replace(",", ".", literal=True)
        )
        parsed[decimal_separator] = _nullify_non_finite(text.cast(pl.Float64, strict=False))
    return pl.DataFrame(parsed)


def _nullify_non_finite(numbers: pl.Series) -> pl.Series:
    return _nullify_where(numbers, ~numbers.is_finite())


def _nullify_where(raw_values: pl.Series, mask: pl.Series) -> pl.Series:
    return raw_values.set(mask.fill_null(False), None) if mask.any() else raw_values
