"""Which items a request may be offered."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.context_encoder import get_coordinates
from ..day import RankingDay
from ..query import Exclusions


def compute_eligibility_masks(day: RankingDay, context: pl.DataFrame, exclusions: Exclusions) -> NDArray[np.bool_]:
    """Return `[request, item]` for the requests in `context`, or a single row if it is the same for all of them.

    An item is eligible on `day` if it is available, is not in `exclusions`, and delivers to the request's coordinates.
    """
    catalog = day.catalog
    is_eligible = catalog.available.copy()
    if exclusions.items is not None:
        is_eligible[day.snapshot.items.encode(exclusions.items)] = False
    is_eligible[-1] = True
    if exclusions.categories is not None and Column.CATEGORY in catalog.table.columns:
        is_eligible &= (
            ~catalog.table[Column.CATEGORY].is_in(exclusions.categories.implode()).fill_null(False).to_numpy()
        )
    coordinates = get_coordinates(context)
    if np.isnan(coordinates).all() or not len(local_items := np.flatnonzero(~np.isnan(catalog.delivery_radius))):
        return is_eligible[None]
    masks = np.repeat(is_eligible[None], len(context), axis=0)
    distance = catalog.compute_distance(local_items, *coordinates[:, :, None])
    masks[:, local_items] &= ~(distance > catalog.delivery_radius[local_items])
    return masks


def count_max_excluded(day: RankingDay, masks: NDArray[np.bool_]) -> int:
    """Return the most retrievable items of `day` that one of `masks` excludes. A search needs that extra depth."""
    return int((day.is_retrievable & ~masks).sum(axis=1).max(initial=0))
