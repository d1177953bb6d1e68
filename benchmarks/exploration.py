"""Tables 1 to 3 and Figure 1 of Chen et al. (2021), reproduced on the grocery data and on the simulator.

    python benchmarks/exploration.py [--only grocery|simulator|ranker]... [--figure PATH]

Each variant is fitted with three seeds. The seed determines the topics, so variants are compared under one clustering.
Serendipitous orders are rare, so lists are evaluated on the 28 days after the cutoff. `ranker` trains complete versions
on the grocery data, to measure whether the policy's exploration affects the final lists.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from baselines import next_week
from matplotlib.figure import Figure
from morrow.training.policy.batches import TrainingBatch
from morrow.training.policy.fit import fit_policy
from morrow.training.settings import PolicySettings
from morrow.workspace.cores import get_cpu_count
from numpy.typing import NDArray
from policies.holdout import HoldoutSplit, load_grocery_providers, simulate_holdout, truncate_to_days
from policies.hypotheses import HYPOTHESES, compute_relative_change, get_verdict

SEEDS, HOLDOUT_DAYS, CUTOFF = range(3), 28, date(2017, 11, 1)
VARIANTS: dict[str, dict[str, Any]] = {
    "baseline": {},
    **{f"alpha = {alpha}": {"entropy": alpha} for alpha in (0.1, 0.5, 1, 10)},
    **{f"topic, d = {days}": {"boost": 4, "surprise_days": days} for days in (1, 7, 365)},
    "provider, d = 7": {"boost": 4, "surprise": "provider"},
    "bit only": {"actionable": True},
    "bit + boost": {"boost": 4, "actionable": True},
}
TABLES = {
    "Table 1: entropy": list(VARIANTS)[1:5],
    "Table 2: the intrinsic reward": list(VARIANTS)[5:9],
    "Table 3: the actionable bit": ["bit only", "topic, d = 7", "bit + boost"],
}
INPUT_GATE_VARIANTS = {"topic, d = 7": "boost alone", "bit + boost": "bit + boost"}
DECIMALS_BY_METRIC = {
    "map_at_50": 4,
    "diversity_topic": 3,
    "diversity_provider": 3,
    "novelty_item": 2,
    "novelty_provider": 2,
    "serendipity_topic": 5,
    "serendipity_provider": 5,
}


class RunResult(NamedTuple):
    """One fit. `input_gates` has, per update, the gate sums over surprising and other orders, and their counts."""

    user_metrics: pl.DataFrame
    input_gates: NDArray
    surprising_share: float


RunsByVariant = dict[str, list[RunResult]]


@cache
def load_dataset(dataset_name: str) -> HoldoutSplit:
    """Return the holdout split of `dataset_name`, which is "grocery" or "simulator"."""
    if dataset_name == "grocery":
        return HoldoutSplit(
            truncate_to_days(next_week.load_grocery_orders()), CUTOFF, load_grocery_providers(), HOLDOUT_DAYS
        )
    return simulate_holdout(user_count=3000, holdout_days=HOLDOUT_DAYS)


def get_variant_settings(variant: str) -> dict[str, Any]:
    """Return the policy settings of `variant`."""
    return {"entropy": 0, "boost": 1, "actionable": False} | VARIANTS[variant]


def run_variant(dataset_name: str, variant: str, seed: int) -> RunResult:
    """Fit `variant` with `seed` on `dataset_name`, and return its metrics."""
    holdout, input_gates = load_dataset(dataset_name), []

    def record_input_gates(batch: TrainingBatch, gate: NDArray) -> None:
        order_counts = np.diff(batch.basket_starts) * np.array([batch.surprise, 1 - batch.surprise])
        input_gates.append([order_counts @ gate, order_counts.sum(axis=1)])

    settings = PolicySettings(**get_variant_settings(variant))
    fit = fit_policy(
        holdout.trajectories, holdout.cutoff, settings, seed, providers=holdout.providers, on_batch=record_input_gates
    )
    return RunResult(
        holdout.compute_metrics(holdout.build_lists(fit.policy), fit.policy),
        np.array(input_gates),
        fit.summary["surprising_share"],
    )


def run_all_variants(dataset_name: str) -> RunsByVariant:
    """Fit every variant with every seed on `dataset_name`, in a process pool."""
    with ProcessPoolExecutor(min(get_cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
        futures = {
            variant: [pool.submit(run_variant, dataset_name, variant, seed) for seed in SEEDS] for variant in VARIANTS
        }
        return {variant: [future.result() for future in seed_futures] for variant, seed_futures in futures.items()}


def get_metric_values(runs: list[RunResult], metric: str) -> NDArray:
    """Return `metric` in `runs`, as an array of seeds by users."""
    return np.array([run_result.user_metrics[metric].to_numpy() for run_result in runs])


def compute_gate_curves(runs: list[RunResult]) -> NDArray:
    """Return the mean input gate in `runs` on surprising and on other orders, for each tenth of training."""
    decile_sums = np.array(
        [[decile.sum(axis=0) for decile in np.array_split(run_result.input_gates, 10)] for run_result in runs]
    ).sum(axis=0)
    return decile_sums[:, 0] / decile_sums[:, 1]


def print_report(dataset_name: str, runs: RunsByVariant) -> None:
    """Print the paper's tables and the verdict on each hypothesis, for the `runs` on `dataset_name`."""
    print(
        f"\n## {dataset_name}: {len(runs['baseline'][0].user_metrics):,} users, "
        f"mean ± standard deviation of {len(SEEDS)} seeds"
    )
    for title, variants in TABLES.items():
        print(
            f"\n{title}\n\n| variant |",
            " | ".join(DECIMALS_BY_METRIC),
            "| boosted |\n" + "|---" * (len(DECIMALS_BY_METRIC) + 2) + "|",
        )
        for variant in ["baseline", *variants]:
            means = {
                metric: np.nanmean(get_metric_values(runs[variant], metric), axis=1) for metric in DECIMALS_BY_METRIC
            }
            cells = (
                f"{means[metric].mean():.{decimals}f} ± {means[metric].std(ddof=1):.{decimals}f}"
                for metric, decimals in DECIMALS_BY_METRIC.items()
            )
            surprising_share = np.mean([run_result.surprising_share for run_result in runs[variant]])
            boosted_share = surprising_share * ("boost" in VARIANTS[variant])
            print(f"| {variant} |", " | ".join(cells), f"| {boosted_share:.0%} |")

    print("\n| Hypothesis | Change ± 2 standard errors | Result |\n|---|---|---|")
    for hypothesis in HYPOTHESES:
        relative_change, margin = compute_relative_change(
            *(
                get_metric_values(runs[variant], hypothesis.metric)
                for variant in (hypothesis.variant, hypothesis.control)
            )
        )
        print(
            f"| {hypothesis.claim} | {relative_change:+.1%} ± {margin:.1%} | "
            f"{get_verdict(hypothesis.direction, relative_change, margin)} |"
        )
    boost_ratios, combined_ratios = (
        np.array([np.divide(*compute_gate_curves([run_result])[-1]) for run_result in runs[variant]])
        for variant in INPUT_GATE_VARIANTS
    )
    relative_change = (combined_ratios / boost_ratios - 1).mean()
    margin = 2 * (combined_ratios / boost_ratios).std(ddof=1) / len(SEEDS) ** 0.5
    print(
        f"| The bit raises the input gate on surprises | {relative_change:+.1%} ± {margin:.1%} | "
        f"{get_verdict(1, relative_change, margin)} |"
    )
    print("\nThe paper's best variant had 24% more topic serendipity for 10% less mAP. Measured:")
    for variant in ("bit + boost", "topic, d = 365"):
        print(f"- {variant}: {format_trade_off(runs[variant], runs['baseline'])}")


