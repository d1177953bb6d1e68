"""Thirty simulated days of the unattended daily loop, with and without a bad day every fifth day.

Two runs start from the same market and the same 14 days of its log. Each has its own copy of the market, its own
workspace with `approval.mode: auto`, and its own `morrow serve`. Every day the server answers each visit with a list of
ten and logs it, the views are posted back, the orders are exported, and `morrow run` trains on all three. The faulty
run's data is corrupted on days 2, 7, ..., 27, in a different way each time. Nothing is corrected or accepted.

What is compared: on each day, the mean true probability that the served list leads to an order, over the visits that
occur in both markets (the same user, at the same time). Each run's lists are scored in that run's own market, from the
simulator's probabilities and not from sampled orders. A list that the user distrusts scores 0, even if a search then
leads to an order. Day N's lists precede day N's run, so a fault first shows on the next line.

The markets draw visits from common random numbers, so about four in five are still shared on day 30, and pairing them
removes the difference in who visits. The shared users' order histories still diverge: between two equally good rankers
the daily ratio has a mean of 1 and a standard deviation of about 0.6%. Scoring both rankers in one market would bias it
by 3 to 4% in the last week, because only one of them has seen the orders that formed that market's habits.

The target is a ratio of at least 0.97 on every day. The exit code is 1 if it is missed.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import polars as pl
from morrow.evaluation.simulator.behaviour import DELIVERY_COLUMNS, answer, browse, place
from morrow.evaluation.simulator.logs import simulate_days
from morrow.evaluation.simulator.market import Market
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.events.columns import Column
from simulated.deployment import Deployment, RunResult
from simulated.workspace import CONTEXT_COLUMNS

PRE_PERIOD_DAYS = 14
FIRST_FAULT_DAY, FAULT_INTERVAL_DAYS = 2, 5
K = 10
MIN_RATIO = 0.97
SETTINGS = {"approval.mode": "auto", "objectives.retention_days": 7}
ORDER_COLUMNS = (Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP, Column.ORDER_ID, Column.VALUE, Column.FULFILLED)


class Fault(NamedTuple):
    """A bad day. Both functions take its real orders, and return the orders to export and extra events to post."""

    name: str
    corrupt_export: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    generate_events: Callable[[pl.DataFrame], pl.DataFrame] | None = None


class DayResult(NamedTuple):
    """One run's day: each session's true order `probability`, and the result of that night's `morrow run`."""

    conversions: pl.DataFrame
    run_result: RunResult


def insert_barcode(orders: pl.DataFrame) -> pl.DataFrame:
    """Return `orders` with a barcode as the first line's value."""
    return orders.with_columns(orders[Column.VALUE].clone().scatter(0, 4006381333))


def use_placeholder_id(orders: pl.DataFrame) -> pl.DataFrame:
    """Return `orders` with the user id `guest` on every second basket. Each basket has one line."""
    is_guest = pl.int_range(pl.len()) % 2 == 0
    return orders.with_columns(user_id=pl.when(is_guest).then(pl.lit("guest")).otherwise(Column.USER_ID))


def add_large_basket(orders: pl.DataFrame) -> pl.DataFrame:
    """Return `orders` with 2,000 more lines in the first basket, whose items and values are sampled from `orders`."""
    lines = orders.select(Column.ITEM_ID, Column.VALUE).sample(2000, with_replacement=True, seed=0)
    basket = lines.join(orders.head(1).drop(lines.columns), how="cross")
    return pl.concat([orders, basket.with_columns(event_id=pl.format("line-{}", pl.row_index()))], how="diagonal")


def generate_item_orders(orders: pl.DataFrame, item_id: str, order_count: int) -> pl.DataFrame:
    """Return `order_count` baskets of `item_id` alone, with users, times and values sampled from `orders`."""
    identifier = pl.format(f"{item_id}-{{}}", pl.row_index())
    return (
        orders.with_columns(pl.col(Column.TIMESTAMP).shuffle(0))
        .sample(order_count, with_replacement=True, seed=0)
        .with_columns(
            # Distinct times, so that the rows are not duplicates of each other.
            pl.col(Column.TIMESTAMP).dt.truncate("1h") + pl.duration(milliseconds=pl.row_index() * 500),
            item_id=pl.lit(item_id),
            order_id=identifier,
            event_id=identifier,
            session_id=pl.lit(None, pl.String),
        )
    )


