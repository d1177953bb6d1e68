"""MOHR on the simulator: predictions, baselines, trade-offs, replay and the backfire effect, by their true values.

Each seed is a market of 2,000 users, on whose 45 days Morrow is trained with default settings. Predictions are
evaluated on the last day, and pages on the next day. Every ± is a 95% interval over the seeds.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from morrow.evaluation import baselines
from morrow.evaluation.offpolicy import first_entries, replay
from morrow.evaluation.simulator.behaviour import SimulatedDay, browse
from morrow.evaluation.simulator.logging_policy import generate_logging_pages
from morrow.evaluation.simulator.logs import simulate_days, write_simulation
from morrow.evaluation.simulator.market import Market
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.events.log import EventLog
from morrow.features.assembly import compute_point_in_time_features
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking.recommender import Recommender
from morrow.ranking.scoring.objectives import SIDE_OBJECTIVES
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.ranking.settings import RankingSettings
from morrow.ranking.version import Version
from morrow.training.weights.solver import TuningLists, choose_weights
from simulated import estimators, oracle
from simulated.candidates import DayCandidates
from simulated.summaries import aggregate_over_seeds, compute_relative_changes, console, print_summary
from simulated.workspace import SimulatedWorkspace, parse_indices
from sklearn.metrics import roc_auc_score

DAY_COUNT = 45
BASKET_WEIGHTS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
BACKFIRE_CASES = {"trust": (True, 0.0), "no trust": (False, 0.0), "trust, floor 0.3": (True, 0.3)}
BACKFIRE_KEYS = ["market", "case", "basket weight"]
PRICE_MULTIPLIER = 10
REPLAY_REPEAT_COUNT = 400  # Repeats of each visit, for about 200,000 randomized sessions.
LINUCB_DAYS = 21
LINUCB_ALPHAS = (0.0, 0.1, 1.0)
ResultRows = Iterator[dict[str, Any]]


def evaluate_predictions(
    simulation: SimulatedWorkspace,
    version: Version,
    market: Market,
    days: list[tuple[SimulatedDay, np.ndarray]],
    last_day: date,
) -> ResultRows:
    """Yield the AUC and calibration of `version` from `simulation` on `last_day`, the last of `market`'s `days`."""
    (events, truth), _ = days[-1]
    recommender = Recommender(version, simulation.open_next_day_store(last_day - timedelta(1)))
    rows = events.with_columns(hour=pl.col("timestamp").dt.hour())
    predicted = recommender.predict(rows, logged_positions=True)["conversion"]
    probabilities = {
        "morrow": predicted,
        "oracle": oracle.predict_with_oracle(market, days),
        "truth": truth["probability"],
    }
    aucs = {name: roc_auc_score(events["ordered"], values) for name, values in probabilities.items()}
    yield aucs | {
        "gap to truth": aucs["truth"] - aucs["morrow"],
        "gap to oracle": aucs["oracle"] - aucs["morrow"],
        "predicted / observed": predicted.sum() / events["ordered"].sum(),
        "predicted / true": predicted.sum() / truth["probability"].sum(),
    }


def evaluate_layouts(candidates: DayCandidates, weights: RankingWeights) -> ResultRows:
    """Yield the true value of MOHR's and each baseline's layout of `candidates` under `weights`."""
    conversion_weights = weights.model_copy(update={"lambdas": {}})
    for name, pages in {
        "MOHR": candidates.build_pages(weights),
        "conversion only": candidates.build_pages(conversion_weights),
        "fixed rows": candidates.build_pages(weights, baselines.at_fixed_rows),
        "separate rankers": candidates.build_pages(weights, baselines.by_separate_rankers),
        "first item": candidates.build_pages(weights, baselines.by_first_item),
        "MOHR, single items only": candidates.build_lists(weights),
    }.items():
        yield {"ranker": name} | candidates.compute_true_value(pages)


