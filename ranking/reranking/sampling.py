"""Top-K selection from scored candidates: the first K' greedily, and the rest sampled from the policy."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SelectedCandidates(NamedTuple):
    """Indices of the selected candidates, sorted by user and rank, with each one's selection probability."""

    candidate_index: NDArray[np.intp]
    rank: NDArray[np.int32]
    propensity: NDArray[np.float64]


def derive_user_seed(seed: int, day: int, user_id: str) -> int:
    """Derive a 64-bit sampling seed from the version's `seed`, `day` (day number since 1970) and `user_id`."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {day} {user_id}".encode(), digest_size=8).digest())


def compute_ranks(user: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return 1, 2, ... within each run of equal values in the sorted array `user`."""
    return (np.arange(1, len(user) + 1) - np.searchsorted(user, user)).astype(np.int32)


def select_top_k(
    user: NDArray, score: NDArray, log_pi: NDArray, k: int, greedy_count: int, seeds: Sequence[int]
) -> SelectedCandidates:
    """Select `k` candidates per user: the best `greedy_count` by `score`, and the rest sampled without replacement.

    `user` (sorted user indices), `score` and `log_pi` (the policy's log-probability) have one value per candidate, and
    `seeds` has one per user. Each list is sorted by `score`.

    This follows Chen et al. 2019, section 5. Sampling takes the largest Gumbel-perturbed values of `log_pi`. Given the
    largest unselected key, an item's inclusion probability is exact (Kool et al. 2019), and is its propensity.
    """
    offsets = np.searchsorted(user, np.arange(len(seeds) + 1))
    selected, propensity = [np.empty(0, np.intp)], np.ones(len(user))
    for start, end, seed in zip(offsets[:-1], offsets[1:], seeds, strict=True):
        order = start + np.argsort(-score[start:end], kind="stable")
        if greedy_count < k < len(order):
            remaining = order[greedy_count:]
            keys = log_pi[remaining] + np.random.default_rng(seed).gumbel(size=end - start)[remaining - start]
            by_key = np.argsort(-keys, kind="stable")
            sampled = remaining[np.sort(by_key[: k - greedy_count])]
            propensity[sampled] = -np.expm1(-np.exp(np.minimum(log_pi[sampled] - keys[by_key[k - greedy_count]], 30)))
            order = np.concatenate([order[:greedy_count], sampled])
        selected.append(order[:k])
    candidate_index = np.concatenate(selected)
    return SelectedCandidates(candidate_index, compute_ranks(user[candidate_index]), propensity[candidate_index])


def select_random_k(user: NDArray[np.int32], k: int, seed: int) -> SelectedCandidates:
    """Select `k` candidates per user uniformly at random with `seed`. `user` is each candidate's user index, sorted.

    The propensity is the probability of the item at its rank.
    """
    order = np.lexsort((np.random.default_rng(seed).random(len(user)), user))
    rank = compute_ranks(user)
    candidate_index = order[rank <= k]
    return SelectedCandidates(candidate_index, rank[rank <= k], 1 / np.bincount(user)[user[candidate_index]])
