"""Conversion of a Python caller's Polars or pandas table to a Polars DataFrame."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import pyarrow as pa

from ...workspace.errors import UsageError
from .arrow_types import convert_array
from .formats import make_column_names

if TYPE_CHECKING:
    import pandas as pd

type Table = pl.DataFrame | pl.LazyFrame | pd.DataFrame

# The results of pandas' `infer_dtype` for which Arrow keeps every value of an object column. Dates are not among them:
# Arrow would truncate datetimes that follow a date, and read naive ones as UTC if another has a time zone.
_ARROW_OBJECT_TYPES = ("string", "bytes", "boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")


def convert_table(table: Table, name: str) -> pl.DataFrame:
    """Return `table` as a Polars DataFrame, with unique string column names. A pandas index is ignored.

    A column has the values that Parquet would store or, if they have no common type, the text that CSV would.
    Raise UsageError, naming the argument `name`, if `table` is not a Polars or pandas table.
    """
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        frame = table.collect() if isinstance(table, pl.LazyFrame) else table
        labels = frame.columns
        columns = [_format_values(column) if column.dtype == pl.Object else column for column in frame]
    else:
        import pandas as pd

        if not isinstance(table, pd.DataFrame):
            raise UsageError(
                f"{name} must be a Polars DataFrame or LazyFrame, or a pandas DataFrame, not {type(table).__name__}."
            )
        labels = [str(label) for label in table.columns]
        columns = [_convert_pandas_column(column) for _, column in table.items()]
    return pl.DataFrame(dict(zip(make_column_names(name, labels), columns, strict=True)))


def _convert_pandas_column(column: pd.Series) -> pl.Series:
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        indices = pl.Series(column.cat.codes.to_numpy(), dtype=pl.Int64)
        return _convert_pandas_column(pd.Series(column.cat.categories)).gather(indices.set(indices < 0, None))
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_convert("UTC")  # Arrow cannot name every tzinfo
    elif isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    is_null = column.isna().to_numpy()
    if column.dtype == object:
        values = column.to_numpy()[~is_null]
        has_arrow_type = pd.api.types.infer_dtype(values) in _ARROW_OBJECT_TYPES or all(
            isinstance(value, list | tuple | dict | np.ndarray) for value in values
        )
    else:
        has_arrow_type = not isinstance(column.dtype, pd.PeriodDtype | pd.IntervalDtype)
    if has_arrow_type:
        with suppress(pa.ArrowException, OverflowError):
            return convert_array(pa.array(column, from_pandas=True))
    return _format_values(None if is_missing else value for value, is_missing in zip(column, is_null, strict=True))


def _format_values(values: Iterable[object]) -> pl.Series:
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
