from datetime import date, timedelta
from itertools import permutations
from math import log

import numpy as np
import polars as pl
import pytest
from morrow.evaluation.metrics.ranking import compute_list_metrics

DAY = date(2024, 6, 1)


def compute_metrics(lists, truth, history, groups):
    list_rows = [(user, item, rank) for user, items in lists.items() for rank, item in enumerate(items, 1)]
    history_rows = [(user, item, DAY - timedelta(age)) for user, item, age in history]
    pair_schema = {"user_id": pl.String, "item_id": pl.String}
    return compute_list_metrics(
        pl.DataFrame(list_rows[::-1], schema=pair_schema | {"rank": pl.Int32}, orient="row"),
        pl.DataFrame(truth, schema=pair_schema, orient="row"),
        pl.DataFrame(history_rows, schema=pair_schema | {"day": pl.Date}, orient="row"),
        pl.DataFrame(groups),
        DAY,
    ).rows_by_key("user_id", named=True, unique=True)


def test_list_metrics_match_expected_values_on_small_input():
    result = compute_metrics(
        lists={"ann": "abcd", "bob": "ab", "idle": "a"},
        truth=[("ann", "a"), ("ann", "c"), ("ann", "c"), ("ann", "e"), ("bob", "b"), ("cat", "a")],
        history=[
            ("ann", "a", 1),
            ("ann", "a", 2),
            ("ann", "c", 366),
            ("bob", "a", 365),
            ("ann", "d", 0),
            (None, "b", 1),
        ],
        groups={"item_id": list("abcd"), "topic": [0, 0, 1, 1]},
    )
    assert list(result) == ["ann", "bob", "cat"]
    assert result["ann"] == pytest.approx({
        "map_at_50": (1 + 2 / 3) / 3,
        "novelty_item": -(log(3 / 3) + log(1 / 3) + log(2 / 3) + log(1 / 3)) / 4,
        "diversity_topic": 1 - 4 / 12,
        "serendipity_topic": 1 / 4,
    })  # fmt: skip
    assert (result["bob"]["diversity_topic"], result["bob"]["serendipity_topic"]) == (0, 0)
    assert result["cat"] == {"map_at_50": 0, "novelty_item": None, "diversity_topic": None, "serendipity_topic": 0}


def test_no_orders_give_no_rows():
    assert compute_metrics({"ann": "a"}, [], [], {"item_id": ["a"], "topic": [0]}) == {}


@pytest.mark.parametrize("seed", range(3))
def test_list_metrics_match_reference_implementation(seed):
    rng, items, users = np.random.default_rng(seed), [str(item) for item in range(90)], list("abcdef")

    def sample_items(max_count):
        return rng.permutation(items)[: rng.integers(2, max_count)].tolist()

    lists, truth = {user: sample_items(70) for user in users}, {user: sample_items(80) for user in users}
    history = [(user, item, int(rng.integers(1, 500))) for user in users for item in sample_items(12)]
    provider = {item: None if rng.random() < 0.1 else f"p{rng.integers(15)}" for item in items}
    groups = {"item_id": items, "topic": [0] * 90, "provider_id": list(provider.values())}
    result = compute_metrics(lists, [(user, item) for user in users for item in truth[user]], history, groups)
    for user in users:
        top_items = lists[user][:50]
        hits = np.isin(top_items, truth[user])
        known_providers = {provider[item] for buyer, item, age in history if buyer == user and age <= 365} | {None}
        listed_providers = [provider[item] for item in top_items]
        buyer_counts = [
            len({buyer for buyer, item, _ in history if provider[item] == name}) for name in listed_providers if name
        ]
        expected = {
            "map_at_50": sum(hits[: n + 1].mean() for n in np.flatnonzero(hits)) / min(len(truth[user]), 50),
            "diversity_provider": np.mean([a is None or a != b for a, b in permutations(listed_providers, 2)]),
            "novelty_provider": np.mean([-log((count + 1) / 7) for count in buyer_counts]),
            "serendipity_provider": np.mean(
                [hit and name not in known_providers for hit, name in zip(hits, listed_providers, strict=True)]
            ),
        }
        assert {name: result[user][name] for name in expected} == pytest.approx(expected)
