"""Item popularity features on one day: decayed popularity, trend, price and age."""

import numpy as np
from numpy.typing import NDArray

from ..matrix import FeatureMatrix, build_feature_matrix, divide_or_nan
from ..trends import HALF_LIVES, ItemTrends


def compute_trend_features(
    trends: ItemTrends, item: NDArray[np.int32], groups: dict[str, NDArray[np.int32]], has_value: bool
) -> FeatureMatrix:
    """Return the features in `trends` of each item index in `item`.

    `groups` maps a group name to each item's group index, and `has_value` adds price features. Shares are relative to
    the buyers of all items, so that they are comparable between weeks of high and low traffic.
    """
    selected = ItemTrends(trends.decayed_sums[item], trends.age[item])
    total_buyers = dict(zip(HALF_LIVES, trends.decayed_sums[:, 0].sum(axis=0) + 1, strict=True))
    share = {days: selected.get_decayed_sum("buyers", days) / total_buyers[days] for days in HALF_LIVES}
    new_buyer_share = {
        days: (selected.get_decayed_sum("buyers", days) - selected.get_decayed_sum("repeaters", days))
        / total_buyers[days]
        for days in (4, 60)
    }
    columns = {
        **{f"item_faded_share_{days}d": share[days] for days in HALF_LIVES},
        **{f"item_faded_newcomers_{days}d": new_buyer_share[days] for days in new_buyer_share},
        **{
            f"item_trend_{d}d": (share[d] + 1 / total_buyers[d]) / (share[60] + 1 / total_buyers[d])
            for d in HALF_LIVES[:-1]
        },
        "item_faded_reorder_rate": (selected.get_decayed_sum("repeaters", 60) + 0.5)
        / (selected.get_decayed_sum("buyers", 60) + 2),
        "item_age": selected.age,
    }
    if has_value:
        price = {
            days: divide_or_nan(selected.get_decayed_sum("value", days), selected.get_decayed_sum("orders_item", days))
            for days in (1, 60)
        }
        columns |= {"item_line_value": price[60], "item_line_value_change": divide_or_nan(price[1], price[60])}
    for name, group in groups.items():
        recent_group_buyers, long_term_group_buyers = (
            np.bincount(group + 1, trends.get_decayed_sum("buyers", days))[group[item] + 1] for days in (4, 60)
        )
        columns[f"item_{name}_share"] = trends.compute_group_shares(group)[item]
        columns[f"{name}_faded_share"] = long_term_group_buyers / total_buyers[60]
        columns[f"{name}_trend"] = divide_or_nan(
            recent_group_buyers / total_buyers[4], long_term_group_buyers / total_buyers[60]
        )
    return build_feature_matrix(columns, len(item))
