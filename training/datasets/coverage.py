"""Whether a log's impressions account for its orders.

A model of conversion on impressions learns only from what was shown, and importance weights assume that only a shown
item can be ordered. Where users mostly find items in other ways, as when only Morrow's own lists are logged, both
would discard or distort most of the orders.
"""

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ..settings import ObjectiveSettings
from .window import TrainingWindow

MIN_OUTCOME_ROWS = 10


def compute_daily_counts(log: EventLog, window: TrainingWindow) -> pl.DataFrame:
    """Return known users' order `lines`, `buyers`, and impressions without (`misses`) and with (`hits`) an order.

    There is a row for each day of `window` on which `log` has an event of a known user.
    """
    shown, ordered = pl.col(Column.SHOWN), pl.col(Column.ORDERED)
    sums = {
        "lines": ordered.sum(),
        "buyers": pl.col(Column.USER_ID).filter(ordered).n_unique(),
        "misses": (shown & ~ordered).sum(),
        "hits": (shown & ordered).sum(),
    }
    return pl.concat(
        log.scan_interactions(day, day).drop_nulls(Column.USER_ID).group_by(Column.DAY).agg(**sums).collect()
        for day in pl.date_range(*window, eager=True)
    )


def count_covered_orders(counts: pl.DataFrame) -> int:
    """Return the order lines in the daily `counts` that an impression led to, on days that also log other ones."""
    return int(counts.filter(pl.col("misses") > 0)["hits"].sum())


def has_usable_impressions(counts: pl.DataFrame, settings: ObjectiveSettings) -> bool:
    """Return whether impressions led to at least `settings.min_impression_coverage` of the orders in `counts`."""
    min_count = settings.min_impression_coverage * int(counts["lines"].sum())
    return count_covered_orders(counts) >= max(min_count, MIN_OUTCOME_ROWS)
