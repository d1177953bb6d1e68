"""Six simulated weeks in which Morrow serves a market, logs the outcomes, and is retrained on them daily.

Users are split between four arms, which share one log as in an online experiment. Three model variants are retrained
daily and served without the gate; the conversion-only and MOHR arms share one. Most candidates come from the policy:
with default settings every item of so small a market is a candidate, so exploration would have no effect. The log is
then split at random 200 times and analysed daily, to measure the false positive rate.
"""

import argparse
import shutil
import tempfile
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from morrow.evaluation.experiments import long_term, sequential, validity
from morrow.evaluation.experiments.analysis import ExperimentAnalysis, analyse_experiment, enrol_users
from morrow.evaluation.experiments.assignment import Arm, Experiment
from morrow.evaluation.experiments.formatting import format_analysis
from morrow.evaluation.experiments.settings import ExperimentSettings
from morrow.evaluation.experiments.user_metrics import compute_metric_terms, read_activity
from morrow.evaluation.simulator.behaviour import answer, browse, place
from morrow.evaluation.simulator.logging_policy import generate_logging_pages
from morrow.evaluation.simulator.logs import simulate_days
from morrow.evaluation.simulator.market import Market
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.events.log import EventLog
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking.recommender import Recommender
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.ranking.version import Version
from simulated.summaries import console, print_table
from simulated.workspace import CONTEXT_COLUMNS, SimulatedWorkspace

PRE_PERIOD_DAYS = 28
RETENTION_DAYS = 7
K = 10
COMMON_SETTINGS = {
    "objectives.retention_days": RETENTION_DAYS,
    "objectives.training_days": 5,
    "objectives.max_rows": 15_000,
    "objectives.trees": 40,
    "policy.dimensions": 16,
    "ranking.greedy": 6,
    "ranking.candidates": {"own": 6, "policy": 12, "similar": 0, "popular": 0, "new": 2},
}
NO_EXPLORATION = {"policy.entropy": 0, "policy.boost": 1, "policy.actionable": False}
MODEL_VARIANTS: dict[str, dict[str, Any]] = {
    "no_exploration": NO_EXPLORATION,
    "entropy": NO_EXPLORATION | {"policy.entropy": 0.5},
    "intrinsic": NO_EXPLORATION | {"policy.boost": 4, "policy.actionable": True},
}
# Each arm's model variant, and its override of the variant's ranking weights.
ARMS = {
    "conversion": ("no_exploration", RankingWeights()),
    "mohr": ("no_exploration", None),
    "entropy": ("entropy", None),
    "intrinsic": ("intrinsic", None),
}


def retrain_variants(simulation: SimulatedWorkspace, day: date, seed: int) -> dict[str, Recommender]:
    """Train each model variant in `simulation` on `day` with `seed`, and return its recommender for the next day."""
    run_stages(simulation.workspace, simulation.build_settings(COMMON_SETTINGS), day, last="features")
    store, recommenders = simulation.open_next_day_store(day), {}
    for variant, overrides in MODEL_VARIANTS.items():
        parent_directory, model_directory = (
            simulation.directory / f"{variant}-{version_day}" for version_day in (day - timedelta(1), day)
        )
        settings = simulation.build_settings(COMMON_SETTINGS | overrides | {"seed": seed})
        run_stages(
            simulation.workspace,
            settings,
            day,
            parent_directory if parent_directory.exists() else None,
            first="policy",
            last="weights",
        )
        shutil.copytree(simulation.workspace.models_directory, model_directory)
        recommenders[variant] = Recommender(Version.load(model_directory), store)
    return recommenders


def build_arm_lists(market: Market, visits: pl.DataFrame, recommenders: dict[str, Recommender]) -> pl.DataFrame:
    """Return every arm's list from `recommenders` for each session of `visits` in `market`, with an `arm` column."""
    lists = []
    for arm, (variant, weights) in ARMS.items():
        ranked = recommenders[variant].recommend(visits.select(CONTEXT_COLUMNS), K, weights=weights)
        ranked = visits.select("session_id", "user_id").join(ranked, on="user_id")
        lists.append(ranked.select("session_id", "item_id", "propensity", row=pl.col("rank") - 1, arm=pl.lit(arm)))
    return place(market, visits, pl.concat(lists).with_columns(slot=0, source=pl.lit("single"), random=False))


