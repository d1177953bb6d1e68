"""Rank 500 candidates on all objectives, against Feast's wide views and LightGBM; then time HTTP and batch ranking.

    python benchmarks/serving.py [WORKSPACE]

Without WORKSPACE, this creates one from a simulated marketplace. WORKSPACE must have a champion. It is copied, so that
the benchmark's requests are not written to its event log.

The peer `feast_lightgbm` receives all features precomputed, including learned ones, in wide views by user, item and
pair. It calls `get_online_features`, then `Booster.predict` for each objective. Morrow's time includes computing them.
"""

# ruff: noqa: E402
import copy
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

# Measure on one core. The libraries read these variables at import time.
ORIGINAL_ENVIRONMENT = dict(os.environ)
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")

import lightgbm as lgb
import numpy as np
import polars as pl
import psutil
from morrow.events.dates import from_day_number
from morrow.events.log import EventLog
from morrow.features.groups.context import ABSENT_FEATURE
from morrow.features.matrix import FeatureMatrix
from morrow.ranking import Recommender
from morrow.ranking.query import Query
from morrow.ranking.scoring.models import EXPLORATION_COUNTS, POLICY_FEATURE
from morrow.ranking.scoring.scalarization import scalarize_predictions
from morrow.workspace.paths import Workspace
from peers.wide_views import create_wide_store, list_feature_references

MORROW_EXECUTABLE = Path(sys.executable).with_name("morrow")
CANDIDATE_COUNT, PEER_USER_COUNT, REQUEST_COUNT, CLIENT_COUNT = 500, 8, 1000, 4


def run_morrow(*arguments: object, allowed_exit_codes: Sequence[int] = (0,)) -> None:
    """Run `morrow` with `arguments`, and exit if its exit code is not in `allowed_exit_codes`."""
    result = subprocess.run(
        [MORROW_EXECUTABLE, *map(str, arguments)], env=ORIGINAL_ENVIRONMENT, capture_output=True, text=True
    )
    if result.returncode not in allowed_exit_codes:
        sys.exit(result.stdout + result.stderr)


def create_simulated_workspace(directory: Path) -> None:
    """Create a workspace in `directory` with a champion that is trained on a simulated log."""
    data_directory = directory.with_name("data")
    run_morrow("simulate", data_directory, "--users", 3000, "--items", 600, "--days", 60)
    run_morrow("init", directory, "--events", data_directory / "events", "--items", data_directory / "items.parquet")
    run_morrow("-C", directory, "run", allowed_exit_codes=(0, 4))
    run_morrow("-C", directory, "approve", 1, "--override", "--reason", "Timing benchmark.")


