"""The `FeatureGroup` protocol and its inputs: one day's global data, a batch of users, and their candidates."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...workspace.components import State, Trainable
from ..aggregates import NO_SOURCE
from ..capabilities import LogCapabilities
from ..catalog import ItemCatalog
from ..context_encoder import ContextEncoder
from ..matrix import FeatureMatrix
from ..orders import Orders
from ..position_bias import sum_over_positions
from ..store import GlobalSnapshot, Store, UserHistories
from ..trends import ItemTrends, compute_item_trends

type Indices = NDArray[np.int32]


class Candidates(NamedTuple):
    """(user, item) pairs, sorted by user. Each array has one element per candidate.

    Attributes:
        user: Indices into the batch's users.
        item: Indices into the day's `snapshot.items`.
        source: Indices into the day's `snapshot.sources`.
        context: `user_id` and the context columns that the query supplied and the version was trained with.
        context_index: Each candidate's row in `context`.
    """

    user: Indices
    item: Indices
    source: Indices
    context: pl.DataFrame
    context_index: NDArray[np.integer]

    def take(self, index: NDArray) -> Candidates:
        """Return the candidates that `index`, an ascending index array or a mask, selects."""
        return Candidates(
            self.user[index], self.item[index], self.source[index], self.context, self.context_index[index]
        )


@dataclass(frozen=True, kw_only=True)
class DayContext:
    """All that is known at the start of one day and is not about one user. Nothing here needs fitting to that day.

    Attributes:
        snapshot: The global aggregates, summed over positions, and the vocabularies of items and sources.
        capabilities: Which signals the log has.
        position_weights: The weights of position-normalised counts, or None if there are none.
        context_encoder: The encoders of request, item and user columns.
        catalog: The items table, with a row per item index.
        trends: Each item's decayed sums and age.
        scope: The item and source indices of all candidates to come, or None if they are not known in advance.
    """

    snapshot: GlobalSnapshot
    capabilities: LogCapabilities
    position_weights: NDArray[np.float32] | None
    context_encoder: ContextEncoder
    catalog: ItemCatalog
    trends: ItemTrends
    default_source: int
    scope: tuple[Indices, Indices] | None = None

    def create_user_batch(self, store: Store, user_ids: pl.Series) -> UserBatch:
        """Return the batch of `user_ids`, whose histories are read from `store` on first use."""
        return UserBatch(store, user_ids)

    def build_candidates(
        self, user: Indices, item: Indices, context: pl.DataFrame, context_index: NDArray[np.integer]
    ) -> Candidates:
        """Return the pairs of `user` and `item`, each with its row `context_index` of `context`.

        Columns that the version does not read are dropped, so that no component can see a training row's label.
        """
        if not self.capabilities.source:
            source = np.zeros_like(item)
        elif Column.SOURCE in context.columns:
            names = context[Column.SOURCE].fill_null(self.context_encoder.default_source or NO_SOURCE)
            source = self.snapshot.sources.encode(names)[context_index]
        else:
            source = np.full_like(item, self.default_source)
        if hidden := set(context.columns) - self.context_encoder.request_columns - {Column.USER_ID}:
            context = pl.DataFrame([column for column in context if column.name not in hidden])
        return Candidates(user, item, source, context, context_index)


def build_day_context(
    snapshot: GlobalSnapshot,
    capabilities: LogCapabilities,
    context_encoder: ContextEncoder,
    position_weights: NDArray[np.float32] | None = None,
) -> DayContext:
    """Return the context of the day of `snapshot`.

    `capabilities` and `context_encoder` select the features, and `position_weights` adds position-normalised counts.
    """
    snapshot = replace(snapshot, daily_aggregates=sum_over_positions(snapshot.daily_aggregates, position_weights))
    return DayContext(
        snapshot=snapshot,
        capabilities=capabilities,
        position_weights=position_weights,
        context_encoder=context_encoder,
        catalog=ItemCatalog(snapshot),
        trends=compute_item_trends(snapshot),
        default_source=snapshot.sources.encode(pl.Series([context_encoder.default_source or NO_SOURCE]))[0],
    )


class UserBatch:
    """The users `user_ids` of `store`. Each property is computed once, whichever components read it."""

    def __init__(self, store: Store, user_ids: pl.Series) -> None:
        self._store, self.user_ids = store, user_ids

    def __len__(self) -> int:
        return len(self.user_ids)

    @cached_property
    def histories(self) -> UserHistories:
        """The users' daily aggregates before the day, and their rows of the custom user tables."""
        return self._store.read_histories(self.user_ids.to_list())

    @cached_property
    def orders(self) -> Orders:
        """One element per user, day and item ordered."""
        return self.histories.daily_aggregates.extract_orders(len(self))


type FeatureFunction[Users: UserBatch] = Callable[[Users, Candidates], Iterable[FeatureMatrix]]


class FeatureGroup[Day: DayContext, Users: UserBatch](Trainable, Protocol):
    """Feature columns that are computed together. Training, evaluation and serving call the same instance."""

    kind: ClassVar[str] = "feature_group"

    @abstractmethod
    def bind(self, day: Day, state: State) -> FeatureFunction[Users]:
        """Do the work that is the same for every query on `day`, and return the function that serves a batch.

        `state` is the result of `fit`. The function takes the users and their candidates, and yields matrices with one
        row per candidate. It gives the same column names on every call, and a row's values do not depend on other rows.
        """
