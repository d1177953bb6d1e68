"""Fitting of the objectives' weights and the scroll factors."""

from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import polars as pl

from ...events.log import EventLog
from ...ranking.scoring.scalarization import RankingWeights
from ...ranking.settings import RankingSettings
from . import scroll_model
from .solver import TuningLists, choose_weights, compute_frontiers

SCROLLING_DAYS = 14


@dataclass(frozen=True)
class FittedWeights:
    """The `weights`, the `settings` that they were solved for, and each objective's `frontiers` against conversion."""

    weights: RankingWeights
    settings: RankingSettings
    frontiers: pl.DataFrame

    def save(self, directory: Path) -> None:
        """Write weights.json, ranking.json and frontiers.parquet to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "weights.json").write_text(self.weights.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (directory / "ranking.json").write_text(self.settings.model_dump_json(indent=2) + "\n", encoding="utf-8")
        self.frontiers.write_parquet(directory / "frontiers.parquet")


def fit_weights(log: EventLog, tuning: pl.DataFrame, day: date, settings: RankingSettings) -> FittedWeights:
    """Solve for the weights that `settings` asks for, on the predictions for candidate lists in `tuning`.

    The scroll factors are estimated from the last SCROLLING_DAYS days of `log` before `day`.
    """
    factors = None
    if set(scroll_model.COLUMNS) <= set(log.get_columns()):
        days = (day - timedelta(days_ago) for days_ago in range(1, SCROLLING_DAYS + 1))
        factors = scroll_model.estimate_scroll_factors(log.read(d, d, scroll_model.COLUMNS) for d in days)
    lists = TuningLists(tuning, settings.conversion_floor)
    weights = choose_weights(lists, settings, factors)
    return FittedWeights(weights, settings, compute_frontiers(lists, weights.lambdas))
