"""The policy's inputs from a user's order history, shared by training and inference."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...features.decay import build_decay_table
from ...features.orders import Orders
from ...workspace.kernels import compile_kernel

POPULARITY_OFFSET = np.float32(0.1)
_SHORT_HALF_LIFE, _LONG_HALF_LIFE = 20.0, 120.0

# The repeat network's inputs, each normalised as (log(value) - centre) / 2.
REPEAT_CENTRES = {
    "orders": 0.5,
    "orders_faded_quickly": -1.5,
    "orders_faded_slowly": 0.0,
    "days_from_first_to_last": 2.0,
    "size_of_last_basket": 3.0,
    "days_since": 3.5,
    "visits_since": 2.0,
    "user_visits": 3.0,
    "user_lines": 5.5,
    "user_days_since": 1.5,
    "popularity": 1.0,
}
REPEAT_INPUT_COUNT = len(REPEAT_CENTRES)
_CENTRES = np.array(list(REPEAT_CENTRES.values()), np.float32)[:, None]
_AGES = np.arange(4096)
_SHORT_DECAY, _LONG_DECAY = (
    build_decay_table(len(_AGES), half_life).astype(np.float32) for half_life in (_SHORT_HALF_LIFE, _LONG_HALF_LIFE)
)
_MAX_AGE = len(_AGES) - 1


class CumulativeCounts(NamedTuple):
    """Running totals for each line of an `Orders`, and whether it is the last line of its user and item."""

    totals: NDArray[np.float32]
    is_last: NDArray[np.bool_]


def compute_cumulative_counts(orders: Orders, item_count: int) -> CumulativeCounts:
    """Return the running totals of `orders`, whose item indices are less than `item_count`."""
    totals, is_last = np.empty((len(orders.item), 6), np.float32), np.ones(len(orders.item), np.bool_)
    _accumulate_counts(orders.offsets, orders.day, orders.item, np.zeros(item_count, np.int32), totals, is_last)
    return CumulativeCounts(totals, is_last)


@compile_kernel()
def _accumulate_counts(
    offsets: NDArray, day: NDArray, item: NDArray, latest_line: NDArray, totals: NDArray, is_last: NDArray
) -> None:
    for user in range(len(offsets) - 1):
        visit, basket_end, basket_size = 0, 0, 0
        for line in range(offsets[user], offsets[user + 1]):
            if line >= basket_end:
                basket_end = line + 1
                while basket_end < offsets[user + 1] and day[basket_end] == day[line]:
                    basket_end += 1
                visit, basket_size = visit + 1, basket_end - line
            previous = latest_line[item[line]] - 1
            for column in range(4):
                totals[line, column] = 1
            if previous >= offsets[user]:
                gap = day[line] - day[previous]
                totals[line, 0] += totals[previous, 0]
                totals[line, 1] += totals[previous, 1] * _SHORT_DECAY[min(gap, _MAX_AGE)]
                totals[line, 2] += totals[previous, 2] * _LONG_DECAY[min(gap, _MAX_AGE)]
                totals[line, 3] = totals[previous, 3] + gap
                is_last[previous] = False
            totals[line, 4], totals[line, 5] = basket_size, visit
            latest_line[item[line]] = line + 1


def compute_repeat_inputs(
    totals: NDArray, order_day: NDArray, line: NDArray, first: NDArray, end: NDArray, day: NDArray, popularity: NDArray
) -> NDArray[np.float32]:
    """Return the repeat network's inputs, with shape (REPEAT_INPUT_COUNT, pairs of user and item).

    `totals` (from `compute_cumulative_counts`) and `order_day` have one row per order line. The other parameters have
    one value per pair: `line` is the index of its latest order line, `first:end` is the user's range of lines, `day` is
    the day number of the prediction, and `popularity` is the item's decayed buyer count.
    """
    inputs = np.empty((REPEAT_INPUT_COUNT, len(line)), np.float32)
    _fill_inputs(totals, order_day, line, first, end, day, inputs)
    inputs[-1] = popularity + POPULARITY_OFFSET
    np.log(inputs, out=inputs)
    inputs -= _CENTRES
    inputs *= 0.5
    return inputs


@compile_kernel()
def _fill_inputs(
    totals: NDArray, order_day: NDArray, lines: NDArray, first: NDArray, end: NDArray, day: NDArray, inputs: NDArray
) -> None:
    for pair in range(len(lines)):
        line, newest = lines[pair], end[pair] - 1
        age = max(day[pair] - order_day[line], 1)
        inputs[0, pair] = totals[line, 0]
        inputs[1, pair] = totals[line, 1] * _SHORT_DECAY[min(age, _MAX_AGE)] + 0.02
        inputs[2, pair] = totals[line, 2] * _LONG_DECAY[min(age, _MAX_AGE)] + 0.02
        inputs[3, pair] = totals[line, 3]
        inputs[4, pair] = totals[line, 4]
        inputs[5, pair] = age
        inputs[6, pair] = totals[newest, 5] - totals[line, 5] + 1
        inputs[7, pair] = totals[newest, 5]
        inputs[8, pair] = end[pair] - first[pair]
        inputs[9, pair] = max(day[pair] - order_day[newest], 1)


def compute_log_popularity(popularity: NDArray) -> NDArray[np.float32]:
    """Return log(`popularity` + POPULARITY_OFFSET)."""
    return np.log(popularity + POPULARITY_OFFSET, dtype=np.float32)


def detect_surprises(orders: Orders, groups: NDArray[np.int32], window_days: int) -> NDArray[np.bool_]:
    """Return whether each line's group is absent from its user's `orders` of the previous `window_days` days.

    `groups` gives each item's group. A line is not surprising if the user has no orders in that window, or if its item
    has no group (-1). See Chen et al. 2021, section 4.2.
    """
    group = groups[orders.item]
    is_surprising = np.zeros(len(group), np.bool_)
    _flag_surprises(
        orders.offsets, orders.day, group, window_days, np.full(group.max(initial=0) + 1, -1), is_surprising
    )
    return is_surprising


@compile_kernel()
def _flag_surprises(
    offsets: NDArray, day: NDArray, group: NDArray, window_days: int, latest_line: NDArray, is_surprising: NDArray
) -> None:
    for user in range(len(offsets) - 1):
        window_start = window_end = offsets[user]
        for line in range(offsets[user], offsets[user + 1]):
            while day[window_end] < day[line]:
                if group[window_end] >= 0:
                    latest_line[group[window_end]] = window_end
                window_end += 1
            while day[window_start] < day[line] - window_days:
                window_start += 1
            is_surprising[line] = (
                window_start < window_end and group[line] >= 0 and latest_line[group[line]] < window_start
            )
