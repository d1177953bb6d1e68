"""Synthetic patterns that the policy must learn."""

import numpy as np
import polars as pl
import pytest
from morrow.workspace.errors import UsageError

NO_EXTRA_TERMS = {"repeat": False, "trend": False}


@pytest.mark.parametrize("terms", [{}, NO_EXTRA_TERMS], ids=["default", "no_extra_terms"])
def test_policy_learns_item_transitions(make_dataset, terms):
    dataset = make_dataset([(user, day, (user + day) % 40) for user in range(200) for day in range(12)])
    assert (dataset.score_users(dataset.fit(**terms)).get_top_items(1)[1] == (np.arange(200) + 12) % 40).mean() > 0.95


def test_state_retains_information_beyond_last_step(make_dataset):
    """Every user orders item 0 on odd days, so the last step alone is uninformative."""
    rows = [(user, day, 0 if day % 2 else 1 + user % 10) for user in range(200) for day in range(10)]
    dataset = make_dataset(rows)
    assert (
        dataset.score_users(dataset.fit(**NO_EXTRA_TERMS, epochs=20)).get_top_items(1)[1] == 1 + np.arange(200) % 10
    ).mean() > 0.95


def test_items_in_same_basket_do_not_leak(make_dataset):
    """Each basket is a random one of 20 fixed pairs. Leakage of one item would make the other fully predictable."""
    rng = np.random.default_rng(0)
    draws = [(user, day, int(rng.integers(20))) for user in range(300) for day in range(10)]
    dataset = make_dataset([(user, day, 2 * pair + offset) for user, day, pair in draws for offset in (0, 1)])
    assert dataset.compute_probabilities(dataset.fit()).max(axis=1).mean() < 3 / 40


def test_repeat_term_learns_that_items_are_not_reordered(make_dataset):
    rng = np.random.default_rng(0)
    rows = [(user, day, int(item)) for user in range(300) for day, item in enumerate(rng.permutation(30)[:8])]
    dataset = make_dataset(rows)
    user, item = dataset.score_users(dataset.fit()).get_top_items(5)
    history_pairs = {(user, item) for user, _, item in rows}
    assert np.mean([pair in history_pairs for pair in zip(user, item, strict=True)]) < 0.05


@pytest.mark.parametrize("trend", [True, False])
def test_trend_term_scores_unseen_item_by_popularity(make_dataset, trend):
    rng = np.random.default_rng(0)
    dataset = make_dataset(
        [(u, d, d // 3 + int(rng.integers(8))) for u in range(300) for d in rng.choice(90, 4).tolist()]
    )
    day, items = dataset.data.day.max() + 1, pl.concat([dataset.data.items, pl.Series(["popular", "unpopular"])])
    popularity = np.append(dataset.data.popularity.get_day_counts(day), [100, 1]).astype(np.float32)
    scores = (
        dataset.fit(trend=trend)
        .bind_items(items, popularity, np.ones(len(items), bool))
        .score_users(dataset.data.orders, day)
    )
    popular_score, unpopular_score = scores.compute_log_pi(np.zeros(2), len(items) - np.array([2, 1]))
    assert popular_score > unpopular_score + 1 if trend else popular_score == unpopular_score


def test_entropy_bonus_increases_policy_entropy(dataset):
    entropies = [
        -(pi * np.log(pi)).sum(axis=1).mean()
        for pi in (dataset.compute_probabilities(dataset.fit(entropy=coefficient)) for coefficient in (0, 1, 10))
    ]
    assert entropies[0] + 0.2 < entropies[1] < entropies[2] < np.log(len(dataset.data.items))


@pytest.mark.parametrize("surprise", ["topic", "provider"])
def test_boost_moves_mass_to_unfamiliar_groups(make_dataset, surprise):
    rng = np.random.default_rng(0)
    sample_group = lambda user: user % 8 if rng.random() < 0.8 else int(rng.integers(8))  # noqa: E731
    dataset = make_dataset(
        [(u, day, 10 * sample_group(u) + int(rng.integers(10))) for u in range(300) for day in range(12)]
    )
    providers = pl.DataFrame({"item_id": dataset.data.items, "provider_id": (np.arange(80) // 10).astype(str)})
    is_unfamiliar = np.arange(80) // 10 != np.arange(300)[:, None] % 8
    unboosted, boosted = (
        (
            dataset.compute_probabilities(dataset.fit(boost=boost, topics=8, surprise=surprise, providers=providers))
            * is_unfamiliar
        )
        .sum(axis=1)
        .mean()
        for boost in (1, 4)
    )
    assert boosted > 1.4 * unboosted


def test_surprise_by_provider_requires_providers(dataset):
    with pytest.raises(UsageError, match="no provider_id"):
        dataset.fit(surprise="provider")


def test_actionable_bit_affects_state_only_when_enabled(dataset, fitted_policy):
    assert np.abs(fitted_policy.weights["surprise"]).max() > 0.01
    assert not dataset.fit(boost=4, topics=12, actionable=False).weights["surprise"].any()


@pytest.mark.parametrize("logged", [True, False], ids=["logged", "learned"])
def test_correction_prefers_rarely_shown_high_conversion_item(make_dataset, logged):
    """Item 0 is shown twelve times as often as item 1 and so has the most orders, but converts at a third the rate."""
    rng, beta, rate = np.random.default_rng(0), np.array([0.6] + [0.05] * 8), np.array([0.3, 0.9] + [0.1] * 7)
    shown = rng.choice(9, (400, 12), p=beta)
    rows = [(u, d, int(i), True, rng.random() < rate[i], beta[i]) for (u, d), i in np.ndenumerate(shown)]
    biased = make_dataset([row[: 5 + logged] for row in rows], ["shown", "ordered", "propensity"][: 2 + logged])
    orders_only = make_dataset([row[:3] for row in rows if row[4]])
    assert orders_only.compute_probabilities(orders_only.fit()).mean(axis=0).argmax() == 0
    assert biased.data.beta_source == ("logged" if logged else "learned")
    assert biased.compute_probabilities(biased.fit()).mean(axis=0).argmax() == 1
