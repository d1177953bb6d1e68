"""`morrow simulate`."""

import shlex
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from ..console import show_progress
from .options import console, make_date_option


def handle_simulate_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    day_count: Annotated[int, typer.Option("--days", help="Days of events.")] = 45,
    user_count: Annotated[int, typer.Option("--users", help="Consumers on the first day.")] = 2000,
    item_count: Annotated[int, typer.Option("--items", help="Restaurants on the first day.")] = 200,
    seed: Annotated[int, typer.Option("--seed", help="The same seed writes the same log.")] = 0,
    start_date: Annotated[
        date | None, make_date_option("--start", help="The first day; by default 2024-01-01.")
    ] = None,
    random_share: Annotated[
        float, typer.Option("--random-share", help="Share of sessions that are ranked at random.")
    ] = 0.03,
) -> None:
    """Write a simulated food-delivery log.

    It has impressions, positions and money, and its true probabilities are known.

    Example: morrow simulate market --days 60 --users 5000
    """
    from pydantic import ValidationError

    from ...evaluation.simulator.logs import write_simulation
    from ...evaluation.simulator.settings import MarketSettings
    from ...workspace.errors import UsageError

    options = {"users": user_count, "items": item_count, "seed": seed, "random_share": random_share}
    try:
        settings = MarketSettings.model_validate(options | ({"start": start_date} if start_date else {}))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UsageError(f"--{str(first_error['loc'][0]).replace('_', '-')}: {first_error['msg']}.") from None
    with show_progress("Simulating..."):
        counts = write_simulation(directory, day_count, settings)
    init_command = ["morrow", "init", "shop", "--events", directory / "events", "--items", directory / "items.parquet"]
    console.print(
        f"Simulated {day_count} days: {counts.impression_count:,} impressions and {counts.order_count:,} orders."
    )
    console.print(f"Next: {shlex.join(map(str, init_command))}")