def evaluate_linucb(
    candidates: DayCandidates, simulation: SimulatedWorkspace, last_day: date, mean_basket: float
) -> ResultRows:
    """Yield the true value of LinUCB's single-item lists of `candidates`, for each reward and alpha.

    It is trained on `simulation`'s views up to `last_day`, with count features like those of the paper's appendix C.2.
    `mean_basket` normalizes the basket value reward.
    """
    store = simulation.open_next_day_store(last_day)
    views = (
        EventLog(simulation.workspace.log_directory)
        .read(last_day - timedelta(LINUCB_DAYS - 1), last_day)
        .filter("viewed")
    )

    def build_features(rows: pl.DataFrame) -> np.ndarray:
        def compute_order_rate(key: str, days: int) -> pl.Expr:
            return (pl.col(f"{key}_orders_{days}d") + 0.1) / (pl.col(f"{key}_views_{days}d") + 1)

        count_columns = ("item_orders_120d", "user_orders_120d", "user_item_orders_120d", "user_item_views_120d")
        rate_windows = [("item", 14), ("item", 30), ("user", 60), ("user_item", 14), ("user_item", 60)]
        table = compute_point_in_time_features(store, rows.select("day", "user_id", "item_id"))
        table = table.select(
            pl.col(count_columns).log1p() / 4, *(compute_order_rate(*window) for window in rate_windows), pl.lit(1.0)
        )
        return np.column_stack([table.to_numpy(), rows["day"].dt.weekday() > 5, rows["hour"] < 15])

    single_items = candidates.single_items.with_columns(day=last_day + timedelta(1))
    training_features, candidate_features = build_features(views), build_features(single_items)
    exploration_by_item = candidates.single_items.group_by("item_id").agg(
        pl.col("exploration").first() / candidates.single_items["exploration"].max()
    )
    rewards = {
        "conversion": views["ordered"].cast(pl.Float64),
        "basket value": views["value"].fill_null(0) / mean_basket,
        "exploration": views["item_id"].replace_strict(
            exploration_by_item["item_id"], exploration_by_item["exploration"], default=0
        ),
    }
    for name, reward in rewards.items():
        model = baselines.LinUCB(len(store.global_snapshot.items) + 1, training_features.shape[1])
        model.update(store.global_snapshot.items.encode(views["item_id"]), training_features, reward.to_numpy())
        for alpha in LINUCB_ALPHAS:
            score = model.score(single_items["item_index"].to_numpy(), candidate_features, alpha)
            yield {"ranker": f"LinUCB {name}, alpha {alpha:g}"} | candidates.compute_true_value(
                candidates.build_lists(score)
            )


def evaluate_trade_offs(candidates: DayCandidates, tuning: pl.DataFrame, weights: RankingWeights) -> ResultRows:
    """Yield the true value of `candidates` for each budget allocation, solved on `tuning` with `weights.scrolling`."""
    lists = TuningLists(tuning)
    settings_by_name: dict[str, dict] = {"none": {"conversion_budget": 0}, "all": {}}
    settings_by_name |= {name: {"priorities": {name: 1}} for name in SIDE_OBJECTIVES}
    for name, settings in settings_by_name.items():
        solved_weights = choose_weights(lists, RankingSettings(**settings), weights.scrolling)
        yield {"budget for": name, "predicted": 1 - solved_weights.conversion_cost} | candidates.compute_true_value(
            candidates.build_pages(solved_weights)
        )


def replace_basket_weight(weights: RankingWeights, weight: float) -> RankingWeights:
    """Return a copy of `weights` in which the only side objective is basket value, with `weight`."""
    return weights.model_copy(update={"lambdas": {"basket_value": weight}})


