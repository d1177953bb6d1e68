"""Top-k search over the items that a user never ordered, and the total softmax mass of those items."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...workspace.kernels import compile_kernel

_LOGITS_PER_BLOCK = 2**21  # Small enough to fit in the CPU cache.


class UserItemPairs(NamedTuple):
    """Item indices by user, in CSR form: user u has `item[offsets[u]:offsets[u + 1]]`."""

    offsets: NDArray[np.int64]
    item: NDArray[np.int32]

    @property
    def user(self) -> NDArray[np.int32]:
        """The user index of each element of `item`."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))


class SearchResult(NamedTuple):
    """Each user's top items, unsorted and padded with logits of -inf, and the log-sum-exp of all searched logits."""

    item: NDArray[np.int32]
    logit: NDArray[np.float32]
    log_mass: NDArray[np.float64]


class ItemSearch(Protocol):
    """A search for the top `k` items of each row of `queries`, excluding the user's items in `history`."""

    def __call__(self, queries: NDArray, history: UserItemPairs, k: int) -> SearchResult: ...


def invert_indices(items: NDArray, size: int) -> NDArray[np.int32]:
    """Return, for each item index below `size`, its index in `items`, or -1."""
    index = np.full(size, -1, np.int32)
    index[items] = np.arange(len(items))
    return index


def draw_systematic_sample(
    expected: NDArray, cumulative: NDArray, offset: float
) -> tuple[NDArray, NDArray[np.float32]]:
    """Return distinct sampled indices and their log weights, where index i is drawn `expected[i]` times on average.

    A weight is the inverse inclusion probability (Horvitz and Thompson 1952). `cumulative` is the cumulative sum of
    `expected`, and `offset` is uniform in [0, 1).
    """
    sampled = np.unique(np.searchsorted(cumulative[:-1], offset + np.arange(round(cumulative[-1])), side="right"))
    return sampled.astype(np.int32), -np.log(np.minimum(expected[sampled], 1)).astype(np.float32)


def reduce_logits(logits: NDArray, items: NDArray, k: int) -> SearchResult:
    """Return the top `k` and the log-sum-exp of each row of `logits`, which is overwritten.

    `items` gives the item index of each column, in one row per user or one row for all users.
    """
    index = np.zeros((len(logits), min(k, logits.shape[1])), np.int64)
    top_logits = np.full(index.shape, -np.inf, np.float32)
    _select_top_logits(logits, index, top_logits)
    max_logit = top_logits.max(axis=1, initial=-1e30, keepdims=True)
    logits -= max_logit
    mass = np.exp(logits, out=logits).sum(axis=1).astype(np.float64)
    with np.errstate(divide="ignore"):
        return SearchResult(np.take_along_axis(items, index, axis=1), top_logits, np.log(mass) + max_logit[:, 0])


@compile_kernel()
def _select_top_logits(logits: NDArray, indices: NDArray, top_logits: NDArray) -> None:
    """Keep a min-heap of each row's largest `logits`. Ties keep the lower index."""
    k = top_logits.shape[1]
    for user in range(len(logits)):
        row, index, heap = logits[user], indices[user], top_logits[user]
        for first in range(0, len(row), 64):
            block, heap_min, any_better = row[first : first + 64], heap[0], False
            for j in range(len(block)):
                any_better |= block[j] > heap_min
            for j in range(len(block) if any_better else 0):
                value, node = block[j], 0
                if value <= heap[0]:
                    continue
                while 2 * node + 1 < k:
                    child = 2 * node + 1
                    other = min(child + 1, k - 1)
                    if heap[other] < heap[child] or (heap[other] == heap[child] and index[other] > index[child]):
                        child = other
                    if heap[child] >= value:
                        break
                    heap[node], index[node], node = heap[child], index[child], child
                heap[node], index[node] = value, first + j


class ExactSearch:
    """Exhaustive search over the item indices `items`, which have one row of `vectors` each.

    `base_logits` holds the user-independent term of the logit for every item index.
    """

    def __init__(self, items: NDArray, vectors: NDArray, base_logits: NDArray) -> None:
        # Visiting the most probable items first minimises heap updates.
        order = np.argsort(-base_logits[items], kind="stable")
        self.items, self.vectors, self.base_logits = items[order], vectors[order], base_logits[items[order]]
        self.index_by_item = invert_indices(self.items, len(base_logits))

    def __call__(self, queries: NDArray, history: UserItemPairs, k: int) -> SearchResult:
        user, index, results = history.user, self.index_by_item[history.item], []
        batch_size = max(_LOGITS_PER_BLOCK // max(len(self.items), 1), 16)
        for first in range(0, max(len(queries), 1), batch_size):
            logits = queries[first : first + batch_size] @ self.vectors.T
            logits += self.base_logits
            pairs = np.arange(history.offsets[first], history.offsets[first + len(logits)])
            pairs = pairs[index[pairs] >= 0]
            logits[user[pairs] - first, index[pairs]] = -np.inf
            results.append(reduce_logits(logits, self.items[None], k))
        return SearchResult(*map(np.concatenate, zip(*results, strict=True)))


class RareSearch:
    """Search over `items` that have no embedding, whose logits are `base_logits[items]` for every user."""

    def __init__(self, items: NDArray, base_logits: NDArray) -> None:
        self.items = items[np.argsort(-base_logits[items], kind="stable")]
        self.base_logits, self.index_by_item = base_logits[self.items], invert_indices(self.items, len(base_logits))
        self.mass = np.exp(self.base_logits.astype(np.float64))
        self.total_mass = self.mass.sum()

    def __call__(self, queries: NDArray, history: UserItemPairs, k: int) -> SearchResult:
        index = self.index_by_item[history.item]
        user, index = history.user[index >= 0], index[index >= 0]
        depth = min(k + int(np.bincount(user).max(initial=0)), len(self.items))
        logits = np.tile(self.base_logits[:depth], (len(queries), 1))
        logits[user[index < depth], index[index < depth]] = -np.inf
        mass = self.total_mass - np.bincount(user, self.mass[index], len(queries))
        with np.errstate(divide="ignore"):
            return reduce_logits(logits, self.items[None], k)._replace(log_mass=np.log(np.maximum(mass, 0)))
