"""Batch recommendation for many users, in parallel on threads or on a cluster's workers."""

import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from uuid import UUID, uuid4

import numpy as np
import polars as pl

from ..workspace.errors import MorrowError
from ..workspace.executor import Executor
from .query import USER_BATCH_SIZE, iter_batches
from .recommender import Recommender

if TYPE_CHECKING:
    from ..features.online.store import OnlineSnapshot

_USERS_PER_TASK = 2 * USER_BATCH_SIZE
_OPEN_LOCK = threading.Lock()


class RecommendationBatch(NamedTuple):
    """The recommendations for one batch of users."""

    recommendations: pl.DataFrame
    unknown_user_count: int  # Users with no event in the online store.
    generation: int  # The online store generation that was read.


def recommend_in_batches(
    root: Path, version: int | None, users: pl.Series, executor: Executor, **options: Any
) -> Iterator[RecommendationBatch]:
    """Yield the result of `Recommender.recommend(users, **options)` in one or more batches, computed on `executor`.

    `root` is the workspace directory, and `version` is a version number or None for the champion.
    """
    users = users.unique(maintain_order=True)
    batches = (user_batch.to_list() for user_batch in iter_batches(users, _USERS_PER_TASK))
    generations = set()
    for batch in executor.map(partial(_recommend_batch, root.absolute(), version, uuid4(), options), batches):
        generations.add(batch.generation)
        if len(generations) > 1:
            raise MorrowError(
                f"A run updated the online store while workers were opening it (generations {sorted(generations)}). "
                "Run the command again."
            )
        yield batch


def _recommend_batch(
    root: Path, version: int | None, job_id: UUID, options: dict[str, Any], users: list[str]
) -> RecommendationBatch:
    with _OPEN_LOCK:
        recommender = _open_recommender(root, version, job_id)
    store = cast("OnlineSnapshot", recommender.store)
    known_user_count = np.count_nonzero(np.bincount(store.read_histories(users).daily_aggregates.user))
    return RecommendationBatch(
        recommender.recommend(users, **options), len(users) - int(known_user_count), store.manifest.generation
    )


@lru_cache(maxsize=1)
def _open_recommender(root: Path, version: int | None, job_id: UUID) -> Recommender:
    """Open the recommender once per process and `job_id`."""
    return Recommender.open(root, version)
