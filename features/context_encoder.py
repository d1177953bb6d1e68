"""Numeric encoding of the request context and of item and user attributes."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from ..events.columns import Column
from .catalog import ItemCatalog
from .matrix import FeatureMatrix, build_feature_matrix
from .vocabulary import Vocabulary

PAGE_COLUMNS = (Column.SOURCE, Column.ROW, Column.SLOT)
REQUEST_COLUMNS = (Column.HOUR, Column.CITY, Column.DEVICE, Column.LANGUAGE, Column.LATITUDE, Column.LONGITUDE)
FEE_COLUMNS = (Column.DELIVERY_FEE, Column.BUSY_FEE, Column.SERVICE_FEE, Column.DELIVERY_MINUTES)
SINGLE_SOURCE = "single"
_MAX_LEVELS = 250
# Night, breakfast, lunch, afternoon and dinner, by local hour.
_MEAL_PERIOD = np.repeat([0, 1, 2, 3, 4, 0], [5, 6, 3, 3, 5, 2])


class ColumnEncoder(BaseModel):
    """Encodes one column as floats.

    A string column has `levels`, the most frequent first, and its `default` is an index into them.
    """

    default: float
    levels: list[str] | None = None

    @classmethod
    def fit(cls, column: pl.Series) -> Self:
        """Return an encoder for `column`, whose default is its median or its most frequent level."""
        if column.dtype != pl.String:
            return cls(default=column.cast(pl.Float64).fill_nan(None).median() or 0.0)
        counts = column.drop_nulls().alias("level").value_counts().sort("count", "level", descending=True)
        return cls(default=0, levels=counts["level"].head(_MAX_LEVELS).to_list())

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(pl.Series(self.levels, dtype=pl.String))

    def encode_column(self, column: pl.Series | None, row_count: int) -> NDArray[np.float64]:
        """Return `column` as `row_count` floats.

        A null value, or a `column` of None, gets the default. A level that was not seen in training becomes NaN.
        """
        if column is None:
            return np.full(row_count, self.default)
        if self.levels is None:
            return column.cast(pl.Float64, strict=False).fill_nan(None).fill_null(self.default).to_numpy()
        text = column.cast(pl.String)
        index = self._vocabulary.encode(text)
        return np.where(text.is_null().to_numpy(), self.default, np.where(index < len(self.levels), index, np.nan))


class ContextEncoder(BaseModel):
    """Encoders of the columns that a version reads from a request, the items table and the custom user tables."""

    request: dict[str, ColumnEncoder]
    item: dict[str, ColumnEncoder]
    user: dict[str, ColumnEncoder]
    distance: float | None  # The median distance in km, if requests and items both have coordinates.

    @classmethod
    def fit(
        cls, impressions: pl.DataFrame, catalog: ItemCatalog, item: NDArray[np.int32], user_values: pl.DataFrame
    ) -> Self:
        """Fit the encoders on the training `impressions`, the `catalog` and the custom user columns `user_values`.

        `item` is each impression's item index. An orders-only log has no impressions, and so no request context: a
        column that is recorded only for orders would leak the label.
        """

        def fit_encoders(table: pl.DataFrame, *names: str) -> dict[str, ColumnEncoder]:
            selected = (
                c for c in table if (c.name in names or c.name.startswith("extra_")) and c.null_count() < len(c)
            )
            return {column.name: ColumnEncoder.fit(column) for column in selected}

        impressions = impressions.drop(find_leaking_columns(impressions))
        request = fit_encoders(impressions, *PAGE_COLUMNS, *REQUEST_COLUMNS, *FEE_COLUMNS)
        # Every candidate is ranked as if it were a single item at the top of the page.
        for name in {Column.ROW, Column.SLOT} & request.keys():
            request[name] = ColumnEncoder(default=impressions[name].min())
        if Column.SOURCE in request and SINGLE_SOURCE in (levels := request[Column.SOURCE].levels or []):
            request[Column.SOURCE] = ColumnEncoder(default=levels.index(SINGLE_SOURCE), levels=levels)
        distances = pl.Series(catalog.compute_distance(item, *get_coordinates(impressions)), nan_to_null=True)
        return cls(
            request=request,
            item=fit_encoders(catalog.table, Column.DELIVERY_RADIUS),
            user=fit_encoders(user_values),
            distance=distances.median(),
        )

    @cached_property
    def request_columns(self) -> set[str]:
        """The columns of a request that features are computed from."""
        return {*self.request, *(() if self.distance is None else (Column.LATITUDE, Column.LONGITUDE))}

    @property
    def default_source(self) -> str | None:
        """The source assumed for a request that has none, or None if the source is not a feature."""
        encoder = self.request.get(Column.SOURCE)
        return encoder.levels[int(encoder.default)] if encoder and encoder.levels else None

    @property
    def categorical_features(self) -> list[str]:
        return [
            name
            for name, _, encoder in self._iter_encoders(self.request, self.item, self.user)
            if encoder.levels is not None
        ]

    def _iter_encoders(self, *encoder_groups: Mapping[str, ColumnEncoder]) -> Iterator[tuple[str, str, ColumnEncoder]]:
        for encoders in encoder_groups:
            prefix = "item_" if encoders is self.item else "user_" if encoders is self.user else ""
            yield from ((prefix + name, name, encoder) for name, encoder in encoders.items())

    def _encode_columns(
        self, encoders: Mapping[str, ColumnEncoder], table: Mapping[str, pl.Series], row_count: int
    ) -> dict[str, NDArray]:
        return {
            feature_name: encoder.encode_column(table.get(name), row_count)
            for feature_name, name, encoder in self._iter_encoders(encoders)
        }

    def encode_items(self, catalog: ItemCatalog) -> FeatureMatrix:
        """Return the encoded item attributes, one row per row of `catalog`."""
        return build_feature_matrix(
            self._encode_columns(self.item, catalog.table.to_dict(), len(catalog.table)), len(catalog.table)
        )

    def encode_users(self, user_values: pl.DataFrame) -> FeatureMatrix:
        """Return the encoded user attributes, one row per row of `user_values`."""
        return build_feature_matrix(
            self._encode_columns(self.user, user_values.to_dict(), len(user_values)), len(user_values)
        )

    def encode_requests(
        self, requests: pl.DataFrame, request_index: NDArray, item: NDArray, catalog: ItemCatalog, day: int
    ) -> FeatureMatrix:
        """Return the context features of candidates on `day` (day number since 1970).

        For each candidate, `request_index` is its row in `requests` and `item` is its index into `catalog`.
        """
        encoded = self._encode_columns(self.request, requests.to_dict(), len(requests))
        columns = {name: column[request_index] for name, column in encoded.items()}
        columns["weekday"] = np.full(len(item), (day + 3) % 7)
        if Column.HOUR in columns:
            columns["meal_period"] = _MEAL_PERIOD[columns[Column.HOUR].astype(int) % 24]
        if self.distance is not None:
            distance = catalog.compute_distance(item, *get_coordinates(requests)[:, request_index])
            columns["distance"] = np.nan_to_num(distance, nan=self.distance)
        return build_feature_matrix(columns, len(item))


def find_leaking_columns(impressions: pl.DataFrame) -> list[str]:
    """Return the context columns of `impressions` that are non-null mostly on ordered rows, which leaks the label."""
    names = [
        name
        for name in impressions.columns
        if name in (*PAGE_COLUMNS, *REQUEST_COLUMNS, *FEE_COLUMNS) or name.startswith("extra_")
    ]
    if not names:
        return []
    ordered_fill_rate, unordered_fill_rate = (
        impressions.filter(ordered=ordered).select(pl.col(names).is_not_null().mean()) for ordered in (True, False)
    )
    return [
        name
        for name in names
        if (ordered_fill_rate[name].item() or 0) > 1.5 * (unordered_fill_rate[name].item() or 0) + 0.02
    ]


def get_coordinates(table: pl.DataFrame) -> NDArray[np.float64]:
    """Return the latitudes and longitudes of `table`, with shape (2, rows); NaN if it lacks either column."""
    if Column.LATITUDE in table.columns and Column.LONGITUDE in table.columns:
        return np.array([table[name].cast(pl.Float64).to_numpy() for name in (Column.LATITUDE, Column.LONGITUDE)])
    return np.full((2, len(table)), np.nan)
