"""What a list of decisions implies: the champion stack, and which versions may be served."""

from .records import Decision, VersionMetadata


def get_champion_stack(decisions: list[Decision]) -> list[int]:
    """Return the versions approved in `decisions` and neither rolled back nor rejected, the current champion last."""
    champion_stack: list[int] = []
    for decision in decisions:
        if decision.action == "approve" and decision.version is not None:
            champion_stack.append(decision.version)
        elif decision.action == "rollback":
            champion_stack.pop()
        elif decision.action == "reject":
            champion_stack = [version for version in champion_stack if version != decision.version]
    return champion_stack


def get_champion(decisions: list[Decision]) -> int | None:
    """Return the version that is served after `decisions`, or None."""
    return next(reversed(get_champion_stack(decisions)), None)


def is_eligible(metadata: VersionMetadata, decisions: list[Decision]) -> bool:
    """Return whether the version `metadata` passed the gate and is still approvable according to `decisions`.

    It is not if it was rejected, or if its last re-evaluation did not pass.
    """
    version_decisions = [decision for decision in decisions if decision.version == metadata.version]
    verdicts = [metadata.verdict, *(decision.gate["verdict"] for decision in version_decisions if decision.gate)]
    return metadata.verdict == verdicts[-1] == "passed" and all(
        decision.action != "reject" for decision in version_decisions
    )
