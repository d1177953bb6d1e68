import doctest
import tracemalloc

import numpy as np
import pytest
from morrow.features import windows
from morrow.features.windows import GLOBAL_KEYS, USER_KEYS, WINDOWS, KeyArrays, compute_window_sums


def generate_keys(rng, row_count, in_day_order=False):
    user, day, item, source = (
        rng.integers(0, upper_bound, row_count).astype(np.int32) for upper_bound in (5, 200, 4, 3)
    )
    return KeyArrays(user, np.sort(day) if in_day_order else day, item, source)


def test_window_boundary_doctest_passes():
    assert doctest.testmod(windows) == (0, 4)


@pytest.mark.parametrize("seed", range(12))
def test_sums_and_recency_match_full_scan(seed):
    rng = np.random.default_rng(seed)
    aggregate_keys, rows = generate_keys(rng, rng.choice([0, 3, 400]), seed % 2), generate_keys(rng, 40, seed % 3 == 0)
    measures = rng.integers(0, 3, (len(aggregate_keys.day), 3)).astype(np.float32)
    sums_by_key = compute_window_sums(aggregate_keys, measures, rows, dict.fromkeys((*USER_KEYS, *GLOBAL_KEYS), (2, 0)))
    for key, (sums, recency) in sums_by_key.items():
        for row, query_day in enumerate(rows.day):
            matches = aggregate_keys.day < query_day
            for entity in key.split("_"):
                matches &= getattr(aggregate_keys, entity) == getattr(rows, entity)[row]
            expected = [
                measures[matches & (aggregate_keys.day >= query_day - days)][:, [2, 0]].sum(0) for days in WINDOWS
            ]
            np.testing.assert_array_equal(sums[row].T, expected)
            earlier_days = aggregate_keys.day[matches & (measures[:, 2] > 0)]
            np.testing.assert_equal(recency[row], query_day - earlier_days.max() if len(earlier_days) else np.nan)


def test_single_row_and_batch_sums_are_bitwise_equal():
    rng = np.random.default_rng(0)
    aggregate_keys, rows = generate_keys(rng, 3000), generate_keys(rng, 30)
    values = rng.lognormal(3, 1, (3000, 1)).round(2).astype(np.float32)
    batch_sums = compute_window_sums(aggregate_keys, values, rows, {"user_item": [0]})["user_item"].sums
    for row in range(30):
        single_sums = compute_window_sums(
            aggregate_keys, values, KeyArrays(*(column[row : row + 1] for column in rows)), {"user_item": [0]}
        )
        np.testing.assert_array_equal(single_sums["user_item"].sums[0], batch_sums[row])


def test_memory_is_linear_in_row_count_of_single_item():
    def measure_peak_memory(row_count):
        rng, zeros = np.random.default_rng(0), np.zeros(row_count, np.int32)
        keys = KeyArrays(
            rng.integers(0, 500, row_count).astype(np.int32),
            rng.integers(0, 90, row_count).astype(np.int32),
            zeros,
            zeros,
        )
        tracemalloc.start()
        sums_by_key = compute_window_sums(
            keys, np.ones((row_count, 1), np.float32), keys, {"item": [0], "user_item": [0]}
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sums_by_key["item"].sums[:, 0, -1].max() == (keys.day < 89).sum()
        return peak_bytes

    measure_peak_memory(5_000)
    assert measure_peak_memory(50_000) < 11 * measure_peak_memory(5_000)
