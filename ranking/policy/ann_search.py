"""Approximate search for large catalogues: a Faiss inverted file retrieves items, which are then scored exactly."""

from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from ...workspace.cores import get_cpu_count
from .exact_search import ExactSearch, SearchResult, UserItemPairs, draw_systematic_sample, reduce_logits
from .network import compute_pair_dots

# The day's most probable items are always scored, because the index has only its build day's popularity.
_TOP_ITEM_COUNT = 4096
_NORMALISER_SAMPLE_SIZE = 2048  # Items sampled to estimate the rest of the softmax normaliser.
_MIN_PROBES = 32
_MAX_PROBED_FRACTION = 1 / 3  # Of the inverted lists. Above it, exact search is about as fast.
_TUNING_K, _TARGET_RECALL = 200, 0.98


class IndexBuildResult(NamedTuple):
    """The result of `build_index`. `serialized` is None if the target recall needs too many probes."""

    serialized: NDArray[np.uint8] | None
    probe_count: int
    recall: float


def build_index(vectors: NDArray, base_logits: NDArray, queries: NDArray, seed: int) -> IndexBuildResult:
    """Build an inner-product index of `vectors` and `base_logits`, to be searched with (query, 1).

    `base_logits` is the user-independent term of each row's logit, and `seed` seeds k-means. The number of inverted
    lists to probe depends on how the embeddings cluster, so it is tuned on `queries`.
    """
    faiss.omp_set_num_threads(get_cpu_count())
    points = np.column_stack([vectors, base_logits - base_logits.mean()])
    dimensions, list_count = points.shape[1], 2 * int(len(points) ** 0.5)
    # Inverted lists are clustered by distance, which keeps them compact, but probed by inner product, like a logit.
    kmeans = faiss.Kmeans(
        dimensions, list_count, niter=8, seed=seed % 2**31, min_points_per_centroid=1, max_points_per_centroid=48
    )
    kmeans.train(points)
    index = faiss.IndexIVFScalarQuantizer(
        kmeans.index, dimensions, list_count, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT, False
    )
    index.train(points)
    index.add(points)
    inner_product_quantizer = faiss.IndexFlatIP(dimensions)
    inner_product_quantizer.add(np.asarray(kmeans.centroids))
    index.quantizer = inner_product_quantizer
    recall = _tune_probe_count(index, points, np.column_stack([queries, np.ones(len(queries), np.float32)]))
    return IndexBuildResult(faiss.serialize_index(index) if recall >= _TARGET_RECALL else None, index.nprobe, recall)


def _tune_probe_count(index: faiss.IndexIVF, points: NDArray, queries: NDArray) -> float:
    """Double `index.nprobe` up to its limit until the recall on `queries` reaches the target. Return that recall."""
    exact_top = faiss.knn(queries, points, _TUNING_K, faiss.METRIC_INNER_PRODUCT)[1]
    in_top_items = np.isin(exact_top, np.argsort(-points[:, -1], kind="stable")[:_TOP_ITEM_COUNT])
    index.nprobe, max_probes = _MIN_PROBES, int(_MAX_PROBED_FRACTION * index.nlist)
    while True:
        retrieved = index.search(queries, _get_shortlist_size(_TUNING_K))[1]
        recall = float((in_top_items | (exact_top[:, :, None] == retrieved[:, None]).any(axis=2)).mean())
        if recall >= _TARGET_RECALL or index.nprobe >= max_probes:
            return recall
        index.nprobe = min(2 * index.nprobe, max_probes)


def _get_shortlist_size(k: int) -> int:
    """Return more than `k`, because the index ranks by quantized embeddings."""
    return k + k // 2


class IndexSearch:
    """Approximate search with `index` over the item indices `items`, whose embeddings are `vectors[rows[items]]`.

    `base_logits` holds the user-independent term of the logit for every item index.
    """

    def __init__(
        self, index: faiss.Index, items: NDArray, rows: NDArray, vectors: NDArray, base_logits: NDArray
    ) -> None:
        self.index, self.rows, self.vectors, self.base_logits = index, rows, vectors, base_logits
        top_items, tail_items = np.split(
            items[np.argsort(-base_logits[items], kind="stable")], [min(_TOP_ITEM_COUNT, len(items) // 2)]
        )
        self.top_item_search = ExactSearch(top_items, vectors[rows[top_items]], base_logits)
        self.item_of_row = np.full(len(vectors), -1, np.int32)
        self.item_of_row[rows[tail_items]] = tail_items
        self.bitmap = np.packbits(self.item_of_row >= 0, bitorder="little")
        self.selector = faiss.IDSelectorBitmap(len(self.bitmap), faiss.swig_ptr(self.bitmap))
        # When few items are allowed, proportionally more inverted lists must be probed to visit as many of them.
        inverted_file = faiss.extract_index_ivf(index)
        probe_count = min(
            round(max(inverted_file.nprobe, _MIN_PROBES) * len(vectors) / len(items)), inverted_file.nlist
        )
        self.parameters = faiss.SearchParametersIVF()
        self.parameters.sel, self.parameters.nprobe = self.selector, probe_count

        mass = np.exp(base_logits[tail_items].astype(np.float64))
        expected = _NORMALISER_SAMPLE_SIZE * mass / mass.sum()
        sampled, log_weight = draw_systematic_sample(expected, np.cumsum(expected), 0.5)
        order = np.argsort(tail_items[sampled])
        self.sample = tail_items[sampled][order]
        self.sample_vectors, self.sample_base_logits = (
            vectors[rows[self.sample]],
            base_logits[self.sample] + log_weight[order],
        )

    def __call__(self, queries: NDArray, history: UserItemPairs, k: int) -> SearchResult:
        top_result = self.top_item_search(queries, history, k)
        items, logits = np.zeros((len(queries), k), np.int32), np.full((len(queries), k), -np.inf, np.float32)
        log_mass = top_result.log_mass.copy()
        for user, query in enumerate(queries):
            history_items = history.item[history.offsets[user] : history.offsets[user + 1]]
            point = np.append(query, np.float32(1))[None]
            rows = self.index.search(point, _get_shortlist_size(k) + len(history_items), params=self.parameters)[1][0]
            retrieved = self.item_of_row[rows[rows >= 0]]
            retrieved = retrieved[~np.isin(retrieved, history_items, assume_unique=True, kind="sort")]
            dots = compute_pair_dots(
                queries, np.full(len(retrieved), user, np.int32), self.vectors, self.rows[retrieved]
            )
            result = reduce_logits((dots + self.base_logits[retrieved])[None], retrieved[None], k)
            items[user, : result.item.shape[1]], logits[user, : result.item.shape[1]] = result.item[0], result.logit[0]
            remaining_log_mass = self._estimate_remaining_log_mass(query, np.append(retrieved, history_items))
            log_mass[user] = np.logaddexp.reduce([log_mass[user], result.log_mass[0], remaining_log_mass])
        return SearchResult(np.hstack([top_result.item, items]), np.hstack([top_result.logit, logits]), log_mass)

    def _estimate_remaining_log_mass(self, query: NDArray, counted_items: NDArray) -> float:
        mass = np.exp((self.sample_vectors @ query + self.sample_base_logits).astype(np.float64))
        index = np.searchsorted(self.sample[:-1], counted_items)
        mass[index[self.sample[index] == counted_items]] = 0
        return float(np.log(max(mass.sum(), 1e-300)))