def select_served_pages(
    market: Market, visits: pl.DataFrame, lists: pl.DataFrame, experiment: Experiment
) -> pl.DataFrame:
    """Return the pages that `market` serves for `visits`.

    Each is the list in `lists` of the arm that `experiment` assigns to the user, except for 3% of random pages.
    """
    arms = pl.Series([experiment.assign_arm(user).name for user in visits["user_id"]])
    pages = lists.filter(lists["arm"] == arms.gather(lists["session"])).drop("arm")
    random_pages = generate_logging_pages(market, visits).filter("random").cast({"source": pl.String})
    pages = pl.concat(
        [pages.remove(pl.col("session").is_in(random_pages["session"].implode())), random_pages], how="diagonal_relaxed"
    )
    return pages.sort("session", "row", "slot")


def run_experiment(simulation: SimulatedWorkspace, market: Market, day_count: int) -> tuple[Experiment, pl.DataFrame]:
    """Serve `market` from `simulation` for `day_count` days. Return the experiment and each arm's daily true value.

    True values are computed on all sessions, so every arm is evaluated on the same users.
    """
    for day in simulate_days(market, PRE_PERIOD_DAYS):
        simulation.write_source_files(market.day - timedelta(1), day.events, market.build_catalog())
    experiment = Experiment(name="loop", start=market.day, arms=tuple(Arm(name=name) for name in ARMS))
    true_values, probability = [], pl.col("probability")
    for day_index in range(day_count):
        today, visits = market.day, market.visits()
        lists = build_arm_lists(
            market, visits, retrain_variants(simulation, today - timedelta(1), market.settings.seed)
        )
        for arm in ARMS:
            outcomes = browse(market, visits, lists.filter(arm=arm))
            totals = outcomes.select(orders=probability.sum(), revenue=probability.dot("basket_value"))
            true_values.append(totals.with_columns(arm=pl.lit(arm), sessions=len(visits), week=day_index // 7 + 1))
        pages = select_served_pages(market, visits, lists, experiment)
        simulation.write_source_files(today, answer(market, visits, pages).events, market.build_catalog())
    run_stages(
        simulation.workspace, simulation.build_settings(COMMON_SETTINGS), market.day - timedelta(1), last="validate"
    )
    return experiment, pl.concat(true_values)


def print_true_values(true_values: pl.DataFrame) -> None:
    """Print each arm's orders and bookings per session, from the daily `true_values`."""
    rates = true_values.group_by("arm", maintain_order=True).agg(
        pl.col("orders", "revenue").sum() / pl.col("sessions").sum()
    )
    rows = [[arm, f"{orders:.4f}", f"{revenue:.3f}"] for arm, orders, revenue in rates.iter_rows()]
    print_table(
        "\nTrue value per session of each arm's lists, on the same sessions", ["arm", "orders", "bookings"], rows
    )


def measure_false_positives(log: EventLog, start_day: date, experiment_count: int) -> None:
    """Print the false positive rates of `experiment_count` random A/A splits of the users in `log` from `start_day`."""
    settings, last_day = ExperimentSettings(), log.get_days()[-1]
    first_day, activity = start_day + timedelta(settings.skip_days), read_activity(log, log.get_days()[0], last_day)
    experiments = [
        Experiment(name=f"aa-{index}", start=start_day, arms=(Arm(name="a"), Arm(name="b")))
        for index in range(experiment_count)
    ]
    terms = compute_metric_terms(
        activity, enrol_users(activity, experiments[0], last_day)[0], first_day, last_day, last_day, RETENTION_DAYS
    )
    false_positives, p_values = [], []
    for experiment in experiments:
        users = enrol_users(activity, experiment, last_day)[0]
        is_treated = (users["arm"] == "b").to_numpy()
        for name, table in terms.items():
            looks = sequential.compare_arms(table, is_treated, (last_day - first_day).days + 1, settings.alpha)
            difference, is_defined = np.abs(looks.treatment - looks.control), np.isfinite(looks.margin)
            false_positives.append(
                (name, (difference > looks.margin).any(), (difference > 1.96 * looks.error)[is_defined].any())
            )
        pre_period = validity.run_aa_test(activity, users, is_treated, start_day, settings.before_days, RETENTION_DAYS)
        assert pre_period
        p_values.append(
            (pre_period.ks_p_value, validity.compute_sample_ratio_p_value(np.bincount(is_treated).tolist(), [1, 1]))
        )
    table = pl.DataFrame(
        false_positives, {"metric": pl.String, "sequential": pl.Float64, "single_look": pl.Float64}, orient="row"
    )
    rates = pl.concat([table, table.with_columns(metric=pl.lit("mean"))]).group_by("metric", maintain_order=True).mean()
    print_table(
        f"\n{experiment_count} A/A experiments, analysed daily: the false positive rate at a nominal 5%",
        ["metric", "Morrow's intervals", "single-look intervals"],
        [
            [name, f"{sequential_rate:.1%}", f"{single_look_rate:.1%}"]
            for name, sequential_rate, single_look_rate in rates.iter_rows()
        ],
    )
    ks_rate, sample_ratio_rate = (np.array(p_values) < 0.05).mean(axis=0)
    console.print(
        f"p < 0.05 in the pre-period check: {ks_rate:.1%}; in the sample-ratio check: {sample_ratio_rate:.1%}"
    )


def plot_long_term_effects(analysis: ExperimentAnalysis, true_values: pl.DataFrame, path: Path) -> None:
    """Save Figures 4 and 5 of Chen et al. (2021) for `analysis`, and the weekly `true_values`, to `path`."""
    figure = Figure(figsize=(14, 11), layout="constrained")
    grid, control = figure.subplots(3, 3), analysis.experiment.arms[0].name
    weeks = pl.DataFrame(analysis.weeks).join(true_values, on=["arm", "week"]).sort("week")
    titles = {"topics": "Cuisines ordered in a week", "entropy": "Their entropy", "bookings": "True bookings a session"}
    for column, (name, title) in enumerate(titles.items()):
        for colour, arm in enumerate(ARMS):
            arm_weeks, control_weeks = weeks.filter(arm=arm), weeks.filter(arm=control)
            style: Any = {"marker": "o", "color": f"C{colour}", "label": arm}
            error = arm_weeks[f"{name}_error"].to_numpy() * 1.96 if name != "bookings" else None
            grid[0, column].errorbar(arm_weeks["week"] + 0.05 * (colour - 1.5), arm_weeks[name], error, **style)
            grid[1, column].plot(arm_weeks["week"], arm_weeks[name] / control_weeks[name] - 1, **style)
        grid[0, column].set(title=title, xlabel="Week")
        grid[1, column].set(title=f"{title}, against {control}", xlabel="Week")
        grid[1, column].yaxis.set_major_formatter(PercentFormatter(1))
    grid[1, 0].legend()
    user_counts = {arm: np.sum(counts, axis=1, keepdims=True) for arm, counts in analysis.transitions.items()}
    shares = {arm: counts / np.maximum(user_counts[arm], 1) for arm, counts in analysis.transitions.items()}
    for axes, arm in zip(grid[2], list(ARMS)[1:], strict=True):
        change = (
            np.where(np.minimum(user_counts[arm], user_counts[control]) >= 30, shares[arm] - shares[control], np.nan)
            * 100
        )
        axes.imshow(change, cmap="RdBu", vmin=-20, vmax=20)
        for (row, column), points in np.ndenumerate(change):
            axes.text(column, row, "few" if np.isnan(points) else f"{points:+.1f}", ha="center", va="center")
        axes.set_xticks(range(4), long_term.ACTIVITY_LEVELS)
        axes.set_yticks(range(4), long_term.ACTIVITY_LEVELS)
        axes.set(title=f"{arm} less {control}, in points", xlabel="Level at the end", ylabel="Level before")
    figure.suptitle("Long-term effects (simulated; bars are 95% intervals)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main() -> None:
    """Run the experiment, print its analysis, save the plot and run the A/A experiments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=3000)
    parser.add_argument("--weeks", type=int, default=6, choices=range(2, 41), metavar="N")
    parser.add_argument("--aa", type=int, default=200, help="the number of A/A experiments")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "build" / "plots")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        simulation = SimulatedWorkspace(Path(temporary_directory))
        market = Market(MarketSettings(users=arguments.users, seed=arguments.seed))
        experiment, true_values = run_experiment(simulation, market, 7 * arguments.weeks)
        log = EventLog(simulation.workspace.log_directory)
        topics = market.build_catalog().select("item_id", topic="category")
        analysis = analyse_experiment(log, experiment, ExperimentSettings(), RETENTION_DAYS, topics)
        for section in format_analysis(analysis):
            console.print(section)
        print_true_values(true_values)
        weekly_bookings = true_values.group_by("arm", "week").agg(
            bookings=pl.col("revenue").sum() / pl.col("sessions").sum()
        )
        plot_long_term_effects(analysis, weekly_bookings, arguments.plots / "closed-loop.png")
        measure_false_positives(log, experiment.start, arguments.aa)


if __name__ == "__main__":
    main()
