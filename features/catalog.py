"""The items table of one day, aligned with the global snapshot's item indices."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from .store import GlobalSnapshot
from .vocabulary import Vocabulary

GROUP_COLUMNS = {Column.CATEGORY: Column.CATEGORY, "provider": Column.PROVIDER_ID}
_EARTH_RADIUS_KM = 6371.0088


def _encode_groups(column: pl.Series) -> NDArray[np.int32]:
    return np.where(column.is_null().to_numpy(), np.int32(-1), Vocabulary.from_values(column).encode(column))


class ItemCatalog:
    """Item attributes as arrays, with one element per item of `snapshot` and a last one for an unknown item."""

    def __init__(self, snapshot: GlobalSnapshot) -> None:
        table = pl.concat([snapshot.items.ids.alias(Column.ITEM_ID), pl.Series([None], dtype=pl.String)]).to_frame()
        for item_table in (snapshot.catalog.drop(Column.NAME, strict=False), snapshot.item_values):
            table = table.join(item_table, on=Column.ITEM_ID, how="left", maintain_order="left")
        self.table = table
        self.item_indices = np.arange(len(table), dtype=np.int32)
        self.groups = {
            name: _encode_groups(table[column]) for name, column in GROUP_COLUMNS.items() if column in table.columns
        }
        self.latitude, self.longitude, self.delivery_radius = (
            self._get_float_column(name) for name in (Column.LATITUDE, Column.LONGITUDE, Column.DELIVERY_RADIUS)
        )
        self.available = self._get_float_column(Column.AVAILABLE) != 0
        self.listed_days = snapshot.day - self._get_float_column(Column.SINCE)

    def _get_float_column(self, name: str) -> NDArray[np.float64]:
        if name not in self.table.columns:
            return np.full(len(self.table), np.nan)
        return self.table[name].to_physical().cast(pl.Float64).to_numpy()

    def compute_distance(self, item: NDArray[np.integer], latitude: NDArray, longitude: NDArray) -> NDArray[np.float64]:
        """Return the haversine distance in km from each item index in `item` to a point, or NaN if either is unknown.

        `latitude` and `longitude` are the point's coordinates, in degrees.
        """
        item_latitude, point_latitude = np.radians(self.latitude[item]), np.radians(latitude)
        longitude_difference = np.radians(self.longitude[item] - longitude)
        haversine = (
            np.sin((point_latitude - item_latitude) / 2) ** 2
            + np.cos(item_latitude) * np.cos(point_latitude) * np.sin(longitude_difference / 2) ** 2
        )
        return 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
