"""Distributed boosting through LightGBM's Dask interface: each worker holds one partition of the rows."""

from typing import Any

import lightgbm as lgb
import numpy as np
from numpy.typing import NDArray

from ...workspace.executor import Executor
from .lightgbm_dataset import TrainingTable, TrainingTargets


def boost_on_cluster(
    executor: Executor,
    worker_addresses: list[str],
    params: dict[str, Any],
    table: TrainingTable,
    targets: TrainingTargets,
    train: NDArray[np.bool_],
    valid: NDArray[np.bool_],
) -> lgb.Booster:
    """Train a booster with the LightGBM `params` on the Dask workers of `executor` at `worker_addresses`.

    `train` and `valid` are row masks of `table` and `targets`.
    """
    import dask.array as da
    from dask import delayed

    def scatter_rows(partitions: list[NDArray[np.bool_]]) -> list[da.Array]:
        """Return the features and targets as Dask arrays, with one block of `partitions` on each worker."""
        blocks = []
        for address, rows in zip(worker_addresses, partitions, strict=True):
            arrays = [np.concatenate(list(table.iter_features(rows))), *(column[rows] for column in targets)]
            futures = executor.client.scatter(arrays, workers=[address], hash=False)
            blocks.append(
                [
                    da.from_delayed(delayed(future), array.shape, array.dtype)
                    for future, array in zip(futures, arrays, strict=True)
                ]
            )
        return [da.concatenate(array_blocks) for array_blocks in zip(*blocks, strict=True)]

    def fit_booster() -> lgb.Booster:
        worker_index = np.cumsum(train) % len(worker_addresses)
        values, label, init_score, weight = scatter_rows(
            [train & (worker_index == n) for n in range(len(worker_addresses))]
        )
        # Each worker applies early stopping independently, so all must have the same validation rows.
        validation = scatter_rows([valid] * len(worker_addresses))
        dask_params = {name: value for name, value in params.items() if name != "num_threads"}
        model = lgb.DaskLGBMRegressor(client=executor.client, **dask_params).fit(
            values,
            label,
            init_score=init_score,
            sample_weight=weight,
            eval_X=validation[0],
            eval_y=validation[1],
            eval_init_score=[validation[2]],
            eval_sample_weight=[validation[3]],
            **table.columns,
        )
        return model.booster_

    return executor.run_collective(worker_addresses, fit_booster)
