"""The windowed features of MOHR's Table 1: counts, ratios, basket value and RFM, for any of the seven keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ...workspace.components import State
from ..aggregates import BUYER_MEASURES, GLOBAL_MEASURES, DailyAggregates
from ..capabilities import LogCapabilities
from ..matrix import FeatureMatrix, concat_columns, divide_or_nan
from ..position_bias import NORMALISED_MEASURES, sum_over_positions
from ..windows import GLOBAL_KEYS, USER_KEYS, WINDOWS, KeyArrays, compute_window_sums
from .base import Candidates, DayContext, FeatureFunction, FeatureGroup, UserBatch
from .popularity import compute_trend_features

RATIOS = {
    "view_rate": ("views", "impressions"),
    "order_rate": ("orders", "impressions"),
    "view_order_rate": ("orders", "views"),
    "normalised_view_rate": ("normalised_views", "impressions"),
    "normalised_order_rate": ("normalised_orders", "impressions"),
    "basket_value": ("basket", "orders"),
    "reorder_rate": ("repeaters", "buyers"),
    "churn_rate": ("churned", "matured"),
}
_ONLY_IN_RATIOS = ("basket", "repeaters", "churned", "matured")


@dataclass(frozen=True)
class _AggregationPlan:
    """For one key: the measure columns to sum, the sums to output, and the sums to divide for the ratios."""

    columns: list[int]
    outputs: list[int]
    numerators: list[int]
    denominators: list[int]
    names: list[str]


@cache
def _build_plan(key: str, capabilities: LogCapabilities, normalised: bool, measure_count: int) -> _AggregationPlan:
    counts = ["orders", *["impressions"] * capabilities.impressions, *["views"] * capabilities.views]
    summed = [
        *counts,
        *[f"normalised_{count}" for count in counts] * normalised,
        *["value", "basket"] * capabilities.value,
        *BUYER_MEASURES * (key == "item"),
    ]
    grouping_suffix = "".join(f"_{entity}" for entity in ("item", "source") if entity in key)
    stored_measures = [*GLOBAL_MEASURES[:measure_count], *NORMALISED_MEASURES]
    outputs = [name for name in summed if name not in _ONLY_IN_RATIOS]
    ratios = {name: operands for name, operands in RATIOS.items() if set(operands) <= set(summed)}
    return _AggregationPlan(
        [stored_measures.index(name + grouping_suffix * name.endswith(("orders", "basket"))) for name in summed],
        [summed.index(name) for name in outputs],
        [summed.index(numerator) for numerator, _ in ratios.values()],
        [summed.index(denominator) for _, denominator in ratios.values()],
        [*(f"{key}_{name}_{days}d" for name in (*outputs, *ratios) for days in WINDOWS), f"{key}_recency"],
    )


def compute_count_features(
    aggregates: DailyAggregates,
    rows: KeyArrays,
    keys: Sequence[str],
    capabilities: LogCapabilities,
    position_weights: NDArray[np.float32] | None,
) -> list[FeatureMatrix]:
    """Return one matrix of window features per entry of `keys`, for the query `rows`, from `aggregates`.

    `capabilities` selects the measures. RFM's frequency is `orders` and its monetary value is `value`. Normalised
    counts are omitted if `position_weights` is None.
    """
    if position_weights is not None:
        aggregates = sum_over_positions(aggregates, position_weights)
    measure_count = aggregates.measures.shape[1] - len(NORMALISED_MEASURES) * (position_weights is not None)
    plans = {key: _build_plan(key, capabilities, position_weights is not None, measure_count) for key in keys}
    sums_by_key = compute_window_sums(
        KeyArrays(aggregates.user, aggregates.day, aggregates.item, aggregates.source),
        aggregates.measures,
        rows,
        {key: plan.columns for key, plan in plans.items()},
    )
    matrices = []
    for key, plan in plans.items():
        sums, recency = sums_by_key[key]
        arrays = (sums[:, plan.outputs], divide_or_nan(sums[:, plan.numerators], sums[:, plan.denominators]))
        flattened = [array.reshape(len(sums), array.shape[1] * len(WINDOWS)) for array in arrays]
        matrices.append(FeatureMatrix(plan.names, np.concatenate([*flattened, recency[:, None]], axis=1)))
    return matrices


class GlobalCountFeatures(FeatureGroup[DayContext, UserBatch]):
    """Window counts of the item and the source over all users, and the item's popularity and trend."""

    name = "global_counts"

    def bind(self, day: DayContext, state: State) -> FeatureFunction[UserBatch]:
        """Precompute the features of the scope of `day`, and return the lookup function. `state` is unused."""
        tables = {key: _compute_global_table(day, key) for key in day.capabilities.filter_keys(GLOBAL_KEYS)}

        def look_up_features(users: UserBatch, candidates: Candidates) -> Iterator[FeatureMatrix]:
            for key, (encoded_keys, matrix) in tables.items():
                requested_keys = _encode_key(key, candidates.item, candidates.source)
                index = np.searchsorted(encoded_keys, requested_keys)
                yield matrix.take(np.where(encoded_keys[index] == requested_keys, index, len(encoded_keys) - 1))

        return look_up_features


class UserCountFeatures(FeatureGroup[DayContext, UserBatch]):
    """Window counts and RFM of the user: overall, and with the item and the source."""

    name = "user_counts"

    def bind(self, day: DayContext, state: State) -> FeatureFunction[UserBatch]:
        """Return the feature function for `day`. `state` is unused."""
        keys = day.capabilities.filter_keys(USER_KEYS)

        def compute_features(users: UserBatch, candidates: Candidates) -> list[FeatureMatrix]:
            today = np.full(len(candidates.user), day.snapshot.day, np.int32)
            rows = KeyArrays(candidates.user, today, candidates.item, candidates.source)
            aggregates = users.histories.daily_aggregates
            return compute_count_features(aggregates, rows, keys, day.capabilities, day.position_weights)

        return compute_features


def _compute_global_table(day: DayContext, key: str) -> tuple[NDArray[np.int64], FeatureMatrix]:
    """Return the sorted encoded values of `key` in the scope of `day`, or else in its snapshot, and their features."""
    snapshot, aggregates = day.snapshot, day.snapshot.daily_aggregates
    all_items = day.catalog.item_indices
    item, source = day.scope or ((all_items, all_items) if key == "item" else (aggregates.item, aggregates.source))
    # The last key has no history, and is the fallback for every pair that is not in the snapshot.
    unseen_key = _encode_key(key, np.array([len(snapshot.items)]), np.array([len(snapshot.sources)]))
    encoded_keys = np.unique(np.append(_encode_key(key, item, source), unseen_key))
    zeros = np.zeros(len(encoded_keys), np.int32)
    rows = KeyArrays(zeros, zeros + snapshot.day, (encoded_keys >> 32).astype(np.int32), encoded_keys.astype(np.int32))
    matrices = compute_count_features(aggregates, rows, [key], day.capabilities, day.position_weights)
    if key == "item":
        matrices.append(compute_trend_features(day.trends, rows.item, day.catalog.groups, day.capabilities.value))
    return encoded_keys, concat_columns(matrices)


def _encode_key(key: str, item: NDArray, source: NDArray) -> NDArray[np.int64]:
    return item.astype(np.int64) * (("item" in key) << 32) + (source if "source" in key else 0)
