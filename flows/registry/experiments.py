"""Starting, stopping and analysing experiments. Their plans are committed, so the audit trail has them."""

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ...evaluation.experiments import assignment
from ...evaluation.experiments.assignment import Arm, Experiment
from ...events.dates import get_today
from ...ranking.scoring.objectives import SIDE_OBJECTIVES
from ...workspace.errors import GateNotPassedError, UsageError
from ...workspace.filesystem import path_exists
from ...workspace.ledger import get_champion_stack, is_eligible
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..settings import load_last_valid_settings, load_settings, split_assignments
from ..storage.git import commit_files, get_current_actor
from ..storage.remote import push_commits
from .packages import ensure_version_directory

if TYPE_CHECKING:
    from ...evaluation.experiments.analysis import ExperimentAnalysis


def parse_arm(text: str, objectives: Sequence[str] = SIDE_OBJECTIVES) -> dict[str, Any]:
    """Parse `text`, of the form NAME[:KEY=VALUE,...], into the fields of an Arm, which may weight `objectives`.

    >>> parse_arm("richer:share=2,basket_value=0.5")
    {'name': 'richer', 'share': '2', 'weights': {'basket_value': '0.5'}}
    """
    name, _, assignments = text.partition(":")
    fields: dict[str, Any] = split_assignments(
        assignments.split(",") if assignments else [], "--arm NAME:KEY=VALUE,KEY=VALUE"
    )
    weights = {key: fields.pop(key) for key in objectives if key in fields}
    if fields.get("weights") == "none" and not weights:
        return {"name": name, **fields, "weights": {}}
    if unknown_keys := [key for key in fields if key not in ("version", "share")]:
        valid_keys = ", ".join(("version", "share", *objectives))
        raise UsageError(f"--arm {text}: {unknown_keys[0]!r} cannot be used here. Give {valid_keys}, or weights=none.")
    return {"name": name, **fields} | ({"weights": weights} if weights else {})


def start_experiment(
    workspace: Workspace, name: str, arms: Sequence[str], start_date: date | None = None
) -> Experiment:
    """Start the experiment `name` in `workspace`, commit its plan, and return it.

    `arms` are `--arm` values, the control first. `start_date` defaults to today.
    """
    today = _get_today(workspace)
    weighted = (
        name for version in Registry(workspace).list_versions() for name in version.reports["weights"]["lambdas"]
    )
    objectives = list(dict.fromkeys([*SIDE_OBJECTIVES, *weighted]))
    try:
        experiment = Experiment.model_validate(
            {"name": name, "start": start_date or today, "arms": [parse_arm(arm, objectives) for arm in arms]}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "arms"
        raise UsageError(
            f"The experiment cannot be used ({location}: {first_error['msg']}). Nothing was changed. "
            "`morrow experiment start --help` shows the form."
        ) from None
    if not date(1971, 1, 1) <= experiment.start <= today:
        raise UsageError(f"The server assigns users immediately, so --start must be between 1971 and today, {today}.")
    if name.startswith(assignment.HOLDBACK_PREFIX):
        raise UsageError(
            f"Names that begin with {assignment.HOLDBACK_PREFIX} are reserved for automatic rollback. Choose another."
        )
    with acquire_lock(workspace, "registry", "starting an experiment"):
        for arm in experiment.arms:
            _require_servable_arm(workspace, arm)
        if running_experiment := assignment.find_started_experiment(workspace):
            raise UsageError(f"{running_experiment.name} is running. `morrow experiment stop` ends it.")
        if any(other.name == name for other in assignment.load_experiments(workspace)):
            raise UsageError(
                f"There was already an experiment named {name}. It would split users the same way: choose another."
            )
        _commit_experiment(workspace, experiment, "Start")
    push_commits(workspace)
    return experiment


def stop_experiment(workspace: Workspace) -> Experiment:
    """End the running experiment of `workspace` today, commit its plan, and return it."""
    with acquire_lock(workspace, "registry", "stopping an experiment"):
        if not (experiment := assignment.find_started_experiment(workspace)):
            raise UsageError("No experiment is running. `morrow experiment list` shows the past ones.")
        experiment = experiment.model_copy(update={"end": _get_today(workspace)})
        _commit_experiment(workspace, experiment, "Stop")
    push_commits(workspace)
    return experiment


def list_served_versions(workspace: Workspace) -> set[int]:
    """Return the champion of `workspace`, and the versions that the arms of its experiment or holdback serve."""
    settings = load_last_valid_settings(workspace).experiment
    # The holdback resumes when a user's experiment stops.
    experiments = assignment.find_started_experiment(workspace), assignment.find_active_holdback(workspace, settings)
    arms = (arm for experiment in experiments if experiment for arm in experiment.arms)
    versions = [Registry(workspace).get_champion(), *(arm.version for arm in arms)]
    return {version for version in versions if version is not None}


def run_experiment_analysis(workspace: Workspace, name: str | None) -> ExperimentAnalysis:
    """Analyse the experiment `name` of `workspace`, or if it is None the running or latest experiment.

    The topics are those of the latest version, so that all arms and weeks share one clustering.
    """
    import polars as pl

    from ...evaluation.experiments import analysis
    from ...events.log import EventLog
    from ...events.schema import MANIFEST_FILE

    settings, experiment = load_settings(workspace), assignment.find_experiment(workspace, name)
    with acquire_lock(workspace, "run", f"the analysis of {experiment.name}"):
        if not path_exists(workspace.log_directory / MANIFEST_FILE):
            raise UsageError("The workspace has no log yet. `morrow run` reads it.")
        latest_version_directory = ensure_version_directory(workspace, Registry(workspace).list_version_numbers()[-1])
        topics = pl.read_parquet(latest_version_directory / "policy" / "topics.parquet", glob=False)
        log = EventLog(workspace.log_directory)
        return analysis.analyse_experiment(
            log, experiment, settings.experiment, settings.objectives.retention_days, topics
        )


def _require_servable_arm(workspace: Workspace, arm: Arm) -> None:
    registry = Registry(workspace)
    if (champion := registry.get_champion()) is None:
        raise UsageError("An experiment needs a champion. Run a day, then `morrow approve` its version.")
    version, decisions = arm.version or champion, registry.read_decisions()
    if not is_eligible(registry.get_version(version), decisions) and version not in get_champion_stack(decisions):
        raise GateNotPassedError(
            f"Version {version} did not pass the gate, or was rejected, so it cannot be an arm. "
            "`morrow status` lists those that passed."
        )
    ensure_version_directory(workspace, version)
    if disabled_objectives := [
        name for name in arm.weights or {} if name in registry.get_version(version).reports["objectives"]["off"]
    ]:
        raise UsageError(
            f"Arm {arm.name} gives a weight to {disabled_objectives[0]}, which is off in version {version}. "
            f"Leave it out; `morrow report {version}` says what it needs."
        )


def _commit_experiment(workspace: Workspace, experiment: Experiment, verb: str) -> None:
    path = assignment.get_experiment_path(workspace, experiment.name)
    message = f"{verb} experiment {experiment.name}\n\nBy: {get_current_actor(workspace)}"
    commit_files(workspace, message, {path: experiment.model_dump_json(indent=1) + "\n"})


def _get_today(workspace: Workspace) -> date:
    return get_today(load_last_valid_settings(workspace).events.timezone)
