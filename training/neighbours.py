"""Item-to-item nearest neighbours, by the users who ordered both items."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..features.learned.embeddings import NEIGHBOUR_COUNT
from ..workspace.kernels import compile_kernel

_MAX_ITEMS_PER_USER = 300  # The number of pairs is quadratic in it, and the lowest weights add little.
_SHRINKAGE = 0.01


def find_nearest_items(matrix: sparse.csr_array) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return each item's neighbour indices and similarities, by a shrunk cosine of the user-item `matrix`'s columns."""
    user = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    order = np.lexsort((-matrix.data, user))
    kept = order[np.arange(len(order)) - matrix.indptr[user] < _MAX_ITEMS_PER_USER]
    by_user = sparse.csr_array((matrix.data[kept], (user[kept], matrix.indices[kept])), matrix.shape)
    by_item = by_user.T.tocsr()
    norm = np.sqrt(by_item.power(2).sum(axis=1) + np.float32(_SHRINKAGE))
    return _find_neighbours(*_get_csr_arrays(by_item), *_get_csr_arrays(by_user), norm.astype(np.float32))


def _get_csr_arrays(matrix: sparse.csr_array) -> tuple[NDArray, NDArray, NDArray]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data


@compile_kernel()
def _find_neighbours(
    item_offsets: NDArray,
    buyers: NDArray,
    buyer_weight: NDArray,
    user_offsets: NDArray,
    items: NDArray,
    item_weight: NDArray,
    norm: NDArray,
) -> tuple[NDArray, NDArray]:
    item_count = len(norm)
    nearest, similarity = (
        np.zeros((item_count, NEIGHBOUR_COUNT), np.int32),
        np.zeros((item_count, NEIGHBOUR_COUNT), np.float32),
    )
    dot_products, touched = np.zeros(item_count, np.float32), np.empty(item_count + 1, np.int32)
    for item in range(item_count):
        count = 0
        for buyer_offset in range(item_offsets[item], item_offsets[item + 1]):
            for offset in range(user_offsets[buyers[buyer_offset]], user_offsets[buyers[buyer_offset] + 1]):
                touched[count] = items[offset]
                count += dot_products[items[offset]] == 0
                dot_products[items[offset]] += buyer_weight[buyer_offset] * item_weight[offset] + np.float32(1e-30)
        for other in touched[:count]:
            cosine, dot_products[other] = dot_products[other] / (norm[item] * norm[other]), 0
            if other != item and cosine > similarity[item, -1]:
                rank = NEIGHBOUR_COUNT - 1
                while rank and similarity[item, rank - 1] < cosine:
                    nearest[item, rank], similarity[item, rank] = nearest[item, rank - 1], similarity[item, rank - 1]
                    rank -= 1
                nearest[item, rank], similarity[item, rank] = other, cosine
    return nearest, similarity
