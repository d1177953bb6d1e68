"""Complete simulated logs under the logging policy, in memory or on disk."""

import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ...events.columns import Column
from ...workspace.errors import UsageError
from ...workspace.filesystem import is_directory, path_exists
from .behaviour import SimulatedDay, answer
from .logging_policy import generate_logging_pages
from .market import Market
from .settings import MAX_DAYS, MarketSettings


class Simulation(NamedTuple):
    """A simulated log, its items table, the true values for each event, and the market after the last day."""

    events: pl.DataFrame
    items: pl.DataFrame
    truth: pl.DataFrame
    market: Market


class SimulationSummary(NamedTuple):
    """The numbers of impressions and orders that `write_simulation` wrote."""

    impression_count: int
    order_count: int


def simulate_days(market: Market, day_count: int) -> Iterator[SimulatedDay]:
    """Return a lazy iterator over the next `day_count` days of `market` under the logging policy."""
    if not 1 <= day_count <= MAX_DAYS - market.day_index:
        raise UsageError(f"A simulated market lasts from 1 to {MAX_DAYS} days, not {market.day_index + day_count}.")
    return (_simulate_day(market) for _ in range(day_count))


def _simulate_day(market: Market) -> SimulatedDay:
    visits = market.visits()
    return answer(market, visits, generate_logging_pages(market, visits))


def simulate(days: int = 30, **settings: object) -> Simulation:
    """Return a log of `days` days, in memory. The market is left at the start of the next day.

    `settings` are the fields of `MarketSettings`.
    """
    market = Market(MarketSettings.model_validate(settings))
    events, truth = zip(*simulate_days(market, days), strict=True)
    return Simulation(pl.concat(events), market.build_catalog(), pl.concat(truth), market)


def write_simulation(output_directory: Path, day_count: int, settings: MarketSettings) -> SimulationSummary:
    """Simulate `day_count` days of a market with `settings`, and write them to the new or empty `output_directory`.

    The files are `events/DAY.parquet`, `items.parquet`, `users.parquet` and, separately, `truth/DAY.parquet`.
    """
    if path_exists(output_directory) and (not is_directory(output_directory) or any(output_directory.iterdir())):
        raise UsageError(f"{output_directory} is not an empty directory. Nothing was changed. Specify a new one.")
    market, impression_count, order_count = Market(settings), 0, 0
    days = simulate_days(market, day_count)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory)
        for day_index, day in enumerate(days):
            file_name = f"{settings.start + timedelta(day_index)}.parquet"
            for table_name, table in day._asdict().items():
                table.write_parquet(
                    temporary_path / table_name / file_name, compression="lz4", statistics=False, mkdir=True
                )
            impression_count += len(day.events)
            order_count += int(day.events[Column.ORDERED].sum())
        market.build_catalog().write_parquet(temporary_path / "items.parquet")
        market.users.table.filter(market.users.join_day < market.day_index).write_parquet(
            temporary_path / "users.parquet"
        )
        for path in list(temporary_path.iterdir()):
            path.rename(output_directory / path.name)
    return SimulationSummary(impression_count, order_count)
