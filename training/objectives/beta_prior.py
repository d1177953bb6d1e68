"""The Beta prior of the exploration objective."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import betaln


def fit_prior(orders: NDArray, impressions: NDArray) -> tuple[float, float]:
    """Return the maximum-likelihood (alpha, beta) for the per-item counts `orders` and `impressions`.

    A uniform prior would dominate the estimate of a 2% conversion rate.
    """
    shown = impressions > 0
    successes, failures = np.minimum(orders, impressions)[shown], np.maximum(impressions - orders, 0)[shown]
    mean = (successes.sum() + 1) / (impressions.sum() + 2)

    def compute_loss(log_parameters: NDArray) -> float:
        alpha, beta = np.exp(log_parameters)
        return float((betaln(alpha, beta) - betaln(alpha + successes, beta + failures)).mean())

    parameters = np.exp(minimize(compute_loss, np.log([2.0, 2 * (1 - mean) / mean]), bounds=[(-4, 7), (-4, 14)]).x)
    return round(float(parameters[0]), 4), round(float(parameters[1]), 4)
