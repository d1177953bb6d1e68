"""The one function that changes the ledger, and the rules that a decision must satisfy."""

from datetime import UTC, datetime
from typing import Any

from ...evaluation.experiments.assignment import find_started_experiment
from ...workspace.errors import GateNotPassedError, MorrowError, UsageError
from ...workspace.ledger import get_champion, get_champion_stack
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import Decision, VersionMetadata
from ...workspace.registry import Registry
from ..storage.git import commit_files
from .packages import ensure_version_directory

MAX_REASON_LENGTH = 2000


class NotComparedError(MorrowError):
    """The version passed the gate, but not against the current champion, `champion`."""

    def __init__(self, version: int, champion: int) -> None:
        super().__init__(f"Version {version} was not evaluated against the current champion, {champion}.")
        self.champion = champion


class LedgerChangedError(MorrowError):
    """The ledger has gained a decision since the state on which a request was based."""


def record_decision(
    workspace: Workspace,
    action: Any,
    actor: str,
    reason: str,
    *,
    expected_count: int | None = None,
    require_comparison: bool = True,
    **details: Any,
) -> int | None:
    """Under one lock, read the ledger of `workspace`, check a request against it, and commit the decision.

    The commit puts the decision into effect. If this raises MorrowError, the ledger is unchanged.

    Args:
        workspace: The workspace.
        action: A `Decision.action`. Approving the current champion changes nothing.
        actor: Who decides.
        reason: Why.
        expected_count: The number of decisions on which the request is based, if it holds for that state alone.
        require_comparison: Whether an approval without `override` needs a pass against the current champion.
        details: Further fields of the Decision, such as `version`. A rollback's version is the current champion.

    Returns:
        The champion after the decision.
    """
    if len(reason) > MAX_REASON_LENGTH:
        raise UsageError(f"The reason has {len(reason):,} characters, and the maximum is {MAX_REASON_LENGTH:,}.")
    if details.get("override") and not reason.strip():
        raise UsageError("--override needs a --reason, which is kept for the audit.")
    registry = Registry(workspace)
    with acquire_lock(workspace, "registry", "a decision"):
        decision = Decision(
            action=action, who=actor, when=datetime.now(UTC).replace(microsecond=0), reason=reason, **details
        )
        decisions = registry.read_decisions()
        if expected_count not in (None, len(decisions)):
            raise LedgerChangedError("Another decision was recorded meanwhile.")
        champion = get_champion(decisions)
        match decision.action:
            case "approve":
                metadata = registry.get_version(details["version"])
                if champion == metadata.version:
                    return champion
                if not decision.override:
                    _check_approval(metadata, decisions, require_comparison)
                ensure_version_directory(workspace, metadata.version)
            case "reject":
                if registry.get_version(details["version"]).version == champion:
                    raise UsageError(
                        f"Version {champion} is the champion. Use `morrow rollback`, or approve another first."
                    )
                _require_no_pinned_arm(workspace, decision.version)
            case "rollback":
                if len(champion_stack := get_champion_stack(decisions)) < 2:
                    raise UsageError(
                        "There is no earlier champion to roll back to. Approve another: `morrow status` lists them."
                    )
                decision.version = champion
                _require_no_pinned_arm(workspace, champion)
                ensure_version_directory(workspace, champion_stack[-2])
        lines = [*registry.read_ledger().splitlines(), decision.model_dump_json().encode(), b""]
        message = f"{decision}\n\n{reason}\n\nBy: {actor}"
        commit_files(workspace, message, {workspace.decisions_path.name: b"\n".join(lines).decode()})
        return get_champion([*decisions, decision])


def require_gate_pass(version: int, gate_result: dict[str, Any], champion: int | None = None) -> None:
    """Raise GateNotPassedError unless `gate_result` is a pass of `version`, from a re-evaluation against `champion`.

    `champion` is None for the result of the version's own run.
    """
    if gate_result["verdict"] != "passed":
        failure = f"did not pass against version {champion}" if champion else "did not pass the gate"
        reasons = [f"  {reason}" for reason in gate_result["reasons"]]
        heading = f"Version {version} {failure} ({gate_result['verdict']}):"
        raise GateNotPassedError("\n".join([heading, *reasons, _format_override_hint(version)]))


def _check_approval(metadata: VersionMetadata, decisions: list[Decision], require_comparison: bool) -> None:
    version, champion = metadata.version, get_champion(decisions)
    require_gate_pass(version, metadata.reports["gate"])
    version_decisions = [decision for decision in decisions if decision.version == version]
    for decision in version_decisions:
        if decision.action == "reject":
            raise UsageError(f"{decision.who} rejected version {version}. {_format_override_hint(version)}")
    reevaluations = [decision for decision in version_decisions if decision.gate]
    if not require_comparison:
        if reevaluations:
            require_gate_pass(version, reevaluations[-1].gate or {}, reevaluations[-1].rival)
    elif champion is not None:
        verdicts = {metadata.rival: metadata.verdict} | {
            decision.rival: (decision.gate or {})["verdict"] for decision in reevaluations
        }
        if verdicts.get(champion) != "passed":
            raise NotComparedError(version, champion)


def _require_no_pinned_arm(workspace: Workspace, version: int | None) -> None:
    if (experiment := find_started_experiment(workspace)) and any(arm.version == version for arm in experiment.arms):
        raise UsageError(
            f"Experiment {experiment.name} serves version {version}. End it first with `morrow experiment stop`."
        )


def _format_override_hint(version: int) -> str:
    return f"To serve it anyway: morrow approve {version} --override --reason TEXT"
