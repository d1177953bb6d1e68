from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from morrow.events.dates import to_day_number
from morrow.training.policy.fit import fit_policy
from morrow.training.policy.trajectories import build_trajectories
from morrow.training.settings import PolicySettings

START = date(2024, 1, 1)


class PolicyDataset:
    """A small log built from integer (user, day, item, ...) rows. Ids are zero-padded to preserve numeric order."""

    def __init__(self, rows, extra_columns=()):
        self.table = pl.DataFrame(
            rows, schema=["user_id", "day", "item_id", *extra_columns], orient="row"
        ).with_columns(
            pl.col("user_id", "item_id").cast(str).str.zfill(4),
            day=(pl.col("day") + to_day_number(START)).cast(pl.Date),
        )
        self.until = self.table["day"].max() + timedelta(1)
        self.data = build_trajectories(self.table, self.until, 0)

    def fit(self, seed=0, parent=None, providers=None, **settings):
        settings = PolicySettings(**{"device": "cpu", "boost": 1} | settings)
        return fit_policy(self.data, self.until, settings, seed, parent=parent, providers=providers).policy

    def bind_policy(self, policy, allowed=None):
        popularity = self.data.popularity.get_day_counts(to_day_number(self.until))
        return policy.bind_items(
            self.data.items, popularity, np.ones(len(popularity), bool) if allowed is None else allowed
        )

    def score_users(self, policy, allowed=None):
        return self.bind_policy(policy, allowed).score_users(self.data.orders, to_day_number(self.until))

    def compute_probabilities(self, policy):
        user_count, item_count = self.data.orders.user_count, len(self.data.items)
        user, item = np.divmod(np.arange(user_count * item_count), item_count)
        return np.exp(self.score_users(policy).compute_log_pi(user, item)).reshape(user_count, item_count)


@pytest.fixture(scope="session")
def make_dataset():
    return PolicyDataset


@pytest.fixture(scope="session")
def dataset():
    """Return baskets of one to five of 300 items, with long-tailed popularity, on random days."""
    rng = np.random.default_rng(0)
    return PolicyDataset([
        (user, int(day), int(300 * rng.random() ** 3))
        for user in range(80)
        for day in rng.choice(40, rng.integers(1, 14), replace=False)
        for _ in range(rng.integers(1, 6))
    ])  # fmt: skip


@pytest.fixture(scope="session")
def fitted_policy(dataset):
    return dataset.fit(boost=4, topics=12)
