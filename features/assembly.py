"""Base features, which need no fitting, as tables: what Feast clients and `morrow features` read."""

from dataclasses import replace

import numpy as np
import polars as pl

from ..events.columns import Column
from .capabilities import LogCapabilities
from .catalog import GROUP_COLUMNS
from .context_encoder import ContextEncoder
from .groups.base import build_day_context
from .groups.counts import GlobalCountFeatures, UserCountFeatures
from .groups.repeat_purchase import GROUP_REPEAT_PURCHASE_FEATURES, RepeatPurchaseFeatures
from .matrix import concat_columns
from .offline.store import OfflineStore
from .store import Store
from .vocabulary import Vocabulary

BASE_FEATURE_GROUPS = (GlobalCountFeatures(), UserCountFeatures(), RepeatPurchaseFeatures())
# Features of item groups, which exist only while the items table has the group's column.
GROUP_FEATURES = frozenset(
    template.format(group)
    for group in GROUP_COLUMNS
    for template in (
        *("item_{}_share", "{}_faded_share", "{}_trend", "user_item_{}_affinity"),
        *(f"user_{{}}_{name}" for name in GROUP_REPEAT_PURCHASE_FEATURES),
    )
)
_NO_CONTEXT = ContextEncoder(request={}, item={}, user={}, distance=None)


def compute_base_features(
    store: Store, rows: pl.DataFrame, capabilities: LogCapabilities | None = None
) -> pl.DataFrame:
    """Return the base features of `rows`, in their order, as of the day of `store`.

    `rows` has `user_id`, `item_id` and optionally `source`. `capabilities` defaults to those detected in `store`.
    """
    snapshot = store.global_snapshot
    capabilities = capabilities or LogCapabilities.from_snapshot(snapshot)
    capabilities = replace(capabilities, source=capabilities.source and Column.SOURCE in rows.columns)
    day = build_day_context(snapshot, capabilities, _NO_CONTEXT)
    vocabulary = Vocabulary.from_values(user_ids := rows[Column.USER_ID].fill_null(""))
    user, users = vocabulary.encode(user_ids), day.create_user_batch(store, vocabulary.ids)
    order = np.argsort(user, kind="stable")
    candidates = day.build_candidates(user[order], snapshot.items.encode(rows[Column.ITEM_ID])[order], rows, order)
    day = replace(day, scope=(candidates.item, candidates.source))
    matrix = concat_columns(part for group in BASE_FEATURE_GROUPS for part in group.bind(day, {})(users, candidates))
    item_values = rows.select(Column.ITEM_ID).join(
        snapshot.item_values, on=Column.ITEM_ID, how="left", maintain_order="left"
    )
    tables = matrix.take(np.argsort(order)).to_frame(), users.histories.values[user], item_values
    return pl.DataFrame(
        [column for table in tables for column in table if column.name not in (Column.USER_ID, Column.ITEM_ID)]
    )


def compute_point_in_time_features(store: OfflineStore, rows: pl.DataFrame) -> pl.DataFrame:
    """Like `compute_base_features`, for `rows` that each have a `day`, as of which `store` is read."""
    capabilities = LogCapabilities.from_snapshot(store.global_snapshot)
    if rows.is_empty():
        return compute_base_features(store, rows, capabilities)
    store, rows, tables = store.apply_position_weights(None), rows.with_row_index("_row_index"), []
    user = pl.col(Column.USER_ID).fill_null("")
    for users in store.iter_user_partitions(rows.select(user).to_series().unique().sort()):
        for day_rows in rows.filter(user.is_in(users.implode())).partition_by(Column.DAY):
            tables.append(
                compute_base_features(
                    store.get_view_as_of(day_rows[Column.DAY][0]), day_rows, capabilities
                ).with_columns(day_rows["_row_index"])
            )
    return pl.concat(tables, how="diagonal_relaxed").sort("_row_index").drop("_row_index")