def format_trade_off(runs: list[RunResult], control_runs: list[RunResult]) -> str:
    """Format the relative changes in topic serendipity and mAP@50 from `control_runs` to `runs`."""
    changes = {
        metric: compute_relative_change(get_metric_values(runs, metric), get_metric_values(control_runs, metric))
        for metric in ("serendipity_topic", "map_at_50")
    }
    return ", ".join(
        f"{metric} {relative_change:+.1%} ± {margin:.1%}" for metric, (relative_change, margin) in changes.items()
    )


def plot_input_gates(runs_by_dataset: dict[str, RunsByVariant], path: Path) -> None:
    """Plot the paper's Figure 1 for `runs_by_dataset`, and save it to `path`."""
    figure = Figure(figsize=(8, 2.8 * len(runs_by_dataset)), layout="constrained")
    grid = figure.subplots(len(runs_by_dataset), 2, sharey="row", squeeze=False)
    for (dataset_name, runs), axes in zip(runs_by_dataset.items(), grid, strict=True):
        for column, kind in enumerate(("surprising orders", "other orders")):
            for variant, label in INPUT_GATE_VARIANTS.items():
                axes[column].plot(range(10, 101, 10), compute_gate_curves(runs[variant])[:, column], label=label)
            axes[column].set(title=f"{dataset_name}: {kind}", xlabel="% of training")
        axes[0].set_ylabel("mean input gate")
        axes[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"\nFigure 1 is in {path}")


