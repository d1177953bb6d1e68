"""The gate's pass rate for healthy, slightly worse and defective challengers, on the simulator.

    python benchmarks/gate.py [--trials 1000] [--seed 0] [--sizes large medium small] [--cache DIRECTORY]

The daily stages train versions on consecutive days, and each is scored against its predecessor. A trial resamples a
day's users with replacement, and runs the real metrics and all checks on them. The holdout day is thus the population,
so a challenger can be made worse by exactly the margin. The method is conservative for a healthy challenger: the
resampling noise adds to the day's sampling noise.
"""

import argparse
import copy
import math
import pickle
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from morrow.evaluation.gate.results import GateHistory, GateHistoryEntry, GateResult
from morrow.evaluation.gate.stage import run_gate_checks
from morrow.evaluation.holdout.pointwise import score_day
from morrow.evaluation.metrics.aggregation import aggregate_metrics
from morrow.evaluation.metrics.predictions import HoldoutPredictions
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.events.log import EventLog
from morrow.features.context_encoder import PAGE_COLUMNS
from morrow.features.matrix import FeatureMatrix
from morrow.features.offline.store import OfflineStore
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stage, run_stages
from morrow.ranking.recommender import Recommender
from morrow.ranking.scoring.feature_importance import compute_split_gains
from morrow.ranking.version import Version
from morrow.training.objectives.fit import fit_objectives
from morrow.training.policy_pair import PolicyPair
from morrow.workspace.paths import Workspace
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

USER_COUNT, DAY_COUNT, VERSION_PAIR_COUNT = 8000, 40, 3
# Shares of the day's users. `medium` is about the simulator's default size.
USER_SHARES = {"large": 1, "medium": 0.2, "small": 0.03}
HISTORY_DAY_COUNT = 14
# A case that is not borderline is far from any threshold, so it gets this share of the trials.
OTHER_TRIAL_SHARE = 0.1
BORDERLINE_CASES = ("healthy", "worse by the margin")
TOP_FEATURE_GAIN_SHARE = 0.8
# Fewer negatives and a shorter horizon speed up the five fits. The gate's settings are the defaults.
SETTINGS = compose_settings({"objectives.max_rows": 100_000, "objectives.retention_days": 7})
GATE_SETTINGS = SETTINGS.gate.model_copy(update={"package": None})  # No case tests packaging.


class ShuffledLog(EventLog):
    """An event log whose label columns are randomly permuted."""

    def scan_interactions(self, *arguments: Any, **options: Any) -> pl.LazyFrame:
        """Return the interactions that `arguments` and `options` select, with permuted labels."""
        rows = super().scan_interactions(*arguments, **options).collect()
        return rows.with_columns(pl.col("^(ordered|order_id|value|fulfilled)$").shuffle(0)).lazy()


def train_on_shuffled_labels(workspace: Workspace, model_directory: Path, day: date) -> Version:
    """Return a copy of the version in `model_directory`, refitted up to `day` on `workspace`'s shuffled labels."""
    log, version = ShuffledLog(workspace.log_directory), Version.load(model_directory)
    store = OfflineStore(log, workspace.aggregates_directory, day)
    objectives = fit_objectives(log, store, PolicyPair.load(model_directory / "policy"), SETTINGS, version.plugins)
    assert objectives.models.model_texts != version.models.model_texts, (
        "The models are unchanged: fit_objectives did not call ShuffledLog.scan_interactions."
    )
    return Version.assemble(objectives.inputs, objectives.models, version.weights, version.settings)


def replace_conversion_model(version: Version, predict_conversion: Callable[[FeatureMatrix], np.ndarray]) -> Version:
    """Return a copy of `version` whose conversion predictions come from `predict_conversion`."""
    models = copy.copy(version.models)
    models.predict = lambda matrix: version.models.predict(matrix) | {"conversion": predict_conversion(matrix)}  # type: ignore[method-assign]
    return replace(version, models=models)


