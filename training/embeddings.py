"""Fit the feature artifacts of the objective models: embeddings, item neighbours and position weights."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from ..events.columns import Column
from ..events.dates import from_day_number
from ..events.log import EventLog
from ..features.learned.artifacts import FeatureArtifacts, build_user_source_matrix
from ..features.learned.embeddings import build_user_item_matrix
from ..features.offline.store import OfflineStore
from ..features.position_bias import fit_position_weights
from ..features.settings import FeatureSettings
from ..features.store import GlobalSnapshot
from .neighbours import find_nearest_items

_MAX_USERS = 200_000
_MIN_BUYERS = 3
_POSITION_BIAS_DAYS = 14


class InteractionMatrices(NamedTuple):
    """Decayed user-item and user-source matrices, with one row per user."""

    items: sparse.csr_array
    sources: sparse.csr_array


def build_interaction_matrices(store: OfflineStore, days: Sequence[date], seed: int) -> list[InteractionMatrices]:
    """Return the matrices of a user sample (drawn with `seed`) as of each of `days`, in one pass over `store`."""
    users = store.users
    if len(users) > _MAX_USERS:
        users = users.sample(_MAX_USERS, seed=seed).sort()
    views = [(view := store.get_view_as_of(day), view.users.to_frame()) for day in days]
    partition_matrices = [
        [
            _build_matrices(view, view_users.filter(pl.col(Column.USER_ID).is_in(user_partition.implode())).to_series())
            for view, view_users in views
        ]
        for user_partition in store.iter_user_partitions(users)
    ]
    return [
        InteractionMatrices(*(sparse.vstack(matrices, "csr") for matrices in zip(*day_matrices, strict=True)))
        for day_matrices in zip(*partition_matrices, strict=True)
    ]


def _build_matrices(store: OfflineStore, users: pl.Series) -> InteractionMatrices:
    snapshot, aggregates = store.global_snapshot, store.read_histories(users.to_list()).daily_aggregates
    orders = aggregates.extract_orders(len(users))
    user_items = build_user_item_matrix(orders.user, orders.item, snapshot.day - orders.day, len(users))
    user_sources = build_user_source_matrix(aggregates, snapshot.day, len(users))
    return InteractionMatrices(
        *(
            sparse.csr_array((matrix.weight, matrix.column, matrix.offsets), (len(users), len(columns) + 1))
            for matrix, columns in ((user_items, snapshot.items), (user_sources, snapshot.sources))
        )
    )


def fit_feature_artifacts(
    log: EventLog,
    snapshot: GlobalSnapshot,
    matrices: InteractionMatrices,
    settings: FeatureSettings,
    seed: int,
    has_positions: bool,
) -> FeatureArtifacts:
    """Fit the feature artifacts on `matrices`, whose columns are the items and sources of `snapshot`.

    `settings` gives the embedding size and `seed` seeds the SVD. If `has_positions`, the position weights are fitted on
    the last 14 days of `log` before the snapshot's day.
    """
    user_items, items = _drop_rare_columns(matrices.items, _MIN_BUYERS)
    user_sources, sources = _drop_rare_columns(matrices.sources, 1)
    last_day = from_day_number(snapshot.day - 1)
    recent_events = log.scan_interactions(last_day - timedelta(_POSITION_BIAS_DAYS - 1), last_day).filter(
        pl.lit(has_positions)
    )
    neighbours, similarity = find_nearest_items(user_items)
    return FeatureArtifacts(
        snapshot.items.decode(items),
        _factorise_matrix(user_items, settings.dimensions, seed),
        neighbours,
        similarity.astype(np.float16),
        snapshot.sources.decode(sources),
        _factorise_matrix(user_sources, min(settings.dimensions, len(sources) // 2 + 1), seed),
        fit_position_weights(recent_events),
    )


def _drop_rare_columns(matrix: sparse.csr_array, min_count: int) -> tuple[sparse.csr_array, NDArray[np.intp]]:
    """Return the columns of `matrix` that have at least `min_count` stored values, and their indices."""
    kept = np.flatnonzero(np.bincount(matrix.indices) >= min_count)
    return matrix[:, kept], kept


def _factorise_matrix(matrix: sparse.csr_array, dimensions: int, seed: int) -> NDArray[np.float16]:
    """Return PureSVD's factors (Cremonesi et al. 2010): a user's embedding is their row of `matrix` times these."""
    if not matrix.nnz:
        return np.zeros((matrix.shape[1], 1), np.float16)
    _, _, vectors = randomized_svd(matrix, min(dimensions, *matrix.shape), n_iter=3, random_state=seed)
    return np.ascontiguousarray(vectors.T, np.float16)
