"""Validity checks of the assignment: the sample ratio and the pre-experiment A/A test (MOHR's appendix C.6.1)."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

import numpy as np
import polars as pl
from pydantic import BaseModel
from scipy.special import chdtrc, ndtr

from .user_metrics import UserActivity, compute_metric_terms

# These tests are also repeated daily, and a failure invalidates the whole experiment, so the level is low.
VALIDITY_ALPHA = 0.001
PERMUTATION_COUNT = 1999


class AATestResult(BaseModel):
    """The A/A test. `p_values` are for the whole period; the Kolmogorov-Smirnov test also uses those of each week."""

    p_values: dict[str, float]
    tests: int
    ks_distance: float
    ks_p_value: float


def compute_sample_ratio_p_value(counts: Sequence[int], shares: Sequence[float]) -> float:
    """Return the chi-squared p-value of the arms' user `counts`, given their configured `shares`."""
    expected = np.divide(shares, sum(shares)) * sum(counts)
    return float(chdtrc(len(counts) - 1, ((counts - expected) ** 2 / expected).sum())) if sum(counts) else 1.0


def run_aa_test(
    activity: UserActivity, users: pl.DataFrame, treated: np.ndarray, start: date, day_count: int, retention_days: int
) -> AATestResult | None:
    """Compare the arms' `activity` on the `day_count` days before `start`. Return None if there is nothing to compare.

    `treated` is a mask over the rows of `users`, and `retention_days` is the retention horizon.

    Metrics of the same users are correlated, so the standard Kolmogorov-Smirnov p-value would be far too small. This
    one is the fraction of random splits of the same users whose p-values are at least as far from uniform.
    """
    if treated.all() or not treated.any():
        return None
    first_day, last_day = start - timedelta(day_count), start - timedelta(1)
    users = users.with_columns(entered=first_day)
    period_residuals = _compute_residuals(
        compute_metric_terms(activity, users, first_day, last_day, last_day, retention_days), len(users)
    )
    if not period_residuals:
        return None
    columns = list(period_residuals.values())
    for week in range(day_count // 7 if day_count >= 14 else 0):
        week_end = last_day - timedelta(7 * week)
        terms = compute_metric_terms(activity, users, week_end - timedelta(6), week_end, last_day, retention_days)
        columns += _compute_residuals(terms, len(users)).values()
    residuals, smaller_arm_size = np.stack(columns, axis=1), min(treated.sum(), (~treated).sum())
    standard_error = np.sqrt(smaller_arm_size * (1 - smaller_arm_size / len(users)) * residuals.var(axis=0, ddof=1))
    rng = np.random.default_rng(0)
    sums = [treated @ residuals]
    if len(users) < 5000:
        sums += [
            residuals[rng.choice(len(users), smaller_arm_size, replace=False)].sum(axis=0)
            for _ in range(PERMUTATION_COUNT)
        ]
    else:
        # With this many users the sums are jointly normal, which avoids a pass over the users for each split.
        correlation = np.atleast_2d(np.corrcoef(residuals, rowvar=False))
        sums += [*standard_error * rng.multivariate_normal(np.zeros(len(columns)), correlation, PERMUTATION_COUNT)]
    p_values = 2 * ndtr(-np.abs(sums) / standard_error)
    uniform_cdf, sorted_p_values = np.arange(len(columns) + 1) / len(columns), np.sort(p_values, axis=1)
    distance = np.maximum(uniform_cdf[1:] - sorted_p_values, sorted_p_values - uniform_cdf[:-1]).max(axis=1)
    return AATestResult(
        p_values=dict(zip(period_residuals, p_values[0].tolist(), strict=False)),
        tests=len(columns),
        ks_distance=distance[0],
        ks_p_value=np.mean(distance >= distance[0]),
    )


def _compute_residuals(terms: Mapping[str, pl.DataFrame], user_count: int) -> dict[str, np.ndarray]:
    """Return each user's numerator minus its expectation at the pooled rate, for metrics in which users differ."""
    residuals = {}
    for name, table in terms.items():
        numerator, denominator = (
            np.bincount(table["user"], table[column], user_count) for column in ("numerator", "denominator")
        )
        residual = numerator - numerator.sum() / denominator.sum() * denominator
        if not np.allclose(residual, 0):
            residuals[name] = residual
    return residuals
