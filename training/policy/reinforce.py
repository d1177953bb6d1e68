"""Returns, and the off-policy corrected REINFORCE loss (Chen et al. 2019 and 2021)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .trajectories import Trajectories


def compute_returns(
    data: Trajectories, is_surprising: NDArray[np.bool_], discount: float, boost: float
) -> NDArray[np.float32]:
    """Return the discounted return of each action in `data` (Chen et al. 2021, equations 2 and 6).

    A day with an order has a reward of 1, and `discount` applies per day. `is_surprising` has one flag per order line.
    `boost` multiplies a surprising order's own return, and does not propagate to earlier actions.
    """
    steps = data.steps
    total = (np.diff(steps.order_offsets) > 0).astype(np.float64)
    factor = np.append(np.where(np.diff(steps.user) == 0, discount ** np.abs(np.diff(steps.day)), 0), 0)[: len(total)]
    # Each iteration doubles the number of later steps that a total covers.
    horizon = 1
    while factor.max(initial=0) > 1e-9:
        total[:-horizon] += factor[:-horizon] * total[horizon:]
        factor[:-horizon] *= factor[horizon:].copy()
        horizon *= 2
    values = (np.repeat(total, np.diff(steps.action_offsets)) * data.ordered).astype(np.float32)
    values[np.flatnonzero(data.ordered)[is_surprising]] *= boost
    return values


def compute_correction(log_pi: Tensor, beta: Tensor, top_k: int, cap: float) -> Tensor:
    """Return min(pi / `beta`, `cap`) * K (1 - pi)^(K - 1) with no gradient, for pi = exp(`log_pi`) and K = `top_k`.

    See Chen et al. 2019, equations 7 to 9. Where `beta` is NaN the item was ordered without an impression, and the
    ratio is 1.
    """
    pi = log_pi.detach().exp().clamp(max=1)
    ratio = torch.where(beta.isnan(), 1, (pi / beta.detach().clamp(min=1e-30)).clamp(max=cap))
    return ratio * top_k * (1 - pi) ** (top_k - 1)


def compute_reinforce_loss(log_pi: Tensor, action_returns: Tensor, weight: Tensor | float) -> Tensor:
    """Return the sum of -`weight` * `action_returns` * `log_pi`, divided by the number of rewarded actions."""
    return -(weight * action_returns * log_pi).sum() / (action_returns > 0).sum().clamp(min=1)
