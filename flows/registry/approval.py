"""Approval, rejection and rollback of versions."""

import tempfile
from pathlib import Path
from typing import Any

from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import VersionMetadata
from ...workspace.registry import Registry
from ..console import console
from ..stages.run_inputs import write_history
from .checkout import check_out_latest_data
from .decisions import NotComparedError, record_decision, require_gate_pass
from .packages import ensure_version_directory
from .publication import publish_decisions


def approve_version(workspace: Workspace, version: int, actor: str, reason: str = "", override: bool = False) -> None:
    """Make `version` the champion, and record `actor` and `reason` in the ledger of `workspace`.

    Unless `override` is set, the version must have passed the gate against the champion that it replaces.
    """
    registry = Registry(workspace)
    with publish_decisions(workspace):
        # Evaluation is slow, so it runs outside the ledger's lock, and the request is checked again afterwards.
        while True:
            try:
                record_decision(workspace, "approve", actor, reason, version=version, override=override)
                return
            except NotComparedError as error:
                console.print(f"{error} Re-evaluating it.")
                champion = error.champion
            gate = reevaluate_version(workspace, registry.get_version(version), registry.get_version(champion))
            record_decision(workspace, "judge", actor, gate["verdict"], version=version, rival=champion, gate=gate)
            require_gate_pass(version, gate, champion)


def reject_version(workspace: Workspace, version: int, actor: str, reason: str) -> None:
    """Record in the ledger of `workspace` that `actor` rejected `version` for `reason`."""
    with publish_decisions(workspace):
        record_decision(workspace, "reject", actor, reason, version=version)


def roll_back_champion(workspace: Workspace, actor: str, reason: str, expected_count: int | None = None) -> int | None:
    """Restore the previous champion of `workspace`, and return its version number.

    `actor` and `reason` are recorded in the ledger. `expected_count` is that of `record_decision`.
    """
    with publish_decisions(workspace):
        return record_decision(workspace, "rollback", actor, reason, expected_count=expected_count)


def reevaluate_version(workspace: Workspace, challenger: VersionMetadata, champion: VersionMetadata) -> dict[str, Any]:
    """Evaluate `challenger` against `champion`, two versions of `workspace`, and return the gate result as a dict.

    The holdout day is the first day that neither version was trained on.
    """
    from ...evaluation.gate.stage import write_gate_result
    from ...evaluation.holdout.stage import write_evaluation
    from ...events.log import EventLog
    from ..settings import load_settings

    settings, day = load_settings(workspace), max(challenger.date, champion.date)
    # The gate history of earlier days is valid only when the version is evaluated on its own date.
    history = [Registry(workspace).get_version(version) for version in challenger.history if day == challenger.date]
    with (
        acquire_lock(workspace, "run", f"re-evaluating version {challenger.version}"),
        tempfile.TemporaryDirectory() as directory,
    ):
        check_out_latest_data(workspace)
        challenger_directory, champion_directory = (
            ensure_version_directory(workspace, compared.version) for compared in (challenger, champion)
        )
        evaluation_directory, metrics_path, history_path, gate_path = (
            Path(directory, name) for name in ("evidence", "metrics", "history", "gate")
        )
        write_evaluation(
            EventLog(workspace.log_directory),
            workspace.aggregates_directory,
            challenger_directory,
            champion_directory,
            day,
            settings.gate,
            settings.seed,
            evaluation_directory,
            metrics_path,
        )
        write_history(history_path, history)
        result = write_gate_result(challenger_directory, evaluation_directory, history_path, settings.gate, gate_path)
        return result.model_dump(mode="json")
