"""Logged lists, anonymous orders and items that sell once do not spoil training."""

import numpy as np
import polars as pl
import pytest
from loop_dataset import LOOP_SETTINGS, generate_day, generate_days, get_date
from morrow.evaluation import evaluate_lists
from morrow.training import fit
from morrow.workspace.errors import DataValidationError

pytestmark = pytest.mark.slow
HISTORY = generate_days(40)
NEXT_WEEK = pl.concat(generate_day(day_index) for day_index in range(40, 47))


def compute_map(recommender):
    lists = recommender.recommend(NEXT_WEEK["user_id"].unique())
    return evaluate_lists(lists, NEXT_WEEK)["value"][0]


@pytest.fixture(scope="module")
def baseline_map():
    return compute_map(fit(HISTORY, settings=LOOP_SETTINGS))


@pytest.fixture(scope="module")
def champion():
    return fit(HISTORY.filter(pl.col("timestamp") < get_date(20)), settings=LOOP_SETTINGS)


@pytest.mark.parametrize("buyers_per_day", [10, 1000])
def test_logged_lists_cost_no_accuracy(champion, baseline_map, buyers_per_day):
    visits = (
        HISTORY.filter(pl.col("timestamp") >= get_date(20)).select("user_id", "timestamp").unique().sort("timestamp")
    )
    visits = visits.filter(pl.int_range(pl.len()).over(pl.col("timestamp").dt.date()) < buyers_per_day)
    impressions = visits.join(champion.recommend(visits["user_id"]), on="user_id").select(
        "user_id", "item_id", "timestamp", "propensity", event=pl.lit("impression"), row=pl.col("rank") - 1, slot=0
    )
    events = pl.concat([HISTORY.with_columns(event=pl.lit("order")), impressions], how="diagonal")
    recommender = fit(events, settings=LOOP_SETTINGS)
    assert compute_map(recommender) >= 0.99 * baseline_map
    assert "so all orders are used" in recommender.version.models.summary.off["conversion on impressions"]
    assert "exploration" not in recommender.version.objectives


def test_bestseller_of_anonymous_orders_is_popular(baseline_map):
    """95% of the baskets are anonymous. Half of those have the bestseller, which no known user orders."""
    anonymous = pl.concat(
        generate_days(40, seed).with_columns(user_id=None, order_id=pl.col("order_id") + f"-{seed}")
        for seed in range(1, 20)
    )
    baskets = anonymous.unique("order_id", maintain_order=True)
    bestsellers = baskets.filter(np.random.default_rng(0).random(len(baskets)) < 0.5)
    events = pl.concat([HISTORY, anonymous, bestsellers.with_columns(item_id=pl.lit("best"))], how="vertical_relaxed")
    recommender = fit(events, settings=LOOP_SETTINGS)
    assert recommender.recommend("unknown", 1)["item_id"].to_list() == ["best"]
    assert "best" in recommender.page("unknown")["item_id"]
    assert compute_map(recommender) >= 0.97 * baseline_map


def test_log_of_items_that_sell_once_names_cause():
    events = HISTORY.with_columns(item_id=pl.int_range(pl.len()).cast(pl.String))
    with pytest.raises(DataValidationError, match=r"Items sell only once in this log: of [\d,]+ order lines .* 0 are"):
        fit(events, settings=LOOP_SETTINGS)
