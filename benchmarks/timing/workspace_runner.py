"""Run and time every CLI command on one synthetic dataset."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from morrow.flows.params import render_params_file
from morrow.flows.settings import compose_settings, load_settings
from morrow.ranking import Recommender
from morrow.workspace.files import remove_path
from morrow.workspace.paths import Workspace
from morrow.workspace.version_files import verify_version_directory

from . import lower_bounds
from .clock import CLOCK, run_command
from .datasets import DatasetSpec, generate_events, write_day, write_history
from .incremental_run import measure_incremental_run
from .lower_bounds import (
    CLI_MODULES,
    DVC_MODULES,
    MLFLOW_MODULES,
    PLOT_MODULES,
    RANKING_MODULES,
    RUN_MODULES,
    TABLE_MODULES,
    TRAINING_MODULES,
    time_imports,
    time_reading,
)
from .results import TimingResults

MORROW_EXECUTABLE = Path(sys.executable).with_name("morrow")
BATCH_USER_COUNT, FEATURE_ROW_COUNT, FEATURE_DAY_COUNT = 1000, 20_000, 20
_SAMPLED_USER_COUNT = 20
_EXPERIMENT_SUBCOMMANDS = ("start", "list", "assign", "analyse", "stop")


def build_candidate_features(workspace: Workspace, version: int, users: pl.Series) -> list[np.ndarray]:
    """Return the candidates' feature matrix under `version` of `workspace`, for each of the first 20 `users`."""
    recommender = Recommender.open(workspace.root, version)
    return [
        recommender.build_feature_matrix(recommender.retrieve_candidates([user])).to_numpy()
        for user in users.head(_SAMPLED_USER_COUNT)
    ]


