"""Repeat-purchase features of a user with an item or item group: decayed counts and intervals between orders."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ...workspace.components import State
from ...workspace.kernels import compile_kernel
from ..decay import build_decay_table
from ..matrix import FeatureMatrix, build_feature_matrix, divide_or_nan
from ..orders import Orders
from .base import Candidates, DayContext, FeatureFunction, FeatureGroup, UserBatch

# A visit is a day on which the user ordered anything.
REPEAT_PURCHASE_FEATURES = (
    "days_ordered",
    "faded_14d",
    "faded_90d",
    "faded_visit_share_4",
    "faded_visit_share_20",
    "visits_since",
    "visit_share",
    "age",
    "mean_gap",
    "last_gap",
    "gap_deviation",
    "due",
    "days_since",
)


# The features that are informative for an item group, and for all of a user's orders.
GROUP_REPEAT_PURCHASE_FEATURES = ("days_ordered", "faded_90d", "faded_visit_share_20", "days_since", "due")
_USER_REPEAT_PURCHASE_FEATURES = ("days_ordered", "faded_14d", "faded_90d", "age", "mean_gap", "last_gap", "due")
_HALF_LIVES = (14, 90, 4, 20)  # Two in days, then two in visits.


class RepeatPurchaseFeatures(FeatureGroup[DayContext, UserBatch]):
    """A user's order counts and intervals: overall, for the item, and for its category and provider."""

    name = "repeat_purchase"

    def bind(self, day: DayContext, state: State) -> FeatureFunction[UserBatch]:
        """Return the feature function for `day`. `state` is unused."""
        today, catalog = day.snapshot.day, day.catalog
        single_group = np.zeros_like(catalog.item_indices)
        item_shares = {name: day.trends.compute_group_shares(group) for name, group in catalog.groups.items()}

        def compute_features(users: UserBatch, candidates: Candidates) -> Iterator[FeatureMatrix]:
            orders, user, item = users.orders, candidates.user, candidates.item
            all_users = np.arange(len(users), dtype=np.int32)
            overall = compute_repeat_purchase_features(
                "user", orders, today, single_group, all_users, all_users * 0, _USER_REPEAT_PURCHASE_FEATURES
            )
            yield overall.take(user)
            yield compute_repeat_purchase_features(
                "user_item", orders, today, catalog.item_indices, user, item, REPEAT_PURCHASE_FEATURES[:-1]
            )
            items_per_visit = divide_or_nan(np.diff(orders.offsets), overall.get_column("user_days_ordered"))
            cross_features = {"user_items_a_visit": items_per_visit[user]}
            for name, group in catalog.groups.items():
                matrix = compute_repeat_purchase_features(
                    f"user_{name}", orders, today, group, user, item, GROUP_REPEAT_PURCHASE_FEATURES
                )
                yield matrix
                # The item's order probability, given the user's rate for the group and the item's share within it.
                visit_share = matrix.get_column(f"user_{name}_faded_visit_share_20")
                cross_features[f"user_item_{name}_affinity"] = visit_share * item_shares[name][item]
            yield build_feature_matrix(cross_features, len(user))

        return compute_features


def compute_repeat_purchase_features(
    prefix: str,
    orders: Orders,
    day: int,
    group: NDArray[np.int32],
    user: NDArray[np.int32],
    item: NDArray[np.int32],
    feature_names: Sequence[str],
) -> FeatureMatrix:
    """Return the features `feature_names` of each (`user`, `item`) index pair, named `{prefix}_{name}`.

    They are computed from `orders` as of `day` (day number since 1970). `group` maps an item index to its group index,
    or to -1. `user` must be sorted.
    """
    values = np.empty((len(user), len(REPEAT_PURCHASE_FEATURES)), np.float32)
    row_offsets = np.searchsorted(user, np.arange(orders.user_count + 1))
    age = day - orders.day
    decay = build_decay_table(int(age.max(initial=0)) + 1, _HALF_LIVES)
    _fill_repeat_purchase_features(orders.offsets, age, decay, group[orders.item], row_offsets, group[item], values)
    return FeatureMatrix(
        [f"{prefix}_{name}" for name in feature_names],
        values[:, [REPEAT_PURCHASE_FEATURES.index(name) for name in feature_names]],
    )


@compile_kernel()
def _fill_repeat_purchase_features(
    offsets: NDArray,
    age: NDArray,
    decay: NDArray,
    group: NDArray,
    row_offsets: NDArray,
    row_group: NDArray,
    out: NDArray,
) -> None:
    accumulator_index = np.full(1, -1, np.int32)
    for group_index in row_group:
        if group_index + 1 >= len(accumulator_index):
            accumulator_index = np.full(2 * group_index + 2, -1, np.int32)

    for user in range(len(offsets) - 1):
        row_start, row_stop = row_offsets[user], row_offsets[user + 1]
        for row in range(row_start, row_stop):
            if row_group[row] >= 0:
                accumulator_index[row_group[row]] = row - row_start
        count, decayed_counts = np.zeros(row_stop - row_start), np.zeros((row_stop - row_start, 4))
        newest_age, oldest_age, last_gap, squared_gap_sum = np.zeros((4, row_stop - row_start))
        newest_visit, oldest_visit = np.zeros((2, row_stop - row_start))
        visit, visits_4, visits_20 = -1, 0.0, 0.0
        for t in range(offsets[user + 1] - 1, offsets[user] - 1, -1):
            if visit < 0 or age[t] != age[t + 1]:
                visit += 1
                visits_4, visits_20 = visits_4 + decay[visit, 2], visits_20 + decay[visit, 3]
            c = accumulator_index[group[t]] if 0 <= group[t] < len(accumulator_index) else -1
            if c < 0 or (count[c] > 0 and oldest_age[c] == age[t]):
                continue
            if count[c] == 0:
                newest_age[c], newest_visit[c] = age[t], visit
            else:
                squared_gap_sum[c] += (age[t] - oldest_age[c]) ** 2
                if count[c] == 1:
                    last_gap[c] = age[t] - oldest_age[c]
            count[c] += 1
            oldest_age[c], oldest_visit[c] = age[t], visit
            for column in range(4):
                decayed_counts[c, column] += decay[age[t] if column < 2 else visit, column]
        for row in range(row_start, row_stop):
            c = accumulator_index[row_group[row]] if row_group[row] >= 0 else -1
            for column in range(len(REPEAT_PURCHASE_FEATURES)):
                out[row, column] = 0.0 if column < 5 else np.nan
            if c < 0 or count[c] == 0:
                continue
            out[row, 0], out[row, 1], out[row, 2] = count[c], decayed_counts[c, 0], decayed_counts[c, 1]
            out[row, 3], out[row, 4] = decayed_counts[c, 2] / visits_4, decayed_counts[c, 3] / visits_20
            out[row, 5], out[row, 6], out[row, 7] = newest_visit[c], count[c] / (oldest_visit[c] + 1), oldest_age[c]
            out[row, 12] = newest_age[c]
            if count[c] > 1:
                gap = (oldest_age[c] - newest_age[c]) / (count[c] - 1)
                deviation = np.sqrt(max(squared_gap_sum[c] / (count[c] - 1) - gap * gap, 0.0))
                out[row, 8], out[row, 9], out[row, 10], out[row, 11] = gap, last_gap[c], deviation, newest_age[c] / gap
        for row in range(row_start, row_stop):
            if row_group[row] >= 0:
                accumulator_index[row_group[row]] = -1
