import numpy as np
import pytest
import torch
from morrow.ranking.policy.inputs import detect_surprises
from morrow.training.policy.reinforce import compute_correction, compute_reinforce_loss, compute_returns
from morrow.training.policy.trajectories import build_trajectories
from morrow.training.settings import PolicySettings


def optimize_policy(rewards, beta, compute_weight):
    """Return a single-state softmax policy after expected-gradient descent, with actions distributed as `beta`."""
    rewards, beta = torch.tensor(rewards, dtype=torch.float64), torch.tensor(beta, dtype=torch.float64)
    logits = torch.zeros(10, dtype=torch.float64, requires_grad=True)
    for _ in range(2500):
        log_pi = logits.log_softmax(0)
        (gradient,) = torch.autograd.grad(
            compute_reinforce_loss(log_pi, rewards, beta * compute_weight(log_pi, beta)), logits
        )
        logits.data -= 2 * gradient
    return logits.detach().softmax(0).numpy()


INCREASING_REWARDS, DECREASING_BETA = np.arange(1, 11), np.arange(10, 0, -1) / 55


def test_uncorrected_policy_is_biased_toward_behaviour_policy():
    expected = INCREASING_REWARDS * DECREASING_BETA / (INCREASING_REWARDS * DECREASING_BETA).sum()
    assert optimize_policy(INCREASING_REWARDS, DECREASING_BETA, lambda *_: 1) == pytest.approx(expected, abs=1e-6)


def test_corrected_policy_converges_to_best_item():
    assert (
        optimize_policy(
            INCREASING_REWARDS, DECREASING_BETA, lambda log_pi, beta: compute_correction(log_pi, beta, 1, 100)
        )[9]
        > 0.99
    )


@pytest.mark.parametrize(("k", "expected_top_two"), [(1, [1, 0]), (2, [10 / 19, 9 / 19])])
def test_top_k_correction_keeps_mass_on_second_best_item(k, expected_top_two):
    pi = optimize_policy(
        [10, 9] + [1] * 8, [0.1] * 10, lambda log_pi, beta: compute_correction(log_pi, beta, k, PolicySettings().cap)
    )
    assert pi == pytest.approx(expected_top_two + [0] * 8, abs=0.005)


def test_importance_weight_is_capped_and_has_no_gradient():
    settings, log_pi = PolicySettings(), torch.tensor([0.01, 0.01, 0.01]).log().requires_grad_()
    weight = compute_correction(log_pi, torch.tensor([0.02, 1e-9, np.nan]), settings.top_k, settings.cap)
    assert weight.numpy() == pytest.approx(np.array([0.5, np.e**3, 1]) * 16 * 0.99**15, rel=1e-5)
    compute_reinforce_loss(log_pi, torch.ones(3), weight).backward()
    assert log_pi.grad.numpy() == pytest.approx(-weight.numpy() / 3)


def test_boost_applies_only_to_its_step_and_unrewarded_actions_have_zero_return(make_dataset):
    rows = [(0, 0, 0, True), (0, 0, 1, False), (0, 1, 1, True), (0, 2, 2, False), (0, 3, 2, True), (1, 4, 0, True)]
    data = make_dataset([(*row, True) for row in rows], ["ordered", "shown"]).data
    assert compute_returns(data, np.array([False, True, False, False]), 0.5, 4) == pytest.approx([1.625, 0, 5, 0, 1, 1])


@pytest.mark.parametrize("discount", [0, 0.3, 0.99])
def test_returns_match_reference_implementation(dataset, discount):
    data = dataset.data
    expected = [
        sum(discount ** float(later_day - day) for later_day in set(data.day[data.user == user]) if later_day >= day)
        for user, day in zip(data.user, data.day, strict=True)
    ]
    assert compute_returns(data, np.zeros(len(data.day), bool), discount, 4) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("days", [1, 7, 365])
def test_surprises_match_reference_implementation(dataset, days):
    orders, groups = (
        dataset.data.orders,
        np.random.default_rng(1).integers(-1, 9, len(dataset.data.items)).astype(np.int32),
    )
    expected = []
    for user, day, item in zip(orders.user, orders.day, orders.item, strict=True):
        past_groups = groups[orders.item[(orders.user == user) & (orders.day < day) & (orders.day >= day - days)]]
        expected.append(len(past_groups) > 0 and groups[item] >= 0 and groups[item] not in past_groups)
    assert any(expected)
    assert detect_surprises(orders, groups, days).tolist() == expected


def test_popularity_counts_earlier_days_only(dataset):
    orders, items = dataset.data.orders, np.arange(len(dataset.data.items), dtype=np.int32)
    days = np.arange(orders.day.min(), orders.day.max() + 3, dtype=np.int32)
    expected = [np.bincount(orders.item, (orders.day < day) * 0.5 ** ((day - orders.day) / 14)) for day in days]
    np.testing.assert_allclose(dataset.data.popularity.get_count_table(items, days), expected, rtol=1e-5)
    np.testing.assert_allclose([dataset.data.popularity.get_day_counts(day) for day in days], expected, rtol=1e-5)


def test_logged_propensity_is_divided_by_page_size(make_dataset):
    rows = [(0, 0, item, True, item == 0, "a", 0.8) for item in range(4)] + [(0, 0, 4, True, True, "b", 0.5)]
    logged = make_dataset(rows, ["shown", "ordered", "session_id", "propensity"])
    assert logged.data.beta == pytest.approx([0.2] * 4 + [0.5])
    assert logged.data.beta_source == "logged"
    assert build_trajectories(logged.table.with_columns(propensity=0.0), logged.until, 0).beta_source == "learned"
    assert build_trajectories(logged.table.with_columns(shown=False), logged.until, 0).beta_source == "none"


def test_long_pages_are_subsampled_preserving_orders_and_total_weight(make_dataset):
    rows = [(user, day, item, True, item == 7) for user in range(20) for day in range(5) for item in range(100)]
    dataset = make_dataset(rows, ["shown", "ordered"])
    assert len(dataset.data.item) < len(rows) / 3
    assert dataset.data.ordered.sum() == 100
    assert dataset.data.shown.sum() == pytest.approx(len(rows), rel=0.05)
