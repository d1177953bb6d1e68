"""Feature columns stored as matrices, so that a request costs a few array operations rather than one per column."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class FeatureMatrix(NamedTuple):
    """A float32 matrix `values[row, column]` with one entry of `names` per column."""

    names: Sequence[str]
    values: NDArray[np.float32]

    def take(self, row_indices: NDArray[np.integer]) -> FeatureMatrix:
        """Return the rows at `row_indices`."""
        return FeatureMatrix(self.names, self.values.take(row_indices, axis=0))

    def get_column(self, name: str) -> NDArray[np.float32]:
        """Return a view of the column `name`."""
        return self.values[:, self.names.index(name)]

    def to_frame(self) -> pl.DataFrame:
        """Return the matrix as a DataFrame, with NaN converted to null."""
        return pl.DataFrame(self.values, schema=list(self.names), orient="row", nan_to_null=True)


def build_feature_matrix(columns: Mapping[str, NDArray], row_count: int) -> FeatureMatrix:
    """Return a matrix of `row_count` rows from `columns`, a mapping of feature name to values."""
    values = np.empty((row_count, len(columns)), np.float32)
    for index, column in enumerate(columns.values()):
        values[:, index] = column
    return FeatureMatrix(list(columns), values)


def concat_columns(matrices: Iterable[FeatureMatrix]) -> FeatureMatrix:
    """Concatenate the columns of `matrices`, which must have the same row count."""
    names, values = zip(*matrices, strict=True)
    return FeatureMatrix(
        [name for matrix_names in names for name in matrix_names], np.concatenate(values, axis=1, dtype=np.float32)
    )


def divide_or_nan(numerator: NDArray, denominator: NDArray) -> NDArray[np.float32]:
    """Return `numerator / denominator`, or NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.float32("nan"))
