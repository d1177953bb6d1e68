import numpy as np
import pytest
from morrow.evaluation.metrics.jackknife import Estimate
from morrow.evaluation.metrics.within_request import compute_request_replicates
from sklearn.metrics import ndcg_score, roc_auc_score

USER_COUNT = 6


def generate_rows(seed):
    """Return shuffled rows with tied scores, gaps in the request indices and requests that have only one label."""
    rng = np.random.default_rng(seed)
    request = 2 * rng.integers(20, size=rng.integers(60, 150))
    score = rng.normal(size=len(request)).round(rng.integers(-1, 3))
    label = rng.random(len(request)) < rng.uniform(0.15, 0.85)
    return score, label, request, rng.integers(USER_COUNT, size=40)[request]


@pytest.mark.parametrize("seed", range(20))
def test_replicates_match_scikit_learn_without_each_user(seed):
    score, label, request, user = generate_rows(seed)
    masks = [mask for index in set(request) if len(set(label[mask := request == index])) == 2]
    values = np.array([(roc_auc_score(label[m], score[m]), ndcg_score([label[m]], [score[m]])) for m in masks])
    request_user = np.array([user[mask][0] for mask in masks])
    expected = [values[request_user != left_out].mean(axis=0) for left_out in range(-1, USER_COUNT)]
    actual = compute_request_replicates(score, label, request, user, USER_COUNT)
    np.testing.assert_allclose(np.transpose(actual), expected, atol=1e-12)


def test_score_offset_by_request_changes_nothing():
    score, label, request, user = generate_rows(0)
    expected = compute_request_replicates(score, label, request, user, USER_COUNT)
    np.testing.assert_allclose(compute_request_replicates(score + request, label, request, user, USER_COUNT), expected)


def test_nan_score_or_single_label_gives_undefined_estimate():
    score, label, request, user = generate_rows(0)
    for arguments in ((np.r_[np.nan, score[1:]], label), (score, np.ones_like(label))):
        for replicates in compute_request_replicates(*arguments, request, user, USER_COUNT):
            assert not Estimate.from_replicates(replicates).is_defined
