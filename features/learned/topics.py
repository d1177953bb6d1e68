"""Topics: clusters of items that are ordered consecutively (Chen et al. 2021, section 5.1)."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..orders import Orders

_POWER_ITERATIONS = 5
_CLUSTER_ITERATIONS = 12
_SAMPLE_PER_TOPIC = 64
_SMOOTHING = 10


def choose_topic_count(item_count: int) -> int:
    """Return the square root of `item_count`, at least 2: 60 topics for 3,600 items, about 3,000 for 10 million."""
    return max(round(item_count**0.5), 2)


class CooccurrenceMatrix:
    """Symmetric co-occurrence counts of items in one basket or in a user's consecutive baskets, as a linear operator.

    The matrix, of size `item_count` squared, is never materialised. The lines of a basket in `orders` are unordered, so
    each has weight 1 / sqrt(basket size). An item does not co-occur with itself.
    """

    def __init__(self, orders: Orders, item_count: int) -> None:
        user = orders.user
        basket_starts = np.flatnonzero((np.diff(user, prepend=-1) != 0) | (np.diff(orders.day, prepend=-1) != 0))
        offsets = np.append(basket_starts, len(user))
        basket_sizes = np.diff(offsets)
        weight = np.repeat(basket_sizes**-0.5, basket_sizes).astype(np.float32)
        self.baskets = sparse.csr_array((weight, orders.item, offsets), shape=(len(basket_starts), item_count))
        same_user = (np.diff(user[basket_starts]) == 0).astype(np.float32)
        diagonal_length = max(len(basket_starts), 1)
        self.adjacency = sparse.diags_array(
            [same_user, np.ones(diagonal_length, np.float32), same_user], offsets=[-1, 0, 1]
        ).tocsr()
        self.adjacency.resize(len(basket_starts), len(basket_starts))
        self.order_counts = np.bincount(orders.item, minlength=item_count)

    @cached_property
    def diagonal(self) -> NDArray[np.float32]:
        """Each item's co-occurrence with itself, which `__matmul__` subtracts."""
        return self.baskets.multiply(self.adjacency @ self.baskets).sum(axis=0)[:, None]

    def __matmul__(self, columns: NDArray) -> NDArray[np.float32]:
        return self.baskets.T @ (self.adjacency @ (self.baskets @ columns)) - self.diagonal * columns


def compute_item_factors(cooccurrence: CooccurrenceMatrix, dimensions: int, seed: int) -> NDArray[np.float32]:
    """Return `dimensions` leading eigenvectors of the degree-normalised `cooccurrence`, as item factors.

    They are found by subspace iteration (Halko et al. 2011) from a random basis drawn with `seed`. The first
    eigenvector encodes only popularity, and is omitted. Unused dimensions are zero.
    """
    item_count = len(cooccurrence.order_counts)
    degree = np.maximum(cooccurrence @ np.ones((item_count, 1), np.float32), 0)
    scale = ((degree + _SMOOTHING) ** -0.5).astype(np.float32)
    trivial_eigenvector = degree * scale / max(np.linalg.norm(degree * scale), 1e-9)

    def apply_operator(basis: NDArray) -> NDArray:
        image = scale * (cooccurrence @ (scale * basis))
        return image - trivial_eigenvector @ (trivial_eigenvector.T @ image)

    basis = np.random.default_rng(seed).standard_normal((item_count, min(dimensions, item_count)), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = _orthonormalise_columns(apply_operator(basis))
    image = apply_operator(basis)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ image)
    factors = np.zeros((item_count, dimensions), np.float32)
    factors[:, : len(eigenvalues)] = image @ (eigenvectors * (eigenvalues > 0))[:, ::-1]
    return factors


def _orthonormalise_columns(columns: NDArray) -> NDArray[np.float32]:
    """Orthonormalise `columns` through their small Gram matrix, many times faster than QR. Drop dependent columns."""
    eigenvalues, eigenvectors = np.linalg.eigh((columns.T @ columns).astype(np.float64))
    is_independent = eigenvalues > max(eigenvalues.max(initial=0) * 1e-5, 1e-12)
    return columns @ (eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])).astype(np.float32)


def normalise_rows(vectors: NDArray) -> NDArray[np.float32]:
    """Scale each row of `vectors` to unit L2 norm. A zero row stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def cluster_items(factors: NDArray, order_counts: NDArray, cluster_count: int, seed: int) -> NDArray[np.int32]:
    """Return each item's topic, by spherical k-means on `factors` with at most `cluster_count` clusters.

    The centres are fitted on a sample weighted by `order_counts` and drawn with `seed`. An item whose factors are all
    zero has no topic (-1).
    """
    rng, points = np.random.default_rng(seed), normalise_rows(factors)
    assigned = np.flatnonzero(points.any(axis=1))
    topic = np.full(len(points), -1, np.int32)
    if not len(assigned):
        return topic
    sampling_keys = rng.exponential(size=len(assigned)) / order_counts[assigned]
    sample = points[assigned[np.argsort(sampling_keys, kind="stable")[: max(cluster_count * _SAMPLE_PER_TOPIC, 4096)]]]
    centres = _initialise_centres(sample[: max(8 * cluster_count, 4096)], min(cluster_count, len(sample)), rng)
    for _ in range(_CLUSTER_ITERATIONS):
        membership = (
            np.ones(len(sample), np.float32),
            (_find_nearest_centres(sample, centres), np.arange(len(sample))),
        )
        centres = normalise_rows(
            sparse.csr_array(membership, shape=(len(centres), len(sample))) @ sample + 1e-3 * centres
        )
    topic[assigned] = _find_nearest_centres(points, centres)[assigned]
    return topic


def _initialise_centres(points: NDArray, centre_count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Choose centres by greedy k-means++ (Arthur and Vassilvitskii 2007): each is the best of 4 sampled candidates."""
    chosen, distance = [], np.full(len(points), 2.0, np.float32)
    for _ in range(centre_count):
        cumulative_distance = np.cumsum(distance + 1e-9, dtype=np.float64)
        candidates = np.searchsorted(cumulative_distance, rng.random(4) * cumulative_distance[-1])
        distances = np.clip(1 - points[candidates] @ points.T, 0, distance)
        best = distances.sum(axis=1).argmin()
        chosen.append(candidates[best])
        distance = distances[best]
    return points[chosen]


def _find_nearest_centres(points: NDArray, centres: NDArray) -> NDArray[np.int64]:
    return np.concatenate([(points[i : i + 4096] @ centres.T).argmax(axis=1) for i in range(0, len(points), 4096)])


def extend_topics(cooccurrence: CooccurrenceMatrix, topic: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return `topic` with each -1 replaced by the topic with the highest `cooccurrence`, relative to topic size."""
    assigned, unassigned = np.flatnonzero(topic >= 0), np.flatnonzero(topic < 0)
    if not len(assigned) or not len(unassigned):
        return topic
    topic_size = np.bincount(topic[assigned], cooccurrence.order_counts[assigned]) + _SMOOTHING
    membership = sparse.csr_array(
        (topic_size[topic[assigned]] ** -0.5, (assigned, topic[assigned])), shape=(len(topic), len(topic_size))
    )
    votes = ((cooccurrence.baskets[:, unassigned].T @ cooccurrence.adjacency) @ cooccurrence.baskets) @ membership
    extended = topic.copy()
    extended[unassigned] = np.where(votes.sum(axis=1) > 0, votes.argmax(axis=1), -1)
    return extended
