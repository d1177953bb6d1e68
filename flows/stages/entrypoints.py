"""The entry point of each stage in dvc.yaml. Each imports only what it needs, since DVC gives it a process."""

import time
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from ...events.log import EventLog
from ...workspace.files import remove_path
from ...workspace.filesystem import path_exists
from ...workspace.paths import Workspace
from ...workspace.records import VersionMetadata
from ...workspace.sections import read_params
from ..settings import Settings
from .executors import open_executor
from .run_inputs import PACKAGE_DIRECTORY, read_plugins, write_inputs


def _run_ingest_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...events.ingestion.stage import ingest_sources

    with open_executor(workspace, settings) as executor:
        ingest_sources(workspace, day, settings.events, executor)


def _run_validate_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...events.validation.stage import validate_day

    validate_day(workspace, day, settings.checks, workspace.metrics_directory / "checks.json")


def _run_features_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...features.offline.stage import update_daily_aggregates

    with open_executor(workspace, settings) as executor:
        update_daily_aggregates(
            EventLog(workspace.log_directory), workspace.aggregates_directory, day, settings.features, executor
        )


def _run_policy_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...training.policy.schedule import fit_version_policies
    from ...training.policy_pair import PolicyPair

    log, parent_directory = EventLog(workspace.log_directory), workspace.inputs_directory / "parent"
    parent = PolicyPair.load(parent_directory) if path_exists(parent_directory) else None
    with open_executor(workspace, settings) as executor:
        policies = fit_version_policies(log, day, settings, parent, executor)
    policies.save(workspace.models_directory / "policy")


def _run_objectives_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...features.offline.store import OfflineStore
    from ...training.objectives.fit import fit_objectives
    from ...training.policy_pair import PolicyPair

    log, plugins = EventLog(workspace.log_directory), read_plugins(workspace, settings)
    store, policies = (
        OfflineStore(log, workspace.aggregates_directory, day),
        PolicyPair.load(workspace.models_directory / "policy"),
    )
    with open_executor(workspace, settings) as executor:
        objectives = fit_objectives(log, store, policies, settings, plugins, executor)
    objectives.save(workspace.models_directory / "objectives")


def _run_weights_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    import polars as pl

    from ...training.weights.fit import fit_weights

    tuning = pl.read_parquet(workspace.models_directory / "objectives" / "tuning.parquet", glob=False)
    weights = fit_weights(EventLog(workspace.log_directory), tuning, day, settings.ranking)
    weights.save(workspace.models_directory / "weights")


def _run_evaluate_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...evaluation.holdout.stage import write_evaluation

    champion_directory = workspace.inputs_directory / "rival"
    write_evaluation(
        EventLog(workspace.log_directory),
        workspace.aggregates_directory,
        workspace.models_directory,
        champion_directory if path_exists(champion_directory) else None,
        day,
        settings.gate,
        settings.seed,
        workspace.evaluation_directory,
        workspace.metrics_directory / "metrics.json",
    )


def _run_gate_stage(workspace: Workspace, settings: Settings, day: date) -> None:
    from ...evaluation.gate.stage import write_gate_result

    write_gate_result(
        workspace.models_directory,
        workspace.evaluation_directory,
        workspace.inputs_directory / "history.json",
        settings.gate,
        workspace.metrics_directory / "gate.json",
    )


STAGES: dict[str, Callable[[Workspace, Settings, date], None]] = {
    "ingest": _run_ingest_stage,
    "validate": _run_validate_stage,
    "features": _run_features_stage,
    "policy": _run_policy_stage,
    "objectives": _run_objectives_stage,
    "weights": _run_weights_stage,
    "evaluate": _run_evaluate_stage,
    "gate": _run_gate_stage,
}


def run_stage(name: str, workspace: Workspace, settings: Settings, day: date) -> None:
    """Run the stage `name` for `day` on the files of `workspace`, with `settings`."""
    for directory in (workspace.metrics_directory, workspace.models_directory):
        directory.mkdir(parents=True, exist_ok=True)
    STAGES[name](workspace, settings, day)


def run_stage_range(names: Sequence[str], first: str, last: str, run: Callable[[str], object]) -> dict[str, float]:
    """Call `run` with each of the stage `names` from `first` to `last` inclusive, and return each one's seconds."""
    seconds = {}
    for name in names[names.index(first) : names.index(last) + 1]:
        start = time.perf_counter()
        run(name)
        seconds[name] = time.perf_counter() - start
    return seconds


def run_stages(
    workspace: Workspace,
    settings: Settings,
    day: date,
    parent_directory: Path | None = None,
    champion_directory: Path | None = None,
    history: Sequence[VersionMetadata] = (),
    first: str = "ingest",
    last: str = "gate",
) -> dict[str, float]:
    """Run the stages `first` to `last` for `day` with `settings` in this process, and return each one's seconds.

    This needs no DVC, Prefect or MLflow server, so `workspace` can be any directory. `parent_directory` and
    `champion_directory` hold versions, such as an earlier day's `models`, and `history` is the gate's.
    """
    write_inputs(workspace, parent_directory, champion_directory, history)
    return replay_stages(workspace, settings, day, first, last)


def replay_stages(workspace: Workspace, settings: Settings, day: date, first: str, last: str) -> dict[str, float]:
    """Run the stages `first` to `last` for `day` with `settings`, on the inputs that `workspace` already has.

    Return each stage's seconds. As under DVC, a stage starts without its non-persistent outputs.
    """
    graph = read_params(PACKAGE_DIRECTORY / "dvc.yaml")["stages"]

    def replay_stage(name: str) -> None:
        for output in graph[name]["outs"]:
            if isinstance(output, str):
                remove_path(workspace.root / output)
        run_stage(name, workspace, settings, day)

    return run_stage_range(list(graph), first, last, replay_stage)