def mask_top_features(version: Version) -> Version:
    """Return a copy of `version` that reads NaN for the non-position features with most of the split gain."""
    split_gains = compute_split_gains(version.models.model_texts["conversion"]).filter(
        ~pl.col("feature").is_in(PAGE_COLUMNS)
    )
    top_features = split_gains.filter(
        pl.col("gain").cum_sum().shift(fill_value=0) < TOP_FEATURE_GAIN_SHARE * pl.col("gain").sum()
    )["feature"]

    def predict_conversion(matrix: FeatureMatrix) -> np.ndarray:
        values = np.where(np.isin(matrix.names, top_features), np.float32("nan"), matrix.values)
        return version.models.predict(FeatureMatrix(matrix.names, values))["conversion"]

    return replace_conversion_model(version, predict_conversion)


def double_probabilities(version: Version) -> Version:
    """Return a copy of `version` whose conversion probabilities are doubled."""
    return replace_conversion_model(
        version, lambda matrix: np.minimum(2 * version.models.predict(matrix)["conversion"], 0.999)
    )


def collapse_to_popularity(version: Version) -> Version:
    """Return a copy of `version` that predicts each item's overall rate, which is roughly calibrated in aggregate."""

    def predict_conversion(matrix: FeatureMatrix) -> np.ndarray:
        return (matrix.get_column("item_orders_30d") + 1.0) / (matrix.get_column("item_impressions_30d") + 50.0)

    return replace_conversion_model(version, predict_conversion)


def degrade_by_margin(day: HoldoutPredictions, rng: np.random.Generator) -> HoldoutPredictions:
    """Add user, item and row noise from `rng` to `day`, scaled so that the AUC is the champion's minus the margin."""
    rows = day.conversion
    group_indices = [rows[name].rank("dense").to_numpy() for name in ("user_id", "item_id")] + [np.arange(len(rows))]
    noise = sum(rng.normal(size=len(rows) + 1)[group_index] for group_index in group_indices)

    def add_noise(column: str, scale: float) -> np.ndarray:
        noisy = expit(logit(rows[column].to_numpy()) + scale * noise)
        return np.minimum(noisy * rows[column].sum() / noisy.sum(), 1)

    target_auc = roc_auc_score(rows["label"], rows["champion_placed"]) - GATE_SETTINGS.conversion_margin
    scale = brentq(
        lambda scale: roc_auc_score(rows["label"], add_noise("challenger_placed", scale)) - target_auc, 0, 3, xtol=1e-5
    )
    noisy_columns = {column: add_noise(column, scale) for column in ("challenger", "challenger_placed")}
    return replace(day, conversion=rows.with_columns(**noisy_columns))


def train_versions(root: Path, workspace: Workspace, seed: int) -> list[Path]:
    """Simulate a log in `workspace` with `seed`, and return the directories in `root` of its last days' versions."""
    simulation = simulate(DAY_COUNT, users=USER_COUNT, seed=seed)
    days = write_log(simulation.events, simulation.items, workspace.log_directory).get_days()
    run_stage("features", workspace, SETTINGS, days[-1])
    model_directories: list[Path] = []
    for day in days[-VERSION_PAIR_COUNT - 1 :]:
        parent_directory = model_directories[-1] if model_directories else None
        run_stages(workspace, SETTINGS, day, parent_directory, first="policy", last="weights")
        model_directories.append(shutil.copytree(workspace.models_directory, root / str(day)))
    return model_directories


def load_cases(cache_directory: Path, seed: int) -> dict[str, list[HoldoutPredictions]]:
    """Return the cases for `seed`, which are built and saved in `cache_directory` unless it has them."""
    path = cache_directory / f"cases-{seed}.pickle"
    if not path.exists():
        with tempfile.TemporaryDirectory() as root:
            workspace = Workspace(Path(root, "workspace"))
            cases = build_cases(workspace, train_versions(Path(root), workspace, seed), seed)
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(cases))
    return pickle.loads(path.read_bytes())