def evaluate_final_lists() -> None:
    """Train complete versions of three variants on the grocery data, and print the metrics of their final lists."""
    from morrow.events.from_frames import write_log
    from morrow.features.offline.store import OfflineStore
    from morrow.flows.settings import compose_settings
    from morrow.flows.stages.entrypoints import run_stages
    from morrow.ranking import Recommender
    from morrow.ranking.policy.model import Policy
    from morrow.ranking.version import Version
    from morrow.workspace.paths import Workspace

    holdout, results = load_dataset("grocery"), {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace(Path(temporary_directory))
        log = write_log(
            next_week.load_grocery_orders().filter(pl.col("timestamp").dt.date() < CUTOFF),
            holdout.providers,
            workspace.log_directory,
        )
        print("\n## grocery: final lists against those of a version without exploration, one seed")
        for variant in ("baseline", "bit + boost", "topic, d = 365"):
            overrides = {f"policy.{key}": value for key, value in get_variant_settings(variant).items()}
            settings = compose_settings(overrides | {"objectives.retention_days": 7})
            first_stage = "policy" if results else "features"
            run_stages(workspace, settings, CUTOFF - timedelta(1), first=first_stage, last="weights")
            recommender = Recommender(
                Version.load(workspace.models_directory), OfflineStore(log, workspace.aggregates_directory, CUTOFF)
            )
            lists = recommender.recommend(holdout.truth["user_id"].unique().sort())
            user_metrics = holdout.compute_metrics(
                lists, Policy.load(workspace.models_directory / "policy" / "current")
            )
            results[variant] = [RunResult(user_metrics, np.zeros(0), 0)]
            summary = (
                f"serendipity_topic {user_metrics['serendipity_topic'].mean():.5f}, "
                f"map_at_50 {user_metrics['map_at_50'].mean():.4f}"
            )
            print(
                f"- {variant}:",
                summary if variant == "baseline" else format_trade_off(results[variant], results["baseline"]),
            )


def main() -> None:
    """Run the selected benchmarks."""
    names = ["grocery", "simulator", "ranker"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=names)
    parser.add_argument("--figure", type=Path, default=Path(__file__).parents[1] / "build" / "input-gate.png")
    arguments = parser.parse_args()
    selected, runs_by_dataset = arguments.only or names, {}
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # One thread per worker process.
    for dataset_name in filter(selected.__contains__, names[:2]):
        runs_by_dataset[dataset_name] = run_all_variants(dataset_name)
        print_report(dataset_name, runs_by_dataset[dataset_name])
    if runs_by_dataset:
        plot_input_gates(runs_by_dataset, arguments.figure)
    if "ranker" in selected:
        evaluate_final_lists()


if __name__ == "__main__":
    main()
