"""Point-in-time window features: Morrow against baseline implementations in Polars and DuckDB.

    python benchmarks/window_features.py [EVENTS]

Each implementation runs in a separate process, to isolate its peak memory. Morrow's time includes converting the tables
to arrays and sorting them. The results are compared column by column.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from baselines import window_features as baseline

Columns = dict[str, np.ndarray]


def compute_with_morrow(log: pl.DataFrame, rows: pl.DataFrame) -> Columns:
    """Return the window features of `rows`, computed from `log` by Morrow."""
    from morrow.features.windows import WINDOWS, KeyArrays, compute_window_sums

    log_keys, query_keys = (KeyArrays(*(table[name].to_numpy() for name in KeyArrays._fields)) for table in (log, rows))
    measures = log.select(pl.col(baseline.MEASURES).cast(pl.Float32)).to_numpy(order="c")
    window_sums = compute_window_sums(
        log_keys, measures, query_keys, {"_".join(key): range(len(baseline.MEASURES)) for key in baseline.KEYS}
    )
    return {
        baseline.format_column_name(key, measure, days): window_sums["_".join(key)].sums[:, measure_index, window_index]
        for key in baseline.KEYS
        for measure_index, measure in enumerate(baseline.MEASURES)
        for window_index, days in enumerate(WINDOWS)
    }


IMPLEMENTATIONS: dict[str, Callable] = {
    "morrow": compute_with_morrow,
    "polars": baseline.compute_with_polars,
    "duckdb": baseline.compute_with_duckdb,
}


def select_training_rows(log: pl.DataFrame) -> pl.DataFrame:
    """Return the key columns of the rows in the last TRAINING_DAYS days of `log`."""
    return log.filter(pl.col("day") >= baseline.DAY_COUNT - baseline.TRAINING_DAYS).select(
        "day", "user", "item", "source"
    )


def measure_implementation(name: str, log_path: Path, repeat_count: int) -> tuple[float, float]:
    """Return the minimum seconds of `repeat_count` runs of implementation `name`, and the process's peak memory in GB.

    The input is the Arrow file at `log_path`. Morrow's result is saved in the same directory; the others must match it.
    """
    warm_up_log = baseline.generate_log(10_000)
    IMPLEMENTATIONS[name](warm_up_log, select_training_rows(warm_up_log))
    log = pl.read_ipc(log_path).rechunk()
    rows, seconds, result = select_training_rows(log), [], None
    for _ in range(repeat_count):
        del result
        start = time.perf_counter()
        result = IMPLEMENTATIONS[name](log, rows)
        seconds.append(time.perf_counter() - start)
        if len(seconds) == 1:
            peak_memory_line = next(
                line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
            )
    for column in list(result) if isinstance(result, dict) else result.columns:
        expected_path = log_path.with_name(f"{column}.npy")
        if name == "morrow":
            np.save(expected_path, result[column])
        elif not np.allclose(np.load(expected_path), result[column].to_numpy(), rtol=1e-5, atol=1e-2):
            raise AssertionError(f"{name} and morrow disagree on {column}")
    return min(seconds), int(peak_memory_line.split()[1]) / 1e6


def compare_implementations(
    title: str, log: pl.DataFrame, repeat_count: int, names: tuple[str, ...] = tuple(IMPLEMENTATIONS)
) -> dict[str, float]:
    """Run the implementations `names` on `log` `repeat_count` times. Print under `title`, and return, their seconds."""
    seconds = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        log.write_ipc(log_path := Path(temporary_directory) / "log.arrow")
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds[name], memory = pool.submit(measure_implementation, name, log_path, repeat_count).result()
            print(
                f"{title:34} {name:7} {seconds[name]:8.3f} s {memory:6.2f} GB {seconds[name] / seconds['morrow']:6.1f}x"
            )
    return seconds


def measure_scaling(event_count: int) -> None:
    """Print the ratio of Morrow's time on `event_count` events to its time on a tenth of them."""
    sizes = (event_count // 10, event_count)
    small_seconds, large_seconds = (
        compare_implementations(f"{size:,} events, best of 5", baseline.generate_log(size), 5, ("morrow",))["morrow"]
        for size in sizes
    )
    print(f"ten times the events take {large_seconds / small_seconds:.1f} times as long")


def main(event_count: int) -> None:
    """Compare the implementations on 100,000 events, and on `event_count` events with and without key skew."""
    compare_implementations("100,000 events", baseline.generate_log(100_000), 5)
    measure_scaling(event_count)
    log = baseline.generate_log(event_count)
    is_hot_item = pl.Series(np.random.default_rng(0).random(event_count) < 0.5)
    compare_implementations(
        "one item has half the rows", log.with_columns(item=pl.when(is_hot_item).then(0).otherwise("item")), 1
    )
    seconds = compare_implementations(f"{event_count:,} events", log, 1)
    print(json.dumps({"ratios": {name: round(seconds[name] / seconds["morrow"], 2) for name in ("polars", "duckdb")}}))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
