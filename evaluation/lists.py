"""The accuracy of any system's ranked lists against later orders. It needs no workspace or version."""

from numbers import Integral

import numpy as np
import polars as pl

from ..events.columns import Column
from ..events.parsing.values import parse_ids
from ..events.readers.frames import Table, convert_table
from ..workspace.errors import UsageError
from .metrics.jackknife import Estimate, compute_mean_replicates
from .metrics.ranking import LIST_LENGTH, USER_ITEM_COLUMNS, compute_accuracy, mark_hits

_ONE_SIDED_ALPHA = 0.025
_MAX_K = 2**31 - 1


def evaluate_lists(lists: Table, orders: Table, k: int = LIST_LENGTH) -> pl.DataFrame:
    """Return mAP, recall and hit rate at `k`, each a mean over the users in `orders`.

    A user with orders and no list scores 0, and the list of a user with no order is ignored. The tables are Polars or
    pandas. Ids are compared as strings, so the number 17850.0 equals "17850". Rows with a null id are ignored.

    Args:
        lists: `user_id`, `item_id` and `rank`, which starts at 1 and is unique within a user's list.
        orders: The `user_id` and `item_id` of the orders placed after the lists were made. Repeats count once.
        k: The last rank that counts.

    Returns:
        A row for each `metric` (`map_at_K`, `recall_at_K`, `hit_rate_at_K`) with its `value`, and the bounds `low` and
        `high` of its 95% jackknife interval over users. The bounds are null with fewer than five users.

    Raises:
        UsageError: A column is missing, `k` or a rank is invalid, or there is no order.

    >>> lists = pl.DataFrame({"user_id": ["u", "u"], "item_id": ["a", "b"], "rank": [1, 2]})
    >>> orders = pl.DataFrame({"user_id": ["u", "u"], "item_id": ["b", "c"]})
    >>> evaluate_lists(lists, orders, k=2).select("metric", "value").rows()
    [('map_at_2', 0.25), ('recall_at_2', 0.5), ('hit_rate_at_2', 1.0)]
    """
    if not (isinstance(k, Integral) and 1 <= k <= _MAX_K):
        raise UsageError(f"k must be an integer from 1 to {_MAX_K:,}, not {k!r}.")
    ranked = _parse_ranks(_select_columns(lists, "lists", (*USER_ITEM_COLUMNS, Column.RANK)))
    truth = _select_columns(orders, "orders", USER_ITEM_COLUMNS).unique()
    if truth.is_empty():
        raise UsageError("orders has no row with both a user_id and an item_id.")
    user_metrics = compute_accuracy(mark_hits(ranked, truth, k), truth, k).sort(Column.USER_ID).drop(Column.USER_ID)
    return pl.DataFrame(
        [(f"{values.name}_at_{k}", *_estimate_mean(values)) for values in user_metrics],
        schema={"metric": pl.String, "value": pl.Float64, "low": pl.Float64, "high": pl.Float64},
        orient="row",
    )


def _select_columns(table: Table, parameter: str, names: tuple[str, ...]) -> pl.DataFrame:
    """Return the columns `names` of `table` in Polars, with string ids. Errors refer to `table` as `parameter`."""
    frame = convert_table(table, parameter)
    if missing := [name for name in names if name not in frame.columns]:
        raise UsageError(f"{parameter} needs the columns {', '.join(names)}. It lacks {', '.join(missing)}.")
    try:
        ids = {name: parse_ids(frame[name]) for name in USER_ITEM_COLUMNS}
    except pl.exceptions.PolarsError as error:
        raise UsageError(f"The ids in {parameter} must be strings or numbers: {error}") from error
    return frame.select(names).with_columns(**ids).drop_nulls(USER_ITEM_COLUMNS)


def _parse_ranks(lists: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct rows of `lists`. A rank of 0 or a tie would give a precision above 1, so both raise."""
    if not (lists.is_empty() or lists[Column.RANK].dtype.is_numeric()):
        raise UsageError(f"The rank column of lists must be numeric, not {lists[Column.RANK].dtype}.")
    rank = pl.col(Column.RANK)
    lists = lists.with_columns(rank.cast(pl.Float64)).unique(maintain_order=True)
    for is_invalid, requirement in (
        (~(rank.is_finite() & (rank >= 1) & (rank % 1 == 0)).fill_null(False), "an integer of at least 1"),
        (pl.struct(Column.USER_ID, Column.RANK).is_duplicated(), "unique within a user's list"),
    ):
        if len(invalid := lists.filter(is_invalid)):
            user_id, _, value = invalid.row(0)
            raise UsageError(f"Each rank in lists must be {requirement}, but user_id={user_id!r} has rank={value}.")
    return lists


def _estimate_mean(values: pl.Series) -> tuple[float, float | None, float | None]:
    """Return the mean of `values`, which has one fraction per user, and its bounds, clipped to [0, 1]."""
    user_count = len(values)
    estimate = Estimate.from_replicates(compute_mean_replicates(values.to_numpy(), np.arange(user_count), user_count))
    if not estimate.is_defined:
        return estimate.value, None, None
    low, high = estimate.get_lower_bound(_ONE_SIDED_ALPHA), estimate.get_upper_bound(_ONE_SIDED_ALPHA)
    return estimate.value, max(low, 0.0), min(high, 1.0)
