"""The `Objective` protocol and the built-in objectives: what the trees predict about an order."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import polars as pl

from ...events.columns import Column
from ...workspace.components import Component

type Link = Literal["logit", "log"]


class Objective(Component, Protocol):
    """An outcome of an order that gets its own trees, a weight in the score and a column in every list.

    Attributes:
        link: `logit` for a Boolean label, and `log` for a non-negative amount.
        requirement: What the log needs for the label. A run prints it while the objective is disabled.
        tree_fraction: The share of `objectives.trees` to fit. Side objectives have few rows and little signal.
    """

    kind: ClassVar[str] = "objective"
    link: Link
    requirement: str = "the columns of its label"
    tree_fraction: float = 0.25

    @abstractmethod
    def build_label(self) -> pl.Expr:
        """Return the label of an order line, or null where it is unknown.

        The expression reads the log's columns and `basket` (the value of the whole basket). The objective is disabled
        on a log that lacks one of them. Only the built-in `retention` may read `retained`.
        """

    def is_feature_used(self, feature: str) -> bool:
        """Return whether the trees may split on the feature named `feature`, on a log without impressions."""
        return True


@dataclass
class ColumnObjective(Objective):
    """An objective whose label is the column `column`, and whose features are those that `feature_filter` accepts."""

    name: str
    link: Link
    column: str
    requirement: str = Objective.requirement
    tree_fraction: float = 0.25
    feature_filter: Callable[[str], bool] | None = None

    def build_label(self) -> pl.Expr:
        """Return the label's column."""
        return pl.col(self.column)

    def is_feature_used(self, feature: str) -> bool:
        """Return whether `feature_filter` accepts the name `feature`."""
        return self.feature_filter is None or self.feature_filter(feature)


def is_user_feature(feature: str) -> bool:
    """Return whether the feature named `feature` is the same for all of a user's candidates."""
    pair_prefixes = ("user_item_", "user_category_", "user_provider_", "user_topic_")
    return feature == "weekday" or (feature.startswith("user_") and not feature.startswith(pair_prefixes))


def _is_basket_feature(feature: str) -> bool:
    """An item's presence in large baskets is a correlation. Its only effect on a basket's value is its price."""
    return is_user_feature(feature) or feature == "item_line_value"


BUILTIN_OBJECTIVES: tuple[Objective, ...] = (
    ColumnObjective(
        "basket_value", "log", "basket", "a `value` column, or `price` with `quantity`", 0.25, _is_basket_feature
    ),
    ColumnObjective("retention", "logit", "retained", "orders whose horizon has passed"),
    ColumnObjective("service_quality", "logit", Column.FULFILLED, "a `fulfilled` column"),
)
# Exploration is computed from counts. It has a weight, and no label or trees.
EXPLORATION = "exploration"
SIDE_OBJECTIVES = (*(objective.name for objective in BUILTIN_OBJECTIVES), EXPLORATION)


def get_metric_name(objective: str, link: Link) -> str:
    """Return the name of the holdout metric of `objective`, whose model has the given `link`."""
    return f"{objective}_{'auc' if link == 'logit' else 'mae'}"