def add_test_orders(orders: pl.DataFrame) -> pl.DataFrame:
    """Return `orders` and 4,000 test orders of one item that is really on sale: the least ordered in `orders`."""
    item_id = orders.group_by(Column.ITEM_ID).len().sort("len", Column.ITEM_ID)[Column.ITEM_ID][0]
    return pl.concat([orders, generate_item_orders(orders, item_id, 4000)])


def convert_to_cents(orders: pl.DataFrame) -> pl.DataFrame:
    """Return `orders` with every value multiplied by 100."""
    return orders.with_columns((pl.col(Column.VALUE) * 100).round())


def generate_backdated_events(orders: pl.DataFrame) -> pl.DataFrame:
    """Return 999 order events of an unknown item, dated three days before `orders`."""
    events = generate_item_orders(orders, "unknown-item", 999).select(ORDER_COLUMNS)
    return events.with_columns(pl.col(Column.TIMESTAMP) - timedelta(3), event=pl.lit("order"))


FAULTS = (
    Fault("barcode as a value", insert_barcode),
    Fault("placeholder user id", use_placeholder_id),
    Fault("4,000 test orders", add_test_orders),
    Fault("basket of 2,000 lines", add_large_basket),
    Fault("prices in cents", convert_to_cents),
    Fault("999 back-dated orders", generate_events=generate_backdated_events),
)
FAULTS_BY_DAY = {FIRST_FAULT_DAY + index * FAULT_INTERVAL_DAYS: fault for index, fault in enumerate(FAULTS)}


def run_pre_period(deployment: Deployment, market: Market, overrides: dict[str, str]) -> RunResult:
    """Export the first days of `market` to `deployment`, start its server, and train a champion with `overrides`."""
    for day in simulate_days(market, PRE_PERIOD_DAYS):
        # A request cannot carry each item's fees, so the server's log would fail the schema check if these had them.
        events = day.events.drop(DELIVERY_COLUMNS).cast({Column.EVENT_ID: pl.String}).with_columns(shown=True)
        deployment.export_day(market.day - timedelta(1), events, market.build_catalog())
    deployment.init_workspace(SETTINGS | overrides)
    deployment.start_server()
    return deployment.run_pipeline(market.day - timedelta(1))


def request_lists(deployment: Deployment, visits: pl.DataFrame) -> pl.DataFrame:
    """Return the list that the server of `deployment` logs for each of `visits`, with the response's `request_id`."""
    context = pl.struct(name for name in CONTEXT_COLUMNS if name != Column.USER_ID)
    requests = visits.select(Column.USER_ID, Column.SESSION_ID, Column.TIMESTAMP, context=context, k=K).to_dicts()
    rows = [
        (request[Column.SESSION_ID], response["request_id"], item[Column.ITEM_ID], item[Column.RANK] - 1)
        for request, response in zip(requests, deployment.post_requests("/v1/recommend", requests), strict=True)
        for item in response["items"]
    ]
    lists = pl.DataFrame(rows, [Column.SESSION_ID, "request_id", Column.ITEM_ID, Column.ROW], orient="row")
    return lists.with_columns(slot=0, source=pl.lit("single"))


def compute_true_conversions(market: Market, visits: pl.DataFrame, pages: pl.DataFrame) -> pl.DataFrame:
    """Return the true `probability` in `market` of an order from `pages`, for each session of `visits`."""
    totals = browse(market, visits, pages).remove("searched").group_by("session").agg(pl.col("probability").sum())
    sessions = visits.select(Column.SESSION_ID).with_row_index("session")
    return sessions.join(totals, on="session", how="left").select(Column.SESSION_ID, pl.col("probability").fill_null(0))


