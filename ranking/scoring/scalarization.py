"""The combination of predicted objectives into one score: MOHR's R-module, reconstructed from its appendix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from .objectives import EXPLORATION

MAX_SLOTS = 7
# Table 2 of MOHR's appendix: the default for logs with no scroll depth data.
PAPER_SCROLL_FACTORS = (1.0, 0.3196, 0.0658, 0.0532, 0.0465, 0.0599, 0.0036)
Predictions = Mapping[str, np.ndarray]


class RankingWeights(BaseModel):
    """The parameters of scalarization and page layout. `RankingWeights()` ranks by conversion alone."""

    model_config = ConfigDict(frozen=True)

    lambdas: dict[str, float] = {}
    mean_basket: float = 1.0
    scrolling: tuple[float, ...] = PAPER_SCROLL_FACTORS
    scrolling_estimated: bool = False
    # The effect of `lambdas` on the tuning lists, relative to ranking by conversion alone.
    conversion_cost: float = 0.0
    gains: dict[str, float] = {}

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read weights.json from `directory`."""
        return cls.model_validate_json((directory / "weights.json").read_bytes())


def compute_contribution(objective: str, predictions: Predictions, mean_basket: float) -> np.ndarray:
    """Return each item's expected contribution to the total of `objective`, given its `predictions`.

    Side objectives other than exploration are conditional on an order, so they are multiplied by conversion. Basket
    value is also divided by `mean_basket`.
    """
    predicted = np.asarray(predictions[objective], np.float64)
    if objective in ("conversion", EXPLORATION):
        return predicted
    return predictions["conversion"] * (predicted / mean_basket if objective == "basket_value" else predicted)


def scalarize_predictions(predictions: Predictions, weights: RankingWeights) -> np.ndarray:
    """Combine `predictions` into one score per item, with the lambdas of `weights`.

    The score is c + lambda_b c b + lambda_r c r + lambda_s c s + lambda_e e, with b divided by its mean.
    """
    score = np.array(predictions["conversion"], np.float64)
    for objective in predictions:
        if objective != "conversion" and (weight := weights.lambdas.get(objective)):
            score += weight * compute_contribution(objective, predictions, weights.mean_basket)
    return score
