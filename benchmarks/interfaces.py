"""Time every command, Python call and HTTP route, and compare each with a lower bound.

    python benchmarks/interfaces.py [--input NAME]... [--rows REGEX] [--cpu] [--keep DIR]

Markdown tables go to stdout, and progress to stderr. A lower bound is the sum of the time that third-party libraries
take, without Morrow, to
- import the modules that the job needs, in one process;
- read its input once, and write its output table;
- fit the same number of trees on the same number of precomputed rows in LightGBM, extrapolated from a few trees;
- evaluate the trees on precomputed features in LightGBM. Morrow's kernel is faster, so it can be below this bound;
- over HTTP, serve an empty route with FastAPI and Uvicorn.
The bound excludes feature computation, retrieval, the policy and evaluation, so all their time counts as overhead.
"""

import argparse
import compileall
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from morrow.events.log import EventLog
from morrow.flows.cli.demo import DEMO_DAYS
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.workspace.files import remove_path
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from morrow.workspace.version_files import verify_version_directory
from timing import lower_bounds
from timing.api_calls import time_http_api, time_python_api
from timing.clock import CLOCK, run_command, start_server
from timing.datasets import DATASET_SPECS
from timing.incremental_run import measure_incremental_run
from timing.lower_bounds import CLI_MODULES, MLFLOW_MODULES, PREFECT_MODULES, RUN_MODULES, time_imports, time_reading
from timing.results import TimingResults
from timing.workspace_runner import MORROW_EXECUTABLE, WorkspaceRunner, build_candidate_features

DEMO_DATASET = "grocery"


def time_demo_commands(directory: Path, results: TimingResults) -> None:
    """Time the demo, its incremental run and the dataset-independent commands in `directory`, into `results`."""
    workspace, simulation_directory = Workspace(directory / "demo"), directory / "simulation"
    base_command = [MORROW_EXECUTABLE, "-C", workspace.root]
    if results.is_selected(row_name := "morrow --help"):
        results.add_timing(
            row_name,
            DEMO_DATASET,
            CLOCK.time_mean_call(run_command, [[MORROW_EXECUTABLE, "--help"]]),
            lambda: time_imports("typer"),
        )
    if results.is_selected(row_name := "morrow simulate"):
        run_command(
            [MORROW_EXECUTABLE, "simulate", simulation_directory, "--days", 1]
        )  # Warm-up: compiles the kernels.
        remove_path(simulation_directory)
        seconds = CLOCK.time_call(lambda: run_command([MORROW_EXECUTABLE, "simulate", simulation_directory]))
        write_seconds = (lower_bounds.time_writing(file) for file in list(simulation_directory.rglob("*.parquet")))
        results.add_timing(
            row_name, DEMO_DATASET, seconds, lambda: time_imports(*CLI_MODULES, "polars", "numba") + sum(write_seconds)
        )
        remove_path(simulation_directory)
    if not results.is_selected("morrow demo", "morrow run, incremental on the demo", "morrow schedule", "morrow ui"):
        return

    seconds = CLOCK.time_call(lambda: run_command([MORROW_EXECUTABLE, "demo", workspace.root]))
    incremental_run = results.incremental_runs[DEMO_DATASET] = measure_incremental_run(
        base_command, workspace, DEMO_DAYS[-1] + timedelta(1)
    )
    version_number = Registry(workspace).list_version_numbers()[-1]
    version_directory = verify_version_directory(workspace, version_number)
    users = EventLog(workspace.log_directory).read(DEMO_DAYS[-1], DEMO_DAYS[-1])["user_id"]
    features = np.concatenate(build_candidate_features(workspace, version_number, users.unique(maintain_order=True)))
    # The demo's days are of similar size, so one day's lower bound is used for all.
    training_seconds = time_reading(workspace.log_directory) + lower_bounds.TrainingCostModel(
        version_directory, features
    ).estimate_seconds(version_directory)
    results.add_timing(
        "morrow demo",
        DEMO_DATASET,
        seconds,
        lambda: time_imports(*CLI_MODULES, *RUN_MODULES) + len(DEMO_DAYS) * training_seconds,
    )
    results.add_timing(
        "morrow run, incremental on the demo",
        DEMO_DATASET,
        incremental_run.seconds,
        lambda: time_imports(*CLI_MODULES, *RUN_MODULES) + training_seconds,
    )
    server_commands = {
        "schedule": (["--port", 0], PREFECT_MODULES),
        "ui": (["--prefect-port", 0, "--mlflow-port", 0], (*PREFECT_MODULES, *MLFLOW_MODULES, "mlflow.server")),
    }
    for name, (arguments, modules) in server_commands.items():
        if results.is_selected(row_name := f"morrow {name}"):
            with start_server([*base_command, name, *arguments], "Ctrl-C stops") as (seconds, _):
                pass
            results.add_timing(
                row_name, DEMO_DATASET, seconds, lambda modules=modules: time_imports(*CLI_MODULES, *modules)
            )


def main() -> None:
    """Time the selected interfaces on the selected datasets, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--input", action="append", choices=[DEMO_DATASET, *DATASET_SPECS], help="Repeatable. Default: all."
    )
    parser.add_argument("--rows", default="", metavar="REGEX", help="Time only the rows whose names match.")
    parser.add_argument("--cpu", action="store_true", help="Report CPU time, including child processes.")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Keep workspaces in DIR, and reuse existing ones.")
    arguments = parser.parse_args()
    input_names = arguments.input or [DEMO_DATASET, *DATASET_SPECS]
    results = TimingResults(arguments.rows)
    CLOCK.use_cpu_time = arguments.cpu
    # Compile to bytecode, as pip does on installation. The libraries in the lower bounds are also compiled.
    for init_path in PACKAGE_DIRECTORY.glob("*/__init__.py"):
        compileall.compile_dir(init_path.parent, quiet=1)
    dataset_names = [name for name in DATASET_SPECS if name in input_names]
    with nullcontext(arguments.keep) if arguments.keep else TemporaryDirectory() as working_directory:
        directory = Path(working_directory).resolve()
        if DEMO_DATASET in input_names:
            time_demo_commands(directory, results)
        for name in dataset_names:
            runner = WorkspaceRunner(name, DATASET_SPECS[name], directory / name, results)
            if not runner.workspace.marker.exists():
                runner.time_training_commands()
            for time_interfaces in (
                WorkspaceRunner.time_non_destructive_commands,
                time_python_api,
                time_http_api,
                WorkspaceRunner.time_destructive_commands,
            ):
                time_interfaces(runner)
    print(*(f"- {name.capitalize()}: {DATASET_SPECS[name]}." for name in dataset_names), "", sep="\n")
    print(*filter(None, results.format_tables(dataset_names)), sep="\n")


if __name__ == "__main__":
    main()
