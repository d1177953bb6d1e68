"""Off-policy evaluation: estimate a ranker's reward from traffic that another ranker served.

IPS, SNIPS (Swaminathan and Joachims 2015), doubly robust (Dudik et al. 2011) and MOHR's replay (reconstructed).
"""

import numpy as np
import polars as pl
from pydantic import BaseModel

from ..events.columns import Column
from ..features.aggregates import sum_basket_value

Z_95 = 1.959964  # All intervals are 95%.
MIN_EFFECTIVE_SIZE = 100
MIN_REWARD_COUNT = 10
MAX_UNSUPPORTED = 0.05
REPLAY_COLUMNS = (Column.SESSION_ID, Column.ROW, Column.SLOT)


class IntervalEstimate(BaseModel):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


class OffPolicyEstimates(BaseModel):
    """The estimators' results. `inconclusive` is the reason why the log cannot support them, or None if it can."""

    ips: IntervalEstimate | None = None
    snips: IntervalEstimate | None = None
    dr: IntervalEstimate | None = None
    rows: int = 0
    effective_size: float = 0.0
    largest_weight: float = 0.0
    unsupported: float = 1.0
    inconclusive: str | None = None


def estimate_ratio(numerator: np.ndarray, denominator: np.ndarray, cluster: np.ndarray) -> IntervalEstimate:
    """Return sum(`numerator`) / sum(`denominator`) with a delta-method interval.

    `cluster` holds each row's cluster index, from 0. Only rows of different clusters are assumed to be independent.
    """
    value = numerator.sum() / denominator.sum()
    influence = np.bincount(cluster, numerator - value * denominator) / denominator.sum()
    margin = Z_95 * np.sqrt(influence @ influence * len(influence) / max(len(influence) - 1, 1))
    return IntervalEstimate(value=value, low=value - margin, high=value + margin)


def estimate_reward(
    reward: np.ndarray,
    weight: np.ndarray,
    *,
    user: pl.Series | None = None,
    q_logged: np.ndarray | None = None,
    q_target: np.ndarray | None = None,
) -> OffPolicyEstimates:
    """Estimate the target policy's mean `reward`. Every array has one element per logged action.

    `weight` is the target's probability of the logged action divided by the logged probability, and is not clipped.
    `user` holds the user ids by which the intervals are clustered. The doubly robust estimate needs a reward model
    fitted on other days: `q_logged` at the logged action, and `q_target` averaged over the target's actions.
    """
    row_count = len(reward)
    if not row_count:
        return OffPolicyEstimates(inconclusive="there is no randomly ranked traffic")
    if invalid_count := int((~np.isfinite(weight) | (weight < 0) | ~np.isfinite(reward)).sum()):
        return OffPolicyEstimates(
            rows=row_count, inconclusive=f"{invalid_count:,} of {row_count:,} rows have no usable propensity or reward"
        )
    if not weight.any():
        return OffPolicyEstimates(
            rows=row_count, inconclusive=f"none of the {row_count:,} logged choices is one that the ranker makes"
        )

    cluster, ones = _encode_clusters(user, row_count), np.ones(row_count)
    # The mean weight is 1 if the logging policy supports every target action; the deficit is the unsupported mass.
    support = estimate_ratio(weight, ones, cluster)
    effective_size = weight.sum() ** 2 / (weight @ weight)
    reward_count = int(((weight > 0) & (reward != 0)).sum())
    reason = None
    if effective_size < MIN_EFFECTIVE_SIZE:
        reason = (
            f"the effective sample size is {effective_size:,.0f} of {row_count:,} rows, "
            f"and {MIN_EFFECTIVE_SIZE} are needed"
        )
    elif support.high < 1 - MAX_UNSUPPORTED:
        reason = f"the log never makes about {1 - support.value:.0%} of the ranker's choices"
    elif support.low > 1 + MAX_UNSUPPORTED:
        reason = f"the weights average {support.value:.2f} and not 1, so the logged propensities are too small"
    elif reward_count < MIN_REWARD_COUNT:
        reason = f"only {reward_count} of the matching rows have a reward, and {MIN_REWARD_COUNT} are needed"
    doubly_robust = None
    if q_logged is not None and q_target is not None:
        doubly_robust = estimate_ratio(q_target + weight * (reward - q_logged), ones, cluster)
    return OffPolicyEstimates(
        ips=estimate_ratio(weight * reward, ones, cluster),
        snips=estimate_ratio(weight * reward, weight, cluster),
        dr=doubly_robust,
        rows=row_count,
        effective_size=effective_size,
        largest_weight=weight.max(),
        unsupported=max(1 - support.value, 0),
        inconclusive=reason,
    )


