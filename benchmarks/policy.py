"""The policy's accuracy, training time, warm start and scaling.

    python benchmarks/policy.py [--only NAME]... [--items N] [--orders N]

NAME is catalogue, accuracy, warm, processes, impressions, devices or sasrec.

The peer is RecTools' SASRec, installed on first use in a virtual environment under benchmarks/.peers. Both use the same
cores. Timing starts from an in-memory table, and excludes imports and compilation for both.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from baselines import next_week
from morrow.ranking.policy.model import Policy
from morrow.training.policy.actions import sample_actions
from morrow.training.policy.fit import fit_policy
from morrow.training.policy.trajectories import Trajectories, build_trajectories
from morrow.training.settings import PolicySettings
from morrow.workspace.cores import get_cpu_count
from policies import large_catalog
from policies.holdout import HoldoutSplit, simulate_holdout, truncate_to_days

BENCHMARK_DIRECTORY = Path(__file__).parent
CUTOFF = date(2017, 11, 1)
NO_EXPLORATION = {"entropy": 0, "boost": 1, "actionable": False, "device": "cpu"}


class TimedFit(NamedTuple):
    """A fitted policy and its training time."""

    policy: Policy
    wall_seconds: float
    cpu_seconds: float


def time_fit(
    holdout: HoldoutSplit, until: date = CUTOFF, seed: int = 0, parent: Policy | None = None, **settings: Any
) -> TimedFit:
    """Time a fit on the days of `holdout` before `until`, with `seed`, `parent` and the overrides `settings`."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    trajectories = build_trajectories(holdout.interactions, until, seed)
    policy = fit_policy(trajectories, until, PolicySettings(**NO_EXPLORATION | settings), seed, parent=parent).policy
    return TimedFit(policy, time.perf_counter() - start_time, time.process_time() - start_cpu_time)


def score_policy(holdout: HoldoutSplit, policy: Policy) -> float:
    """Return the mAP@50 of `policy` on `holdout`."""
    return next_week.compute_mean_average_precision(
        holdout.build_lists(policy), holdout.truth.select("user_id", "item_id").unique()
    )


def measure_accuracy(holdout: HoldoutSplit, split: next_week.TemporalSplit) -> None:
    """Print the mAP@50 of the policy on `holdout`, and of the best baseline on `split`."""
    print("Next-week mAP@50 on all items, exploration off")
    name, best_score = max(
        ((name, row["all"]) for name, row in next_week.score_baselines(split).items()), key=lambda row: row[1]
    )
    print(f"  best baseline ({name}): {best_score:.4f}")
    for label, seed_count, overrides in (
        ("policy", 3, {}),
        ("the paper's base policy", 1, {"repeat": False, "trend": False}),
    ):
        fits = [time_fit(holdout, seed=seed, **overrides) for seed in range(seed_count)]
        scores = ", ".join(f"{score_policy(holdout, fit.policy):.4f}" for fit in fits)
        print(f"  {label}: {scores} in {fits[-1].wall_seconds:.1f} s ({fits[-1].cpu_seconds:.1f} CPU s)")


def measure_warm_start(holdout: HoldoutSplit) -> None:
    """Compare a cold start on `holdout` with the most consecutive warm starts that the default settings allow."""
    defaults = PolicySettings()
    settings = {"boost": defaults.boost, "actionable": defaults.actionable}
    days = [CUTOFF - timedelta(age) for age in reversed(range(defaults.cold_every_days))]
    fits = [time_fit(holdout, days[0], **settings)]
    for day in days[1:]:
        fits.append(time_fit(holdout, day, parent=fits[-1].policy, **settings))
    cold_fit = time_fit(holdout, **settings)
    wall_seconds, cpu_seconds = np.median([(fit.wall_seconds, fit.cpu_seconds) for fit in fits[1:]], axis=0)
    warm_score, cold_score, stale_score = (score_policy(holdout, fit.policy) for fit in (fits[-1], cold_fit, fits[0]))
    print(
        f"Warm start: {wall_seconds:.2f} s ({cpu_seconds:.2f} CPU s). "
        f"Cold start: {cold_fit.wall_seconds:.2f} s ({cold_fit.cpu_seconds:.2f} CPU s)."
    )
    print(
        f"  share of the time: {wall_seconds / cold_fit.wall_seconds:.1%} "
        f"({cpu_seconds / cold_fit.cpu_seconds:.1%} of the CPU time)"
    )
    print(
        f"  mAP@50 after {len(days) - 1} updates: {warm_score:.4f}, {warm_score / cold_score:.1%} of {cold_score:.4f}; "
        f"without updates {stale_score:.4f}"
    )


def compare_process_counts(holdout: HoldoutSplit) -> None:
    """Assert that training with one and with two processes gives mAP@50 within 1% on `holdout`."""
    print("One process against two, three seeds each")
    means = []
    for process_count in (1, 2):
        fits = [time_fit(holdout, seed=seed, processes=process_count) for seed in range(3)]
        scores = [score_policy(holdout, fit.policy) for fit in fits]
        means.append(np.mean(scores))
        print(
            f"  {process_count}: mAP@50",
            ", ".join(f"{value:.4f}" for value in scores),
            f"in {fits[-1].wall_seconds:.1f} s",
        )
    assert abs(means[1] - means[0]) < 0.01 * means[0], f"mean mAP@50 with 1 and 2 processes differs by over 1%: {means}"


