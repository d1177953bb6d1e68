"""A version's fitted objective models, and prediction from a feature matrix."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ...features.assembly import GROUP_FEATURES
from ...features.capabilities import LogCapabilities
from ...features.context_encoder import ContextEncoder
from ...features.groups.context import ABSENT_FEATURE
from ...features.matrix import FeatureMatrix
from ...workspace.errors import MorrowError
from .objectives import BUILTIN_OBJECTIVES, EXPLORATION
from .tree_ensemble import TreeEnsemble

POLICY_FEATURE = "policy_log_probability"
# On a log without impressions, the conversion odds are an item term times the number of candidates that the user will
# order that day. A separate model predicts that number, so the conversion trees only have to rank.
VISIT_SIZE = "visit_size"
_MIN_LOG_PROBABILITY = -16.0
EXPLORATION_COUNTS = ("item_orders_120d", "item_impressions_120d")


class ObjectiveFit(BaseModel):
    """One model's calibration and training metadata. `policy` is the coefficient of the policy's log-probability."""

    link: Literal["logit", "log"]
    policy: float = 0.0
    slope: float = 1.0
    intercept: float = 0.0
    rows: int
    trees: int
    # The number of cluster workers. Each computes some features' bins from its own rows, so the trees depend on it.
    workers: int = 1
    first: date
    last: date

    def compute_init_score(self, matrix: FeatureMatrix) -> NDArray[np.float64]:
        """Return the init score, to which the trees' output is added, for each row of `matrix`."""
        if not self.policy:
            return np.zeros(len(matrix.values))
        return self.policy * np.maximum(matrix.get_column(POLICY_FEATURE), _MIN_LOG_PROBABILITY).astype(np.float64)

    def predict(
        self, raw_score: NDArray[np.float64], visit_size: NDArray[np.float64] | float = 1.0
    ) -> NDArray[np.float64]:
        """Calibrate `raw_score` into predictions. `visit_size` multiplies the odds, or the mean of a log link."""
        scale = visit_size * np.exp(np.clip(self.slope * raw_score + self.intercept, -50, 50))
        return scale / (1 + scale) if self.link == "logit" else scale


class ObjectivesSummary(BaseModel):
    """The metadata of the `objectives` stage. `off` maps each disabled component to the reason."""

    day: date
    impressions: bool
    retention_days: int
    inputs: LogCapabilities
    context: ContextEncoder
    fits: dict[str, ObjectiveFit]
    prior: tuple[float, float] | None  # The Beta prior of items' conversion rates.
    off: dict[str, str]


def compute_exploration_score(orders: NDArray, impressions: NDArray, prior: tuple[float, float]) -> NDArray[np.float64]:
    """Return the posterior standard deviation of each item's conversion rate.

    `orders` and `impressions` are counts per item, and `prior` is the Beta prior's (alpha, beta). This is a
    reconstruction of MOHR's exploration objective.
    """
    alpha = prior[0] + orders.astype(np.float64)
    beta = prior[1] + np.maximum(impressions.astype(np.float64) - orders, 0)
    return np.sqrt(alpha * beta / ((alpha + beta) ** 2 * (alpha + beta + 1)))


class ObjectiveModels:
    """The fitted objectives: their `summary`, and LightGBM's `model_texts` by objective."""

    def __init__(self, summary: ObjectivesSummary, model_texts: Mapping[str, str]) -> None:
        self.summary, self.model_texts = summary, model_texts
        self.ensembles = {name: TreeEnsemble(text) for name, text in model_texts.items()}
        ordered_names = dict.fromkeys(
            ["conversion", *(objective.name for objective in BUILTIN_OBJECTIVES), *model_texts]
        )
        self.names = [name for name in ordered_names if name in model_texts and name != VISIT_SIZE]
        self.names += [EXPLORATION] if summary.prior else []
        self._get_cached_column_indices = lru_cache(8)(self._find_column_indices)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the models that `save` wrote to `directory`."""
        summary = ObjectivesSummary.model_validate_json((directory / "summary.json").read_bytes())
        return cls(summary, {name: (directory / f"{name}.txt").read_text(encoding="utf-8") for name in summary.fits})

    def save(self, directory: Path) -> None:
        """Write summary.json and one text file per objective to `directory`."""
        (directory / "summary.json").write_text(self.summary.model_dump_json(indent=1) + "\n", encoding="utf-8")
        for name, text in self.model_texts.items():
            (directory / f"{name}.txt").write_text(text, encoding="utf-8")

    def select_conversion_features(self, matrix: FeatureMatrix) -> FeatureMatrix:
        """Return the columns of `matrix` that the conversion model reads, in its order."""
        columns = self.get_column_indices(matrix.names)["conversion"]
        return FeatureMatrix(self.ensembles["conversion"].feature_names, matrix.values[:, columns])

    def _find_column_indices(self, names: tuple[str, ...]) -> dict[str, NDArray[np.int32]]:
        indices = {escape_feature_name(name): index for index, name in enumerate(names)}
        indices = dict.fromkeys(GROUP_FEATURES, indices[ABSENT_FEATURE]) | indices
        for objective, ensemble in self.ensembles.items():
            if unknown := [name for name in ensemble.feature_names if name not in indices]:
                raise MorrowError(
                    f"The {objective} model of {self.summary.day} reads features that this Morrow does not build: "
                    f"{', '.join(unknown[:5])}. Use the release that trained it, or train and approve a new version."
                )
        return {
            objective: np.array([indices[name] for name in ensemble.feature_names], np.int32)
            for objective, ensemble in self.ensembles.items()
        }

    def get_column_indices(self, names: Sequence[str]) -> dict[str, NDArray[np.int32]]:
        """Return, for each objective, the indices of its features in the column list `names`.

        Features are matched by name, so versions may have different feature lists.
        """
        return self._get_cached_column_indices(tuple(names))

    def predict(self, matrix: FeatureMatrix) -> dict[str, NDArray[np.float64]]:
        """Return each objective's calibrated predictions for the rows of `matrix`."""
        columns, fits = self.get_column_indices(matrix.names), self.summary.fits
        raw_scores = {
            name: ensemble.predict(matrix.values, columns[name]) + fits[name].compute_init_score(matrix)
            for name, ensemble in self.ensembles.items()
        }
        visit_size = fits[VISIT_SIZE].predict(raw_scores[VISIT_SIZE]) if VISIT_SIZE in raw_scores else 1.0
        predictions = {
            name: fits[name].predict(raw_scores[name], visit_size if name == "conversion" else 1.0)
            for name in self.names
            if name in raw_scores
        }
        if self.summary.prior:
            orders, impressions = map(matrix.get_column, EXPLORATION_COUNTS)
            predictions[EXPLORATION] = compute_exploration_score(orders, impressions, self.summary.prior)
        return predictions


def escape_feature_name(feature: str) -> str:
    """Percent-encode the name `feature`, because a LightGBM model file cannot hold spaces or punctuation in one."""
    return "".join(c if c.isalnum() or c == "_" else f"%{ord(c):02x}" for c in feature)