class LightGBMEnsemble:
    """A replacement for Morrow's TreeEnsemble that predicts with LightGBM."""

    def __init__(self, model_text: str) -> None:
        self.booster = lgb.Booster(model_str=model_text)

    def predict(self, matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the raw score of each row of `matrix`. `columns` are the indices of the model's features."""
        return np.asarray(self.booster.predict(matrix.take(columns, axis=1), raw_score=True, num_threads=1))


def build_peer_ranker(
    recommender: Recommender, users: list[str], items: list[str], directory: Path
) -> Callable[[str], pl.DataFrame]:
    """Write `recommender`'s features of `users` and `items` to Feast in `directory`, and return the peer's ranker."""
    pairs = pl.DataFrame({"user_id": users}).join(pl.DataFrame({"item_id": items}), how="cross")
    ((batch, matrix),) = recommender.engine.run(Query(pairs, item_id=pairs["item_id"]), recommender.store)
    models = copy.copy(recommender.version.models)
    used_features = {
        matrix.names[column] for columns in models.get_column_indices(matrix.names).values() for column in columns
    }
    names = [
        name for name in matrix.names if name in {*used_features, *EXPLORATION_COUNTS, POLICY_FEATURE, ABSENT_FEATURE}
    ]
    models.ensembles = {name: LightGBMEnsemble(model_text) for name, model_text in models.model_texts.items()}
    print(f"{len(names)} features; trees: { ({name: fit.trees for name, fit in models.summary.fits.items()}) }")

    features = [f"feature_{index}" for index in range(len(names))]
    table = pairs[batch.request_index].hstack(
        FeatureMatrix(features, np.column_stack([matrix.get_column(name) for name in names])).to_frame()
    )
    remaining_features, tables = features, {}
    for view, keys in {"users": ["user_id"], "items": ["item_id"], "pairs": ["user_id", "item_id"]}.items():
        distinct_counts = (
            table.group_by(keys).agg(pl.col(remaining_features).n_unique()).drop(keys).max().row(0, named=True)
        )
        tables[view] = table.select(*keys, *(name for name in remaining_features if distinct_counts[name] == 1)).unique(
            keys
        )
        remaining_features = [name for name in remaining_features if distinct_counts[name] > 1]
    store = create_wide_store(directory, tables, timestamp := datetime.now(UTC), None)
    feature_references = list_feature_references(tables)
    for view, rows in tables.items():
        store.write_to_online_store(view, rows.with_columns(event_timestamp=timestamp).to_pandas())

    def rank_items(user: str) -> pl.DataFrame:
        online_features = store.get_online_features(
            feature_references, {"user_id": [user] * len(items), "item_id": items}
        ).to_dict()
        predictions = models.predict(
            FeatureMatrix(names, np.array([online_features[name] for name in features], np.float32).T)
        )
        score = scalarize_predictions(predictions, recommender.version.weights)
        return pl.DataFrame({"item_id": items, "score": score, **predictions})[np.argsort(-score, kind="stable")]

    return rank_items


def compare_rankers(recommender: Recommender, users: list[str], items: list[str], directory: Path) -> float:
    """Rank `items` for `users` with `recommender` and with the peer, and return the peer's time over Morrow's.

    The peer's Feast repository is created in `directory`. The scores must be equal.
    """
    rankers = {
        "morrow": lambda user: recommender.recommend([user], len(items), candidates=items),
        "feast_lightgbm": build_peer_ranker(recommender, users, items, directory),
    }
    seconds: dict[str, list[float]] = {name: [] for name in rankers}
    for user in users:
        actual, expected = (ranker(user) for ranker in rankers.values())
        assert actual.select(expected.columns).sort("item_id").equals(expected.sort("item_id")), (
            f"Morrow's and the peer's scores differ for user {user}"
        )
    for name, ranker in rankers.items():
        for user in users * 3:
            start = time.perf_counter()
            ranker(user)
            seconds[name].append(time.perf_counter() - start)
        print(f"{name}: {np.median(seconds[name]) * 1000:.2f} ms to rank {len(items)} candidates")
    return float(np.median(seconds["feast_lightgbm"]) / np.median(seconds["morrow"]))


def time_post_requests(port: int, route: str, bodies: Sequence[dict]) -> list[float]:
    """POST each of `bodies` to `route` on the loopback `port`, and return the latencies in seconds."""
    connection, seconds = http.client.HTTPConnection("127.0.0.1", port), []
    for body in [json.dumps(body).encode() for body in bodies]:
        start = time.perf_counter()
        connection.request("POST", route, body, {"content-type": "application/json"})
        response = connection.getresponse()
        response_body = response.read()
        seconds.append(time.perf_counter() - start)
        assert response.status == 200 and b'"degraded":false' in response_body, response_body
    connection.close()
    return seconds


def time_server(root: Path, users: list[str], items: list[str]) -> None:
    """Serve the workspace at `root`, and print latency and throughput for `users`, with and without `items`."""
    request_types = {
        f"{len(items)} candidates": ("/v1/recommend", {"candidates": items}),
        "retrieved candidates": ("/v1/recommend", {}),
        "page": ("/v1/page", {}),
    }
    with psutil.Popen(
        [MORROW_EXECUTABLE, "-C", root, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            port = int(re.findall(r":(\d+)", server.stdout.readline())[0])
            if hasattr(server, "cpu_affinity"):
                for thread in server.threads():
                    os.sched_setaffinity(thread.id, server.cpu_affinity()[-1:])
            for name, (route, body) in request_types.items():
                bodies = [{"user_id": users[index % len(users)], **body} for index in range(REQUEST_COUNT)]
                time_post_requests(port, route, bodies[:20])
                start_cpu_time = sum(server.cpu_times()[:2])
                median, p99 = np.percentile(time_post_requests(port, route, bodies), [50, 99]) * 1000
                cpu_seconds, start = sum(server.cpu_times()[:2]) - start_cpu_time, time.perf_counter()
                with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                    bodies_by_client = [bodies[index::CLIENT_COUNT] for index in range(CLIENT_COUNT)]
                    list(pool.map(time_post_requests, [port] * CLIENT_COUNT, [route] * CLIENT_COUNT, bodies_by_client))
                print(
                    f"HTTP, {name}: median {median:.1f} ms, 99th percentile {p99:.1f} ms, "
                    f"{cpu_seconds / REQUEST_COUNT * 1000:.1f} ms of CPU; "
                    f"{REQUEST_COUNT / (time.perf_counter() - start):.0f} requests per second "
                    f"from {CLIENT_COUNT} clients"
                )
        finally:
            server.terminate()


def time_batch(root: Path, users: list[str]) -> None:
    """Print the duration of `morrow recommend` in the workspace at `root`, for one user and for all `users`."""
    seconds = []
    for batch in (users[:1], users):
        pl.DataFrame({"user_id": batch}).write_parquet(path := root.with_name("users.parquet"))
        start = time.perf_counter()
        run_morrow("-C", root, "recommend", "--users", path, "--output", path.with_name("lists.parquet"))
        seconds.append(time.perf_counter() - start)
    print(
        f"morrow recommend: {len(users):,} users in {seconds[1]:.1f} s, or {len(users) / seconds[1]:.0f} per second; "
        f"one user takes {seconds[0]:.1f} s"
    )


def main(source_workspace: Path | None) -> None:
    """Run the benchmark on a copy of `source_workspace`, or on a simulated workspace if it is None."""
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "workspace")
        if source_workspace:
            shutil.copytree(source_workspace, root)
        else:
            create_simulated_workspace(root)
        recommender = Recommender.open(root)
        day = recommender.engine.day
        active_users = (
            EventLog(Workspace(root).log_directory)
            .read(None, from_day_number(day.snapshot.day), ["user_id"])["user_id"]
            .drop_nulls()
        )
        users = active_users.unique().sort().shuffle(0).to_list()
        popular_items = day.popular_items[day.is_retrievable[day.popular_items]]
        items = day.snapshot.items.decode(popular_items[:CANDIDATE_COUNT]).sort().to_list()
        ratio = compare_rankers(recommender, users[:PEER_USER_COUNT], items, Path(temporary_directory, "wide"))
        time_server(root, users, items)
        time_batch(root, users)
    print(json.dumps({"ratios": {"feast_lightgbm": round(ratio, 1)}}))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
