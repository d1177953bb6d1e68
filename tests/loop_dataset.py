"""The log on which the daily loop is tested: 600 users, 300 items and about 120 buyers a day, with orders alone."""

from datetime import date, datetime, time, timedelta

import numpy as np
import polars as pl

FIRST_DAY = date(2024, 1, 1)
USER_COUNT, ITEM_COUNT = 600, 300
# These make a fit take seconds.
LOOP_SETTINGS = {
    "objectives.retention_days": 5,
    "objectives.max_rows": 40_000,
    "objectives.trees": 40,
    "policy.dimensions": 16,
    "features.dimensions": 8,
}
_POPULARITY = 1 / np.arange(5, ITEM_COUNT + 5) / (1 / np.arange(5, ITEM_COUNT + 5)).sum()
_FAVOURITES = np.random.default_rng(0).choice(ITEM_COUNT, (USER_COUNT, 8), p=_POPULARITY)


def get_date(day_index):
    return FIRST_DAY + timedelta(day_index)


def generate_day(day_index, seed=0):
    """Return one day's order lines. Half are of the user's eight favourite items, and the rest follow popularity."""
    rng = np.random.default_rng([seed, day_index])
    user = np.repeat(np.flatnonzero(rng.random(USER_COUNT) < 0.2), 4)
    favourite = _FAVOURITES[user, rng.integers(8, size=len(user))]
    item = np.where(rng.random(len(user)) < 0.5, favourite, rng.choice(ITEM_COUNT, len(user), p=_POPULARITY))
    start = datetime.combine(get_date(day_index), time(8))
    return pl.DataFrame(
        {
            "user_id": [f"u{index:03}" for index in user],
            "item_id": [f"i{index:03}" for index in item],
            "timestamp": [start + timedelta(minutes=int(index)) for index in user],
            "order_id": [f"o{day_index}-{index}" for index in user],
            "value": (2 + item % 37 / 2).round(2),
        }
    ).unique(maintain_order=True)


def generate_days(day_count, seed=0):
    return pl.concat(generate_day(day_index, seed) for day_index in range(day_count))
