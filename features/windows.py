"""Window sums from daily aggregates, shared by training, `morrow features` and serving.

The 7-day window of day d is d-7 to d-1:

>>> days = np.array([2, 3, 9, 10], np.int32)
>>> zeros = np.zeros(4, np.int32)
>>> keys, rows = KeyArrays(zeros, days, zeros, zeros), KeyArrays(zeros[:1], days[-1:], zeros[:1], zeros[:1])
>>> compute_window_sums(keys, np.ones((4, 1), np.float32), rows, {"user": [0]})["user"].sums
array([[[2., 3., 3., 3., 3.]]], dtype=float32)
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..workspace.cores import get_cpu_count
from ..workspace.kernels import compile_kernel

WINDOWS = (7, 14, 30, 60, 120)
USER_KEYS = ("user", "user_item", "user_source", "user_item_source")
GLOBAL_KEYS = ("item", "source", "item_source")
_LAGS = (0, *WINDOWS)
_MIN_ROWS_FOR_THREADS = 2_000_000


class KeyArrays(NamedTuple):
    """Parallel arrays of zero-based user, item and source indices, and day numbers since 1970."""

    user: NDArray[np.int32]
    day: NDArray[np.int32]
    item: NDArray[np.int32]
    source: NDArray[np.int32]


class WindowSums(NamedTuple):
    """`sums[row, measure, window]`, and the days since the first measure was last above zero (NaN: never)."""

    sums: NDArray[np.float32]
    recency: NDArray[np.float32]


def compute_window_sums(
    aggregate_keys: KeyArrays,
    measures: NDArray[np.float32],
    rows: KeyArrays,
    columns_by_key: Mapping[str, Sequence[int]],
) -> dict[str, WindowSums]:
    """For each key of `columns_by_key`, sum its columns of `measures` over the windows before each query row's day.

    `aggregate_keys` has one element per row of `measures`, and `rows` holds the queries. Both may be in any order, and
    the output is in the order of `rows`. Time and memory are linear in both.
    """

    def sum_key_group(keys: list[str]) -> dict[str, WindowSums]:
        by_user = keys[0] in USER_KEYS
        group_count = int(rows.user.max(initial=0)) + 1 if by_user else 1
        sorted_aggregates = _sort_by_group(aggregate_keys, measures, group_count, by_user)
        sorted_rows = _sort_by_group(rows, np.arange(len(rows.day), dtype=np.int32), group_count, by_user)

        def sum_key(key: str) -> WindowSums:
            columns = np.array(columns_by_key[key], np.int64)
            sums = np.empty((len(rows.day), len(columns), len(WINDOWS)), np.float32)
            recency = np.empty(len(rows.day), np.float32)
            item_multiplier, source_multiplier = ("item" in key) << 32, int("source" in key)
            _fill_window_sums(
                *sorted_aggregates, columns, *sorted_rows, item_multiplier, source_multiplier, sums, recency
            )
            return WindowSums(sums, recency)

        return dict(zip(keys, map_keys(sum_key, keys), strict=True))

    key_groups = [
        keys for names in (USER_KEYS, GLOBAL_KEYS) if (keys := [key for key in columns_by_key if key in names])
    ]
    use_threads = len(rows.day) + len(aggregate_keys.day) > _MIN_ROWS_FOR_THREADS
    with ThreadPoolExecutor(get_cpu_count() if use_threads else 1) as pool:
        map_keys = pool.map if use_threads else map
        return {key: windows for keys in key_groups for key, windows in sum_key_group(keys).items()}


def get_read_only_view(array: NDArray) -> NDArray:
    """Return a contiguous read-only view of `array`: numba recompiles a kernel for each combination of array flags."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _sort_by_group(
    keys: KeyArrays, payload: NDArray, group_count: int, by_user: bool
) -> tuple[NDArray, NDArray, NDArray, NDArray, NDArray]:
    """Return the group offsets, then the days, items, sources and `payload`, sorted by group and day."""
    offsets, order = _compute_sort_order(
        get_read_only_view(keys.user), get_read_only_view(keys.day), group_count, by_user
    )
    day, item, source, payload = (
        get_read_only_view(a.take(order, axis=0) if len(order) else a) for a in (*keys[1:], payload)
    )
    return offsets, day, item, source, payload


@compile_kernel()
def _compute_sort_order(user: NDArray, day: NDArray, group_count: int, by_user: bool) -> tuple[NDArray, NDArray]:
    """Return the group offsets after sorting by group and day, and the sorting permutation (empty if already sorted).

    User indices from `group_count` upwards, which no query row has, share a last group.
    """
    offsets = np.zeros(group_count + 2, np.int64)
    days_sorted = all_sorted = True
    previous_group = 0
    for i in range(len(day)):
        group = min(user[i], group_count) if by_user else 0
        offsets[group + 1] += 1
        day_decreases = i > 0 and day[i] < day[i - 1]
        days_sorted &= not day_decreases
        all_sorted &= group > previous_group or (group == previous_group and not day_decreases)
        previous_group = group
    for group in range(group_count + 1):
        offsets[group + 1] += offsets[group]
    order = np.empty(0 if all_sorted else len(day), np.int32)
    by_day = np.empty(0 if all_sorted or days_sorted else len(day), np.int32)
    if len(by_day):
        min_day = day.min()
        next_offset = np.zeros(day.max() - min_day + 2, np.int64)
        for i in range(len(day)):
            next_offset[day[i] - min_day + 1] += 1
        for d in range(1, len(next_offset)):
            next_offset[d] += next_offset[d - 1]
        for i in range(len(day)):
            by_day[next_offset[day[i] - min_day]] = i
            next_offset[day[i] - min_day] += 1
    next_offset = offsets.copy()
    for n in range(len(order)):
        i = n if days_sorted else by_day[n]
        group = min(user[i], group_count) if by_user else 0
        order[next_offset[group]] = i
        next_offset[group] += 1
    return offsets, order


