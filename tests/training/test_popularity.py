"""The policy is trained and served with the same popularity."""

from datetime import timedelta

import numpy as np
from morrow.features.decay import POPULARITY_HALF_LIFE
from morrow.features.trends import compute_item_trends
from morrow.training.policy.popularity import PopularityHistory


def test_training_popularity_equals_serving_popularity(orders_only_version):
    store = orders_only_version.load_recommender().store
    users, items = store.users.to_list(), store.global_snapshot.items
    history = PopularityHistory.from_orders(
        store.read_histories(users).daily_aggregates.extract_orders(len(users)), len(items)
    )
    for days_ago in (0, 9):
        snapshot = store.get_view_as_of(orders_only_version.day - timedelta(days_ago)).global_snapshot
        expected = compute_item_trends(snapshot).compute_popularity(POPULARITY_HALF_LIFE)[:-1]
        assert expected.max() > 1
        np.testing.assert_allclose(history.get_day_counts(snapshot.day), expected, rtol=1e-5)
