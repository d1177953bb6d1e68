"""The training examples as a LightGBM dataset."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import lightgbm as lgb
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...ranking.scoring.models import escape_feature_name
from ...ranking.scoring.tree_ensemble import TreeEnsemble
from ...workspace.cores import get_cpu_count
from ..datasets.examples import ExampleBatch


class TrainingTargets(NamedTuple):
    """The label, init score and sample weight of each row of a `TrainingTable`."""

    label: NDArray
    init_score: NDArray
    weight: NDArray


class TrainingTable:
    """Example `batches`, binned once for all the objectives that use them. LightGBM reads them without a copy.

    `categorical` names the categorical features, and `seed` is LightGBM's seed.
    """

    def __init__(self, batches: Sequence[ExampleBatch], categorical: Sequence[str], seed: int) -> None:
        self.batches, self.labels = batches, pl.concat([batch.labels for batch in batches], how="vertical_relaxed")
        names = batches[0].matrix.names
        self.columns: dict[str, Any] = {
            "feature_name": [escape_feature_name(name) for name in names],
            "categorical_feature": [index for index, name in enumerate(names) if name in categorical],
        }
        self.params = {
            "max_bin": 63,
            "bin_construct_sample_cnt": 30_000,
            "feature_pre_filter": False,
            "enable_bundle": False,
            "is_enable_sparse": False,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": get_cpu_count(),
            "seed": seed,
            "verbose": -1,
        }

    @cached_property
    def _binned_dataset(self) -> lgb.Dataset:
        matrices = [batch.matrix.values for batch in self.batches]
        return lgb.Dataset(matrices, np.zeros(len(self.labels)), params=self.params, **self.columns).construct()

    def create_subset(self, rows: NDArray[np.bool_], targets: TrainingTargets) -> lgb.Dataset:
        """Return the binned dataset of the mask `rows`, with those rows' `targets`."""
        dataset = self._binned_dataset.subset(np.flatnonzero(rows), self.params).construct()  # type: ignore[arg-type]
        return (
            dataset.set_label(targets.label[rows])
            .set_init_score(targets.init_score[rows])
            .set_weight(targets.weight[rows])
        )

    def iter_features(self, rows: NDArray[np.bool_]) -> Iterator[NDArray[np.float32]]:
        """Yield the features of the mask `rows`, one example batch at a time."""
        masks = np.split(rows, np.cumsum([len(batch.labels) for batch in self.batches])[:-1])
        return (batch.matrix.values[mask] for batch, mask in zip(self.batches, masks, strict=True))

    def predict_raw_scores(self, ensemble: TreeEnsemble, rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the raw scores of `ensemble` for the mask `rows`."""
        return np.concatenate([ensemble.predict(values) for values in self.iter_features(rows)])
