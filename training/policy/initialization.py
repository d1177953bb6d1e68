"""Cold-start and warm-start initialization: the item table, with topics and embedding rows, and the initial weights."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.learned.topics import (
    CooccurrenceMatrix,
    choose_topic_count,
    cluster_items,
    compute_item_factors,
    extend_topics,
    normalise_rows,
)
from ...ranking.policy.model import Policy
from ..settings import PolicySettings
from .learner import SQUARES_SUFFIX
from .network import BETA_PREFIX, TABLES, initialize_cell, initialize_head
from .trajectories import Trajectories

Initialization = tuple[pl.DataFrame, dict[str, NDArray[np.float32]]]
_INITIAL_NORM, _NOISE = 0.6, 0.15
_HALF_NORM_BUYERS = 10  # An item with this many buyers starts at half of _INITIAL_NORM.


def initialize_from_scratch(
    data: Trajectories, providers: pl.DataFrame | None, settings: PolicySettings, seed: int
) -> Initialization:
    """Return the item table and initial weights for a cold start on `data`, with `settings` and `seed`.

    `providers` has item_id and provider_id. The item factors that define the topics also initialize the embeddings,
    which saves the early epochs.
    """
    counts, rows, rng = (
        CooccurrenceMatrix(data.orders, len(data.items)),
        _assign_embedding_rows(data, settings),
        np.random.default_rng(seed),
    )
    factors = compute_item_factors(counts, settings.dimensions, seed)
    topic = cluster_items(
        factors, counts.order_counts, settings.topics or choose_topic_count(int((rows > 0).sum())), seed
    )

    weights = initialize_cell(settings.dimensions)
    for prefix in ("", BETA_PREFIX) if data.beta_source == "learned" else ("",):
        head = initialize_head(settings.dimensions, settings.trend, rng) | _create_tables(rows, settings.dimensions)
        weights |= {prefix + name: values for name, values in head.items()}
    embedded, buyers = np.flatnonzero(rows), np.minimum(data.user_counts, counts.order_counts)
    norm = (_INITIAL_NORM * buyers / (buyers + _HALF_NORM_BUYERS)).astype(np.float32)[embedded, None]
    # Add noise, because embeddings that all start at zero get no gradient.
    noise = rng.standard_normal((len(embedded), settings.dimensions), np.float32) * (_NOISE / settings.dimensions**0.5)
    weights["vectors"][rows[embedded]] = (normalise_rows(factors[embedded]) + noise) * norm
    if not settings.trend:
        weights["biases"][rows[embedded], 0] = np.log1p(counts.order_counts[embedded] / settings.min_users)
    weights = {name: values.astype(np.float32, copy=False) for name, values in weights.items()}
    return _build_item_table(data, rows, topic, providers, settings), weights


def initialize_from_parent(
    data: Trajectories, providers: pl.DataFrame | None, settings: PolicySettings, parent: Policy
) -> Initialization:
    """Return the item table and initial weights for a warm start from `parent` on `data`, with `settings`.

    `providers` has item_id and provider_id. The parent's items keep their topic and embedding. A new item is assigned
    the topic that it is ordered with.
    """
    matched = data.items.to_frame(Column.ITEM_ID).join(
        parent.items, on=Column.ITEM_ID, how="left", maintain_order="left"
    )
    parent_rows = matched["row"].fill_null(0).to_numpy()
    rows = _assign_embedding_rows(data, settings, kept=parent_rows > 0)
    topic = extend_topics(CooccurrenceMatrix(data.orders, len(data.items)), matched["topic"].fill_null(-1).to_numpy())

    source_rows = np.zeros(rows.max(initial=0) + 1, np.int64)
    source_rows[rows[rows > 0]] = parent_rows[rows > 0]
    weights = {}
    for name, values in parent.weights.items():
        is_table = name.removeprefix(BETA_PREFIX).removesuffix(SQUARES_SUFFIX) in TABLES
        weights[name] = values[source_rows] if is_table else values.copy()
        if name.endswith(SQUARES_SUFFIX):
            weights[name][1:][source_rows[1:] == 0] = 0
    return _build_item_table(data, rows, topic, providers, settings), weights


def _assign_embedding_rows(
    data: Trajectories, settings: PolicySettings, kept: NDArray[np.bool_] | bool = False
) -> NDArray[np.int32]:
    """Assign rows from 1 to the items that are `kept` or that enough users ordered or saw, and row 0 to the others.

    The embedding of an item with few users would overfit those users.
    """
    embedded = (data.user_counts >= min(settings.min_users, data.orders.user_count)) | kept
    if embedded.sum() > settings.max_items:
        embedded[np.lexsort((-data.user_counts, ~embedded))[settings.max_items :]] = False
    return np.cumsum(embedded, dtype=np.int32) * embedded


def _create_tables(rows: NDArray, dimensions: int) -> dict[str, NDArray[np.float32]]:
    row_count = rows.max(initial=0) + 1
    tables = {"vectors": np.zeros((row_count, dimensions), np.float32), "biases": np.zeros((row_count, 2), np.float32)}
    return tables | {name + SQUARES_SUFFIX: np.zeros(row_count, np.float32) for name in tables}


def _build_item_table(
    data: Trajectories, rows: NDArray, topic: NDArray, providers: pl.DataFrame | None, settings: PolicySettings
) -> pl.DataFrame:
    items = pl.DataFrame({Column.ITEM_ID: data.items, "row": rows, "topic": topic, "group": topic})
    if settings.surprise == "provider" and providers is not None:
        provider = items.join(providers, on=Column.ITEM_ID, how="left", maintain_order="left")[Column.PROVIDER_ID]
        items = items.with_columns(group=(provider.rank("dense").cast(pl.Int32) - 1).fill_null(-1))
    return items.with_columns(pl.col("topic").replace(-1, None))
