import numpy as np
import polars as pl
import pytest
from morrow.evaluation.metrics import jackknife
from morrow.evaluation.metrics.drift import compute_feature_drift, compute_shift
from morrow.evaluation.metrics.jackknife import Estimate
from scipy import stats
from sklearn import metrics


def generate_predictions(seed, user_count=40, rows_per_user=30):
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(user_count), rows_per_user)
    signal = rng.normal(size=len(user))
    label = rng.random(len(user)) < 1 / (1 + np.exp(1.5 - signal))
    return user, label, (signal + rng.normal(size=len(user))).round(1)


@pytest.mark.parametrize("seed", range(5))
def test_auc_and_standard_error_match_leave_one_user_out(seed):
    user, label, score = generate_predictions(seed)
    expected = [metrics.roc_auc_score(label[user != u], score[user != u]) for u in range(-1, 40)]
    actual = jackknife.compute_auc_replicates(score, label, user, 40)
    assert actual[0] == pytest.approx(expected[0], abs=1e-12)
    assert Estimate.from_replicates(actual).error == pytest.approx(
        Estimate.from_replicates(np.array(expected)).error, rel=0.02
    )


def test_log_loss_matches_scikit_learn():
    user, label, score = generate_predictions(0)
    probability = 1 / (1 + np.exp(-score))
    assert jackknife.compute_log_loss_replicates(probability, label, user, 40)[0] == pytest.approx(
        metrics.log_loss(label, probability)
    )


def test_standard_error_of_mean_matches_scipy():
    values = np.random.default_rng(0).uniform(size=30)
    estimate = Estimate.from_replicates(jackknife.compute_mean_replicates(values, np.arange(30), 30))
    assert estimate.error == pytest.approx(stats.sem(values))
    assert (estimate.get_lower_bound(0.025), estimate.get_upper_bound(0.025)) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


def test_distinct_count_has_leave_one_user_out_replicates():
    group, user = np.array([0, 1, 1, 4, 5]), np.array([0, 0, 1, 2, 2])
    assert jackknife.compute_distinct_count_replicates(group, user, 3).tolist() == [4, 3, 4, 2]


def test_user_clustering_controls_type_1_error_unlike_row_level_delong():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(60), 30)
    rejection_counts = {"rows": 0, "users": 0}
    for _ in range(400):
        signal = rng.normal(size=60)[user] + rng.normal(size=len(user))
        label = rng.random(len(user)) < 1 / (1 + np.exp(1.5 - signal))
        # Two models of equal quality, each with errors that are correlated within a user.
        first_scores, second_scores = (
            signal + rng.normal(size=60)[user] + rng.normal(size=len(user)) for _ in range(2)
        )
        for name, unit in {"rows": np.arange(len(user)), "users": user}.items():
            difference = Estimate.from_replicates(
                np.subtract(
                    *(
                        jackknife.compute_auc_replicates(scores, label, unit, unit[-1] + 1)
                        for scores in (first_scores, second_scores)
                    )
                )
            )
            rejection_counts[name] += difference.get_lower_bound(0.025) > 0 or difference.get_upper_bound(0.025) < 0
    assert rejection_counts["rows"] / 400 > 0.10
    assert 0.02 < rejection_counts["users"] / 400 < 0.075


@pytest.mark.parametrize("defect", ["no orders", "nan", "few users", "one buyer"])
def test_auc_is_undefined_for_degenerate_input(defect):
    user, label, score = generate_predictions(0, user_count=4 if defect == "few users" else 40)
    if defect == "nan":
        score[3] = np.nan
    label &= {"no orders": False, "one buyer": user == 0}.get(defect, True)
    assert not Estimate.from_replicates(jackknife.compute_auc_replicates(score, label, user, user[-1] + 1)).is_defined


def test_shift_equals_standardized_wasserstein_distance():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=4000), rng.normal(0.5, 2, size=4000)
    expected = stats.wasserstein_distance(before, after) / np.std([before, after])
    assert compute_shift(np.sinh(before), np.sinh(after)) == pytest.approx(expected, rel=0.02)


def test_small_change_in_tied_value_gives_negligible_shift():
    assert compute_shift(np.repeat([1.0, 300.0], 500), np.repeat([1.0, 301.0], 500)) < 0.01


def test_drift_detects_shifted_and_missing_columns():
    rng = np.random.default_rng(0)
    before = pl.DataFrame({name: rng.normal(size=500) for name in ("stable", "shifted", "missing")})
    after = pl.DataFrame(
        {"stable": rng.normal(size=500), "shifted": rng.normal(1, size=500), "missing": [np.nan] * 500}
    )
    assert [drift.feature for drift in compute_feature_drift(before, after, (500, 500)) if drift.has_drifted] == [
        "missing",
        "shifted",
    ]
