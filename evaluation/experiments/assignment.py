"""Experiment definitions, the assignment of users to arms, and the active experiment. Fast to import."""

import hashlib
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, model_validator

from ...workspace.errors import UsageError
from ...workspace.git import read_branch_files
from ...workspace.ledger import get_champion_stack
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ...workspace.sections import SettingsSection
from .settings import ExperimentSettings

ExperimentName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
HOLDBACK_PREFIX = "holdback-"


class Arm(SettingsSection):
    """One arm of an experiment.

    `version` None follows the champion. `weights` None keeps the version's weights, and {} ranks by conversion only.
    """

    name: ExperimentName
    share: float = Field(1.0, gt=0, le=1e6)
    version: int | None = Field(None, ge=1)
    weights: dict[str, NonNegativeFloat] | None = None

    def __str__(self) -> str:
        model = f"version {self.version}" if self.version else "the champion"
        if self.weights is None:
            return model
        weights = ", ".join(f"{name} {weight:g}" for name, weight in self.weights.items())
        return f"{model} with {weights or 'conversion alone'}"


class Experiment(SettingsSection):
    """An experiment's definition. The first arm is the control. `end` is the last day, once it has been stopped."""

    name: ExperimentName
    start: date
    end: date | None = None
    arms: tuple[Arm, ...] = Field(min_length=2, max_length=8)

    @model_validator(mode="after")
    def _validate_unique_arm_names(self) -> Self:
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise ValueError("two arms have the same name")
        return self

    def __str__(self) -> str:
        total = sum(arm.share for arm in self.arms)
        days = f"{self.start} to {self.end}" if self.end else f"running since {self.start}"
        arms = (f"  {arm.name}: {arm.share / total:.1%} of users get {arm}" for arm in self.arms)
        return "\n".join([f"{self.name}, {days}", *arms])

    def assign_arm(self, user_id: str) -> Arm:
        """Return the arm of `user_id`, which is the same in any process and on any day.

        The experiment's name salts the hash, so that experiments are independent.
        """
        digest = hashlib.sha256(f"{self.name}:{user_id}".encode()).digest()
        point = int.from_bytes(digest[:8]) / 2**64 * sum(arm.share for arm in self.arms)
        for arm in self.arms[:-1]:
            point -= arm.share
            if point < 0:
                return arm
        return self.arms[-1]

    def format_arm_label(self, arm: Arm) -> str:
        """Return the value that the server logs in the column `arm` for `arm`."""
        return f"{self.name}/{arm.name}"


def get_experiment_path(workspace: Workspace, name: str) -> str:
    """Return the path of the definition of the experiment `name`, relative to the root of `workspace`."""
    return f"{workspace.experiments_directory.name}/{name}.json"


def load_experiments(workspace: Workspace) -> list[Experiment]:
    """Return every experiment ever started in `workspace`, oldest first. They are read from its own branch."""
    files = read_branch_files(workspace, workspace.experiments_directory.name)
    return sorted(
        (Experiment.model_validate_json(content) for path, content in files.items() if path.endswith(".json")),
        key=lambda experiment: (experiment.start, experiment.name),
    )


def find_experiment(workspace: Workspace, name: str | None) -> Experiment:
    """Return the experiment `name` of `workspace`. If `name` is None, return the running one, or else the latest."""
    matches = [experiment for experiment in load_experiments(workspace) if name in (None, experiment.name)]
    if not matches:
        message = f"There is no experiment named {name!r}" if name else "There are no experiments"
        raise UsageError(f"{message}. `morrow experiment start` begins one.")
    return sorted(matches, key=lambda experiment: experiment.end is None)[-1]


def find_started_experiment(workspace: Workspace) -> Experiment | None:
    """Return the experiment of `workspace` that a user started and has not stopped, or None."""
    return next((experiment for experiment in load_experiments(workspace) if experiment.end is None), None)


def build_holdback_experiment(workspace: Workspace, settings: ExperimentSettings) -> Experiment | None:
    """Return the experiment that compares the champion of `workspace` with its predecessor, or None.

    It exists only if `settings.auto_rollback` is set. Its dates are in UTC.
    """
    if not settings.auto_rollback:
        return None
    decisions = Registry(workspace).read_decisions()
    change_indices = [index for index, decision in enumerate(decisions) if decision.action in ("approve", "rollback")]
    # A champion that a rollback restored gets no holdback.
    if not change_indices or decisions[change_indices[-1]].action != "approve":
        return None
    champion_stack = get_champion_stack(decisions[: change_indices[-1] + 1])
    # Rejecting the predecessor ends the holdback: if an older version replaced it, an arm would mix two versions.
    if (
        len(champion_stack) < 2
        or champion_stack[-1] == champion_stack[-2]
        or champion_stack[-2] not in get_champion_stack(decisions)
    ):
        return None
    start = decisions[change_indices[-1]].when.astimezone(UTC).date()
    return Experiment(
        name=f"{HOLDBACK_PREFIX}{champion_stack[-1]}-{len(change_indices)}",
        start=start,
        end=start + timedelta(settings.holdback_days),
        arms=(
            Arm(name="previous", share=settings.holdback, version=champion_stack[-2]),
            Arm(name="champion", share=1 - settings.holdback, version=None),
        ),
    )


def find_active_experiment(workspace: Workspace, settings: ExperimentSettings) -> Experiment | None:
    """Return the experiment of `workspace` by which the server should assign users now, or None.

    An experiment that a user started takes precedence over the holdback that `settings` configures.
    """
    return find_started_experiment(workspace) or find_active_holdback(workspace, settings)


def find_active_holdback(workspace: Workspace, settings: ExperimentSettings) -> Experiment | None:
    """Return the holdback of `workspace` that `settings` configures, or None if there is none or it has ended."""
    holdback_experiment = build_holdback_experiment(workspace, settings)
    return (
        holdback_experiment
        if holdback_experiment and holdback_experiment.end and datetime.now(UTC).date() <= holdback_experiment.end
        else None
    )
