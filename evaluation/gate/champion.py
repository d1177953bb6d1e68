"""Whether the champion is still a valid reference for the challenger."""

import math
from typing import Literal, NamedTuple

from ..metrics.results import EvaluationResult

# The champion is obsolete if the challenger's mAP@50 is significantly higher, and at least this many times as high.
OBSOLETE_MAP_RATIO = 1.5


class ChampionDefect(NamedTuple):
    """A `broken` champion's predictions are NaN or constant, and an `obsolete` one's are far less accurate."""

    kind: Literal["broken", "obsolete"]
    reason: str


def find_champion_defect(evaluation: EvaluationResult, alpha: float) -> ChampionDefect | None:
    """Return the champion's defect in `evaluation`, or None if it has none or there is no champion.

    `alpha` is the one-sided significance level at which the challenger must be better than an obsolete champion.
    """
    if "champion" in evaluation.absent or not evaluation["conversion_auc_without_position"].is_defined:
        return None
    auc = evaluation["champion_conversion_auc_without_position"]
    difference = evaluation["conversion_auc_without_position_gain"]
    # `auc` is on the champion's own candidates, so it alone is also NaN if none of them was ordered.
    if math.isnan(auc.value) and math.isnan(difference.value):
        return ChampionDefect("broken", "its conversion predictions are not all finite")
    # A prediction that is constant for each user has an AUC of exactly 0.5 only within requests.
    if any((estimate.value, estimate.error) == (0.5, 0) for estimate in (auc, evaluation["champion_request_auc"])):
        return ChampionDefect("broken", "it predicts the same conversion for every item")
    map_value, champion_map = evaluation["map_at_50"].value, evaluation["champion_map_at_50"].value
    if map_value >= OBSOLETE_MAP_RATIO * champion_map and evaluation["map_at_50_gain"].get_lower_bound(alpha) > 0:
        return ChampionDefect("obsolete", f"its mAP@50 is {champion_map:.4f}, and the challenger's {map_value:.4f}")
    if auc.get_lower_bound(alpha) <= 0.5 and difference.get_lower_bound(alpha) > 0:
        return ChampionDefect("obsolete", f"its conversion AUC of {auc.value:.4f} is not significantly above 0.5")
    return None
