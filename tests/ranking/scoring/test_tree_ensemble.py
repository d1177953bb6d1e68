import lightgbm as lgb
import numpy as np
import pytest
from morrow.ranking.scoring.feature_importance import compute_split_gains
from morrow.ranking.scoring.tree_ensemble import ROWS_PER_THREAD, TreeEnsemble

EDGE_VALUES = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-35, -1e-35, 1e-40, -0.5, -1, 2.5, 31, 32, 1e6]


def generate_data(rng, row_count):
    matrix = rng.normal(size=(row_count, 6)).astype(np.float32)
    matrix[:, 3] = rng.poisson(0.5, row_count)
    matrix[:, 4] = rng.integers(0, 70, row_count)
    matrix[:, 5] = rng.integers(0, 3, row_count)
    target = np.sin(3 * matrix[:, 0]) + matrix[:, 1] * matrix[:, 3] + matrix[:, 4] % 3 + matrix[:, 5] * matrix[:, 2]
    matrix[rng.random(row_count) < 0.2, 1] = np.nan
    matrix[rng.random(row_count) < 0.1, 4] = np.nan
    return matrix, target


def train_booster(matrix, target, round_count=30, **params):
    params = {"verbose": -1, "num_threads": 1, "num_leaves": 64, "min_data_in_leaf": 5} | params
    return lgb.train(params, lgb.Dataset(matrix, target, categorical_feature=[4, 5]), round_count)


@pytest.mark.parametrize(
    "params",
    [{}, {"zero_as_missing": True}, {"use_missing": False}, {"max_bin": 2000, "num_leaves": 256}, {"num_leaves": 2}],
)
def test_scores_are_bit_identical_to_lightgbm(params):
    rng = np.random.default_rng(0)
    booster = train_booster(*generate_data(rng, 4000), **params)
    matrix, _ = generate_data(rng, ROWS_PER_THREAD + 300)
    thresholds = booster.trees_to_dataframe().query("decision_type == '<='").threshold.to_numpy(float).clip(-1e30, 1e30)
    edge_mask = rng.random(matrix.shape) < 0.1
    matrix[edge_mask] = rng.choice(EDGE_VALUES, edge_mask.sum())
    matrix[:1000, :3] = rng.choice(thresholds, (1000, 3))
    forest = TreeEnsemble(booster.model_to_string())
    expected = booster.predict(matrix, raw_score=True, num_threads=1)
    np.testing.assert_array_equal(forest.predict(matrix), expected)
    np.testing.assert_array_equal(forest.predict(matrix[7:8]), expected[7:8])
    assert len(forest.predict(matrix[:0])) == 0


def test_columns_map_features_into_wider_matrix():
    matrix, target = generate_data(np.random.default_rng(1), 500)
    forest = TreeEnsemble(train_booster(matrix, target, 5).model_to_string())
    columns = np.array([7, 0, 3, 2, 8, 5], np.int32)
    wide_matrix = np.ones((500, 9), np.float32)
    wide_matrix[:, columns] = matrix
    np.testing.assert_array_equal(forest.predict(wide_matrix, columns), forest.predict(matrix))
    with pytest.raises(ValueError, match="6 features"):
        forest.predict(matrix, columns)


def test_model_without_splits_predicts_constant():
    matrix, _ = generate_data(np.random.default_rng(2), 50)
    assert (
        TreeEnsemble(train_booster(matrix, np.full(50, 3.0)).model_to_string()).predict(matrix).tolist() == [3.0] * 50
    )


@pytest.mark.parametrize("params", [{"objective": "multiclass", "num_class": 3}, {"linear_tree": True}])
def test_unsupported_model_types_raise_value_error(params):
    matrix, _ = generate_data(np.random.default_rng(3), 300)
    with pytest.raises(ValueError, match=r"one output|constant leaves"):
        TreeEnsemble(train_booster(matrix, matrix[:, 5].copy(), 2, **params).model_to_string())


def test_split_gains_match_lightgbm():
    booster = train_booster(*generate_data(np.random.default_rng(0), 2000))
    importance = compute_split_gains(booster.model_to_string())
    assert importance["gain"].is_sorted(descending=True)
    np.testing.assert_allclose(importance.sort("feature")["gain"], booster.feature_importance("gain"), rtol=1e-5)
