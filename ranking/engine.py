"""From a `Query` to candidates and their features. Training, evaluation and serving all call `QueryEngine.run`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from ..features.groups.base import Candidates, DayContext, FeatureFunction, FeatureGroup
from ..features.matrix import FeatureMatrix, concat_columns
from ..features.store import Store
from ..workspace.components import ComponentStates
from .day import RankingDay, UserState
from .query import USER_BATCH_SIZE, Query, iter_batches, iter_user_batches
from .retrieval.base import Retriever
from .retrieval.candidates import retrieve_candidates
from .retrieval.eligibility import compute_eligibility_masks, count_max_excluded


@dataclass(frozen=True)
class CandidateBatch:
    """The candidates of up to USER_BATCH_SIZE users.

    Attributes:
        users: The users' state.
        request_index: The rows of the query that the batch covers.
        candidates: The pairs to score.
        given_ids: The candidates' item ids if the caller supplied them, since an unknown item has no index of its own.
        labels: A row per candidate that training attaches. No component sees it.
    """

    users: UserState
    request_index: NDArray[np.integer]
    candidates: Candidates
    given_ids: pl.Series | None = None
    labels: pl.DataFrame | None = None


class QueryEngine[Day: DayContext]:
    """Builds candidates with `retrievers` and features with `feature_groups` on `day`.

    `states` has what the components learned. With `precompute`, the features of all items are computed once, which
    suits many queries. Otherwise each query computes those of its own candidates. A `day` that is no `RankingDay` can
    serve only queries that give `item_id`.
    """

    def __init__(
        self,
        day: Day,
        feature_groups: Iterable[FeatureGroup[Any, Any]],
        retrievers: Iterable[Retriever] = (),
        states: ComponentStates = ComponentStates(),  # noqa: B008
        *,
        precompute: bool = False,
    ) -> None:
        self.day, self._feature_groups, self._states = day, list(feature_groups), states
        self._retrievers = [(r, r.bind(self._ranking_day, states.get_state(r))) for r in retrievers]
        self._feature_functions = self._bind_feature_groups(day) if precompute else None

    def run(
        self, query: Query, store: Store, sample: Callable[[CandidateBatch], CandidateBatch] | None = None
    ) -> Iterator[tuple[CandidateBatch, FeatureMatrix]]:
        """Yield the candidates of `query` in one or more batches, each with its feature matrix.

        `store` gives the users' histories. `sample` replaces each batch before its features are built.
        """
        batches = self.iter_candidates(query, store)
        batches = map(sample, batches) if sample else batches
        functions = self._feature_functions
        if functions is None:
            pending = deque(batches)
            item = np.concatenate([batch.candidates.item for batch in pending])
            source = np.concatenate([batch.candidates.source for batch in pending])
            functions = self._bind_feature_groups(replace(self.day, scope=(item, source)))
            batches = (pending.popleft() for _ in range(len(pending)))  # Frees each batch's histories after its use.
        for batch in batches:
            yield batch, _apply_feature_functions(functions, batch.users, batch.candidates)

    def build_features(self, users: UserState, candidates: Candidates) -> FeatureMatrix:
        """Return the features of further `candidates` of the `users` of a batch that `run` yielded."""
        functions = self._feature_functions or self._bind_feature_groups(self.day)
        return _apply_feature_functions(functions, users, candidates)

    def iter_candidates(self, query: Query, store: Store) -> Iterator[CandidateBatch]:
        """Yield the batches that `run` builds features for, given `query` and `store`."""
        day = self._ranking_day
        if query.item_id is not None:
            item = day.snapshot.items.encode(query.item_id)
            for user_ids, rows, user in iter_user_batches(query.user_id):
                candidates = day.build_candidates(user, item[rows], query.context[rows], np.arange(len(rows)))
                yield CandidateBatch(day.create_user_batch(store, user_ids), rows, candidates)
            return
        for index, context in enumerate(iter_batches(query.context)):
            users = day.create_user_batch(store, context[Column.USER_ID])
            candidates, given_ids = self.select_candidates(replace(query, context=context), users)
            yield CandidateBatch(users, index * USER_BATCH_SIZE + np.arange(len(context)), candidates, given_ids)

    def select_candidates(self, query: Query, users: UserState) -> tuple[Candidates, pl.Series | None]:
        """Return the eligible candidates of `query`, whose requests are those of `users`, and any given ids."""
        day, exclusions, given_ids = self._ranking_day, query.exclusions, None
        masks = compute_eligibility_masks(day, query.context, exclusions)
        if query.candidates is not None:
            ids = query.candidates.unique().sort()
            ids = ids if exclusions.items is None else ids.filter(~ids.is_in(exclusions.items.implode()))
            item = day.snapshot.items.encode(ids)
            request, offset = np.nonzero(np.broadcast_to(masks[:, item], (len(users), len(item))))
            user, item, given_ids = request.astype(np.int32), item[offset], ids[offset]
        elif query.policy_only:
            depth = query.min_count + count_max_excluded(day, masks)
            user, item = users.policy_scores.get_top_items(depth, exclusions.ordered)
            is_eligible = masks[np.minimum(user, len(masks) - 1), item]
            user, item = user[is_eligible], item[is_eligible]
        else:
            user, item = retrieve_candidates(day, self._retrievers, users, masks, query.min_count)
        candidates = day.build_candidates(user, item, query.context, user)
        if exclusions.ordered:
            kept = np.flatnonzero(~users.is_ordered_before(candidates))
            return candidates.take(kept), None if given_ids is None else given_ids[kept]
        return candidates, given_ids

    def get_item_ids(self, batch: CandidateBatch, index: NDArray[np.integer] | slice = slice(None)) -> pl.Series:
        """Return the item ids of the candidates of `batch` at `index`."""
        if batch.given_ids is not None:
            return batch.given_ids[index]
        return self.day.snapshot.items.decode(batch.candidates.item[index])

    @property
    def _ranking_day(self) -> RankingDay:
        return self.day  # type: ignore[return-value]

    def _bind_feature_groups(self, day: Day) -> list[FeatureFunction[Any]]:
        return [group.bind(day, self._states.get_state(group)) for group in self._feature_groups]


def _apply_feature_functions(
    functions: Sequence[FeatureFunction[Any]], users: UserState, candidates: Candidates
) -> FeatureMatrix:
    return concat_columns(matrix for function in functions for matrix in function(users, candidates))
