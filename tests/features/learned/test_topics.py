import numpy as np
import pytest
from morrow.features.learned.topics import (
    CooccurrenceMatrix,
    choose_topic_count,
    cluster_items,
    compute_item_factors,
    extend_topics,
)
from morrow.features.orders import Orders


def make_orders(rows):
    user, day, item = np.array(sorted(set(rows)), np.int32).T
    return Orders(np.searchsorted(user, np.arange(user.max() + 2)), day.copy(), item.copy())


@pytest.fixture(scope="module")
def topic_orders():
    """Orders in which every user covers all six topics in sequence, so only day order distinguishes the topics."""
    rng = np.random.default_rng(0)
    days = [(user, day, topic) for user in range(150) for day, topic in enumerate(np.repeat(rng.permutation(6), 5))]
    return make_orders([(user, day, 20 * topic + rng.integers(20)) for user, day, topic in days])


def test_cooccurrence_matches_reference_loop():
    rng = np.random.default_rng(1)
    orders = make_orders(list(map(tuple, rng.integers(0, [5, 6, 9], (90, 3)))))
    expected = np.zeros((9, 9))
    for user in range(orders.user_count):
        days = np.unique(orders.day[orders.user == user])
        baskets = [orders.item[(orders.user == user) & (orders.day == day)] for day in days]
        for t, basket in enumerate(baskets):
            for adjacent_basket in baskets[max(t - 1, 0) : t + 2]:
                expected[np.ix_(basket, adjacent_basket)] += (len(basket) * len(adjacent_basket)) ** -0.5
    np.fill_diagonal(expected, 0)
    np.testing.assert_allclose(CooccurrenceMatrix(orders, 9) @ np.eye(9, dtype=np.float32), expected, atol=1e-5)


def test_clustering_recovers_planted_topics(topic_orders):
    cooccurrence = CooccurrenceMatrix(topic_orders, 121)
    topic = cluster_items(compute_item_factors(cooccurrence, 16, 0), cooccurrence.order_counts, 6, 0)
    assert topic[120] == -1
    assert sorted(topic[:120:20]) == list(range(6))
    assert np.array_equal(topic[:120], np.repeat(topic[:120:20], 20))


def test_new_items_are_assigned_to_cooccurring_topic(topic_orders):
    topic = np.append(np.arange(120) // 20, -1).astype(np.int32)
    assert np.array_equal(
        extend_topics(CooccurrenceMatrix(topic_orders, 121), np.where(np.arange(121) % 7, topic, -1)), topic
    )


def test_topic_count_increases_with_item_count():
    assert 2 <= choose_topic_count(1) < choose_topic_count(1000) < choose_topic_count(10**7) <= 10_000
