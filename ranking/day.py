"""One day's data joined with what a version has learned: the input of retrievers, feature groups and carousels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..features.decay import POPULARITY_HALF_LIFE
from ..features.groups.base import Candidates, DayContext, Indices, UserBatch
from ..features.learned.artifacts import EmbeddingFeatures, FeatureArtifacts
from ..features.learned.embeddings import UserItemMatrix, build_user_item_matrix
from ..features.store import Store
from ..features.windows import WINDOWS
from .policy.model import DayPolicy, Policy, PolicyScores

NEW_ITEM_DAYS = 14


@dataclass(frozen=True, kw_only=True)
class RankingDay(DayContext):
    """A `DayContext` with learned inputs. Arrays over items have a last element for an unknown item.

    Attributes:
        is_retrievable: Whether each item is available and has appeared by this day.
        popular_items: All item indices, the most popular first.
        new_items: The indices of items that appeared within NEW_ITEM_DAYS days, the most popular first.
        embeddings: Item and source embeddings, and item neighbours.
        policy: The REINFORCE policy over the retrievable items.
    """

    is_retrievable: NDArray[np.bool_]
    popular_items: Indices
    new_items: Indices
    embeddings: EmbeddingFeatures
    policy: DayPolicy

    def create_user_batch(self, store: Store, user_ids: pl.Series) -> UserState:
        """Return the state of `user_ids`, whose histories are read from `store` on first use."""
        return UserState(self, store, user_ids)


def build_ranking_day(day: DayContext, artifacts: FeatureArtifacts, policy: Policy) -> RankingDay:
    """Return `day` with the embeddings of `artifacts` and with `policy`, both aligned with its item indices."""
    snapshot, aggregates, trends = day.snapshot, day.snapshot.daily_aggregates, day.trends
    recent = aggregates.take(slice(np.searchsorted(aggregates.day, snapshot.day - max(WINDOWS)), None))
    oldest_event_age = np.zeros(len(snapshot.items) + 1, np.int32)
    np.maximum.at(oldest_event_age, recent.item, snapshot.day - recent.day)
    age = np.fmax(np.fmax(trends.age, day.catalog.listed_days), np.where(oldest_event_age, oldest_event_age, np.nan))
    # An item has no age if it is only listed without a date, or first appears after a training row's day.
    is_retrievable = day.catalog.available & ~np.isnan(age)
    recent_buyers, buyers = (
        trends.compute_popularity(half_life, day.capabilities.anonymous) for half_life in (4, POPULARITY_HALF_LIFE)
    )
    popular_items = np.argsort(-(recent_buyers + 0.2 * buyers), kind="stable").astype(np.int32)
    return RankingDay(
        **vars(day),
        is_retrievable=is_retrievable,
        popular_items=popular_items,
        new_items=popular_items[age[popular_items] <= NEW_ITEM_DAYS],
        embeddings=EmbeddingFeatures(artifacts, snapshot),
        policy=policy.bind_items(snapshot.items.ids, buyers[:-1], is_retrievable[:-1]),
    )


class UserState(UserBatch):
    """The users `user_ids` of `store`, with their scores under the learned inputs of `day`."""

    def __init__(self, day: RankingDay, store: Store, user_ids: pl.Series) -> None:
        super().__init__(store, user_ids)
        self._day = day

    @cached_property
    def history_items(self) -> UserItemMatrix:
        """Each user's distinct ordered items, weighted by decayed count, as a CSR matrix."""
        orders = self.orders
        return build_user_item_matrix(orders.user, orders.item, self._day.snapshot.day - orders.day, len(self))

    @cached_property
    def has_orders(self) -> NDArray[np.bool_]:
        return np.diff(self.orders.offsets) > 0

    @cached_property
    def neighbour_scores(self) -> tuple[NDArray, NDArray, NDArray]:
        """The similarity of other items to each user's history, as CSR offsets, items and scores."""
        return self._day.embeddings.score_neighbours(self.history_items)

    @cached_property
    def policy_scores(self) -> PolicyScores:
        return self._day.policy.score_users(self.orders, self._day.snapshot.day)

    def is_ordered_before(self, candidates: Candidates) -> NDArray[np.bool_]:
        """Return whether the user of each of `candidates` has ordered its item."""
        history = self.history_items
        history_keys = np.append((history.user.astype(np.int64) << 32) + history.column, np.iinfo(np.int64).max)
        keys = (candidates.user.astype(np.int64) << 32) + candidates.item
        return history_keys[np.searchsorted(history_keys, keys)] == keys