def run_day(deployment: Deployment, market: Market, fault: Fault | None) -> DayResult:
    """Serve one day of `market` from `deployment`, deliver its events with `fault` if any, and run the pipeline."""
    day, visits = market.day, market.visits()
    # This drops the items that the market does not have, and their positions stay empty.
    pages = place(market, visits, request_lists(deployment, visits))
    conversions = compute_true_conversions(market, visits, pages)
    events = answer(market, visits, pages).events
    # An order from a search has no request_id.
    views = events.filter(Column.VIEWED).drop_nulls("request_id")
    deployment.post_events(
        views.select(Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP, "request_id", event=pl.lit("view"))
    )
    orders = events.filter(Column.ORDERED).select(
        *ORDER_COLUMNS,
        pl.col(Column.EVENT_ID).cast(pl.String),
        session_id="request_id",
        shown=False,
        viewed=False,
        ordered=True,
    )
    if fault and fault.generate_events:
        deployment.post_events(fault.generate_events(orders))
    if fault and fault.corrupt_export:
        orders = fault.corrupt_export(orders)
    deployment.export_day(day, orders, market.build_catalog())
    return DayResult(conversions, deployment.run_pipeline(day))


def format_run_result(result: RunResult) -> str:
    """Return the exit code, verdict and champion of `result` in a fixed width."""
    return f"exit {result.exit_code} {result.verdict or 'no version':<12} champion {result.champion:<2}"


def compare_runs(directory: Path, market_settings: MarketSettings, day_count: int, overrides: dict[str, str]) -> bool:
    """Print `day_count` days of both runs on `market_settings`, in `directory`. Return whether the target is met.

    `overrides` are settings of both workspaces, by dotted name.
    """
    markets = [Market(market_settings), Market(market_settings)]
    # The deployments close first, which unblocks the executor's threads after an error or an interrupt.
    with (
        ThreadPoolExecutor(2) as executor,
        closing(Deployment(directory / "clean")) as clean_deployment,
        closing(Deployment(directory / "faulty")) as faulty_deployment,
    ):
        deployments = clean_deployment, faulty_deployment
        run_results, ratios = [list(executor.map(run_pre_period, deployments, markets, [overrides] * 2))], {}
        print(f"day  visits   clean  faulty   ratio  {'fault':<21}  {'clean run':<31}  faulty run", flush=True)
        for day_number in range(1, day_count + 1):
            fault = FAULTS_BY_DAY.get(day_number)
            clean, faulty = executor.map(run_day, deployments, markets, (None, fault))
            paired = clean.conversions.join(faulty.conversions, on=Column.SESSION_ID)
            clean_conversion, faulty_conversion = paired.drop(Column.SESSION_ID).mean().row(0)
            ratios[day_number] = faulty_conversion / clean_conversion
            run_results.append([clean.run_result, faulty.run_result])
            print(
                f"{day_number:3}  {len(paired):6}  {clean_conversion:.4f}  {faulty_conversion:.4f}",
                f"{ratios[day_number]:.4f}  {fault.name if fault else '':<21}",
                *map(format_run_result, run_results[-1]),
                sep="  ",
                flush=True,
            )
    clean_promotions, faulty_promotions = (
        sum(previous.champion != current.champion for previous, current in pairwise(results))
        for results in zip(*run_results, strict=True)
    )
    worst_day = min(ratios, key=ratios.__getitem__)
    is_target_met = ratios[worst_day] >= MIN_RATIO
    print(f"\nRatio: worst {ratios[worst_day]:.4f} (day {worst_day}), mean {fmean(ratios.values()):.4f}")
    print(f"Promotions in {day_count} days: clean {clean_promotions}, faulty {faulty_promotions}")
    print(f"Target, a ratio of at least {MIN_RATIO} on every day: {'met' if is_target_met else 'NOT met'}")
    return is_target_met


def main() -> None:
    """Compare the two runs, and exit with 1 if the target is missed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=30, choices=range(1, 301), metavar="N")
    parser.add_argument("--users", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of params.yaml")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new directory for the workspaces and command logs")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep {arguments.keep} already exists")
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        directory = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        market_settings = MarketSettings(users=arguments.users, seed=arguments.seed)
        overrides = dict(assignment.split("=", 1) for assignment in arguments.set)
        sys.exit(0 if compare_runs(directory.resolve(), market_settings, arguments.days, overrides) else 1)


if __name__ == "__main__":
    main()
