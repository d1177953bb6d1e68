import numpy as np
import pytest
from morrow.ranking.reranking.layout import SINGLE, compute_examination_probability, lay_out_page
from morrow.ranking.reranking.rules import is_above_floor
from morrow.ranking.scoring.scalarization import RankingWeights, scalarize_predictions

WEIGHTS = RankingWeights(
    lambdas={"basket_value": 0.5, "retention": 0.3, "service_quality": 0.2, "exploration": 2.0},
    mean_basket=20,
    scrolling=(1, 0.5, 0.4),
)


def generate_predictions(rng, size):
    upper_bounds = {"conversion": 0.4, "basket_value": 60, "retention": 1, "service_quality": 1, "exploration": 0.02}
    return {name: rng.uniform(0, upper_bound, size) for name, upper_bound in upper_bounds.items()}


def compute_row_objectives(predictions, scrolling):
    """Aggregate the per-slot `predictions` into row-level objectives, on the same scale as a single item's."""
    conversion = predictions["conversion"]
    examination_probability = compute_examination_probability(conversion, scrolling)
    order_probability = examination_probability * conversion
    return {
        name: (examination_probability * values).sum(axis=-1)
        if name in ("conversion", "exploration")
        else np.average(values, weights=order_probability, axis=-1)
        for name, values in predictions.items()
    }


def test_order_probabilities_match_worked_example():
    conversion = np.array([0.1, 0.2, 0.3])
    assert compute_examination_probability(conversion, (1, 0.5, 0.4)) * conversion == pytest.approx([0.1, 0.09, 0.0432])


@pytest.mark.parametrize(
    ("lambdas", "expected"),
    [
        ({}, 0.3812),
        ({"basket_value": 0.5}, 0.3812 + 0.5 * (0.3 * 30 + 0.07 * 20 + 0.0112 * 10) / 20),
        ({"exploration": 2.0}, 0.3812 + 2 * (1 + 0.35 + 0.112)),
    ],
)
def test_row_score_matches_worked_example(lambdas, expected):
    """The slots' examination probabilities are 1, 0.35 and 0.112; their order probabilities 0.3, 0.07 and 0.0112."""
    predictions = {
        "conversion": np.array([0.1, 0.2, 0.3]),
        "basket_value": np.array([10, 20, 30]),
        "exploration": np.ones(3),
    }
    weights = RankingWeights(lambdas=lambdas, mean_basket=20, scrolling=(1, 0.5, 0.4))
    page = lay_out_page(np.zeros(3, int), np.arange(3), predictions, weights)
    assert page.candidate_index.tolist() == [2, 1, 0]
    assert page.row_score == pytest.approx([expected] * 3)


def test_score_is_independent_of_currency_unit():
    item_predictions = {
        "conversion": 0.1,
        "basket_value": 40,
        "retention": 0.5,
        "service_quality": 0.9,
        "exploration": 0.01,
    }
    predictions = {name: np.array([value]) for name, value in item_predictions.items()}
    assert scalarize_predictions(predictions, WEIGHTS) == pytest.approx([0.1 + 0.1 + 0.015 + 0.018 + 0.02])
    cent_weights = WEIGHTS.model_copy(update={"mean_basket": 2000})
    assert scalarize_predictions(predictions | {"basket_value": np.array([4000])}, cent_weights) == pytest.approx(
        [0.253]
    )
    assert scalarize_predictions(predictions, RankingWeights()) == pytest.approx([0.1])


def test_conversion_threshold_is_per_user_and_keeps_best_item():
    conversion, user = np.array([0.4, 0.02, 0.1, 0.015, 0.001]), np.array([0, 1, 0, 1, 1])
    assert is_above_floor(conversion, user, 0.5).tolist() == [True, True, False, True, False]
    assert is_above_floor(conversion, user, 1).tolist() == [True, True, False, False, False]
    assert is_above_floor(conversion[:0], user[:0], 0.5).tolist() == []


def test_row_ranks_below_single_item_after_deduplication():
    group = np.array([0, 0, 1, 1, SINGLE])
    item = np.array([10, 11, 10, 12, 13])
    page = lay_out_page(
        group, item, {"conversion": np.array([0.3, 0.2, 0.3, 0.05, 0.1])}, RankingWeights(scrolling=(1, 0.5))
    )
    assert item[page.candidate_index].tolist() == [10, 11, 13, 12]
    assert page.row.tolist() == [0, 0, 1, 2]
    assert page.slot.tolist() == [0, 1, 0, 0]
    assert page.row_score == pytest.approx([0.37, 0.37, 0.1, 0.05])


def test_no_candidates_give_empty_page():
    empty_indices = np.array([], int)
    assert (
        lay_out_page(
            empty_indices, empty_indices, {"conversion": np.array([])}, RankingWeights()
        ).candidate_index.tolist()
        == []
    )


def compute_reference_layout(group, item, predictions, length):
    score = scalarize_predictions(predictions, WEIGHTS)
    remaining, page = sorted(range(len(item)), key=lambda index: -score[index]), []
    while remaining and len(page) < length:
        rows = [[index] for index in remaining if group[index] == SINGLE]
        for group_index in {group[index] for index in remaining} - {SINGLE}:
            first_by_item = {}
            for index in remaining:
                if group[index] == group_index:
                    first_by_item.setdefault(item[index], index)
            rows.append(list(first_by_item.values())[:3])
        row_predictions = [
            compute_row_objectives({name: values[row] for name, values in predictions.items()}, WEIGHTS.scrolling)
            for row in rows
        ]
        best_row = rows[np.argmax([scalarize_predictions(row, WEIGHTS) for row in row_predictions])]
        page.append(best_row)
        placed_group = group[best_row[0]] if group[best_row[0]] != SINGLE else None
        remaining = [index for index in remaining if item[index] not in item[best_row] and group[index] != placed_group]
    return page


@pytest.mark.parametrize("seed", range(25))
def test_layout_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    size, length = rng.integers(1, 40), rng.integers(1, 15)
    group, item, predictions = rng.integers(-1, 4, size), rng.integers(0, 20, size), generate_predictions(rng, size)
    page = lay_out_page(group, item, predictions, WEIGHTS, length)
    assert [page.candidate_index[page.row == row].tolist() for row in np.unique(page.row)] == compute_reference_layout(
        group, item, predictions, length
    )
    assert len(set(item[page.candidate_index])) == len(page.candidate_index)
