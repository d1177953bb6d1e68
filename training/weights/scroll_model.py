"""The horizontal scroll model of a carousel (MOHR's H-module, reconstructed)."""

from collections.abc import Iterable

import polars as pl

from ...events.columns import Column
from ...ranking.scoring.scalarization import MAX_SLOTS

COLUMNS = (Column.SESSION_ID, Column.ROW, Column.SLOT, Column.SHOWN, Column.VIEWED, Column.ORDERED)
# A factor estimated from this many trials has a standard error of up to 0.09.
MIN_SCROLL_TRIALS = 30


def estimate_scroll_factors(days: Iterable[pl.DataFrame]) -> tuple[float, ...] | None:
    """Estimate s_l = views at slot l / (views - orders at slot l-1), over rows with at least l slots.

    `days` yields one table of COLUMNS per day. Return None if there are too few views in carousels. Slots with too few
    trials repeat the last estimated factor.
    """
    slots = pl.concat(map(_count_scroll_transitions, days)).group_by(Column.SLOT).sum()
    slots = slots.with_columns(pl.col(Column.SLOT) - pl.col(Column.SLOT).min()).filter(
        pl.col("trials") >= MIN_SCROLL_TRIALS
    )
    measured = {depth: min(views / trials, 1.0) for depth, views, trials in slots.iter_rows()}
    if 1 not in measured:
        return None
    factors = [1.0]
    for depth in range(1, MAX_SLOTS):
        factors.append(measured.get(depth, factors[-1]))
    return tuple(factors)


def _count_scroll_transitions(interactions: pl.DataFrame) -> pl.DataFrame:
    """Count each slot's `views`, and its `trials`: views of the previous slot that led to no order."""
    session, row, slot = pl.col(Column.SESSION_ID), pl.col(Column.ROW), pl.col(Column.SLOT)
    is_next_slot = (session == session.shift()) & (row == row.shift()) & (slot == slot.shift() + 1)
    return (
        interactions.filter(Column.SHOWN)
        .drop_nulls(COLUMNS)
        .sort(session, row, slot)
        .select(
            slot,
            views=is_next_slot & (pl.col(Column.VIEWED) | pl.col(Column.ORDERED)),
            trials=is_next_slot & (pl.col(Column.VIEWED) & ~pl.col(Column.ORDERED)).shift(),
        )
        .group_by(slot)
        .sum()
    )