def _encode_clusters(user: pl.Series | None, row_count: int) -> np.ndarray:
    """Return each row's cluster index, from 0: one cluster per user, and one per anonymous row."""
    cluster_ids = -1 - np.arange(row_count)
    if user is not None:
        cluster_ids = np.where(user.is_null().to_numpy(), cluster_ids, user.rank("dense").fill_null(0).to_numpy())
    return np.unique(cluster_ids, return_inverse=True)[1]


def describe_missing_replay_columns(columns: list[str]) -> str | None:
    """Return a message that names the columns that replay needs and `columns` lacks, or None if it has them all."""
    missing = [name for name in (*REPLAY_COLUMNS, Column.RANDOM) if name not in columns]
    if Column.PROPENSITY not in columns and Column.CANDIDATES not in columns:
        missing.append(Column.PROPENSITY)
    return f"the log has no {', '.join(f'`{name}`' for name in missing)}" if missing else None


def first_entries(interactions: pl.DataFrame) -> pl.DataFrame:
    """Return the first impression of each randomly ranked session in `interactions`.

    Each has its `propensity` and the rewards `conversion` and `bookings`. Only the first impression is used: an order
    ends a session, so the outcome at a lower position depends on the items above it.
    """
    columns = interactions.columns
    propensities = [pl.col(Column.PROPENSITY)] if Column.PROPENSITY in columns else []
    propensities += [1 / pl.col(Column.CANDIDATES)] if Column.CANDIDATES in columns else []
    rewards = {"conversion": pl.col(Column.ORDERED).cast(pl.Float64)}
    if Column.VALUE in columns:
        rewards["bookings"] = (
            pl.when(Column.ORDERED).then(sum_basket_value().over(Column.USER_ID, Column.ORDER_ID)).fill_null(0.0)
        )
    return (
        interactions.with_columns(propensity=pl.coalesce(propensities), **rewards)
        .filter(Column.SHOWN, Column.RANDOM)
        .drop_nulls(REPLAY_COLUMNS)
        .sort(REPLAY_COLUMNS)
        .unique(Column.SESSION_ID, keep="first", maintain_order=True)
    )


def compute_replay_weights(entries: pl.DataFrame, chosen: pl.Series) -> np.ndarray:
    """Return 1 / propensity for each row of `entries` whose item is `chosen`, the ranker's first item, and 0 elsewhere.

    The weight is NaN if the propensity is not in (0, 1], whether or not the items match.
    """
    propensity = pl.col(Column.PROPENSITY)
    weight = pl.col(Column.ITEM_ID).eq_missing(chosen) / propensity
    return entries.select(pl.when(propensity.is_between(0, 1, closed="right")).then(weight)).to_series().to_numpy()


def replay(
    entries: pl.DataFrame, chosen: pl.Series, reward: str = "conversion", expected: np.ndarray | None = None
) -> OffPolicyEstimates:
    """Estimate the reward per session of a ranker's first item. MOHR's replay estimator is the result's `snips`.

    `entries` is the result of `first_entries`, and `reward` names one of its columns. For each of its rows, `chosen` is
    the ranker's first item and `expected` the ranker's predicted reward, which enables `dr`.
    """
    weight = compute_replay_weights(entries, chosen)
    return estimate_reward(
        entries[reward].to_numpy(), weight, user=entries[Column.USER_ID], q_logged=expected, q_target=expected
    )
