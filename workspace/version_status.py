"""Each version's status after the gate, and the periods in which each was served."""

from collections.abc import Sequence
from dataclasses import dataclass

from .ledger import get_champion_stack, is_eligible
from .records import Decision, VersionMetadata

CHAMPION_STATUS, AWAITING_APPROVAL_STATUS = "champion", "awaits approval"
VERDICT_DESCRIPTIONS = {
    "passed": "Every check that applies passed, so it may be approved.",
    "inconclusive": "The day shows neither that it is good enough nor that it is worse. "
    "Serving is unchanged, and the next day's run tries again.",
    "rejected": "A check found significant harm. Serving is unchanged, and the next day's run tries again.",
}
_STATUS_BY_ACTION = {"approve": "former champion", "reject": "turned down", "rollback": "rolled back"}


@dataclass
class DeploymentPeriod:
    """A period in which a version was the champion, between two approvals or rollbacks."""

    version: int
    start_decision: Decision
    end_decision: Decision | None = None


def get_version_status(
    metadata: VersionMetadata,
    decisions: list[Decision],
    champion_version: int | None,
    versions: Sequence[VersionMetadata],
) -> str:
    """Return the status of the version that `metadata` describes, given the ledger's `decisions`.

    The status is empty for a version with no decision that did not pass or is older than the champion. `versions` is
    searched for the date of `champion_version`.
    """
    if metadata.version == champion_version:
        return CHAMPION_STATUS
    actions = [
        decision.action
        for decision in decisions
        if decision.version == metadata.version and decision.action in _STATUS_BY_ACTION
    ]
    if actions:
        return _STATUS_BY_ACTION[actions[-1]]
    is_newer = all(
        (metadata.date, metadata.version) > (other.date, other.version)
        for other in versions
        if other.version == champion_version
    )
    return AWAITING_APPROVAL_STATUS if is_newer and is_eligible(metadata, decisions) else ""


def list_deployment_periods(decisions: list[Decision]) -> list[DeploymentPeriod]:
    """Return the deployment periods in `decisions`, oldest first. A version that was restored has several."""
    periods: list[DeploymentPeriod] = []
    for count, decision in enumerate(decisions, 1):
        if decision.action in ("approve", "rollback"):
            # A rollback names the version that was removed, not the one that was restored.
            relevant_decisions = decisions[:count] if decision.action == "rollback" else [decision]
            if periods:
                periods[-1].end_decision = decision
            periods.append(DeploymentPeriod(get_champion_stack(relevant_decisions)[-1], decision))
    return periods
