import numpy as np
import polars as pl
import pytest
from morrow.features.aggregates import MEASURES, DailyAggregates
from morrow.features.capabilities import LogCapabilities
from morrow.features.groups.counts import compute_count_features
from morrow.features.learned.artifacts import build_user_source_matrix
from morrow.features.learned.embeddings import (
    build_user_item_matrix,
    compute_affinity,
    compute_neighbour_scores,
    gather_sparse_values,
)
from morrow.features.position_bias import fit_position_weights
from morrow.features.windows import KeyArrays


def test_embeddings_and_neighbour_scores_equal_dense_products():
    rng = np.random.default_rng(0)
    user, item, age = (rng.integers(0, upper_bound, 60).astype(np.int32) for upper_bound in (5, 12, 200))
    matrix, dense = build_user_item_matrix(user, item, age, 6), np.zeros((6, 12))
    np.add.at(dense, (user, item), 0.5 ** (age / 90))
    dense[:5] = np.sqrt(dense[:5] / dense[:5].sum(1, keepdims=True))
    query_user, query_item = (indices.ravel().astype(np.int32) for indices in np.indices((6, 12)))

    vectors, item_indices = rng.normal(size=(12, 4)).astype(np.float32), np.arange(12, dtype=np.int32)
    dot, cosine = compute_affinity(matrix, vectors, item_indices, query_user, query_item)
    user_vectors = dense[:5] @ vectors
    np.testing.assert_allclose(dot[:60].reshape(5, 12), user_vectors @ vectors.T, atol=1e-5)
    norm_products = np.outer(np.linalg.norm(user_vectors, axis=1), np.linalg.norm(vectors, axis=1))
    np.testing.assert_allclose(cosine[:60].reshape(5, 12), user_vectors @ vectors.T / norm_products, atol=1e-5)
    assert np.isnan(dot[60:]).all()

    neighbours = rng.permuted(np.tile(item_indices, (12, 1)), axis=1)[:, :3].copy()
    similarity, dense_similarity = rng.random((12, 3)).astype(np.float32), np.zeros((12, 12))
    np.put_along_axis(dense_similarity, neighbours, similarity, 1)
    scores = compute_neighbour_scores(matrix.offsets, matrix.column, matrix.weight, neighbours, similarity, 12)
    np.testing.assert_allclose(
        gather_sparse_values(*scores, 12, query_user, query_item).reshape(6, 12), dense @ dense_similarity, atol=1e-5
    )


def make_impressions(row, impression_count, order_count, is_random):
    ordered = pl.Series(np.arange(impression_count) < order_count)
    return pl.DataFrame({"ordered": ordered, "viewed": ordered}).with_columns(
        shown=True, row=row, slot=0, random=is_random
    )


def test_position_weight_is_inverse_of_randomised_order_rate():
    random_traffic = [
        make_impressions(0, 10_000, 3000, True),
        make_impressions(1, 10_000, 1000, True),
        make_impressions(2, 10_000, 0, True),
    ]
    position_weights = fit_position_weights(
        pl.concat([*random_traffic, make_impressions(0, 10_000, 9000, False)]).lazy()
    )
    measures = np.zeros((3, len(MEASURES)), np.float32)
    measures[:, MEASURES.index("orders")] = 1
    user, zeros, row = np.arange(3, dtype=np.int32), np.zeros(3, np.int32), np.arange(3, dtype=np.int16)
    capabilities = LogCapabilities(impressions=True, views=True, value=False, source=False, position=True)
    (features,) = compute_count_features(
        DailyAggregates(user, zeros, zeros, zeros, row, row * 0, measures),
        KeyArrays(user, zeros + 1, zeros, zeros),
        ["user"],
        capabilities,
        position_weights,
    )
    assert features.get_column("user_orders_7d").tolist() == [1, 1, 1]
    assert features.get_column("user_normalised_orders_7d") == pytest.approx([4 / 9, 4 / 3, 10], rel=0.01)


def test_user_source_matrix_ignores_views_outside_retention_window():
    measures = np.zeros((3, len(MEASURES)), np.float32)
    measures[:, MEASURES.index("views")], measures[0, MEASURES.index("orders_source")] = 1, 1
    zeros, day = np.zeros(3, np.int32), np.array([0, 79, 80], np.int32)
    aggregates = DailyAggregates(zeros, day, zeros, np.arange(3, dtype=np.int32), zeros, zeros, measures)
    assert build_user_source_matrix(aggregates, 200, 1).column.tolist() == [0, 2]
