"""Materialize one new day to the online store: Morrow against Feast with the same window features as wide views.

    python benchmarks/materialize.py [EVENTS]

Morrow's time is that of the call that the daily run makes, including its online/offline consistency check. The peers
receive precomputed windows, and only write them. `feast` writes the day's snapshot of every key that was active within
the longest window. `feast_changed_keys` receives the changed keys, and writes only those. Redis is also measured if
`redis-server` is installed.
"""

import contextlib
import io
import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from baselines import window_features as baseline
from feast import FeatureStore
from morrow.events.from_frames import write_log
from morrow.features.offline.stage import update_daily_aggregates
from morrow.features.online.materialization import materialize_generation
from morrow.features.online.settings import StoreSettings
from morrow.features.online.store import get_feast_directory
from morrow.features.settings import FeatureSettings
from morrow.workspace.paths import Workspace
from peers.wide_views import KEYS, create_wide_store, list_feature_references

START_TIME = datetime(2024, 1, 1, tzinfo=UTC)
SNAPSHOT_TIME = START_TIME + timedelta(baseline.DAY_COUNT)
LAST_DAY: date = SNAPSHOT_TIME.date() - timedelta(1)
ID_COLUMNS = [pl.col(column).cast(pl.String).alias(key) for key, column in KEYS.items()]


def build_wide_tables(log: pl.DataFrame, changed_only: bool) -> dict[str, pl.DataFrame]:
    """Return the window features on the day after `log`, by feature view.

    `changed_only` keeps only the keys with a day that enters or leaves a window.
    """
    age, tables = baseline.DAY_COUNT - pl.col("day"), {}
    boundary_ages = [1, *(days + 1 for days in baseline.WINDOWS)]
    active_rows = log.filter(age.is_in(boundary_ages) if changed_only else age <= max(boundary_ages))
    rows = active_rows.select(KEYS.values()).unique().with_columns(day=pl.lit(baseline.DAY_COUNT, pl.Int32))
    windows = rows.select(ID_COLUMNS).hstack(baseline.compute_with_polars(log, rows))
    for key in baseline.KEYS:
        id_columns = [name for name, column in KEYS.items() if column in key]
        feature_names = [
            baseline.format_column_name(key, measure, days)
            for measure in baseline.MEASURES
            for days in baseline.WINDOWS
        ]
        tables[f"{'_'.join(key)}_features"] = windows.select(*id_columns, *feature_names).unique(id_columns)
    return tables


def time_morrow(workspace: Workspace, log: pl.DataFrame, settings: StoreSettings) -> float:
    """Materialize the last two days of `log` in `workspace` with `settings`, and return the seconds of the second."""
    events = log.select(
        *ID_COLUMNS,
        timestamp=START_TIME + pl.duration(days="day", microseconds=pl.int_range(pl.len())),
        viewed=pl.col("views") > 0,
        ordered=pl.col("orders") > 0,
        value=pl.when(pl.col("orders") > 0).then("value"),
    )
    event_log = write_log(events, None, workspace.log_directory)
    for day in (LAST_DAY - timedelta(1), LAST_DAY):
        update_daily_aggregates(event_log, workspace.aggregates_directory, day, FeatureSettings())
        start = time.perf_counter()
        result = materialize_generation(workspace, day, settings, 0)
        seconds = time.perf_counter() - start
        print(f"  morrow, {result.days_written} day(s): {seconds:.2f} s, {result.users_written:,} users written")
    return seconds


def time_peer(
    name: str, directory: Path, tables: dict[str, pl.DataFrame], morrow_store: FeatureStore, redis_address: str | None
) -> float:
    """Return the seconds that Feast takes to materialize `tables`, and assert that its values match `morrow_store`.

    The repository is `directory`/`name`. The online store is Redis at `redis_address`, or SQLite if that is None.
    """
    store = create_wide_store(directory / name, tables, SNAPSHOT_TIME, redis_address)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        store.materialize(SNAPSHOT_TIME - timedelta(hours=1), SNAPSHOT_TIME + timedelta(hours=1))
    seconds = time.perf_counter() - start
    print(f"  {name}: {seconds:.2f} s, {sum(map(len, tables.values())):,} keys written")

    entity_rows = tables["user_item_source_features"].select(*KEYS).sample(200, seed=0).to_dicts()
    feature_references = list_feature_references(tables)
    expected, actual = (
        client.get_online_features(feature_references, entity_rows).to_dict() for client in (store, morrow_store)
    )
    for feature in (reference.partition(":")[2] for reference in feature_references):
        np.testing.assert_allclose(actual[feature], expected[feature], rtol=1e-5, atol=1e-3, err_msg=feature)
    return seconds


@contextlib.contextmanager
def start_redis_server(directory: Path) -> Iterator[str]:
    """Start a Redis server in `directory` on a free loopback port, yield its address, and kill it on exit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout or () if "Ready to accept" in line)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def main(event_count: int) -> None:
    """Compare Morrow with both peers on a log of `event_count` events, for each available online store."""
    log, ratios = baseline.generate_log(event_count), {}
    tables_by_peer = {"feast": build_wide_tables(log, False), "feast_changed_keys": build_wide_tables(log, True)}
    for store_type in ("sqlite", "redis") if shutil.which("redis-server") else ("sqlite",):
        print(f"{store_type}, {event_count:,} events over {baseline.DAY_COUNT} days")
        with contextlib.ExitStack() as stack:
            directory = Path(stack.enter_context(TemporaryDirectory()))
            redis_address = stack.enter_context(start_redis_server(directory)) if store_type == "redis" else None
            workspace = Workspace(directory / "morrow")
            seconds = time_morrow(workspace, log, StoreSettings(redis=redis_address))
            morrow_store = FeatureStore(str(get_feast_directory(workspace)))
            for name, tables in tables_by_peer.items():
                ratio = time_peer(name, directory, tables, morrow_store, redis_address) / seconds
                ratios[f"{name}_redis" if redis_address else name] = round(ratio, 1)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
