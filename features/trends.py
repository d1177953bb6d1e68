"""Each item's decayed sums and age on one day."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..workspace.kernels import compile_kernel
from .aggregates import GLOBAL_MEASURES
from .decay import POPULARITY_HALF_LIFE, build_decay_table
from .matrix import divide_or_nan
from .store import GlobalSnapshot

HALF_LIVES = (1, 4, POPULARITY_HALF_LIFE, 60)
_DECAYED_MEASURES = ("buyers", "repeaters", "orders_item", "value")


class ItemTrends(NamedTuple):
    """Arrays with one element per item and a last one for an unknown item."""

    decayed_sums: NDArray[np.float64]  # [item, index into _DECAYED_MEASURES, half-life]
    age: NDArray[np.float32]  # Days since the item's first order; NaN if it has had none.

    def get_decayed_sum(self, measure: str, half_life: int) -> NDArray[np.float32]:
        """Return each item's decayed sum of `measure`, for a `half_life` in days from HALF_LIVES."""
        return self.decayed_sums[:, _DECAYED_MEASURES.index(measure), HALF_LIVES.index(half_life)].astype(np.float32)

    def compute_popularity(self, half_life: int, has_anonymous_orders: bool = False) -> NDArray[np.float32]:
        """Return each item's count of known buyers, decayed with `half_life` in days.

        With `has_anonymous_orders`, an item gets its share of all orders instead, where that is larger. The scale is
        still that of known buyers, which the policy is trained on.
        """
        buyers = self.get_decayed_sum("buyers", half_life)
        if not has_anonymous_orders:
            return buyers
        orders = self.get_decayed_sum("orders_item", half_life)
        return np.maximum(buyers, orders * np.float32(max(float(buyers.sum()), 1) / max(float(orders.sum()), 1)))

    def compute_group_shares(self, group: NDArray[np.int32]) -> NDArray[np.float32]:
        """Return each item's long-term share of the buyers of its group. `group` is each item's group index, or -1."""
        buyers = self.get_decayed_sum("buyers", 60)
        return divide_or_nan(buyers, np.bincount(group + 1, buyers)[group + 1]).astype(np.float32)


def compute_item_trends(snapshot: GlobalSnapshot) -> ItemTrends:
    """Return the decayed sums and the age of every item in `snapshot`."""
    aggregates = snapshot.daily_aggregates
    trends = ItemTrends(
        np.zeros((len(snapshot.items) + 1, len(_DECAYED_MEASURES), len(HALF_LIVES))),
        np.full(len(snapshot.items) + 1, np.nan, np.float32),
    )
    age = snapshot.day - aggregates.day
    decay = build_decay_table(int(age.max(initial=0)) + 1, HALF_LIVES)
    columns = np.array([GLOBAL_MEASURES.index(name) for name in _DECAYED_MEASURES])
    _accumulate_decayed_sums(age, aggregates.item, aggregates.measures, columns, decay, *trends)
    return trends


@compile_kernel()
def _accumulate_decayed_sums(
    age: NDArray,
    item: NDArray,
    measures: NDArray,
    columns: NDArray,
    decay: NDArray,
    decayed_sums: NDArray,
    item_age: NDArray,
) -> None:
    for t in range(len(age)):
        if measures[t, columns[0]] > 0 or measures[t, columns[2]] > 0:
            if np.isnan(item_age[item[t]]):
                item_age[item[t]] = age[t]
            for m in range(len(columns)):
                for h in range(len(HALF_LIVES)):
                    decayed_sums[item[t], m, h] += measures[t, columns[m]] * decay[age[t], h]
