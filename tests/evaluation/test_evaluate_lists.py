import numpy as np
import pandas as pd
import polars as pl
import pytest
from morrow.evaluation import evaluate_lists
from morrow.workspace.errors import UsageError
from polars.testing import assert_frame_equal
from scipy import stats

LISTS = pl.DataFrame({"user_id": ["17850", "17850", "2"], "item_id": ["7", "8", "7"], "rank": [1, 2, 1]})
ORDERS = pl.DataFrame({"user_id": ["17850", "3"], "item_id": ["8", "8"]})


def compute_reference_metrics(items, ordered_items, k):
    """Return one user's average precision, recall and hit rate for the list `items`."""
    hit_count, precision_sum = 0, 0.0
    for rank, item in enumerate(items[:k], 1):
        if item in ordered_items and item not in items[: rank - 1]:
            hit_count += 1
            precision_sum += hit_count / rank
    return precision_sum / min(len(ordered_items), k), hit_count / len(ordered_items), float(hit_count > 0)


@pytest.mark.parametrize("k", [1, 5, 50, 70])
def test_metrics_and_intervals_match_reference_implementation(k):
    rng = np.random.default_rng(k)
    # Users 0 to 49 have no order, and 250 to 299 no list. Both tables repeat items.
    lists = {user: rng.integers(120, size=rng.integers(1, 80)).tolist() for user in range(250)}
    orders = {user: rng.integers(120, size=rng.integers(1, 90)).tolist() for user in range(50, 300)}
    list_rows = [(user, item, rank) for user, items in lists.items() for rank, item in enumerate(items, 1)]
    order_rows = [(user, item) for user, items in orders.items() for item in items]
    result = evaluate_lists(
        pl.DataFrame(list_rows, LISTS.columns, orient="row").sample(fraction=1, shuffle=True, seed=0),
        pl.DataFrame(order_rows, ORDERS.columns, orient="row"),
        k,
    )

    expected = np.array([compute_reference_metrics(lists.get(user, []), set(orders[user]), k) for user in orders])
    assert result["metric"].to_list() == [f"map_at_{k}", f"recall_at_{k}", f"hit_rate_at_{k}"]
    assert result["value"].to_numpy() == pytest.approx(expected.mean(axis=0))
    # The jackknife error of a mean is its standard error. Skewed values reduce the t distribution's degrees of freedom.
    user_count, squares = len(expected), (expected - expected.mean(axis=0)) ** 2
    with np.errstate(divide="ignore"):
        degrees_of_freedom = np.minimum(
            2 * user_count * squares.mean(axis=0) ** 2 / squares.var(axis=0), user_count - 1
        )
    bounds = stats.t.interval(0.95, degrees_of_freedom, expected.mean(axis=0), stats.sem(expected))
    assert result.select("low", "high").to_numpy() == pytest.approx(np.clip(bounds, 0, 1).T)


def test_pandas_float_ids_equal_string_ids_and_anonymous_orders_are_ignored():
    orders = pd.DataFrame({"user_id": [17850.0, 3.0, np.nan], "item_id": [8, 8, 7], "note": [1, "a", None]})
    result = evaluate_lists(LISTS.to_pandas().astype({"rank": float, "item_id": "category"}), orders)
    assert_frame_equal(result, evaluate_lists(LISTS, ORDERS))
    assert result.rows() == [
        ("map_at_50", 0.25, None, None),
        ("recall_at_50", 0.5, None, None),
        ("hit_rate_at_50", 0.5, None, None),
    ]


def test_pandas_column_may_mix_numbers_and_strings():
    orders = pd.DataFrame({"user_id": [17850, "3"], "item_id": [8, "85123A"]})
    assert_frame_equal(evaluate_lists(LISTS, orders), evaluate_lists(LISTS, ORDERS))


@pytest.mark.parametrize("lists", [LISTS.clear(), pd.DataFrame(columns=LISTS.columns)])
def test_empty_lists_score_zero(lists):
    orders = pl.DataFrame({"user_id": range(9), "item_id": 1})
    assert evaluate_lists(lists, orders).drop("metric").rows() == [(0, 0, 0)] * 3


@pytest.mark.parametrize(
    ("lists", "orders", "k", "message"),
    [
        (LISTS.drop("rank"), ORDERS, 5, "lists needs .* lacks rank"),
        (LISTS, ORDERS.drop("user_id").to_pandas(), 5, "orders needs .* lacks user_id"),
        (LISTS.to_dict(), ORDERS, 5, "lists must be a Polars"),
        (LISTS, ORDERS.clear(), 5, "orders has no row"),
        (LISTS, ORDERS.with_columns(item_id=[1, 2]), 5, "ids in orders must be"),
        (LISTS, ORDERS, 0, "k must be"),
        (LISTS, ORDERS, 2.5, "k must be"),
        (LISTS.with_columns(pl.col("rank") - 1), ORDERS, 5, "at least 1"),
        (LISTS.with_columns(pl.col("rank") + 0.5), ORDERS, 5, "an integer"),
        (LISTS.with_columns(pl.col("rank").replace(2, None)), ORDERS, 5, "rank=None"),
        (LISTS.with_columns(rank=1), ORDERS, 5, "unique within a user's list"),
        (LISTS.cast(pl.String), ORDERS, 5, "must be numeric"),
    ],
)
def test_invalid_input_raises_usage_error(lists, orders, k, message):
    with pytest.raises(UsageError, match=message):
        evaluate_lists(lists, orders, k)
