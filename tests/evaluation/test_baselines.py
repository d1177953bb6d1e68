import numpy as np
import pytest
from morrow.evaluation.baselines import LinUCB, at_fixed_rows, by_first_item, by_separate_rankers
from morrow.ranking.reranking.layout import SINGLE, lay_out_page
from morrow.ranking.scoring.scalarization import RankingWeights

GROUP = np.array([0, 0, 1, 1, 1, SINGLE, SINGLE, SINGLE])
ITEM = np.array([0, 1, 2, 3, 0, 4, 5, 3])
CONVERSION = {"conversion": np.array([0.22, 0.01, 0.2, 0.19, 0.18, 0.21, 0.05, 0.15])}


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (lay_out_page, [[2, 3, 0], [4], [5], [1]]),
        (by_first_item, [[0, 1], [4], [2, 3], [5]]),
        (at_fixed_rows, [[4], [0, 1], [3], [5], [2]]),
        (by_separate_rankers, [[2, 3, 0], [1], [4], [5]]),
    ],
)
def test_layout_matches_expected_rows_on_small_page(layout, expected):
    page = layout(GROUP, ITEM, CONVERSION, RankingWeights(scrolling=(1, 0.5, 0.5)))
    assert [ITEM[page.candidate_index[page.row == row]].tolist() for row in range(page.row.max() + 1)] == expected


def test_linucb_learns_arm_coefficients_and_prefers_unexplored_arm():
    rng = np.random.default_rng(0)
    item, features = rng.integers(2, size=2000), rng.normal(size=(2000, 2))
    model = LinUCB(items=3, features=2)
    for batch in (slice(1000), slice(1000, None)):
        model.update(item[batch], features[batch], np.where(item == 0, features[:, 0], -2 * features[:, 1])[batch])
    arms, context = np.arange(3), np.tile([3.0, 4.0], (3, 1))
    assert model.score(arms, context, alpha=0) == pytest.approx([3, -8, 0], abs=0.02)
    assert model.score(arms, context, alpha=1) == pytest.approx([3.16, -7.84, 5], abs=0.03)
