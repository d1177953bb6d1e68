"""Automatic rollback of a new champion whose users order significantly less than the holdback group."""

from datetime import date

from ...evaluation.experiments.assignment import build_holdback_experiment
from ...events.log import EventLog
from ...workspace.errors import MorrowError
from ...workspace.ledger import get_champion
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import error_console
from ..notifications import send_notification
from ..settings import Settings
from .approval import roll_back_champion


def roll_back_if_harmful(workspace: Workspace, settings: Settings, day: date) -> str | None:
    """Test the champion of `workspace` against its holdback on the log up to `day`, and roll it back if it is harmful.

    `settings` gives the significance level and the webhook. Return the reason for the rollback, or None.
    """
    decisions = Registry(workspace).read_decisions()
    if not (experiment := build_holdback_experiment(workspace, settings.experiment)):
        return None
    from ...evaluation.experiments.analysis import detect_holdback_regression

    if not (
        harm_description := detect_holdback_regression(
            EventLog(workspace.log_directory), experiment, day, settings.experiment.alpha
        )
    ):
        return None
    reason = f"Version {get_champion(decisions)} harmed conversion. {harm_description}"
    try:
        restored_version = roll_back_champion(workspace, "experiment.auto_rollback", reason, len(decisions))
    except MorrowError as error:
        error_console.print(f"{reason} It was not rolled back: {error}")
        send_notification(workspace, settings.approval, f"the automatic rollback was refused. {reason}")
        return None
    send_notification(workspace, settings.approval, f"rolled back to version {restored_version}. {reason}")
    return reason
