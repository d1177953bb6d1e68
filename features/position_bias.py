"""Position bias: weights per page position, used to normalise counts (MOHR appendix A.1)."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from ..workspace.kernels import compile_kernel
from .aggregates import GLOBAL_MEASURES, NO_POSITION, ORDER_GROUPINGS, DailyAggregates
from .windows import get_read_only_view

NORMALISED_COUNTS = ("impressions", "views", "orders")
# The columns that position weights add to daily aggregates.
NORMALISED_MEASURES = (
    "normalised_impressions",
    "normalised_views",
    *(f"normalised_orders{s}" for s in ORDER_GROUPINGS),
)
_RAW_MEASURE_INDEX = tuple(GLOBAL_MEASURES.index(name.removeprefix("normalised_")) for name in NORMALISED_MEASURES)
_WEIGHT_INDEX = [0, 1, *[2] * len(ORDER_GROUPINGS)]
PAGE_ROW_COUNT, PAGE_SLOT_COUNT = 64, 16  # Deeper positions share the last index.
MIN_RELATIVE_RATE = 0.1  # A fraction of the mean rate. Bounds the weight of one event at a rare position.
_PRIOR_EVENTS = 5.0
_MIN_RANDOM_ORDERS = 100


def fit_position_weights(events: pl.LazyFrame) -> NDArray[np.float32]:
    """Fit the weight of an impression, a view and an order at each position: shape (row, slot, measure).

    A weight is the mean rate divided by the position's rate. Rates come from the randomised traffic in `events` if it
    has at least _MIN_RANDOM_ORDERS orders, since in other traffic item quality is confounded with position.
    """
    schema, flags = events.collect_schema(), (Column.SHOWN, Column.VIEWED, Column.ORDERED)
    defaults = {Column.RANDOM: pl.lit(False), **dict.fromkeys((Column.ROW, Column.SLOT), pl.lit(NO_POSITION, pl.Int16))}
    keys = [
        (pl.col(name).fill_null(default) if name in schema else default).alias(name)
        for name, default in defaults.items()
    ]
    position_counts = (
        events.filter(Column.SHOWN).with_columns(keys).group_by(*defaults).agg(pl.col(flags).sum()).collect()
    )
    if position_counts.filter(Column.RANDOM)[Column.ORDERED].sum() >= _MIN_RANDOM_ORDERS:
        position_counts = position_counts.filter(Column.RANDOM)
    position_weights = np.ones((PAGE_ROW_COUNT, PAGE_SLOT_COUNT, len(NORMALISED_COUNTS)), np.float32)
    if position_counts.is_empty():
        return position_weights
    row, slot = (
        np.clip(position_counts[name].to_numpy().astype(np.int64) - NO_POSITION, 0, size - 1)
        for name, size in ((Column.ROW, PAGE_ROW_COUNT), (Column.SLOT, PAGE_SLOT_COUNT))
    )
    impressions, views, orders = (
        np.bincount(
            row * PAGE_SLOT_COUNT + slot, position_counts[flag].to_numpy(), PAGE_ROW_COUNT * PAGE_SLOT_COUNT
        ).reshape(PAGE_ROW_COUNT, PAGE_SLOT_COUNT)
        for flag in flags
    )
    relative_examination = impressions / np.average(impressions, weights=impressions)
    rates = np.stack(
        [relative_examination, _fit_relative_rate(views, impressions), _fit_relative_rate(orders, impressions)], axis=-1
    )
    position_weights[:] = 1 / np.maximum(rates, MIN_RELATIVE_RATE)
    position_weights[0, 0] = 1  # An event with no position is not corrected.
    return position_weights


def _fit_relative_rate(events: NDArray, impressions: NDArray) -> NDArray:
    """Fit a row effect times a slot effect by iterative proportional fitting, each shrunk towards 1."""
    expected = impressions * events.sum() / impressions.sum()
    slot_effect = np.ones(PAGE_SLOT_COUNT)
    for _ in range(10):
        row_effect = (events.sum(1) + _PRIOR_EVENTS) / (expected @ slot_effect + _PRIOR_EVENTS)
        slot_effect = (events.sum(0) + _PRIOR_EVENTS) / (row_effect @ expected + _PRIOR_EVENTS)
    return np.outer(row_effect, slot_effect)


def sum_over_positions(aggregates: DailyAggregates, position_weights: NDArray[np.float32] | None) -> DailyAggregates:
    """Return `aggregates` summed over row and slot.

    `position_weights`, if not None, adds NORMALISED_MEASURES unless they are already present.
    """
    measure_count = aggregates.measures.shape[1]
    if measure_count > len(GLOBAL_MEASURES) or (position_weights is None and not aggregates.has_positions()):
        return aggregates
    weights = (
        np.empty((PAGE_ROW_COUNT, PAGE_SLOT_COUNT, 0), np.float32)
        if position_weights is None
        else position_weights[:, :, _WEIGHT_INDEX]
    )
    run_starts, sums = _sum_runs(*map(get_read_only_view, (*vars(aggregates).values(), weights)))
    no_position = np.full(len(run_starts), NO_POSITION, np.int16)
    keys = (column[run_starts] for column in (aggregates.user, aggregates.day, aggregates.item, aggregates.source))
    return DailyAggregates(*keys, row=no_position, slot=no_position, measures=sums)  # type: ignore[misc]


@compile_kernel()
def _sum_runs(
    user: NDArray,
    day: NDArray,
    item: NDArray,
    source: NDArray,
    row: NDArray,
    slot: NDArray,
    measures: NDArray,
    weights: NDArray,
) -> tuple[NDArray, NDArray]:
    """Return the start offset of each run of equal (user, day, item, source), and its raw and weighted sums."""
    offsets, run_count = np.empty(len(day) + 1, np.int64), 0
    for t in range(len(day)):
        offsets[run_count] = t
        item_or_source_changed = item[t] != item[t - 1] or source[t] != source[t - 1]
        run_count += t == 0 or item_or_source_changed or day[t] != day[t - 1] or user[t] != user[t - 1]
    offsets[run_count] = len(day)
    measure_count, weighted_count = measures.shape[1], weights.shape[2]
    sums, running_sums = (
        np.empty((run_count, measure_count + weighted_count), np.float32),
        np.zeros(measure_count + weighted_count),
    )
    for run in range(run_count):
        for t in range(offsets[run], offsets[run + 1]):
            r, s = (
                min(max(row[t] - NO_POSITION, 0), PAGE_ROW_COUNT - 1),
                min(max(slot[t] - NO_POSITION, 0), PAGE_SLOT_COUNT - 1),
            )
            for m in range(measure_count):
                running_sums[m] += measures[t, m]
            for m in range(weighted_count):
                running_sums[measure_count + m] += measures[t, _RAW_MEASURE_INDEX[m]] * weights[r, s, m]
        for m in range(measure_count + weighted_count):
            sums[run, m], running_sums[m] = running_sums[m], 0
    return offsets[:run_count], sums
