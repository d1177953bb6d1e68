"""The fitted feature artifacts of a version: embeddings, neighbours and position weights."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..aggregates import DailyAggregates
from ..matrix import FeatureMatrix, build_feature_matrix
from ..store import GlobalSnapshot
from ..vocabulary import Vocabulary
from ..windows import WINDOWS
from .embeddings import (
    UserItemMatrix,
    build_user_item_matrix,
    compute_affinity,
    compute_neighbour_scores,
    gather_sparse_values,
)


@dataclass(frozen=True)
class FeatureArtifacts:
    """Item and source embeddings, item neighbours and position weights (`curve`). Field names are the file names."""

    items: pl.Series
    item_vectors: NDArray[np.float16]
    neighbours: NDArray[np.int32]  # Indices into `items`.
    similarity: NDArray[np.float16]
    sources: pl.Series
    source_vectors: NDArray[np.float16]
    curve: NDArray[np.float32]

    def save(self, directory: Path) -> None:
        """Write one file per field to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, artifact in vars(self).items():
            if isinstance(artifact, pl.Series):
                artifact.rechunk().to_frame(name).write_parquet(directory / f"{name}.parquet")
            else:
                np.save(directory / f"{name}.npy", artifact)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the files that `save` wrote to `directory`."""
        return cls(
            *(
                pl.read_parquet(directory / f"{field.name}.parquet", glob=False).to_series()
                if field.type is pl.Series
                else np.load(directory / f"{field.name}.npy")
                for field in fields(cls)
            )  # type: ignore[arg-type]
        )


def build_user_source_matrix(aggregates: DailyAggregates, day: int, user_count: int) -> UserItemMatrix:
    """Build a user-source matrix of `user_count` rows from `aggregates`, as of `day` (day number since 1970).

    It counts each source from which the user ordered, or viewed an item within the online store's retention window.
    """
    views = aggregates.get_measure("views") * (aggregates.day >= day - max(WINDOWS))
    selected = np.flatnonzero(views + aggregates.get_measure("orders_source"))
    return build_user_item_matrix(
        aggregates.user[selected], aggregates.source[selected], day - aggregates.day[selected], user_count
    )


def _align_indices(vocabulary: Vocabulary, fitted_ids: pl.Series) -> NDArray[np.int32]:
    """Return the row in `fitted_ids` of each index of `vocabulary`, the unknown one included, or -1."""
    index = Vocabulary(fitted_ids).encode(vocabulary.ids)
    return np.append(np.where(index < len(fitted_ids), index, -1), -1).astype(np.int32)


class EmbeddingFeatures:
    """Computes embedding features from `artifacts`, aligned with the item and source indices of `snapshot`."""

    def __init__(self, artifacts: FeatureArtifacts, snapshot: GlobalSnapshot) -> None:
        self._item_vector_index, self._source_vector_index = (
            _align_indices(snapshot.items, artifacts.items),
            _align_indices(snapshot.sources, artifacts.sources),
        )
        self._item_vectors = artifacts.item_vectors.astype(np.float32)
        self._source_vectors = artifacts.source_vectors.astype(np.float32)
        self._neighbours = snapshot.items.encode(artifacts.items)[artifacts.neighbours]
        self._similarity = artifacts.similarity.astype(np.float32) * (self._neighbours < len(snapshot.items))

    def score_neighbours(self, matrix: UserItemMatrix) -> tuple[NDArray, NDArray, NDArray]:
        """Return the item-neighbour scores of each user in `matrix`, as CSR offsets, items and scores."""
        history_items, item_count = self._item_vector_index[matrix.column], len(self._item_vector_index)
        return compute_neighbour_scores(
            matrix.offsets, history_items, matrix.weight, self._neighbours, self._similarity, item_count
        )

    def compute_item_features(
        self, matrix: UserItemMatrix, neighbour_matrix: tuple[NDArray, NDArray, NDArray], user: NDArray, item: NDArray
    ) -> FeatureMatrix:
        """Return the dot product, cosine and neighbour score of each (`user`, `item`) index pair.

        `matrix` is the user-item matrix and `neighbour_matrix` is `score_neighbours(matrix)`. `user` must be sorted.
        """
        dot, cosine = compute_affinity(matrix, self._item_vectors, self._item_vector_index, user, item)
        neighbour_score = gather_sparse_values(*neighbour_matrix, len(self._item_vector_index), user, item)
        return build_feature_matrix(
            {"user_item_dot": dot, "user_item_cosine": cosine, "user_item_neighbours": neighbour_score}, len(user)
        )

    def compute_source_features(self, matrix: UserItemMatrix, user: NDArray, source: NDArray) -> FeatureMatrix:
        """Return the dot product and cosine of each (`user`, `source`) index pair, from the user-source `matrix`."""
        dot, cosine = compute_affinity(matrix, self._source_vectors, self._source_vector_index, user, source)
        return build_feature_matrix({"user_source_dot": dot, "user_source_cosine": cosine}, len(user))
