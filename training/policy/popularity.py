"""Each item's decayed buyer count as of any day, in memory proportional to the number of orders."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...features.decay import POPULARITY_HALF_LIFE, build_decay_table
from ...features.orders import Orders
from ...workspace.kernels import compile_kernel

_DECAY = build_decay_table(512, POPULARITY_HALF_LIFE).astype(np.float32)
_DECAY[-1] = 0


@dataclass(frozen=True)
class PopularityHistory:
    """Decayed buyer counts in CSR form.

    Item i has the rows `offsets[i]:offsets[i + 1]`: each `day` with buyers, and the decayed `total` at its end.
    """

    offsets: NDArray[np.int64]
    day: NDArray[np.int32]
    total: NDArray[np.float32]

    @classmethod
    def from_orders(cls, orders: Orders, item_count: int) -> PopularityHistory:
        """Build the counts from `orders`, whose item indices are less than `item_count`."""
        keys, buyers = np.unique(orders.item.astype(np.int64) << 32 | orders.day, return_counts=True)
        offsets, day, total = (
            np.searchsorted(keys >> 32, np.arange(item_count + 1)),
            keys.astype(np.int32),
            buyers.astype("f"),
        )
        _accumulate_counts(offsets, day, total)
        return cls(offsets, day, total)

    def get_pair_counts(self, item: NDArray[np.int32], day: NDArray[np.int32]) -> NDArray[np.float32]:
        """Return the count for each pair of `item` index and `day` number, from earlier days only."""
        values = np.zeros(len(item), np.float32)
        _look_up_pairs(self.offsets, self.day, self.total, item, day, values)
        return values

    def get_day_counts(self, day: int) -> NDArray[np.float32]:
        """Return every item's count as of the day number `day`."""
        item_count = len(self.offsets) - 1
        return self.get_pair_counts(np.arange(item_count, dtype=np.int32), np.full(item_count, day, np.int32))

    def get_count_table(self, items: NDArray[np.int32], days: NDArray[np.int32]) -> NDArray[np.float32]:
        """Return counts with one row for each of the sorted day numbers `days`, and one column for each of `items`."""
        values = np.zeros((len(items), len(days)), np.float32)
        _fill_table(self.offsets, self.day, self.total, items, days, values)
        return np.ascontiguousarray(values.T)


@compile_kernel()
def _accumulate_counts(offsets: NDArray, day: NDArray, total: NDArray) -> None:
    for item in range(len(offsets) - 1):
        for row in range(offsets[item] + 1, offsets[item + 1]):
            total[row] += total[row - 1] * _DECAY[min(day[row] - day[row - 1], len(_DECAY) - 1)]


@compile_kernel()
def _look_up_pairs(
    offsets: NDArray, day: NDArray, total: NDArray, items: NDArray, days: NDArray, values: NDArray
) -> None:
    for pair in range(len(items)):
        row = offsets[items[pair]]
        size = offsets[items[pair] + 1] - row
        if size == 0 or day[row] >= days[pair]:
            continue
        while size > 1:
            half = size >> 1
            row += half * (day[row + half] < days[pair])
            size -= half
        values[pair] = total[row] * _DECAY[min(days[pair] - day[row], len(_DECAY) - 1)]


@compile_kernel()
def _fill_table(offsets: NDArray, day: NDArray, total: NDArray, items: NDArray, days: NDArray, values: NDArray) -> None:
    for i in range(len(items)):
        first, end = offsets[items[i]], offsets[items[i] + 1]
        row = first
        for j in range(len(days)):
            while row < end and day[row] < days[j]:
                row += 1
            if row > first:
                values[i, j] = total[row - 1] * _DECAY[min(days[j] - day[row - 1], len(_DECAY) - 1)]
