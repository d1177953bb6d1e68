"""The feature groups that read learned inputs, and the list of all built-in groups."""

from collections.abc import Iterator
from typing import Any

from ..features.assembly import BASE_FEATURE_GROUPS
from ..features.groups.base import Candidates, FeatureFunction, FeatureGroup
from ..features.groups.context import ContextFeatures
from ..features.groups.repeat_purchase import GROUP_REPEAT_PURCHASE_FEATURES, compute_repeat_purchase_features
from ..features.learned.artifacts import build_user_source_matrix
from ..features.matrix import FeatureMatrix, build_feature_matrix
from ..workspace.components import State
from .day import RankingDay, UserState
from .scoring.models import POLICY_FEATURE


class ItemEmbeddingFeatures(FeatureGroup[RankingDay, UserState]):
    """The dot product and cosine of the user's and the item's embeddings, and the item-neighbour score."""

    name = "item_embeddings"

    def bind(self, day: RankingDay, state: State) -> FeatureFunction[UserState]:
        """Return the feature function for `day`. `state` is unused."""

        def compute_features(users: UserState, candidates: Candidates) -> Iterator[FeatureMatrix]:
            yield day.embeddings.compute_item_features(
                users.history_items, users.neighbour_scores, candidates.user, candidates.item
            )

        return compute_features


class PolicyFeatures(FeatureGroup[RankingDay, UserState]):
    """The policy's log-probability of the item, and the user's history with the item's topic."""

    name = "policy"

    def bind(self, day: RankingDay, state: State) -> FeatureFunction[UserState]:
        """Return the feature function for `day`. `state` is unused."""

        def compute_features(users: UserState, candidates: Candidates) -> Iterator[FeatureMatrix]:
            user, item = candidates.user, candidates.item
            topics = compute_repeat_purchase_features(
                "user_topic",
                users.orders,
                day.snapshot.day,
                day.policy.groups,
                user,
                item,
                GROUP_REPEAT_PURCHASE_FEATURES,
            )
            yield topics
            # The policy had an extra reward for surprising items, which a calibrated model must be able to discount.
            is_surprising = ~(topics.get_column("user_topic_days_since") <= day.policy.policy.metadata.surprise_days)
            log_pi = users.policy_scores.compute_log_pi(user, item)
            yield build_feature_matrix({POLICY_FEATURE: log_pi, "user_topic_surprise": is_surprising}, len(user))

        return compute_features


class SourceEmbeddingFeatures(FeatureGroup[RankingDay, UserState]):
    """The dot product and cosine of the user's and the source's embeddings, on a log that has sources."""

    name = "source_embeddings"

    def bind(self, day: RankingDay, state: State) -> FeatureFunction[UserState]:
        """Return the feature function for `day`. `state` is unused."""

        def compute_features(users: UserState, candidates: Candidates) -> Iterator[FeatureMatrix]:
            if day.capabilities.source:
                matrix = build_user_source_matrix(users.histories.daily_aggregates, day.snapshot.day, len(users))
                yield day.embeddings.compute_source_features(matrix, candidates.user, candidates.source)

        return compute_features


UNLEARNED_FEATURE_GROUPS = (*BASE_FEATURE_GROUPS, ContextFeatures())
BUILTIN_FEATURE_GROUPS: tuple[FeatureGroup[Any, Any], ...] = (
    *UNLEARNED_FEATURE_GROUPS,
    ItemEmbeddingFeatures(),
    PolicyFeatures(),
    SourceEmbeddingFeatures(),
)
