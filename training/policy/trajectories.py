"""The log as trajectories: one step per user and day, with that day's orders and impressions."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.orders import Orders
from ...features.vocabulary import Vocabulary
from .actions import MAX_SKIPPED_IMPRESSIONS, get_beta_source, sample_actions
from .popularity import PopularityHistory


@dataclass(frozen=True)
class Trajectories:
    """Actions, sorted by user, day and item. `item` holds indices into `items`, which is sorted.

    `shown` is the number of impressions that an action represents. `beta` is its logged propensity divided by its
    page's size, or NaN, and `beta_source` is the source of the behaviour policy's probabilities.
    """

    items: pl.Series
    user: NDArray[np.int32]
    day: NDArray[np.int32]
    item: NDArray[np.int32]
    ordered: NDArray[np.bool_]
    shown: NDArray[np.float32]
    beta: NDArray[np.float32]
    beta_source: str

    @classmethod
    def from_actions(cls, table: pl.DataFrame, extra_items: pl.Series | None = None) -> Trajectories:
        """Build trajectories from `table`, a result of `sample_actions`. `extra_items` are indexed even with no row."""
        users, items = (table[name].unique().sort() for name in (Column.USER_ID, Column.ITEM_ID))
        if extra_items is not None:
            items = pl.concat([items, extra_items]).unique().sort()
        user, item = Vocabulary(users).encode(table[Column.USER_ID]), Vocabulary(items).encode(table[Column.ITEM_ID])
        day, ordered = table[Column.DAY].cast(pl.Int32).to_numpy(), table[Column.ORDERED].to_numpy()

        # Keep one action per user, day and item. An ordered row sorts first and provides beta.
        age = day - day.min(initial=np.iinfo(np.int32).max)
        key = (user.astype(np.int64) * (age.max(initial=0) + 1) + age) * len(items) + item
        order = np.argsort(2 * key + ~ordered, kind="stable")
        first = np.flatnonzero(np.diff(key[order], prepend=-1))
        row, shown = order[first], np.add.reduceat(table[Column.SHOWN].to_numpy()[order], first)
        beta = table["beta"].to_numpy()[row]
        return cls(items, user[row], day[row], item[row], ordered[row], shown, beta, get_beta_source(table))

    @cached_property
    def orders(self) -> Orders:
        offsets = np.searchsorted(self.user[self.ordered], np.arange(self.user.max(initial=-1) + 2))
        return Orders(offsets, self.day[self.ordered], self.item[self.ordered])

    @cached_property
    def user_counts(self) -> NDArray[np.int64]:
        """The number of users who ordered or were shown each item."""
        pairs = np.sort(self.item.astype(np.int64) << 32 | self.user)
        return np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] >> 32, minlength=len(self.items))

    @cached_property
    def popularity(self) -> PopularityHistory:
        return PopularityHistory.from_orders(self.orders, len(self.items))

    @cached_property
    def steps(self) -> TrajectorySteps:
        first = np.flatnonzero((np.diff(self.user, prepend=-1) != 0) | (np.diff(self.day, prepend=-1) != 0))
        actions = np.append(first, len(self.user))
        return TrajectorySteps(
            self.user[first], self.day[first], actions, np.append(0, np.cumsum(self.ordered))[actions]
        )


@dataclass(frozen=True)
class TrajectorySteps:
    """One step per user and day.

    Step t has the actions `action_offsets[t]:action_offsets[t + 1]`, and the order lines
    `order_offsets[t]:order_offsets[t + 1]`.
    """

    user: NDArray[np.int32]
    day: NDArray[np.int32]
    action_offsets: NDArray[np.int64]
    order_offsets: NDArray[np.int64]


def build_trajectories(interactions: pl.DataFrame, until: date, seed: int) -> Trajectories:
    """Build trajectories from the days of `interactions` before `until`, sampling impressions with `seed`.

    `interactions` is an in-memory table with user_id, item_id, day and any other columns of the log.
    """
    rows = interactions.filter(pl.col(Column.DAY) < until)
    return Trajectories.from_actions(sample_actions(rows, MAX_SKIPPED_IMPRESSIONS, np.random.default_rng(seed)))
