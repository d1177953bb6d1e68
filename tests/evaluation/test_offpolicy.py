import numpy as np
import polars as pl
import pytest
from morrow.evaluation.offpolicy import describe_missing_replay_columns, estimate_reward, first_entries, replay
from morrow.evaluation.simulator.logs import simulate


def test_ips_snips_and_dr_match_expected_values():
    result = estimate_reward(
        np.array([1.0, 0, 1, 0]),
        np.array([2.0, 0.5, 0, 0.5]),
        q_logged=np.array([0.5, 0.2, 0.9, 0.4]),
        q_target=np.full(4, 0.3),
    )
    assert (result.ips.value, result.snips.value, result.dr.value) == pytest.approx((0.5, 2 / 3, 0.3 + 0.7 / 4))
    assert (result.effective_size, result.largest_weight, result.unsupported) == pytest.approx((2, 2, 0.25))
    assert "effective sample size" in result.inconclusive


def run_bandit(rng, logging_policy, target_policy, row_count=4000):
    """Simulate a three-armed bandit and return the estimates. Each user has ten rows and a reward-rate multiplier."""
    action, user = rng.choice(3, row_count, p=logging_policy), np.arange(row_count) // 10
    rates = np.array([0.1, 0.2, 0.4])
    reward = rng.random(row_count) < rates[action] * rng.choice([0.0, 2.0], row_count // 10)[user]
    weight = np.array(target_policy)[action] / np.array(logging_policy)[action]
    biased_rates = np.array([0.3, 0.1, 0.2])
    return estimate_reward(
        reward * 1.0,
        weight,
        user=pl.Series(user),
        q_logged=biased_rates[action],
        q_target=np.full(row_count, biased_rates @ target_policy),
    )


def test_intervals_cover_true_value_with_clustered_users_and_biased_reward_model():
    rng = np.random.default_rng(0)
    results = [run_bandit(rng, [0.5, 0.2, 0.3], [0.1, 0.3, 0.6]) for _ in range(300)]
    assert not any(result.inconclusive for result in results)
    for name in ("ips", "snips", "dr"):
        assert 0.91 < np.mean([getattr(r, name).low < 0.31 < getattr(r, name).high for r in results]) < 0.985


def test_unsupported_actions_are_reported():
    result = run_bandit(np.random.default_rng(1), [0.5, 0.5, 0], [0.3, 0.3, 0.4])
    assert result.unsupported == pytest.approx(0.4)
    assert "40%" in result.inconclusive


def make_logged_rows(propensities, ordered=True):
    row_count = len(propensities)
    return pl.DataFrame({"propensity": propensities}).with_columns(
        user_id=pl.lit(None, pl.String),
        item_id=pl.Series(["a", "b"] * (row_count // 2), dtype=pl.String),
        conversion=pl.lit(float(ordered)),
    )


@pytest.mark.parametrize("invalid_propensity", [0.0, 1e-9, 1e-6, -0.5, 2.0, None, float("nan")])
def test_one_invalid_propensity_makes_estimate_inconclusive(invalid_propensity):
    target_items = pl.Series(["a"] * 1000)
    assert replay(make_logged_rows([0.5] * 1000), target_items).inconclusive is None
    assert replay(make_logged_rows([invalid_propensity] + [0.5] * 999), target_items).inconclusive


def test_inconclusive_replay_reports_reason():
    target_items = pl.Series(["a"] * 1000)
    assert "no randomly" in replay(make_logged_rows([0.5, 0.5]).clear(), target_items.clear()).inconclusive
    assert "none of" in replay(make_logged_rows([0.5] * 1000), pl.Series([None, "c"] * 500)).inconclusive
    assert "reward" in replay(make_logged_rows([0.5] * 1000, ordered=False), target_items).inconclusive
    assert describe_missing_replay_columns(["session_id", "row", "slot"]) == "the log has no `random`, `propensity`"
    assert describe_missing_replay_columns(["session_id", "row", "slot", "random", "candidates"]) is None


def test_replay_recovers_true_value_of_first_position():
    simulation = simulate(1, users=100_000, items=16, random_share=0.9)
    log = simulation.events.hstack(simulation.truth.select(true="conversion", basket="basket_value"))
    logged = first_entries(log.with_columns(shown=True).sample(fraction=1, shuffle=True, seed=0))
    assert logged["random"].all()
    # With this few restaurants, every page shows all the candidates.
    best_rows = (
        log.sort("true").unique("session_id", keep="last").with_columns(bookings=pl.col("true") * pl.col("basket"))
    )
    best_rows = logged.select("session_id").join(best_rows, on="session_id", maintain_order="left")
    for reward, truth in (("conversion", best_rows["true"]), ("bookings", best_rows["bookings"])):
        result = replay(logged, best_rows["item_id"], reward, truth.to_numpy())
        assert result.inconclusive is None
        assert result.snips.low < truth.mean() < result.snips.high
        assert result.dr.low < truth.mean() < result.dr.high
        assert logged[reward].mean() < result.snips.low
