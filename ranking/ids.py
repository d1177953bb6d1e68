"""The one rule that turns a caller's ids into the log's, in Python, on the command line and over HTTP.

An id is text. A number is its decimal text, surrounding spaces are dropped, and NULL_ID_STRINGS are no id. `500.0`,
as a float or as text, means `500` unless the log has the id `500.0` itself.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from ..events.parsing.values import NULL_ID_STRINGS, ZERO_FRACTION_PATTERN, cast_to_string, parse_ids
from ..features.store import Store
from ..workspace.errors import UsageError

type Ids = str | float | Iterable[Any]

_IRREGULAR_ID_PATTERN = rf"^\s|\s$|^$|{ZERO_FRACTION_PATTERN}|^(?:{'|'.join(map(re.escape, NULL_ID_STRINGS))})$"


def convert_to_text(values: Ids, argument: str) -> pl.Series:
    """Return `values`, one id or any collection of ids, as strings. An error names the parameter `argument`."""
    if isinstance(values, str | Real):
        values = [values]
    try:
        if isinstance(values, Mapping | bytes):
            raise TypeError
        if hasattr(values, "to_numpy") and not isinstance(values, pl.Series):
            values = values.to_numpy(dtype=object, na_value=None)
        ids = values if isinstance(values, pl.Series) else _build_series(list(values), argument)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{argument} must be an id or a collection of ids, not {type(values).__name__}.") from error
    if ids.dtype == pl.String:
        return ids
    if not (ids.dtype.is_numeric() or ids.dtype in (pl.Categorical, pl.Enum, pl.Null)):
        raise UsageError(f"{argument} must contain strings or numbers, not values of type {ids.dtype}.")
    return cast_to_string(ids)


def _build_series(values: list[Any], argument: str) -> pl.Series:
    """Return `values` as a series. Each type is converted alone, since a common type would drop or round ids."""
    value_types = set(map(type, values)) - {NoneType}
    if len(value_types) <= 1:
        return pl.Series(values)
    columns = (
        convert_to_text([value if type(value) is value_type else None for value in values], argument)
        for value_type in value_types
    )
    return pl.select(pl.coalesce(columns)).to_series()


def resolve_item_ids(values: Ids, argument: str, store: Store) -> pl.Series:
    """Return the item ids `values` as `store` spells them, with null for no id. An error names `argument`."""
    return _resolve_ids(convert_to_text(values, argument), store.global_snapshot.items.contains).alias(Column.ITEM_ID)


def resolve_user_ids(values: Ids, argument: str, store: Store) -> pl.Series:
    """Return the user ids `values` as `store` spells them, with "" for no id. An error names `argument`."""
    ids = _resolve_ids(convert_to_text(values, argument), partial(_has_history, store))
    return (ids.fill_null("") if ids.has_nulls() else ids).alias(Column.USER_ID)


def _has_history(store: Store, user_ids: pl.Series) -> NDArray[np.bool_]:
    return np.bincount(store.read_histories(user_ids.to_list()).daily_aggregates.user, minlength=len(user_ids)) > 0


def _resolve_ids(ids: pl.Series, is_known: Callable[[pl.Series], NDArray[np.bool_]]) -> pl.Series:
    # Each expression costs a request about 0.1 ms, so regular ids pay for only this one.
    if ids.is_empty() or not ids.str.contains(_IRREGULAR_ID_PATTERN).any():
        return ids
    ids = parse_ids(ids.str.strip_chars().replace("", None))
    fractional_ids = ids.filter(ids.str.contains(ZERO_FRACTION_PATTERN)).unique()
    unknown_ids = fractional_ids.filter(~is_known(fractional_ids))
    return ids.replace(unknown_ids, unknown_ids.str.replace(ZERO_FRACTION_PATTERN, "$1"))
