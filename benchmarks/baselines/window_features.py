"""Baseline implementations of point-in-time window features in DuckDB and Polars.

    python window_features.py [EVENTS]

Each row of the last 30 days gets four measures for seven keys over five windows, from earlier days only. Both
implementations return the same 140 columns in the same order, so Morrow's can be compared with them.
"""

import sys
import time

import duckdb
import numpy as np
import polars as pl

DAY_COUNT, TRAINING_DAYS = 150, 30
WINDOWS = (7, 14, 30, 60, 120)
MEASURES = ("impressions", "views", "orders", "value")
KEYS = (
    ("user",),
    ("item",),
    ("source",),
    ("user", "item"),
    ("user", "source"),
    ("item", "source"),
    ("user", "item", "source"),
)


def generate_log(event_count: int, seed: int = 0) -> pl.DataFrame:
    """Return `event_count` random impressions from `seed`, sorted by day.

    Users and items are skewed, and 40% of the impressions are among the user's 20 preferred items.
    """
    rng = np.random.default_rng(seed)
    user_count, item_count = event_count // 200, max(event_count // 2000, 100)
    user = (user_count * rng.random(event_count) ** 2).astype(np.int32)
    preferred_item = (user.astype(np.int64) * 7919 + rng.integers(0, 20, event_count) * 104729) % item_count
    item = np.where(rng.random(event_count) < 0.4, preferred_item, item_count * rng.random(event_count) ** 3).astype(
        np.int32
    )
    outcome_draw = rng.random(event_count)
    return pl.DataFrame(
        {
            "day": np.sort(rng.integers(0, DAY_COUNT, event_count)).astype(np.int32),
            "user": user,
            "item": item,
            "source": rng.integers(0, 12, event_count).astype(np.int32),
            "impressions": np.ones(event_count, np.int32),
            "views": (outcome_draw < 0.1).astype(np.int32),
            "orders": (outcome_draw < 0.02).astype(np.int32),
            "value": np.where(outcome_draw < 0.02, rng.lognormal(3, 0.5, event_count), 0).round(2),
        }
    )


def format_column_name(key: tuple[str, ...], measure: str, days: int) -> str:
    """Return the feature name of `measure` for `key`, over a window of `days` days."""
    return f"{'_'.join(key)}_{measure}_{days}d"


def compute_with_duckdb(log: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the features of `rows`, a subset of `log`, from range windows over its daily aggregates."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.register("log", log.to_arrow())
    connection.register("requested", rows.with_row_index().to_arrow())
    daily_sums = ", ".join(f"sum({measure})::double as {measure}" for measure in MEASURES)
    tables = []
    for key in KEYS:
        key_columns = ", ".join(key)
        window_sums = ", ".join(
            f"coalesce(sum({measure}) over (partition by {key_columns} order by day"
            f" range between {days} preceding and 1 preceding), 0)::float as {format_column_name(key, measure, days)}"
            for measure in MEASURES
            for days in WINDOWS
        )
        tables.append(
            connection.sql(f"""
            with daily as (select {key_columns}, day, {daily_sums}
                           from log semi join requested using ({key_columns}) group by all),
                 windows as (select {key_columns}, day, {window_sums} from daily)
            select windows.* exclude ({key_columns}, day)
            from requested join windows using ({key_columns}, day) order by index
        """).pl()
        )
    return pl.concat(tables, how="horizontal")


def compute_with_polars(log: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return the features of `rows` as differences of cumulative sums of `log`, over (key, day) packed in an Int64."""
    columns = []
    for key in KEYS:
        packed_key = pl.lit(0, pl.Int64)
        for key_column in key:
            packed_key = packed_key * (log[key_column].max() + 1) + pl.col(key_column)
        packed_key = (packed_key * 1024 + 512 + pl.col("day")).alias("packed_key")
        daily_sums = log.group_by(packed_key).agg(pl.col(MEASURES).sum().cast(pl.Float64)).sort("packed_key")
        cumulative_sums = {
            measure: pl.concat([pl.Series([0.0]), daily_sums[measure].cum_sum()]) for measure in MEASURES
        }
        query_keys = rows.select(packed_key)["packed_key"]
        distinct_keys = query_keys.unique().sort()
        inverse_indices = distinct_keys.search_sorted(query_keys)
        end_indices = daily_sums["packed_key"].search_sorted(distinct_keys, side="left")
        start_indices = {
            days: daily_sums["packed_key"].search_sorted(distinct_keys - days, side="left") for days in WINDOWS
        }
        for measure in MEASURES:
            end_sums = cumulative_sums[measure].gather(end_indices)
            for days in WINDOWS:
                window = (end_sums - cumulative_sums[measure].gather(start_indices[days])).cast(pl.Float32)
                columns.append(window.gather(inverse_indices).alias(format_column_name(key, measure, days)))
    return pl.DataFrame(columns)


if __name__ == "__main__":
    log = generate_log(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
    rows = log.filter(pl.col("day") >= DAY_COUNT - TRAINING_DAYS).select("day", "user", "item", "source")
    results = []
    for implementation in (compute_with_polars, compute_with_duckdb):
        start = time.perf_counter()
        results.append(implementation(log, rows))
        print(f"{implementation.__name__}: {time.perf_counter() - start:.1f} s for {results[-1].shape}")
    for name in results[0].columns:
        np.testing.assert_allclose(results[0][name], results[1][name], rtol=1e-5, atol=1e-2, err_msg=name)
