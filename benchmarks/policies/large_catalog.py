"""Training and retrieval on a synthetic log with a very large catalogue."""

import resource
import time
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
from morrow.events.dates import to_day_number
from morrow.features.orders import Orders
from morrow.training.policy.fit import fit_policy
from morrow.training.settings import PolicySettings

from .holdout import HoldoutSplit

CUTOFF, K, QUERY_COUNT = date(2024, 3, 1), 200, 200
SESSIONS_PER_USER, ORDERS_PER_SESSION, CLUSTER_SIZE = 10, 5, 2000


def generate_orders(item_count: int, order_count: int) -> pl.DataFrame:
    """Return `order_count` orders of `item_count` items. Each user orders from two item clusters.

    Every item is ordered at least once, and popularity within a cluster follows a power law.
    """
    rng = np.random.default_rng(0)
    user_count = order_count // (SESSIONS_PER_USER * ORDERS_PER_SESSION)
    cluster_count = item_count // CLUSTER_SIZE
    user = np.repeat(np.arange(user_count, dtype=np.int32), SESSIONS_PER_USER * ORDERS_PER_SESSION)
    cluster = rng.integers(cluster_count, size=(user_count, 2), dtype=np.int32)[
        user, rng.integers(2, size=len(user), dtype=np.int8)
    ]
    index_in_cluster = (
        (CLUSTER_SIZE * rng.random(len(user), np.float32) ** 4).astype(np.int32).clip(max=CLUSTER_SIZE - 1)
    )
    shuffled_index = (
        pl.DataFrame({"cluster": cluster}).select(pl.int_range(pl.len()).shuffle(0).over("cluster")).to_series()
    )
    index_in_cluster = np.where(shuffled_index < CLUSTER_SIZE, shuffled_index, index_in_cluster)
    day = to_day_number(CUTOFF) - np.repeat(
        rng.integers(1, 60, user_count * SESSIONS_PER_USER, np.int32), ORDERS_PER_SESSION
    )
    table = pl.DataFrame({"user_id": user, "item_id": cluster * CLUSTER_SIZE + index_in_cluster, "day": day})
    return table.cast({"user_id": pl.String, "item_id": pl.String, "day": pl.Date})


def measure_policy(item_count: int, order_count: int, device: str) -> dict[str, float]:
    """Train on `device` with `item_count` items and `order_count` orders, and return time, memory and recall metrics.

    Retrieval is timed for one user at a time, from the order history to the list, and excludes the user's history
    items.
    """
    holdout = HoldoutSplit(generate_orders(item_count, order_count), CUTOFF)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    fit = fit_policy(holdout.trajectories, CUTOFF, PolicySettings(min_users=1, device=device), 0)
    policy, index_summary = fit.policy, fit.summary.get("index", {})
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    approximate = holdout.bind_policy(policy)
    exact = holdout.bind_policy(replace(policy, index=None))
    history = holdout.trajectories.orders
    times, recalls, errors, overlaps = np.zeros((QUERY_COUNT, 3)), [], [], []
    popular_items = np.argsort(-exact.base_logits)[:10_000]
    for user in range(QUERY_COUNT):
        start, end = history.offsets[user : user + 2]
        user_orders = Orders(np.array([0, end - start]), history.day[start:end], history.item[start:end])
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        scores = approximate.score_users(user_orders, to_day_number(CUTOFF))
        retrieved_items = scores.get_top_items(K, exclude_ordered=True)[1]
        times[user, :2], start_time = (
            (time.perf_counter() - start_time, time.thread_time() - start_cpu_time),
            time.perf_counter(),
        )
        exact_scores = exact.score_users(user_orders, to_day_number(CUTOFF))
        query_index, exact_items = exact_scores.get_top_items(K, exclude_ordered=True)
        times[user, 2] = time.perf_counter() - start_time
        recalls.append(np.isin(exact_items, retrieved_items).mean())
        overlaps.append(np.isin(exact_items, popular_items).mean())
        errors.append(
            abs(
                scores.compute_log_pi(query_index, exact_items)[0]
                - exact_scores.compute_log_pi(query_index, exact_items)[0]
            )
        )
    milliseconds = 1000 * np.median(times, axis=0)
    return {
        "embeddings": len(policy.weights["vectors"]) - 1,
        "orders": len(history.item),
        "training, s": wall_seconds,
        "training, CPU s": cpu_seconds,
        "peak memory, GB": peak_gigabytes,
        **{f"index tuning, {name}": value for name, value in index_summary.items()},
        "recall@200": np.mean(recalls),
        "recall@200 of the 10,000 most popular": np.mean(overlaps),
        "error of log pi": np.mean(errors),
        "retrieval, ms per user": milliseconds[0],
        "retrieval, CPU ms per user": milliseconds[1],
        "exact retrieval, ms per user": milliseconds[2],
    }
