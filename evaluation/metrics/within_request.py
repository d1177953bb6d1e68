"""AUC and NDCG among the rows of one request, which alone a ranker can reorder.

AUC over all rows also rewards predicting which requests convert, and that changes no list.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jackknife import Indices, Replicates, compute_mean_replicates


class RequestReplicates(NamedTuple):
    """The replicates of the means, over requests, of AUC and of NDCG."""

    auc: Replicates
    ndcg: Replicates


def is_in_mixed_request(label: NDArray[np.bool_], request: Indices) -> NDArray[np.bool_]:
    """Return whether each row's `request`, an index from 0, has both values of `label`."""
    positive_counts = np.bincount(request, label)
    return ((positive_counts > 0) & (positive_counts < np.bincount(request)))[request]


def compute_request_replicates(
    score: NDArray, label: NDArray[np.bool_], request: Indices, user: Indices, user_count: int
) -> RequestReplicates:
    """Return the replicates of the AUC and the NDCG of `score` for `label`, within each `request`.

    Requests with both labels have equal weights, and the others are excluded. NDCG has binary gains, logarithmic
    discounts and no cutoff. Tied rows get the expectation over their orderings.

    `request` holds each row's request index, from 0, and `user` its index among `user_count` users. A request belongs
    to one user.
    """
    rows = np.flatnonzero(is_in_mixed_request(label, request))
    if not (len(rows) and np.isfinite(score).all()):
        return RequestReplicates(*np.full((2, user_count + 1), np.nan))
    rows = rows[np.lexsort((-score[rows], request[rows]))]
    score, label, request = score[rows], label[rows], request[rows]
    is_request_start = np.r_[True, request[1:] != request[:-1]]
    offsets, request = np.flatnonzero(is_request_start), is_request_start.cumsum() - 1
    tie_group = (is_request_start | np.r_[True, score[1:] != score[:-1]]).cumsum() - 1
    rank = np.arange(len(rows)) - offsets[request]
    discount = 1 / np.log2(rank + 2)

    def sum_over_positives(values: NDArray) -> NDArray[np.float64]:
        tie_means = np.bincount(tie_group, values) / np.bincount(tie_group)
        return np.bincount(request, tie_means[tie_group] * label)

    positive_counts, negative_counts = np.bincount(request, label), np.bincount(request, ~label)
    # Mann-Whitney: a rank from 0 counts the rows above, and each pair of positives contributes one of them.
    inversion_counts = sum_over_positives(rank) - positive_counts * (positive_counts - 1) / 2
    auc = 1 - inversion_counts / (positive_counts * negative_counts)
    ndcg = sum_over_positives(discount) / np.bincount(request, discount * (rank < positive_counts[request]))
    request_user = user[rows[offsets]]
    return RequestReplicates(*(compute_mean_replicates(values, request_user, user_count) for values in (auc, ndcg)))