def evaluate_replay(candidates: DayCandidates, weights: RankingWeights) -> ResultRows:
    """Yield off-policy estimates and true values of the top item of `candidates`, for variants of `weights`."""
    market = candidates.market
    visits = candidates.visits[np.repeat(np.arange(len(candidates.visits)), REPLAY_REPEAT_COUNT)]
    outcomes = browse(market, visits, generate_logging_pages(market, visits, random_share=1).filter(row=0, slot=0))
    # Sessions are independent given the visits, and the true value is for the same visits, so user_id is null.
    logged = outcomes.with_columns(
        session_id="session",
        order_id="session",
        user_id=pl.lit(None, pl.String),
        visitor=visits["user_id"].gather(outcomes["session"]),
        item_id=market.items.table["item_id"].gather(outcomes["item"]),
        value="basket_value",
        shown=True,
    )
    entries = first_entries(logged)
    for weight in BASKET_WEIGHTS[::2]:
        top_items = candidates.build_lists(replace_basket_weight(weights, weight)).filter(row=0)
        chosen = entries.select(user_id="visitor").join(top_items, on="user_id", how="left", maintain_order="left")
        truth = candidates.compute_true_value(top_items)
        predictions = {"conversion": chosen["conversion"], "bookings": chosen["conversion"] * chosen["basket_value"]}
        for reward, prediction in predictions.items():
            result = replay(entries, chosen["item_id"], reward, prediction.to_numpy())
            assert result.ips and result.snips and result.dr and not result.inconclusive
            values = {
                "true": truth[reward],
                "replay": result.snips.value,
                "IPS": result.ips.value,
                "DR": result.dr.value,
            }
            is_covered = result.snips.low <= truth[reward] <= result.snips.high
            yield {"reward": reward, "basket weight": weight} | values | {"covered": float(is_covered)}


def evaluate_backfire(candidates: DayCandidates, weights: RankingWeights) -> ResultRows:
    """Yield the true value of lists of `candidates` for each backfire case and basket value weight in `weights`.

    The last ranking is by basket value only. No weight produces it: the score tends to conversion times basket value.
    """
    scores: dict[str, Any] = {f"{weight:g}": replace_basket_weight(weights, weight) for weight in BASKET_WEIGHTS}
    scores["b alone"] = candidates.single_items["basket_value"].to_numpy()
    for name, (trust, conversion_floor) in BACKFIRE_CASES.items():
        candidates.market.settings = candidates.market.settings.model_copy(update={"trust": trust})
        for weight, score in scores.items():
            value = candidates.compute_true_value(candidates.build_lists(score, conversion_floor))
            metrics = {key: value[key] for key in ("conversion", "basket_value", "bookings", "searches")}
            yield {"case": name, "basket weight": weight} | metrics


def widen_prices(candidates: DayCandidates) -> RankingWeights:
    """Make basket value vary more than conversion in `candidates`, use true values as predictions, and return weights.

    This reproduces the simulation in the paper's appendix.
    """
    market, single_items = candidates.market, candidates.single_items
    market.items.log_price = market.items.log_price + np.log(PRICE_MULTIPLIER) * market.items.is_expensive
    truth = market.compute_true_values(*parse_indices(single_items), single_items["hour"].to_numpy())
    candidates.single_items = single_items.with_columns(
        conversion=truth["conversion"], basket_value=truth["basket_value"]
    )
    return RankingWeights(mean_basket=np.average(truth["basket_value"], weights=truth["conversion"]))


def evaluate_market(seed: int, directory: Path) -> dict[str, list[dict[str, Any]]]:
    """Simulate the market of `seed`, train on it in `directory`, and return the result rows of each evaluation."""
    market, simulation, days = Market(MarketSettings(seed=seed)), SimulatedWorkspace(directory), []
    for _ in range(DAY_COUNT):
        last_day, has_tried = market.day, market.users.has_tried.copy()
        (day,) = simulate_days(market, 1)
        simulation.write_source_files(last_day, day.events, market.build_catalog())
        days.append((day, has_tried))
    run_stages(simulation.workspace, simulation.build_settings({"seed": seed}), last_day, last="weights")
    version = Version.load(simulation.workspace.models_directory)
    tuning = pl.read_parquet(simulation.workspace.models_directory / "objectives" / "tuning.parquet")
    weights = version.weights
    candidates = DayCandidates(market, Recommender(version, simulation.open_next_day_store(last_day)))
    return {
        "accuracy": [*evaluate_predictions(simulation, version, market, days, last_day)],
        "rankers": [
            *evaluate_layouts(candidates, weights),
            *evaluate_linucb(candidates, simulation, last_day, weights.mean_basket),
        ],
        "trade-offs": [*evaluate_trade_offs(candidates, tuning, weights)],
        "replay": [*evaluate_replay(candidates, weights)],
        "solver": [estimators.compare_weight_with_lp(tuning)],
        "backfire": [{"market": "as simulated"} | row for row in evaluate_backfire(candidates, weights)]
        + [{"market": "wide prices"} | row for row in evaluate_backfire(candidates, widen_prices(candidates))],
    }