def measure_impression_sampling() -> None:
    """Print mAP@50 on a small simulated log, at several sampling rates of the impressions without an order."""
    holdout = simulate_holdout(user_count=6000, holdout_days=7)
    history = holdout.interactions.filter(pl.col("day") < holdout.cutoff)
    settings = PolicySettings.model_validate(NO_EXPLORATION)
    negative_count = (~history["ordered"]).sum()
    print(f"A simulated log with {negative_count:,} impressions without an order, three seeds")
    for sampling_rate in (1, 0.04, 0.002):
        scores = []
        for seed in range(3):
            rows = sample_actions(history, sampling_rate * negative_count, np.random.default_rng(seed))
            scores.append(
                score_policy(
                    holdout, fit_policy(Trajectories.from_actions(rows), holdout.cutoff, settings, seed).policy
                )
            )
        print(f"  at most {sampling_rate:.1%} of them: mAP@50", ", ".join(f"{value:.4f}" for value in scores))


def compare_devices(holdout: HoldoutSplit) -> None:
    """Assert that training on the CPU and on CUDA gives mAP@50 within 1% on `holdout`, if CUDA is available."""
    if not torch.cuda.is_available():
        print("No CUDA device, so its agreement with the CPU is not measured.")
        return
    policies = [time_fit(holdout, device=device).policy for device in ("cpu", "cuda")]
    overlap = holdout.build_lists(policies[0]).join(
        holdout.build_lists(policies[1]), on=["user_id", "item_id"], how="semi"
    )
    cpu_score, cuda_score = (score_policy(holdout, policy) for policy in policies)
    print(
        f"mAP@50 on the CPU {cpu_score:.4f}, on CUDA {cuda_score:.4f}; "
        f"lists share {len(overlap) / 50 / len(holdout.users):.1%}"
    )
    assert abs(cpu_score - cuda_score) < 0.01 * cpu_score, "mAP@50 on the CPU and on CUDA differs by over 1%"


def measure_large_catalog(item_count: int, order_count: int) -> None:
    """Print training and retrieval metrics for a synthetic log of `item_count` items and `order_count` orders."""
    # Use a separate process, to isolate this benchmark's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        metrics = pool.submit(large_catalog.measure_policy, item_count, order_count, "auto").result()
    print("A synthetic catalogue", *(f"  {name}: {value:,.8g}" for name, value in metrics.items()), sep="\n")


def install_peer() -> Path:
    """Install RecTools in its own virtual environment, and return the path of that interpreter."""
    environment_directory = BENCHMARK_DIRECTORY / ".peers" / "rectools"
    python = environment_directory / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment_directory], check=True)
    packages = [f"torch=={torch.__version__.split('+')[0]}", "rectools[torch]==0.19.0"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def compare_with_sasrec(holdout: HoldoutSplit) -> float:
    """Return the ratio of the training times of SASRec, up to its best epoch on `holdout`, and of the policy."""
    truth = holdout.truth.select("user_id", "item_id").unique()
    with tempfile.TemporaryDirectory() as temporary_directory:
        history_path, users_path, output_path = (
            Path(temporary_directory) / name for name in ("history.csv", "users.csv", "lists.csv")
        )
        holdout.orders.filter(pl.col("day") < CUTOFF).write_csv(history_path)
        truth.select(pl.col("user_id").unique().sort()).write_csv(users_path)
        command = [
            install_peer(),
            "-W",
            "ignore",
            BENCHMARK_DIRECTORY / "policies" / "sasrec.py",
            history_path,
            users_path,
            output_path,
        ]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": str(get_cpu_count())})
        lists = pl.read_csv(output_path, schema_overrides={"user_id": pl.String, "item_id": pl.String})
    epochs = [
        (next_week.compute_mean_average_precision(rows, truth), *rows.select("epoch", "wall", "cpu").row(0))
        for rows in lists.partition_by("epoch")
    ]
    best_score, epoch, wall_seconds, cpu_seconds = max(epochs)
    fit = time_fit(holdout)
    policy_score = score_policy(holdout, fit.policy)
    print("SASRec's mAP@50 by epoch:", *(f"{row[0]:.4f}" for row in epochs))
    print(f"  its best: {best_score:.4f} at epoch {epoch}, after {wall_seconds:.1f} s ({cpu_seconds:.1f} CPU s)")
    print(f"  policy: {policy_score:.4f} after {fit.wall_seconds:.1f} s ({fit.cpu_seconds:.1f} CPU s)")
    assert policy_score >= best_score, (
        "the policy's mAP@50 is below SASRec's, so their training times are not comparable"
    )
    return wall_seconds / fit.wall_seconds


def main() -> None:
    """Run the selected benchmarks."""
    names = ["catalogue", "accuracy", "warm", "processes", "impressions", "devices", "sasrec"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=names)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--orders", type=int, default=10_000_000)
    arguments = parser.parse_args()
    selected = arguments.only or names
    if "catalogue" in selected:
        measure_large_catalog(arguments.items, arguments.orders)
    if "impressions" in selected:
        measure_impression_sampling()
    if set(selected) <= {"catalogue", "impressions"}:
        return
    orders = next_week.load_grocery_orders()
    holdout = HoldoutSplit(truncate_to_days(orders), CUTOFF)
    time_fit(holdout, date(2017, 1, 3))  # Compiles the kernels.
    if "accuracy" in selected:
        measure_accuracy(holdout, next_week.split_orders(orders, datetime.fromisoformat(str(CUTOFF))))
    if "warm" in selected:
        measure_warm_start(holdout)
    if "processes" in selected:
        compare_process_counts(holdout)
    if "devices" in selected:
        compare_devices(holdout)
    if "sasrec" in selected:
        print(json.dumps({"ratios": {"sasrec": round(compare_with_sasrec(holdout), 1)}}))


if __name__ == "__main__":
    main()
