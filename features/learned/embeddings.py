"""Matrix-factorisation embeddings and item neighbours.

Only the item (or source) factors are stored. A user's embedding is folded in from their history on demand, so it is
always current, a new user has one after a single order, and a version contains no per-user data.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...workspace.kernels import compile_kernel
from ..decay import compute_decay_weights

_HALF_LIFE_DAYS = 90
NEIGHBOUR_COUNT = 40


@dataclass(frozen=True)
class UserItemMatrix:
    """Each user's time-decayed orders as a CSR row of unit L2 norm. Row u is `offsets[u]:offsets[u + 1]`."""

    offsets: NDArray[np.int64]
    user: NDArray[np.int32]
    column: NDArray[np.int32]
    weight: NDArray[np.float32]


def build_user_item_matrix(
    user: NDArray[np.int32], column: NDArray[np.int32], age: NDArray[np.int32], user_count: int
) -> UserItemMatrix:
    """Build a matrix of `user_count` rows from each order's `user` index, `column` index and `age` in days.

    The square root prevents a few frequently ordered items from dominating a user's row.
    """
    pairs, pair_index = np.unique((user.astype(np.int64) << 32) + column, return_inverse=True)
    decayed_counts = np.bincount(pair_index, compute_decay_weights(age, _HALF_LIFE_DAYS).astype(np.float32), len(pairs))
    pair_user = (pairs >> 32).astype(np.int32)
    weight = np.sqrt(decayed_counts / np.maximum(np.bincount(pair_user, decayed_counts)[pair_user], 1e-30)).astype(
        np.float32
    )
    return UserItemMatrix(
        np.searchsorted(pair_user, np.arange(user_count + 1)), pair_user, pairs.astype(np.int32), weight
    )


def compute_affinity(
    matrix: UserItemMatrix,
    vectors: NDArray[np.float32],
    vector_index: NDArray[np.int32],
    user: NDArray,
    column: NDArray,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the dot product and cosine of the embeddings of each (`user`, `column`) pair; NaN if either is missing.

    User embeddings are folded in from `matrix`. `vector_index` maps a column to its row of `vectors`, or to -1.
    """
    dot, cosine = np.full((2, len(user)), np.nan, np.float32)
    _fill_affinity(
        matrix.offsets, vector_index[matrix.column], matrix.weight, vectors, user, vector_index[column], dot, cosine
    )
    return dot, cosine


@compile_kernel(fastmath={"reassoc", "contract"})
def _fill_affinity(
    offsets: NDArray,
    history_index: NDArray,
    weight: NDArray,
    vectors: NDArray,
    user: NDArray,
    query_index: NDArray,
    dot: NDArray,
    cosine: NDArray,
) -> None:
    user_vector, user_squared_norm = np.zeros(vectors.shape[1], np.float32), np.float32(0)
    for row in range(len(user)):
        if row == 0 or user[row] != user[row - 1]:
            user_vector[:], user_squared_norm = 0, np.float32(0)
            for offset in range(offsets[user[row]], offsets[user[row] + 1]):
                if history_index[offset] >= 0:
                    for d in range(len(user_vector)):
                        user_vector[d] += weight[offset] * vectors[history_index[offset], d]
            for d in range(len(user_vector)):
                user_squared_norm += user_vector[d] * user_vector[d]
        if query_index[row] >= 0 and user_squared_norm > 0:
            product = query_squared_norm = np.float32(0)
            for d in range(len(user_vector)):
                product += user_vector[d] * vectors[query_index[row], d]
                query_squared_norm += vectors[query_index[row], d] ** 2
            dot[row], cosine[row] = (
                product,
                product / np.sqrt(user_squared_norm * query_squared_norm + np.float32(1e-30)),
            )


@compile_kernel()
def _accumulate_neighbour_scores(
    items: NDArray, weight: NDArray, neighbours: NDArray, similarity: NDArray, score: NDArray
) -> NDArray:
    """Add each item's weighted similarities to its neighbours' `score`, and return the neighbours that were scored."""
    scored_items, scored_count = np.empty(len(items) * neighbours.shape[1], np.int32), 0
    for offset in range(len(items)):
        if items[offset] >= 0:
            for n in range(neighbours.shape[1]):
                neighbour, contribution = neighbours[items[offset], n], weight[offset] * similarity[items[offset], n]
                if contribution > 0:
                    scored_items[scored_count] = neighbour
                    scored_count += score[neighbour] == 0
                    score[neighbour] += contribution
    return scored_items[:scored_count]


@compile_kernel()
def compute_neighbour_scores(
    offsets: NDArray, history_items: NDArray, weight: NDArray, neighbours: NDArray, similarity: NDArray, item_count: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Multiply a user-item matrix by the item similarity matrix, and return CSR offsets, items and scores.

    `offsets`, `history_items` and `weight` are the user-item matrix in CSR form; a history item is a row of
    `neighbours` and `similarity`, or -1. `item_count` is the number of output columns.
    """
    dense_scores, output_offsets = np.zeros(item_count, np.float32), np.zeros(len(offsets), np.int64)
    max_nonzeros = 0
    for user in range(len(offsets) - 1):
        max_nonzeros += min(item_count, (offsets[user + 1] - offsets[user]) * neighbours.shape[1])
    items, scores = np.empty(max_nonzeros, np.int32), np.empty(max_nonzeros, np.float32)
    for user in range(len(offsets) - 1):
        user_slice = slice(offsets[user], offsets[user + 1])
        output_offset = output_offsets[user]
        for item in _accumulate_neighbour_scores(
            history_items[user_slice], weight[user_slice], neighbours, similarity, dense_scores
        ):
            items[output_offset], scores[output_offset], dense_scores[item] = item, dense_scores[item], 0
            output_offset += 1
        output_offsets[user + 1] = output_offset
    return output_offsets, items[: output_offsets[-1]], scores[: output_offsets[-1]]


@compile_kernel()
def gather_sparse_values(
    offsets: NDArray, items: NDArray, values: NDArray, item_count: int, user: NDArray, item: NDArray
) -> NDArray:
    """Return the value at each (`user`, `item`) of a CSR matrix, or 0. `user` must be sorted.

    The matrix is `offsets`, `items` and `values`, and has `item_count` columns.
    """
    dense, gathered = np.zeros(item_count, np.float32), np.empty(len(user), np.float32)
    for row in range(len(user)):
        if row == 0 or user[row] != user[row - 1]:
            if row:
                for offset in range(offsets[user[row - 1]], offsets[user[row - 1] + 1]):
                    dense[items[offset]] = 0
            for offset in range(offsets[user[row]], offsets[user[row] + 1]):
                dense[items[offset]] = values[offset]
        gathered[row] = dense[item[row]]
    return gathered
