"""Why the conversion model scored a row as it did."""

import numpy as np

from ...features.matrix import FeatureMatrix
from .models import POLICY_FEATURE, ObjectiveModels

type Explanation = list[dict[str, str | float | None]]


def explain_conversion(models: ObjectiveModels, matrix: FeatureMatrix, item_count: int, top: int) -> list[Explanation]:
    """Return the `top` features that moved each row's log-odds of conversion most, with their SHAP values.

    `matrix` has the columns of the conversion model of `models`, and `item_count` is the number of retrievable items.
    """
    from lightgbm import Booster

    fit, names = models.summary.fits["conversion"], matrix.names
    booster = Booster(model_str=models.model_texts["conversion"])
    effects = np.asarray(booster.predict(matrix.values, pred_contrib=True, num_threads=1))[:, :-1]
    # The trees start from the policy's score, which is measured here from that of a uniformly random item.
    effects[:, names.index(POLICY_FEATURE)] += fit.compute_init_score(matrix) + fit.policy * np.log(max(item_count, 1))
    effects *= fit.slope
    return [
        [{"feature": names[f], "value": values[f], "effect": float(effect[f])} for f in largest if effect[f]]
        for values, effect, largest in zip(
            matrix.to_frame().rows(), effects, np.argsort(-abs(effects))[:, :top], strict=True
        )
    ]