class WorkspaceRunner:
    """Runs commands on a workspace in `directory` with the dataset `spec`, and records their timings in `results`."""

    def __init__(self, name: str, spec: DatasetSpec, directory: Path, results: TimingResults) -> None:
        self.name, self.spec, self.directory, self.results = name, spec, directory, results
        self.workspace, self.day = Workspace(directory / "workspace"), spec.last_day + timedelta(1)
        self.base_command = [MORROW_EXECUTABLE, "-C", self.workspace.root]
        recent_events = pl.concat(generate_events(spec, self.day - timedelta(age)) for age in range(FEATURE_DAY_COUNT))
        self.feature_rows = recent_events.select("user_id", "item_id", "timestamp").sample(
            FEATURE_ROW_COUNT, with_replacement=True, seed=0
        )
        self.users = recent_events["user_id"].unique().sort().shuffle(0).head(BATCH_USER_COUNT)

    def time_command(
        self,
        row_name: str,
        arguments: Sequence[object],
        lower_bound: Callable[[], float],
        is_prerequisite: bool = False,
    ) -> None:
        """Run `morrow` with `arguments`, and record its seconds and those of `lower_bound` under `row_name`.

        If `is_prerequisite`, later commands depend on this one, so it runs even if its row is not selected.
        """
        if is_prerequisite or self.results.is_selected(f"morrow {row_name}"):
            seconds = CLOCK.time_call(
                lambda: run_command([*self.base_command, *arguments], (0, 4) if arguments[0] == "run" else (0,))
            )
            self.results.add_timing(f"morrow {row_name}", self.name, seconds, lower_bound)

    def get_version_directory(self, number: int = 2) -> Path:
        """Return the directory of version `number`."""
        return verify_version_directory(self.workspace, number)

    @cached_property
    def feature_matrices(self) -> list[np.ndarray]:
        """The precomputed candidate features of each sampled user, under version 2."""
        return build_candidate_features(self.workspace, 2, self.users)

    @cached_property
    def training_cost_model(self) -> lower_bounds.TrainingCostModel:
        """LightGBM's training cost, measured on version 1."""
        return lower_bounds.TrainingCostModel(
            self.get_version_directory(1), np.concatenate(build_candidate_features(self.workspace, 1, self.users))
        )

    @cached_property
    def single_user_seconds(self) -> float:
        """The lower bound in seconds on ranking one user's candidates."""
        return lower_bounds.time_tree_inference(self.get_version_directory(), self.feature_matrices)

    @cached_property
    def batch_seconds_per_user(self) -> float:
        """The lower bound in seconds per user on ranking a batch of users."""
        batch = np.concatenate(self.feature_matrices)
        return lower_bounds.time_tree_inference(self.get_version_directory(), [batch]) / len(self.feature_matrices)

    @cached_property
    def model_read_seconds(self) -> float:
        """The seconds to read version 2 and the global aggregates."""
        return time_reading(self.get_version_directory(), self.workspace.aggregates_directory / "market")

    @cached_property
    def training_seconds(self) -> float:
        """The lower bound in seconds on reading the event log and fitting version 2."""
        read_seconds = time_reading(self.workspace.log_directory)
        return read_seconds + self.training_cost_model.estimate_seconds(self.get_version_directory())

    def time_training_commands(self) -> None:
        """Create the workspace, train on two consecutive days, and approve the second version as champion."""
        source_paths = write_history(self.spec, self.directory)
        approval_flags = ["--override", "--reason", "Timing benchmark."]
        init_arguments = [
            "init",
            self.workspace.root,
            "--events",
            self.directory / "events",
            "--items",
            source_paths[-1],
        ]
        self.time_command(
            "init",
            init_arguments,
            lambda: time_imports(*CLI_MODULES, *TABLE_MODULES) + time_reading(*source_paths),
            is_prerequisite=True,
        )
        self.time_command(
            "run, first day",
            ["run", "--date", self.spec.last_day],
            lambda: (
                time_imports(*CLI_MODULES, *RUN_MODULES)
                + time_reading(*source_paths)
                + self.training_cost_model.estimate_seconds(self.get_version_directory(1))
            ),
            is_prerequisite=True,
        )
        run_command([*self.base_command, "approve", 1, *approval_flags])
        new_paths = write_day(self.spec, self.day, self.directory)
        incremental_run = self.results.incremental_runs[self.name] = measure_incremental_run(
            self.base_command, self.workspace, self.day
        )
        self.results.add_timing(
            "morrow run, incremental",
            self.name,
            incremental_run.seconds,
            lambda: (
                time_imports(*CLI_MODULES, *RUN_MODULES)
                + time_reading(*new_paths, self.get_version_directory(1))
                + self.training_seconds
            ),
        )
        self.time_command(
            "run, no new data",
            ["run", "--date", self.day],
            lambda: time_imports(*CLI_MODULES) + CLOCK.time_call(lambda: [file.stat() for file in source_paths]),
        )
        self.time_command(
            "approve",
            ["approve", 2, *approval_flags],
            lambda: time_imports(*CLI_MODULES, *MLFLOW_MODULES),
            is_prerequisite=True,
        )

    def time_non_destructive_commands(self) -> None:
        """Time the commands that modify neither the champion nor the data."""
        users_path, rows_path, output_path = (
            self.directory / f"{stem}.parquet" for stem in ("users", "rows", "output")
        )
        self.users.to_frame().write_parquet(users_path)
        self.feature_rows.write_parquet(rows_path)
        aggregates_directory = self.workspace.aggregates_directory
        start_day = self.day - timedelta(13)

        def time_metadata_read() -> float:
            return time_imports(*CLI_MODULES) + time_reading(self.workspace.metrics_directory)

        self.time_command("status", ["status"], time_metadata_read)
        self.time_command("audit", ["audit", 2], time_metadata_read)
        self.time_command(
            "report",
            ["report"],
            lambda: (
                time_imports(*CLI_MODULES, *PLOT_MODULES, "jinja2")
                + time_reading(self.get_version_directory() / "objectives")
            ),
        )
        self.time_command(
            "recommend",
            ["recommend", "--users", users_path, "--output", output_path],
            lambda: (
                time_imports(*CLI_MODULES, *RANKING_MODULES)
                + self.model_read_seconds
                + self.batch_seconds_per_user * len(self.users)
                + lower_bounds.time_writing(output_path)
            ),
        )
        self.time_command(
            "features",
            ["features", "--rows", rows_path, "--output", output_path],
            lambda: (
                time_imports(*CLI_MODULES, "polars", "numba")
                + time_reading(aggregates_directory, rows_path)
                + lower_bounds.time_writing(output_path)
            ),
        )
        arm_flags = ["--arm", "control", "--arm", "richer:basket_value=0.5", "--start", start_day]
        is_experiment_selected = self.results.is_selected(
            *(f"morrow experiment {subcommand}" for subcommand in _EXPERIMENT_SUBCOMMANDS)
        )
        experiment_name = f"trial-{len(list(self.workspace.root.glob('experiments/*')))}"
        self.time_command(
            "experiment start",
            ["experiment", "start", experiment_name, *arm_flags],
            time_metadata_read,
            is_prerequisite=is_experiment_selected,
        )
        self.time_command("experiment list", ["experiment", "list"], time_metadata_read)
        self.time_command(
            "experiment assign",
            ["experiment", "assign", "--users", users_path, "--output", output_path],
            lambda: (
                time_imports(*CLI_MODULES, "polars") + time_reading(users_path) + lower_bounds.time_writing(output_path)
            ),
        )
        self.time_command(
            "experiment analyse",
            ["experiment", "analyse"],
            lambda: (
                time_imports(*CLI_MODULES, "polars", "numpy", "scipy.special")
                + time_reading(self.workspace.log_directory)
            ),
        )
        self.time_command(
            "experiment stop", ["experiment", "stop"], time_metadata_read, is_prerequisite=is_experiment_selected
        )
        self.time_command(
            "backtest, one day",
            ["backtest", "--from", self.day, "--to", self.day],
            lambda: time_imports(*CLI_MODULES, *TRAINING_MODULES, *PLOT_MODULES) + self.training_seconds,
        )
        self.time_command(
            "reproduce",
            ["reproduce", 2],
            lambda: time_imports(*CLI_MODULES, *TRAINING_MODULES, *DVC_MODULES) + self.training_seconds,
        )

    def time_destructive_commands(self) -> None:
        """Time the commands that change the champion or delete data."""
        workspace, erased_users_path = self.workspace, self.directory / "erased_users.parquet"
        self.users.head(3).to_frame().write_parquet(erased_users_path)
        self.time_command(
            "rollback",
            ["rollback"],
            lambda: time_imports(*CLI_MODULES, *MLFLOW_MODULES),
            self.results.is_selected("morrow reject"),
        )
        self.time_command("reject", ["reject", 2], lambda: time_imports(*CLI_MODULES, *MLFLOW_MODULES))
        self.time_command(
            "restore",
            ["restore"],
            lambda: (
                time_imports(*CLI_MODULES, *MLFLOW_MODULES, *DVC_MODULES, *RANKING_MODULES)
                + time_reading(workspace.aggregates_directory)
            ),
        )
        self.time_command("prune", ["prune", "--before", self.day], lambda: time_imports(*CLI_MODULES, *DVC_MODULES))
        if self.results.is_selected("morrow forget"):
            erasure_seconds = lower_bounds.time_erasure(
                self.users.head(3),
                workspace.ingested_directory,
                workspace.log_directory,
                workspace.aggregates_directory,
            )
            self.time_command(
                "forget",
                ["forget", "--users", erased_users_path],
                lambda: time_imports(*CLI_MODULES, *DVC_MODULES, *RANKING_MODULES) + erasure_seconds,
            )
        if self.results.is_selected("morrow clone"):
            archive_directory, clone_directory = self.directory / "archive", self.directory / "clone"
            workspace.params_path.write_text(
                render_params_file(
                    compose_settings({"archive.remote": str(archive_directory)}, load_settings(workspace))
                )
            )
            run_command([*self.base_command, "restore"])  # Pushes the workspace to the archive.
            remove_path(clone_directory)
            self.time_command(
                "clone",
                ["clone", archive_directory, clone_directory],
                lambda: (
                    time_imports(*CLI_MODULES, *MLFLOW_MODULES, *DVC_MODULES, *RANKING_MODULES)
                    + time_reading(archive_directory, workspace.aggregates_directory)
                ),
            )
