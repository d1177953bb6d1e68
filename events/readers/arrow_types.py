"""Conversion of Arrow arrays to Polars, including the types that Polars does not support."""

import polars as pl
import pyarrow as pa


def convert_array(array: pa.Array | pa.ChunkedArray) -> pl.Series:
    """Return `array` as a Series. A timestamp with a time zone becomes UTC, and a 256-bit decimal a string."""
    if pa.types.is_timestamp(array.type) and array.type.tz:
        return pl.Series(array.cast(pa.timestamp(array.type.unit, "UTC")))  # Polars rejects offsets such as +05:30
    if pa.types.is_decimal256(array.type):
        return _format_decimals(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    return pl.Series(array)


def _format_decimals(array: pa.Array) -> pl.Series:
    """Format the decimal256 `array` exactly: an integer as `17850`, and any other value in the form `125e-2`.

    A float would round long ids, and a decimal point would be misread under `events.decimal: ","`.
    """
    scale = array.type.scale
    unscaled = pl.Series(array.view(pa.decimal256(array.type.precision, 0)).cast(pa.string()))
    return (unscaled + f"e{-scale}").str.replace(f"^(0)e.*|0{{{max(scale, 0)}}}e-?{max(scale, 0)}$", "$1")


def drop_nested_values(array: pa.Array) -> pa.Array:
    """Return `array` or, if it has lists, maps or structs, a struct array with only the same null mask.

    A table's nested values are never read, and may have types that Polars does not support.
    """
    if not pa.types.is_nested(array.type):
        return array
    return pa.StructArray.from_arrays([array.is_valid()], ["is_valid"], mask=array.is_null())
