"""The hypotheses of Chen et al. (2021), section 6, each as a comparison of two variants on one metric."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

EQUIVALENCE_MARGIN = 0.03


class Hypothesis(NamedTuple):
    """`direction` is 1 if `variant`'s `metric` is higher than `control`'s, -1 if lower, and 0 if within 3%."""

    claim: str
    variant: str
    metric: str
    direction: int
    control: str = "baseline"


HYPOTHESES = (
    Hypothesis("Entropy reduces accuracy", "alpha = 1", "map_at_50", -1),
    Hypothesis("Entropy increases diversity", "alpha = 1", "diversity_topic", 1),
    Hypothesis("Entropy increases novelty", "alpha = 1", "novelty_item", 1),
    Hypothesis("A high entropy weight reduces serendipity", "alpha = 10", "serendipity_topic", -1),
    Hypothesis("The boost reduces accuracy", "topic, d = 7", "map_at_50", -1),
    Hypothesis("The boost increases diversity", "topic, d = 7", "diversity_topic", 1),
    Hypothesis("The boost does not change novelty", "topic, d = 7", "novelty_item", 0),
    Hypothesis("The boost increases topic serendipity", "topic, d = 7", "serendipity_topic", 1),
    Hypothesis("A boost by provider increases provider serendipity", "provider, d = 7", "serendipity_provider", 1),
    Hypothesis("7 days give more serendipity than 1", "topic, d = 7", "serendipity_topic", 1, "topic, d = 1"),
    Hypothesis("7 days give more serendipity than 365", "topic, d = 7", "serendipity_topic", 1, "topic, d = 365"),
    Hypothesis("The bit without the boost does not change accuracy", "bit only", "map_at_50", 0),
    Hypothesis("The bit increases the boost's serendipity", "bit + boost", "serendipity_topic", 1, "topic, d = 7"),
    Hypothesis("Bit and boost together increase serendipity", "bit + boost", "serendipity_topic", 1),
)


def compute_relative_change(values: NDArray, control_values: NDArray) -> tuple[float, float]:
    """Return the relative change from `control_values` to `values` (seeds by users), and twice its standard error."""
    difference = (values - control_values) / np.nanmean(control_values)
    by_seed, by_user = np.nanmean(difference, axis=1), difference.mean(axis=0)
    variance = np.nanvar(by_user, ddof=1) / len(by_user)
    variance += by_seed.var(ddof=1) / len(by_seed) if len(by_seed) > 1 else 0
    return by_seed.mean(), 2 * variance**0.5


def get_verdict(direction: int, relative_change: float, margin: float) -> str:
    """Return whether `relative_change` ± `margin` supports, contradicts or does not decide `direction`."""
    effect = relative_change * direction if direction else EQUIVALENCE_MARGIN - abs(relative_change)
    return "holds" if effect > margin else "does not hold" if effect < -margin else "no clear difference"
