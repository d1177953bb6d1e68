"""The shift of each feature's distribution between two days."""

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import ndtri

from .results import FeatureDrift

FALSE_POSITIVE_RATE = 0.01
QUANTILES = (np.arange(200) + 0.5) / 200


def compute_feature_drift(
    before: pl.DataFrame, after: pl.DataFrame, user_counts: tuple[int, int]
) -> list[FeatureDrift]:
    """Return the shift of each numeric column from `before` to `after`, largest first.

    `user_counts` holds the number of users in each table, which determines the sampling noise.
    """
    # Age features increase by one every day, so they are excluded.
    names = [
        name
        for name, dtype in after.schema.items()
        if dtype.is_numeric() and name in before.columns and not name.endswith("_age")
    ]
    noise = -float(ndtri(FALSE_POSITIVE_RATE / max(len(names), 1))) * sum(1 / count for count in user_counts) ** 0.5
    drifts = [
        FeatureDrift(
            feature=name, shift=compute_shift(before[name].to_numpy(), after[name].to_numpy()), noise=round(noise, 6)
        )
        for name in names
    ]
    return sorted(drifts, key=lambda drift: (-drift.shift, drift.feature))


def compute_shift(before: NDArray, after: NDArray) -> float:
    """Return the Wasserstein distance from `before` to `after`, in standard deviations.

    It is the larger of two distances: that of the values and that of their missingness. Binned measures give false
    positives here: a value that many rows share, such as a large provider's total, can change bins after a tiny change.
    Values are on a log scale, so that a few very large counts do not dominate.
    """
    samples = [np.arcsinh(sample.astype(np.float64)) for sample in (before, after)]
    # The noise of a sparse feature grows as 1 / sqrt(finite_fraction), and the feature matters less.
    finite_fraction = min(np.isfinite(sample).mean() for sample in samples)
    value_distance = float(finite_fraction) ** 0.5 * _compute_wasserstein_distance(
        *(sample[np.isfinite(sample)] for sample in samples)
    )
    return round(
        max(value_distance, _compute_wasserstein_distance(*(1.0 * np.isfinite(sample) for sample in samples))), 6
    )


def _compute_wasserstein_distance(before: NDArray, after: NDArray) -> float:
    if not (len(before) and len(after)):
        return 0.0
    before_quantiles, after_quantiles = np.quantile(before, QUANTILES), np.quantile(after, QUANTILES)
    distance = np.abs(after_quantiles - before_quantiles).mean()
    return float(distance / np.std([before_quantiles, after_quantiles])) if distance else 0.0
