"""The `Retriever` protocol."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...workspace.components import State, Trainable
from ..day import RankingDay, UserState


class Proposals(NamedTuple):
    """Item indices for each user of a batch: user u has `item[start[u]:stop[u]]`. Ranges may overlap.

    The items of highest `score` are taken first, or with no `score` those that come first. `exclude_history` skips the
    items that the user has ordered.
    """

    start: NDArray[np.integer]
    stop: NDArray[np.integer]
    item: NDArray[np.integer]
    score: NDArray[np.floating] | None = None
    exclude_history: bool = False

    @classmethod
    def from_list(cls, item: NDArray[np.integer], user_count: int) -> Proposals:
        """Propose the indices `item`, best first, to each of `user_count` users."""
        return cls(np.zeros(user_count, np.int64), np.full(user_count, len(item)), item)

    @classmethod
    def from_pairs(
        cls,
        user: NDArray[np.integer],
        item: NDArray[np.integer],
        user_count: int,
        score: NDArray[np.floating] | None = None,
    ) -> Proposals:
        """Propose each `item` to its `user`, an index below `user_count`, with an optional `score`."""
        order = np.argsort(user, kind="stable")
        offsets = np.searchsorted(user[order], np.arange(user_count + 1))
        return cls(offsets[:-1], offsets[1:], item[order], None if score is None else score[order])


type RetrievalFunction = Callable[[UserState, NDArray[np.bool_]], Proposals]


class Retriever(Trainable, Protocol):
    """A source of candidates. Each adds up to `max_candidates` eligible items per user that no earlier one added."""

    kind: ClassVar[str] = "retriever"
    max_candidates: int = 50

    @abstractmethod
    def bind(self, day: RankingDay, state: State) -> RetrievalFunction:
        """Do the work that is the same for every query on `day`, and return the function that serves a batch.

        `state` is the result of `fit`. The function takes the users and a mask of eligible items, `[user, item]` or one
        row for all users. It may ignore the mask, since ineligible, unknown and repeated items are skipped afterwards.
        """
