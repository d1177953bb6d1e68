"""Features from the request's context, and from the attributes of the item and the user."""

from collections.abc import Iterator

import numpy as np

from ...workspace.components import State
from ..matrix import FeatureMatrix
from .base import Candidates, DayContext, FeatureFunction, FeatureGroup, UserBatch

ABSENT_FEATURE = "absent"  # An all-NaN column, read for an item group's features once the items table lacks its column.


class ContextFeatures(FeatureGroup[DayContext, UserBatch]):
    """The columns that the version's `ContextEncoder` was fitted on."""

    name = "context"

    def bind(self, day: DayContext, state: State) -> FeatureFunction[UserBatch]:
        """Encode the items of `day`, and return the feature function. `state` is unused."""
        encoder = day.context_encoder
        item_attributes = encoder.encode_items(day.catalog)

        def compute_features(users: UserBatch, candidates: Candidates) -> Iterator[FeatureMatrix]:
            user, item, _, context, context_index = candidates
            yield encoder.encode_requests(context, context_index, item, day.catalog, day.snapshot.day)
            yield item_attributes.take(item)
            yield encoder.encode_users(users.histories.values).take(user)
            yield FeatureMatrix([ABSENT_FEATURE], np.full((len(user), 1), np.nan, np.float32))

        return compute_features
