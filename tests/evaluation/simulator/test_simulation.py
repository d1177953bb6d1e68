import numpy as np
import polars as pl
import pytest
from morrow.evaluation.simulator.behaviour import answer, browse, place
from morrow.evaluation.simulator.logging_policy import generate_logging_pages
from morrow.evaluation.simulator.logs import simulate, write_simulation
from morrow.evaluation.simulator.market import Market
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.workspace.errors import UsageError


@pytest.fixture(scope="module")
def simulation():
    return simulate(20, users=3000)


def test_outcome_frequencies_match_true_probabilities(simulation):
    events, truth = simulation.events, simulation.truth
    for outcome, probability_column in (("ordered", "probability"), ("viewed", "reach")):
        bins = events.hstack(truth.select(p=probability_column)).group_by((pl.col("p") * 10).floor().alias("bin"))
        totals = bins.agg(real=pl.col(outcome).sum(), expected=pl.col("p").sum()).filter(pl.col("expected") > 100)
        assert len(totals) > 3
        assert ((totals["real"] - totals["expected"]).abs() < 5 * totals["expected"].sqrt()).all()
    orders = truth.filter(events["ordered"])
    assert events["value"].mean() == pytest.approx(orders["basket_value"].mean(), rel=0.01)
    assert events["fulfilled"].mean() == pytest.approx(orders["service_quality"].mean(), abs=0.015)


def test_session_shows_each_item_once_and_ends_at_order(simulation):
    events = simulation.events.filter(pl.col("source") != "search")
    assert not events.select("session_id", "item_id").is_duplicated().any()
    assert events["event_id"].is_unique().all()
    after_order = pl.col("ordered").cum_sum().over("session_id") > pl.col("ordered").cast(int)
    assert events.filter(after_order, "viewed").is_empty()
    assert events.filter("ordered")["viewed"].all()


def test_random_pages_match_configured_share_and_logged_propensity(simulation):
    assert simulation.events.filter(row=0, slot=0)["random"].mean() == pytest.approx(0.03, abs=0.006)
    market = Market(MarketSettings(users=50, items=40, random_share=1))
    pages = generate_logging_pages(market, market.visits()[[0] * 20_000]).filter(row=1, slot=2)
    shares = pages["item"].value_counts(normalize=True)["proportion"]
    assert len(shares) == pages["candidates"][0]
    assert shares.to_numpy() == pytest.approx(pages["propensity"][0], rel=0.15)


def test_users_churn_and_new_items_appear(simulation):
    market, first_seen = simulation.market, pl.col("timestamp").min().dt.day()
    assert 0.02 < market.users.has_churned.sum() / simulation.events["ordered"].sum() < 0.12
    assert (simulation.events.group_by("item_id").agg(first_seen)["timestamp"] > 5).sum() >= 8
    assert not market.users.has_churned[market.visits()["user"]].any()


def test_trying_preferred_cuisine_increases_conversion():
    market = Market(MarketSettings(users=100))
    user, item = (axis.ravel() for axis in np.indices((100, 200)))
    cuisine = market.items.cuisine[item]
    initial_conversion = market.compute_true_values(user, item, user * 0)["conversion"]
    is_untried = (
        (market.users.taste[user, cuisine] > 0.5) & ~market.users.has_tried[user, cuisine] & (initial_conversion > 0)
    )
    market.users.has_tried[:] = True
    assert is_untried.any()
    assert (
        market.compute_true_values(user, item, user * 0)["conversion"][is_untried]
        > 1.5 * initial_conversion[is_untried]
    ).all()


@pytest.mark.parametrize("trust", [True, False])
def test_expensive_page_diverts_users_to_search_only_if_trust_is_enabled(trust):
    market = Market(MarketSettings(trust=trust))
    visits, items = market.visits(), market.items.table.filter(market.items.is_expensive & market.is_open)
    expensive_items = items.select("item_id", row=pl.int_range(pl.len()), slot=0, source=pl.lit("single"))
    pages = place(market, visits, visits.select("session_id").join(expensive_items, how="cross"))
    slots = browse(market, visits, pages)
    assert (slots.filter(searched=False)["probability"].sum() == 0) == trust
    events = answer(market, visits, pages).events
    assert set(events.filter("ordered")["source"]) == {"search" if trust else "single"}
    assert (market.users.has_churned.sum() > 0.07 * len(visits)) == trust


def test_output_files_are_deterministic_and_exclude_ground_truth(tmp_path):
    settings = MarketSettings(users=50, items=20, seed=4)
    for name, days in (("short", 2), ("long", 3)):
        write_simulation(tmp_path / name, days, settings)
    short_run_path, long_run_path = (tmp_path / name / "events" / "2024-01-02.parquet" for name in ("short", "long"))
    assert short_run_path.read_bytes() == long_run_path.read_bytes()
    assert pl.read_parquet(tmp_path / "long" / "events").equals(simulate(3, users=50, items=20, seed=4).events)
    assert not pl.read_parquet(short_run_path).equals(simulate(2, users=50, items=20, seed=5).events)
    assert {"probability", "conversion"} & set(pl.read_parquet_schema(short_run_path)) == set()


def test_non_empty_directory_and_too_many_days_raise_usage_error(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="not an empty directory"):
        write_simulation(tmp_path, 2, MarketSettings())
    with pytest.raises(UsageError, match="365"):
        write_simulation(tmp_path / "new", 366, MarketSettings())
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_single_user_market_has_days_without_events():
    assert simulate(30, users=1, items=10).events["timestamp"].dt.date().n_unique() < 30