def build_cases(workspace: Workspace, model_directories: list[Path], seed: int) -> dict[str, list[HoldoutPredictions]]:
    """Return each case's holdout days for the versions in `model_directories`, on the log of `workspace`.

    Defective cases modify the first challenger. `seed` determines the sample and the noise.
    """
    log = EventLog(workspace.log_directory)
    days = log.get_days()[-len(model_directories) :]
    versions = [Version.load(model_directory) for model_directory in model_directories]

    def score_challenger(index: int, challenger: Version, is_first_version: bool = False) -> HoldoutPredictions:
        store = OfflineStore(log, workspace.aggregates_directory, days[index])
        versions_by_role = {"challenger": challenger} | ({} if is_first_version else {"champion": versions[index - 1]})
        rankers = {role: Recommender(version, store) for role, version in versions_by_role.items()}
        return score_day(log, store, rankers, GATE_SETTINGS, seed)

    healthy_days = [score_challenger(index, versions[index]) for index in range(1, len(days))]
    shuffled_version = train_on_shuffled_labels(workspace, model_directories[1], days[1])
    rng = np.random.default_rng(seed)
    return {
        "healthy": healthy_days,
        "worse by the margin": [degrade_by_margin(day, rng) for day in healthy_days],
        "shuffled labels": [score_challenger(1, shuffled_version)],
        "top features missing": [score_challenger(1, mask_top_features(versions[1]))],
        "doubled probabilities": [score_challenger(1, double_probabilities(versions[1]))],
        "collapse to popular": [score_challenger(1, collapse_to_popularity(versions[1]))],
        "healthy, no champion": [score_challenger(1, versions[1], is_first_version=True)],
        "shuffled, no champion": [score_challenger(1, shuffled_version, is_first_version=True)],
    }


def make_bootstrap_sampler(
    day: HoldoutPredictions, user_share: float, rng: np.random.Generator
) -> Callable[[], HoldoutPredictions]:
    """Return a function that resamples `user_share` of `day`'s users with `rng`. Each draw gets a distinct user_id."""
    tables = [day.conversion, *day.objectives.values(), *day.lists.values()]
    users = pl.concat(table["user_id"] for table in [*tables, *([] if day.replay is None else [day.replay])])
    users = users.unique().sort()

    def draw_sample() -> HoldoutPredictions:
        sampled_users = (
            users.gather(rng.integers(len(users), size=round(user_share * len(users))))
            .to_frame()
            .with_row_index("sample_id")
        )

        def resample_table(table: pl.DataFrame) -> pl.DataFrame:
            rows = sampled_users.join(table, on="user_id", maintain_order="left")
            return rows.drop("user_id").rename({"sample_id": "user_id"})

        field_names = ("objectives", "lists", "exposure")
        resampled_fields = {
            field_name: {name: resample_table(table) for name, table in getattr(day, field_name).items()}
            for field_name in field_names
        }
        return replace(
            day,
            conversion=resample_table(day.conversion),
            replay=None if day.replay is None else resample_table(day.replay),
            **resampled_fields,
        )

    return draw_sample


def sample_history(earlier_results: list[GateResult], today: date, rng: np.random.Generator) -> GateHistory:
    """Return a gate history for the days before `today`, sampled from `earlier_results` with `rng`."""
    result_indices = rng.choice(len(earlier_results), min(HISTORY_DAY_COUNT, len(earlier_results)), replace=False)
    return GateHistory(
        days=[
            GateHistoryEntry(date=today - timedelta(index + 1), gate=earlier_results[result_index])
            for index, result_index in enumerate(result_indices)
        ]
    )


