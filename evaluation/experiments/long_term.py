"""The long-term metrics of Chen et al. 2021: topics by week (figure 4) and activity levels (figure 5)."""

from datetime import date, timedelta

import numpy as np
import polars as pl

from ...events.columns import Column
from .user_metrics import UserActivity

ACTIVITY_LEVELS = ("none", "casual", "emerging", "core")
LEVEL_THRESHOLDS = (1, 5, 12)  # The minimum active days in the window, for each level after the first.
LEVEL_WINDOW_DAYS = 14


def compute_weekly_topics(
    activity: UserActivity, users: pl.DataFrame, topics: pl.DataFrame, start: date, last_day: date
) -> pl.DataFrame:
    """Return the mean number and entropy of the `topics` that a buyer ordered in `activity`.

    There is a row for each `arm` of `users` and each complete week from `start` to `last_day`.
    """
    week_count, share = ((last_day - start).days + 1) // 7, pl.col("len") / pl.col("len").sum()
    measures = pl.col("topics", "entropy")
    return (
        activity.items.join(topics, on=Column.ITEM_ID)
        .join(users, on=Column.USER_ID)
        .with_columns(week=(pl.col(Column.DAY) - start).dt.total_days() // 7 + 1)
        .filter(pl.col("week").is_between(1, week_count))
        .group_by(Column.ARM, "week", Column.USER_ID, "topic")
        .len()
        .group_by(Column.ARM, "week", Column.USER_ID)
        .agg(topics=pl.len(), entropy=(share * (1 / share).log()).sum())
        .group_by(Column.ARM, "week")
        .agg(measures.mean(), (measures.std() / pl.len().sqrt()).name.suffix("_error"), buyers=pl.len())
        .sort("week", Column.ARM)
    )


def compute_activity_levels(activity: UserActivity, users: pl.Series, last_day: date) -> np.ndarray:
    """Return each of `users`' index into ACTIVITY_LEVELS, from their `activity` in the 14 days up to `last_day`."""
    recent = activity.days.filter(pl.col(Column.DAY).is_between(last_day - timedelta(LEVEL_WINDOW_DAYS - 1), last_day))
    active_days = users.to_frame().join(
        recent.group_by(Column.USER_ID).len(), on=Column.USER_ID, how="left", maintain_order="left"
    )
    return np.searchsorted(LEVEL_THRESHOLDS, active_days["len"].fill_null(0).to_numpy(), side="right")


def count_level_transitions(activity: UserActivity, users: pl.Series, start: date, last_day: date) -> np.ndarray:
    """Count `users` by their level of `activity` before `start` (rows) and at `last_day` (columns)."""
    counts = np.zeros((len(ACTIVITY_LEVELS), len(ACTIVITY_LEVELS)), int)
    np.add.at(
        counts,
        (
            compute_activity_levels(activity, users, start - timedelta(1)),
            compute_activity_levels(activity, users, last_day),
        ),
        1,
    )
    return counts
