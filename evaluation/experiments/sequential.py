"""Group sequential confidence intervals, which remain valid when they are inspected daily.

They use Lan and DeMets's (1983) alpha spending, with one look per day. The same users return on many days, so the looks
do not have the independent increments of a clinical trial. Their correlation is estimated from the users' data, and
each day's boundary is computed by simulation.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

MAX_LOOKS = 365
HALF_ALPHA_LOOK_COUNT = 7  # These looks spend half of alpha; all later ones share the rest.
# With fewer users or expected events in an arm, the normal approximation fails in the tails, where the boundary is.
MIN_USERS = 50
MIN_EVENTS = 20
SIMULATED_PATH_COUNT = 20_000
MAX_CORRELATION_USERS = 20_000


class SequentialEstimates(NamedTuple):
    """Arrays with one element per look. `margin` is infinite while there is too little data."""

    control: np.ndarray
    treatment: np.ndarray
    error: np.ndarray
    margin: np.ndarray


def compare_arms(terms: pl.DataFrame, treated: np.ndarray, look_count: int, alpha: float) -> SequentialEstimates:
    """Return each arm's cumulative ratio at each of `look_count` looks, and the margin of their difference.

    `terms` holds what each `user` added to `numerator` and `denominator` at each `look`. `user` is an index into
    `treated`, the mask of the treatment arm. With probability 1 - `alpha`, the true difference is within the margin at
    all looks simultaneously.
    """
    terms = terms.sort("look")
    user, look, numerator_terms, denominator_terms = (
        terms[name].to_numpy() for name in ("user", "look", "numerator", "denominator")
    )
    offsets, arm = np.searchsorted(look, np.arange(look_count + 1)), treated.astype(int)
    numerator, denominator = np.zeros((2, len(arm)))
    values, error, has_interval = np.full((look_count, 2), np.nan), np.zeros(look_count), np.zeros(look_count, bool)
    step = len(arm) // MAX_CORRELATION_USERS + 1
    influences = np.zeros((look_count, len(arm[::step])))
    for look_index in range(look_count):
        look_rows = slice(offsets[look_index], offsets[look_index + 1])
        numerator += np.bincount(user[look_rows], numerator_terms[look_rows], len(arm))
        denominator += np.bincount(user[look_rows], denominator_terms[look_rows], len(arm))
        arm_denominators = np.bincount(arm, denominator, 2)
        if not arm_denominators.all():
            continue
        values[look_index] = np.bincount(arm, numerator, 2) / arm_denominators
        # The delta method, with users as the independent units.
        influence = (numerator - values[look_index, arm] * denominator) / arm_denominators[arm]
        error[look_index], influences[look_index] = np.sqrt(influence @ influence), influence[::step]
        expected_events = np.count_nonzero(numerator) * arm_denominators.min() / arm_denominators.sum()
        has_enough_data = np.bincount(arm, denominator > 0, 2).min() >= MIN_USERS and expected_events >= MIN_EVENTS
        has_interval[look_index] = has_enough_data and influences[look_index].any()
    margin = np.full(look_count, np.inf)
    if has_interval.any():
        margin[has_interval] = error[has_interval] * compute_boundaries(influences[has_interval], alpha)
    return SequentialEstimates(values[:, 0], values[:, 1], error, margin)


def compute_boundaries(influences: np.ndarray, alpha: float) -> np.ndarray:
    """Return each look's critical value, in standard errors, for the overall significance level `alpha`.

    `influences` has the shape (looks, users). Later looks never change an earlier boundary.
    """
    look_count = len(influences)
    unit_vectors = influences / np.linalg.norm(influences, axis=1, keepdims=True)
    # The 1e-8 on the diagonal is needed because a day with no new terms makes the correlation matrix singular.
    paths = np.abs(
        np.linalg.cholesky(unit_vectors @ unit_vectors.T + 1e-8 * np.eye(look_count))
        @ np.stack([*map(_sample_noise, range(look_count))])
    )
    spent_alpha = alpha * np.arange(look_count + 1) / (np.arange(look_count + 1) + HALF_ALPHA_LOOK_COUNT)
    # Bonferroni's boundary is always valid, and applies where a look's alpha is too small for the paths to resolve.
    critical_values = -ndtri(np.diff(spent_alpha) / 2)
    is_within_bounds = np.ones(SIMULATED_PATH_COUNT, bool)
    for look_index in range(look_count):
        allowed_crossings = int(spent_alpha[look_index + 1] * SIMULATED_PATH_COUNT) - np.count_nonzero(
            ~is_within_bounds
        )
        if allowed_crossings > 0:
            # On average, the nth largest of N draws has n / (N + 1) of the distribution beyond it.
            critical_values[look_index] = min(
                critical_values[look_index],
                np.partition(paths[look_index, is_within_bounds], -allowed_crossings)[-allowed_crossings],
            )
        is_within_bounds &= paths[look_index] < critical_values[look_index]
    return critical_values


@cache
def _sample_noise(look: int) -> np.ndarray:
    return np.random.default_rng(look).standard_normal(SIMULATED_PATH_COUNT)