def plot_backfire(results: pl.DataFrame, path: Path) -> None:
    """Plot the backfire `results` by basket value weight, and save the figure to `path`."""
    means, figure = aggregate_over_seeds(results, BACKFIRE_KEYS), Figure(figsize=(13, 7), layout="constrained")
    labels = {"bookings": "bookings per session", "basket_value": "basket per order", "searches": "share who search"}
    for panels, market in zip(figure.subplots(2, 3), means.partition_by("market"), strict=True):
        for axes, (column, label) in zip(panels, labels.items(), strict=True):
            for (name,), case_means in market.group_by("case", maintain_order=True):
                axes.errorbar(
                    case_means["basket weight"],
                    case_means[column],
                    case_means[f"{column}_margin"],
                    marker="o",
                    label=name,
                )
            axes.set(xlabel="Weight of basket value", title=f"{market['market'][0].capitalize()}: {label}")
    axes.legend()
    figure.suptitle("The backfire (simulated; true values, 95% intervals over the seeds)")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def measure_simulator_throughput() -> str:
    """Return a message with the number of impressions that the simulator writes per second."""
    with tempfile.TemporaryDirectory() as directory:
        start, start_cpu_time = time.perf_counter(), time.process_time()
        impression_count = write_simulation(Path(directory), 20, MarketSettings(users=20_000)).impression_count
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - start_cpu_time
    return (
        f"The simulator wrote {impression_count:,} impressions: {impression_count / seconds:,.0f} per second, "
        f"{impression_count / cpu_seconds:,.0f} per CPU second."
    )


def main() -> None:
    """Evaluate each seed's market, print the tables and save the plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="N")
    parser.add_argument("--open-bandit", type=Path, help="a directory with bts-all.csv.gz, bts-men... and bts-women...")
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "build" / "plots")
    arguments = parser.parse_args()
    if arguments.open_bandit:
        estimators.check_open_bandit(arguments.open_bandit)
    rows_by_name = defaultdict(list)
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as directory:
            for name, rows in evaluate_market(seed, Path(directory)).items():
                rows_by_name[name] += [{"seed": seed} | row for row in rows]
    results = {name: pl.DataFrame(rows) for name, rows in rows_by_name.items()}
    ranker_results, trade_off_results = results["rankers"].drop("searches"), results["trade-offs"].drop("searches")
    console.print(f"All results are simulated. {arguments.seeds} seeds.")
    print_summary(
        "Next-day AUC, and predicted orders. The oracle: see simulated/oracle.py", results["accuracy"], [], ".3f"
    )
    print_summary("True value of MOHR's pages", ranker_results.filter(ranker="MOHR"), ["ranker"])
    print_summary(
        "True value of each baseline, against MOHR",
        compute_relative_changes(ranker_results, "ranker", "MOHR"),
        ["ranker"],
        "+.2%",
    )
    trade_off_results = compute_relative_changes(trade_off_results, "budget for", "none").rename(
        {"predicted": "predicted conversion"}
    )
    print_summary(
        "True effect of a 1% conversion budget, against conversion only", trade_off_results, ["budget for"], "+.2%"
    )
    print_summary("The first entry's value per session", results["replay"], ["reward", "basket weight"], ".3f")
    print_summary("Backfire, on lists of single items", results["backfire"], BACKFIRE_KEYS, ".3f")
    print_summary("The weight of basket value on small lists", results["solver"], [])
    plot_backfire(results["backfire"], arguments.plots / "backfire.png")
    console.print(measure_simulator_throughput())


if __name__ == "__main__":
    main()
