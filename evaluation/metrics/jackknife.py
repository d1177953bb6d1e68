"""Statistics whose confidence intervals treat each user's rows as one cluster.

A statistic is an array of replicates: its value, then its value without each user in turn (the jackknife). Arithmetic
on such arrays gives the replicates of a difference or a ratio, paired by user. No result depends on a seed or on the
row order.

`user` holds each row's user index, from 0 to `user_count` - 1. Replicates have the shape (`user_count` + 1,).
"""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from scipy.special import stdtrit

Replicates = NDArray[np.float64]
Indices = NDArray[np.integer]

# With fewer users than this, the variance between users is not a reliable estimate of the error.
MIN_USERS = 5


class Estimate(BaseModel):
    """A value with its standard error and the degrees of freedom of that error."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    value: float = math.nan
    error: float = math.nan
    freedom: float = math.nan
    users: int = 0

    @classmethod
    def from_replicates(cls, replicates: Replicates) -> Self:
        """Return the jackknife estimate from `replicates`. The error is NaN below MIN_USERS or if any is not finite."""
        value, leave_one_out = float(replicates[0]), replicates[1:]
        user_count = len(leave_one_out)
        if user_count < MIN_USERS or not np.isfinite(replicates).all():
            return cls(value=value, users=user_count)
        squares = (leave_one_out - leave_one_out.mean()) ** 2
        # Satterthwaite (1946): if a few users dominate the variance, it has fewer degrees of freedom than n - 1.
        degrees_of_freedom = 2 * squares.sum() ** 2 / (user_count * squares.var()) if squares.var() else math.inf
        error = math.sqrt(squares.mean() * (user_count - 1))
        return cls(value=value, error=error, freedom=min(float(degrees_of_freedom), user_count - 1), users=user_count)

    @property
    def is_defined(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.error) and self.freedom > 0

    def get_lower_bound(self, alpha: float) -> float:
        """Return the one-sided lower confidence bound at the significance level `alpha`."""
        return self.value - self._compute_margin(alpha)

    def get_upper_bound(self, alpha: float) -> float:
        """Return the one-sided upper confidence bound at the significance level `alpha`."""
        return self.value + self._compute_margin(alpha)

    def _compute_margin(self, alpha: float) -> float:
        return self.error * float(stdtrit(self.freedom, 1 - alpha))


def compute_sum_replicates(values: NDArray, user: Indices, user_count: int) -> Replicates:
    """Return the replicates of the sum of `values`. `user` holds each row's index among `user_count` users."""
    user_sums = np.bincount(user, values, minlength=user_count)
    return user_sums.sum() - np.concatenate([[0], user_sums])


def divide_replicates(numerator: Replicates, denominator: Replicates) -> Replicates:
    """Return `numerator` / `denominator`, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def compute_mean_replicates(values: NDArray, user: Indices, user_count: int) -> Replicates:
    """Return the replicates of the mean of `values`. `user` holds each row's index among `user_count` users."""
    return divide_replicates(
        compute_sum_replicates(values, user, user_count), compute_sum_replicates(np.ones(len(user)), user, user_count)
    )


def can_estimate_auc(label: NDArray[np.bool_], user: Indices) -> bool:
    """Return whether both values of `label` occur for enough distinct values of `user` to give AUC an interval."""
    return all(np.count_nonzero(np.bincount(user[mask])) >= MIN_USERS for mask in (label, ~label))


def compute_auc_replicates(score: NDArray, label: NDArray[np.bool_], user: Indices, user_count: int) -> Replicates:
    """Return the replicates of the AUC of `score` for `label`. `user` holds each row's index among `user_count` users.

    It uses the placement values of DeLong et al. (1988), summed by user as in Obuchowski (1997).
    """
    positives, negatives = score[label], score[~label]
    if not (len(positives) and len(negatives) and np.isfinite(score).all()):
        return np.full(user_count + 1, np.nan)
    placements = _compute_fraction_below(positives, negatives), 1 - _compute_fraction_below(negatives, positives)
    return (
        compute_mean_replicates(placements[0], user[label], user_count)
        + compute_mean_replicates(placements[1], user[~label], user_count)
        - placements[0].mean()
    )


def _compute_fraction_below(values: NDArray, reference: NDArray) -> NDArray[np.float64]:
    reference = np.sort(reference)
    return (reference.searchsorted(values, "left") + reference.searchsorted(values, "right")) / (2 * len(reference))


def compute_log_loss_replicates(
    probability: NDArray, label: NDArray[np.bool_], user: Indices, user_count: int
) -> Replicates:
    """Return the replicates of the log loss of `probability` for `label`. `user` indexes `user_count` users."""
    return compute_mean_replicates(-np.log(np.where(label, probability, 1 - probability).clip(1e-12)), user, user_count)


def compute_distinct_count_replicates(group: Indices, user: Indices, user_count: int) -> Replicates:
    """Return the replicates of the number of distinct values in `group`.

    `user` holds each row's index among `user_count` users. Each (group, user) pair must be unique.
    """
    counts = np.bincount(group)
    exclusive_counts = np.bincount(user[counts[group] == 1], minlength=user_count)
    return np.count_nonzero(counts) - np.concatenate([[0.0], exclusive_counts])
