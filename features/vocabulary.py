"""The mapping between ids and indices."""

from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

_ALWAYS_SEARCHED_IDS = 2048  # Binary search has the lower fixed cost, and hashing the lower cost per id.


class Vocabulary:
    """Maps the distinct strings `ids` to their indices. The index `len(vocabulary)` denotes an unknown id.

    >>> Vocabulary.from_values(pl.Series(["b", "a", "b"])).encode(pl.Series(["b", "z", None])).tolist()
    [1, 2, 2]
    """

    def __init__(self, ids: pl.Series) -> None:
        self.ids = ids

    @classmethod
    def from_values(cls, values: pl.Series) -> Self:
        """Return the sorted vocabulary of the non-null `values`."""
        return cls(values.drop_nulls().unique().sort())

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _is_sorted(self) -> bool:
        return self.ids.is_sorted()

    def encode(self, ids: pl.Series) -> NDArray[np.int32]:
        """Return the index of each of `ids`. A few ids do not cost a pass over a sorted vocabulary."""
        size = len(self.ids)
        if not size or ids.is_empty():
            return np.zeros(len(ids), np.int32)
        if len(ids) <= max(size // 16, _ALWAYS_SEARCHED_IDS) and self._is_sorted:
            nearest = np.minimum(self.ids.search_sorted(ids, side="left").to_numpy(), size - 1)
            return np.where(self.ids[nearest].eq_missing(ids).to_numpy(), nearest, size).astype(np.int32)
        indices = pl.int_range(size, dtype=pl.Int32, eager=True)
        return ids.replace_strict(self.ids, indices, default=size, return_dtype=pl.Int32).to_numpy()

    def contains(self, ids: pl.Series) -> NDArray[np.bool_]:
        """Return whether each of `ids` is in the vocabulary."""
        return self.encode(ids) < len(self.ids)

    def decode(self, indices: NDArray[np.integer]) -> pl.Series:
        """Return the id at each of `indices`, none of which may denote an unknown id."""
        return self.ids[indices]