@compile_kernel(inline="always")
def _probe_hash_table(table: NDArray, bits: int, encoded_key: int) -> int:
    """Return the bucket of `encoded_key` in an open-addressing `table`, or the empty bucket in which to insert it."""
    bucket = np.int64((np.uint64(encoded_key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
    while table[bucket, 0] != encoded_key and table[bucket, 0] >= 0:
        bucket = (bucket + 1) & ((1 << bits) - 1)
    return int(bucket)


@compile_kernel()
def _fill_window_sums(
    offsets: NDArray,
    day: NDArray,
    item: NDArray,
    source: NDArray,
    measures: NDArray,
    columns: NDArray,
    row_offsets: NDArray,
    row_day: NDArray,
    row_item: NDArray,
    row_source: NDArray,
    output_index: NDArray,
    item_multiplier: int,
    source_multiplier: int,
    sums: NDArray,
    recency: NDArray,
) -> None:
    """Scan each group's days with one cursor per lag. A window sum is the difference of two running sums.

    The running sums are 64-bit and the measures 32-bit, so the additions do not round: an empty window is exactly zero,
    and a value does not depend on the other query rows.
    """
    lag_count, measure_count = len(_LAGS), len(columns)
    cursor = np.empty(lag_count, np.int64)
    for group in range(len(offsets) - 2):
        row_start, row_stop, aggregate_start, aggregate_stop = (
            row_offsets[group],
            row_offsets[group + 1],
            offsets[group],
            offsets[group + 1],
        )
        if row_start == row_stop:
            continue
        # Assign an index to each distinct key of the query rows.
        item_count = source_count = 1
        for q in range(row_start, row_stop):
            item_count, source_count = max(item_count, row_item[q] + 1), max(source_count, row_source[q] + 1)
        max_key_count = min(
            row_stop - row_start, (item_count if item_multiplier else 1) * (source_count if source_multiplier else 1)
        )
        bits = 2
        while (1 << bits) < 4 * max_key_count:
            bits += 1
        table = np.full((1 << bits, 2), -1, np.int64)
        row_key_index, key_count = np.empty(row_stop - row_start, np.int32), 0
        for q in range(row_start, row_stop):
            encoded_key = row_item[q] * item_multiplier + row_source[q] * source_multiplier
            bucket = _probe_hash_table(table, bits, encoded_key)
            if table[bucket, 0] < 0:
                table[bucket, 0], table[bucket, 1] = encoded_key, key_count
                key_count += 1
            row_key_index[q - row_start] = table[bucket, 1]
        key_index = np.empty(aggregate_stop - aggregate_start, np.int32)
        for t in range(aggregate_start, aggregate_stop):
            key_index[t - aggregate_start] = table[
                _probe_hash_table(table, bits, item[t] * item_multiplier + source[t] * source_multiplier), 1
            ]

        running_sums = np.zeros((key_count, lag_count, measure_count))
        last_day = np.full(key_count, np.nan, np.float32)
        current_day, t = row_day[row_start], aggregate_start
        # Up to the first row's day, add each aggregate once, under the longest lag that it is older than.
        for lag in range(lag_count - 1, -1, -1):
            while t < aggregate_stop and day[t] < current_day - _LAGS[lag]:
                k = key_index[t - aggregate_start]
                if k >= 0:
                    if measures[t, columns[0]] > 0:
                        last_day[k] = day[t]
                    if lag < lag_count - 1:
                        for m in range(measure_count):
                            running_sums[k, lag, m] += measures[t, columns[m]]
                t += 1
            cursor[lag] = t
        for k in range(key_count):
            for lag in range(lag_count - 3, -1, -1):
                for m in range(measure_count):
                    running_sums[k, lag, m] += running_sums[k, lag + 1, m]

        for q in range(row_start, row_stop):
            if row_day[q] != current_day:
                current_day = row_day[q]
                for lag in range(lag_count):
                    t, cutoff_day = cursor[lag], current_day - _LAGS[lag]
                    while t < aggregate_stop and day[t] < cutoff_day:
                        k = key_index[t - aggregate_start]
                        if k >= 0:
                            if lag == 0 and measures[t, columns[0]] > 0:
                                last_day[k] = day[t]
                            for m in range(measure_count):
                                running_sums[k, lag, m] += measures[t, columns[m]]
                        t += 1
                    cursor[lag] = t
            k, output_row = row_key_index[q - row_start], output_index[q]
            recency[output_row] = current_day - last_day[k]
            for m in range(measure_count):
                for lag in range(1, lag_count):
                    sums[output_row, m, lag - 1] = running_sums[k, 0, m] - running_sums[k, lag, m]