def print_pass_rate(case: str, results: list[GateResult]) -> None:
    """Print the pass rate in `results` for `case`, its 95% interval, and the checks that blocked most often."""
    passed_count, trial_count = sum(result.verdict == "passed" for result in results), len(results)
    low, high = binomtest(passed_count, trial_count).proportion_ci()
    checks = [check for result in results for check in result.checks]
    blocking_counts = Counter(check.name for check in checks if check.status in ("rejected", "inconclusive"))
    blocking_checks = ", ".join(f"{name} {count}" for name, count in blocking_counts.most_common(6))
    print(
        f"{case:32} {passed_count:4}/{trial_count} {passed_count / trial_count:6.1%} "
        f"({low:5.1%} to {high:6.1%})  {blocking_checks}",
        flush=True,
    )


def run_trials(
    cases: dict[str, list[HoldoutPredictions]], user_share: float, trial_count: int, rng: np.random.Generator
) -> None:
    """Run trials of each of `cases` on `user_share` of the users with `rng`, and print the pass rates.

    A borderline case gets `trial_count` trials. A trial's history is two weeks of other healthy trials, unless its case
    specifies another.
    """
    single_day_results: dict[str, list[GateResult]] = {}
    for case, days in cases.items():
        samplers = [make_bootstrap_sampler(day, user_share, rng) for day in days]
        case_trial_count = trial_count if case in BORDERLINE_CASES else math.ceil(OTHER_TRIAL_SHARE * trial_count)
        evaluations = [aggregate_metrics(samplers[index % len(samplers)]()) for index in range(case_trial_count)]
        single_day_results[case] = [
            run_gate_checks(evaluation, GateHistory(), GATE_SETTINGS) for evaluation in evaluations
        ]
        if case == "healthy":
            mean_orders = np.mean([evaluation.figures["orders"] for evaluation in evaluations])
            error = np.mean([evaluation["conversion_auc_gain"].error for evaluation in evaluations])
            print(f"\n{mean_orders:,.0f} orders per day; standard error of the AUC difference {error:.4f}")
            print(f"{'challenger':32} {'passed (95% interval)':34}  blocked by")
        histories = {case: [] if "no champion" in case else single_day_results["healthy"]}
        if case in BORDERLINE_CASES:
            histories["  with no earlier days"] = []
        if case == "worse by the margin":
            histories["  also on every earlier day"] = single_day_results[case]
        for title, earlier_results in histories.items():
            sampled_histories = [
                sample_history(earlier_results[:index] + earlier_results[index + 1 :], evaluation.day, rng)
                for index, evaluation in enumerate(evaluations)
            ]
            print_pass_rate(
                title,
                [
                    run_gate_checks(evaluation, history, GATE_SETTINGS)
                    for evaluation, history in zip(evaluations, sampled_histories, strict=True)
                ],
            )


def main() -> None:
    """Train the cases, and print their AUCs and their pass rates at three dataset sizes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", nargs="+", choices=USER_SHARES, default=list(USER_SHARES))
    parser.add_argument("--cache", type=Path, help="A directory that keeps the scored days between runs.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cases = load_cases(arguments.cache or Path(temporary_directory), arguments.seed)
    print("Simulated. Conversion AUC on the whole day, and its difference from the champion's:")
    for case, days in cases.items():
        evaluations = [aggregate_metrics(day) for day in days]
        auc_texts = (
            f"{result['conversion_auc'].value:.4f} ({result['conversion_auc_gain'].value:+.4f})"
            for result in evaluations
        )
        print(f"{case:32} {'  '.join(auc_texts).replace(' (+nan)', '')}")
    for size in arguments.sizes:
        # More data only makes a defective challenger easier to detect, so the largest size runs only borderline cases.
        selected_cases = {case: cases[case] for case in BORDERLINE_CASES} if size == "large" else cases
        run_trials(selected_cases, USER_SHARES[size], arguments.trials, np.random.default_rng(arguments.seed))


if __name__ == "__main__":
    main()
