"""Sampling and exclusion by user, which keeps the rows of a cluster together."""

from datetime import date

import polars as pl

from ...events.columns import Column
from ...events.dominant_users import find_dominant_users
from ...events.log import EventLog
from ..metrics.jackknife import MIN_USERS


def select_excluded_users(log: EventLog, day: date, buyers: pl.Series) -> pl.Series:
    """Return the user ids that dominate the baskets in `log` up to `day`. One such cluster makes every interval wide.

    The result is empty if fewer than MIN_USERS, or fewer than half, of the day's distinct `buyers` would remain.
    """
    dominant_users, buyers = find_dominant_users(log, day)[Column.USER_ID], buyers.unique()
    remaining_count = (~buyers.is_in(dominant_users.implode())).sum()
    return dominant_users if remaining_count >= max(MIN_USERS, len(buyers) / 2) else dominant_users.clear()


def drop_user_rows(rows: pl.DataFrame, users: pl.Series) -> pl.DataFrame:
    """Return `rows` without those of `users`. Anonymous rows are kept."""
    return rows.remove(pl.col(Column.USER_ID).is_in(users.implode()))


def sample_user_rows(rows: pl.DataFrame, max_users: int, seed: int) -> pl.DataFrame:
    """Return all the `rows` of at most `max_users` users, sampled with `seed`."""
    users = rows[Column.USER_ID].unique().sort()
    if len(users) <= max_users:
        return rows
    return rows.filter(pl.col(Column.USER_ID).is_in(users.sample(max(max_users, 1), seed=seed).implode()))
