"""Lower bounds on a job's duration, measured with third-party libraries only. No Morrow code is timed here."""

import io
import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import lightgbm as lgb
import morrow.workspace  # noqa: F401 - Disables the telemetry of the libraries that are timed here.
import numpy as np
import polars as pl

from .clock import CLOCK, run_command

CLI_MODULES = ("typer", "rich.console", "pydantic.main", "yaml")
TABLE_MODULES = ("polars", "duckdb", "pyarrow.parquet")
MLFLOW_MODULES = ("mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store")
DVC_MODULES = ("dvc.repo", "dvc.stage", "dvc.repo.index", "dvc_data.index", "networkx")
RANKING_MODULES = ("polars", "numba", "feast")
TRAINING_MODULES = ("polars", "numba", "torch", "lightgbm", "mlflow.pyfunc")
SERVER_MODULES = ("fastapi", "uvicorn", "prometheus_client")
PLOT_MODULES = ("matplotlib.figure", "matplotlib.backends.backend_agg")
PREFECT_MODULES = ("prefect.flow_engine", "prefect.server.api.server")
RUN_MODULES = (
    *TABLE_MODULES,
    *MLFLOW_MODULES,
    *DVC_MODULES,
    *RANKING_MODULES,
    *TRAINING_MODULES,
    *PREFECT_MODULES,
    "great_expectations",
)
_TIMED_TREE_COUNT = 8
_OPTIMIZED_IMPORT_SCRIPT = """
import gc, importlib, os, sys
gc.disable()
if "feast" in {modules}:
    os.environ["TYPEGUARD_DISABLE"], sys.modules["torch"] = "1", None
    import feast
    del sys.modules["torch"]
for module in {modules}:
    importlib.import_module(module)
os._exit(0)
"""


@cache
def time_imports(*modules: str, is_optimized: bool = True) -> float:
    """Return the duration in seconds of one Python process that imports `modules`.

    `is_optimized` applies the optimizations that are available to a CLI but not to a library call: no garbage
    collection, no interpreter finalization, and Feast without torch and typeguard.
    """
    script = _OPTIMIZED_IMPORT_SCRIPT.format(modules=modules) if is_optimized else f"import {', '.join(modules)}"
    first_seconds = CLOCK.time_call(lambda: run_command([sys.executable, "-c", script]))
    if first_seconds > 1:
        return first_seconds
    return min(first_seconds, CLOCK.time_call(lambda: run_command([sys.executable, "-c", script])))


def time_reading(*paths: Path) -> float:
    """Return the seconds to read the files or directories `paths`: tables with Polars, and other files as bytes."""
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]
    readers = {".csv": pl.read_csv, ".parquet": pl.read_parquet}
    return CLOCK.time_call(lambda: [readers.get(file.suffix, Path.read_bytes)(file) is None for file in files])


def time_writing(table_path: Path) -> float:
    """Return the seconds that Polars takes to rewrite the Parquet file at `table_path`."""
    rows = pl.read_parquet(table_path)
    return CLOCK.time_call(lambda: rows.write_parquet(table_path))


def time_erasure(users: pl.Series, *directories: Path) -> float:
    """Return the seconds to read each Parquet file in `directories`, and re-encode it without any rows of `users`."""

    def erase_rows(file: Path) -> None:
        rows = pl.read_parquet(file)
        if "user_id" in rows.columns and (is_erased := rows["user_id"].is_in(users.implode())).any():
            rows.filter(~is_erased).write_parquet(io.BytesIO())

    return CLOCK.time_call(
        lambda: [erase_rows(file) for directory in directories for file in directory.rglob("*.parquet")]
    )


class TrainingCostModel:
    """LightGBM's binning and boosting time per row, measured at the row count of a version's conversion model.

    The training rows are the precomputed `features`, tiled. Their labels are sampled from that model.
    """

    def __init__(self, version_directory: Path, features: np.ndarray) -> None:
        rng, row_count = np.random.default_rng(0), _read_training_row_count(version_directory)
        row_indices = np.arange(row_count) % len(features)
        logits = _load_boosters(version_directory)["conversion"].predict(features, raw_score=True)
        score = logits[row_indices] + rng.logistic(size=row_count)
        params = {"objective": "binary", "max_bin": 63, "bin_construct_sample_cnt": 30_000, "feature_fraction": 0.4}
        params |= {"force_col_wise": True, "enable_bundle": False, "is_enable_sparse": False, "verbose": -1}
        params |= {"extra_trees": True, "max_depth": 8}
        dataset = lgb.Dataset(features[row_indices], score > np.quantile(score, 0.9), params=params)
        self._binning_seconds_per_row = CLOCK.time_call(dataset.construct) / row_count
        booster = lgb.Booster(params, dataset)
        boosting_seconds = CLOCK.time_call(lambda: [booster.update() for _ in range(_TIMED_TREE_COUNT)])
        self._boosting_seconds_per_row = boosting_seconds / _count_histogram_rows(booster)

    def estimate_seconds(self, version_directory: Path) -> float:
        """Return the seconds to fit the trees in `version_directory`. Excluding the policy only lowers the bound."""
        histogram_row_count = sum(map(_count_histogram_rows, _load_boosters(version_directory).values()))
        return (
            self._binning_seconds_per_row * _read_training_row_count(version_directory)
            + self._boosting_seconds_per_row * histogram_row_count
        )


def _count_histogram_rows(booster: lgb.Booster) -> int:
    """Return the number of rows that `booster` added to histograms: each root's, and each split's smaller child's."""
    nodes = booster.trees_to_dataframe()
    return nodes["count"][nodes["node_depth"] == 1].sum() + nodes.groupby("parent_index")["count"].min().sum()


def time_tree_inference(version_directory: Path, matrices: Iterable[np.ndarray]) -> float:
    """Return the mean seconds that LightGBM takes to evaluate the trees in `version_directory` on one of `matrices`."""
    boosters = _load_boosters(version_directory).values()
    inputs = [[np.ascontiguousarray(matrix[:, : booster.num_feature()]) for booster in boosters] for matrix in matrices]
    return CLOCK.time_mean_call(
        lambda rows: [booster.predict(matrix, raw_score=True) for booster, matrix in zip(boosters, rows, strict=True)],
        inputs,
    )


def _load_boosters(version_directory: Path) -> dict[str, lgb.Booster]:
    return {file.stem: lgb.Booster(model_file=file) for file in (version_directory / "objectives").glob("*.txt")}


def _read_training_row_count(version_directory: Path) -> int:
    return json.loads((version_directory / "objectives" / "summary.json").read_bytes())["fits"]["conversion"]["rows"]
