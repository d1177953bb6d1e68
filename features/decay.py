"""Exponential time decay, which popularity, repeat-purchase features, embeddings and the policy share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

POPULARITY_HALF_LIFE = 14
"""In days. An item's popularity is the number of its buyers on each earlier day, decayed with this half-life."""


def build_decay_table(length: int, half_lives: ArrayLike) -> NDArray[np.float64]:
    """Return the weight of each age from 0 to `length - 1`, with a column for each of `half_lives` if it is an array.

    >>> build_decay_table(3, [1, 2]).round(2).tolist()
    [[1.0, 1.0], [0.5, 0.71], [0.25, 0.5]]
    """
    return np.exp2(-np.divide.outer(np.arange(length), np.asarray(half_lives)))


def compute_decay_weights(ages: NDArray[np.integer], half_life: float) -> NDArray[np.float64]:
    """Return the weight of each of the non-negative `ages`, for a `half_life` in the same unit."""
    return build_decay_table(int(ages.max(initial=0)) + 1, half_life)[ages]
