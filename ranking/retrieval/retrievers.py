"""The built-in retrievers: the user's own items, the policy's, similar ones, new ones and popular ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...workspace.components import State
from ..day import RankingDay, UserState
from ..settings import CandidateSettings
from .base import Proposals, RetrievalFunction, Retriever
from .eligibility import count_max_excluded

_MAX_POLICY_DEPTH = 5000


@dataclass
class HistoryRetriever(Retriever):
    """The items that the user has ordered, by decayed count. No other built-in retriever proposes them."""

    max_candidates: int
    name = "own"

    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Return the retrieval function, which needs neither `day` nor `state`."""

        def propose_items(users: UserState, masks: NDArray[np.bool_]) -> Proposals:
            history = users.history_items
            return Proposals(history.offsets[:-1], history.offsets[1:], history.column, history.weight)

        return propose_items


@dataclass
class PolicyRetriever(Retriever):
    """The policy's likeliest items, for a user who has ordered."""

    max_candidates: int
    name = "policy"

    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Return the retrieval function for `day`. `state` is unused."""

        def propose_items(users: UserState, masks: NDArray[np.bool_]) -> Proposals:
            depth = min(self.max_candidates + count_max_excluded(day, masks), _MAX_POLICY_DEPTH)
            user, item = users.policy_scores.get_top_items(depth, True)
            return _limit_to_buyers(Proposals.from_pairs(user, item, len(users)), users)

        return propose_items


@dataclass
class NeighbourRetriever(Retriever):
    """The items that buyers of the user's items also order."""

    max_candidates: int
    name = "similar"

    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Return the retrieval function, which needs neither `day` nor `state`."""

        def propose_items(users: UserState, masks: NDArray[np.bool_]) -> Proposals:
            offsets, item, score = users.neighbour_scores
            return Proposals(offsets[:-1], offsets[1:], item, score, exclude_history=True)

        return propose_items


@dataclass
class NewItemRetriever(Retriever):
    """The items that appeared recently, for a user who has ordered."""

    max_candidates: int
    name = "new"

    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Return the retrieval function for `day`. `state` is unused."""
        return lambda users, masks: _limit_to_buyers(Proposals.from_list(day.new_items, len(users)), users)


@dataclass
class PopularItemRetriever(Retriever):
    """The recently popular items, which are all that a user without orders gets."""

    max_candidates: int
    name = "popular"

    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Return the retrieval function for `day`. `state` is unused."""
        return lambda users, masks: Proposals.from_list(day.popular_items, len(users))._replace(exclude_history=True)


def _limit_to_buyers(proposals: Proposals, users: UserState) -> Proposals:
    return proposals._replace(stop=np.where(users.has_orders, proposals.stop, proposals.start), exclude_history=True)


def create_builtin_retrievers(settings: CandidateSettings) -> tuple[Retriever, ...]:
    """Return the built-in retrievers in the order in which they add candidates, with the counts of `settings`."""
    return (
        HistoryRetriever(settings.own),
        PolicyRetriever(settings.policy),
        NeighbourRetriever(settings.similar),
        NewItemRetriever(settings.new),
        PopularItemRetriever(settings.popular),
    )
