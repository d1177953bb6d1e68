"""Copying the versions and the ledger to MLflow, and passing a move of its `champion` alias to the ledger as a request.

The model's tag `morrow.decisions` has the number and the hash of the decisions that MLflow reflects. While it lags the
ledger, the alias may be stale, and is not a request.
"""

import hashlib
from contextlib import suppress

from ...workspace.errors import MissingArtifactError, MorrowError
from ...workspace.ledger import get_champion
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import Decision
from ...workspace.registry import Registry
from ..console import error_console
from .decisions import LedgerChangedError, record_decision
from .mlflow_registry import DECISIONS_TAG, MlflowRegistry
from .mlflow_versions import SharedRegistryError, find_model_versions, register_model_version
from .packages import ensure_package

ALIAS_ACTOR = "a user of MLflow"
REFUSAL_TAG = "refusal.reason"
_MAX_TAG_LENGTH = 4000


def sync_mlflow(workspace: Workspace, *, accept_request: bool = False) -> None:
    """Make MLflow reflect the versions and the ledger of `workspace`.

    With `accept_request`, a moved `champion` alias is first approved, or else moved back. Without, it is left pending.
    Raise RegistryUnavailableError or SharedRegistryError if MLflow cannot be updated.
    """
    registry, mlflow_registry = Registry(workspace), MlflowRegistry(workspace)
    if not registry.list_version_commits():
        return
    with acquire_lock(workspace, "mlflow", "an update of MLflow"), mlflow_registry.translate_errors():
        numbers = find_model_versions(mlflow_registry)
        if accept_request:
            _handle_alias_request(mlflow_registry)
        _copy_registry(mlflow_registry, numbers)


def is_mlflow_outdated(workspace: Workspace) -> bool:
    """Return whether MLflow lacks a decision of `workspace`, or its `champion` alias is not on the champion."""
    registry, mlflow_registry = Registry(workspace), MlflowRegistry(workspace)
    if not (commits := registry.list_version_commits()):
        return False
    state, lines = mlflow_registry.read_alias_state(), registry.read_ledger().splitlines()
    return state != (_format_decisions_tag(lines), commits.get(registry.get_champion() or 0))


def require_latest_decisions(workspace: Workspace) -> None:
    """Raise SharedRegistryError if a shared MLflow is reachable, and has decisions that `workspace` lacks."""
    if (mlflow_registry := MlflowRegistry(workspace)).is_shared:
        try:
            find_model_versions(mlflow_registry)
            state = mlflow_registry.read_alias_state()
        except Exception:  # MLflow is unusable, or another workspace's. The synchronization that follows reports it.
            return
        _count_synced_decisions(mlflow_registry, state.decisions_tag)


def _handle_alias_request(mlflow_registry: MlflowRegistry) -> None:
    workspace, client, name = mlflow_registry.workspace, mlflow_registry.client, mlflow_registry.model_name
    registry, state = Registry(workspace), mlflow_registry.read_alias_state()
    decisions, versions = registry.read_decisions(), {c: v for v, c in registry.list_version_commits().items()}
    synced_count = _count_synced_decisions(mlflow_registry, state.decisions_tag)
    if state.champion_commit is None or _changes_champion(decisions[synced_count:]):
        return
    try:
        if (version := versions.get(state.champion_commit)) is None:
            _require_not_ahead(mlflow_registry, state.champion_commit)
            raise MorrowError("It is not a version of this workspace.")
        reason = "The champion alias was moved in MLflow."
        record_decision(
            workspace,
            "approve",
            ALIAS_ACTOR,
            reason,
            version=version,
            expected_count=len(decisions),
            require_comparison=False,
        )
    except LedgerChangedError:
        return
    except SharedRegistryError:
        raise
    except MorrowError as error:
        if number := client.get_registered_model(name).aliases.get("champion"):
            message = f"MLflow's champion alias was moved to its version {number}, and has been moved back. {error}"
            client.set_model_version_tag(name, number, REFUSAL_TAG, message[:_MAX_TAG_LENGTH])
            client.delete_registered_model_alias(name, "champion")
            error_console.print(message)


def _copy_registry(mlflow_registry: MlflowRegistry, numbers: dict[str, str]) -> None:
    """Write what `mlflow_registry` lacks. `numbers` has the MLflow number of each commit that it has."""
    workspace, client, name = mlflow_registry.workspace, mlflow_registry.client, mlflow_registry.model_name
    registry, state = Registry(workspace), mlflow_registry.read_alias_state()
    lines = registry.read_ledger().splitlines()
    decisions, commits = [Decision.model_validate_json(line) for line in lines], registry.list_version_commits()
    synced_count = _count_synced_decisions(mlflow_registry, state.decisions_tag)

    def set_alias(alias: str, version: int) -> None:
        with suppress(MissingArtifactError):
            ensure_package(workspace, version)
        client.set_registered_model_alias(name, alias, numbers[commits[version]])

    added_versions = [version for version, commit in commits.items() if commit not in numbers]
    for version in added_versions:
        numbers[commits[version]] = register_model_version(mlflow_registry, registry.get_version(version))
    # A copy that lacks the newest versions must not move `challenger` back.
    is_behind = not numbers.keys() <= set(commits.values()) and not added_versions
    challenger_number = client.get_registered_model(name).aliases.get("challenger")
    if not is_behind and str(challenger_number) != numbers[commits[max(commits)]]:
        set_alias("challenger", max(commits))
    for index, decision in enumerate(decisions):
        if decision.version and (index >= synced_count or decision.version in added_versions):
            _write_decision_tags(mlflow_registry, numbers[commits[decision.version]], decision)
    champion = get_champion(decisions)
    if champion and (state.champion_commit is None or _changes_champion(decisions[synced_count:])):
        set_alias("champion", champion)
    if state.decisions_tag != (decisions_tag := _format_decisions_tag(lines)):
        client.set_registered_model_tag(name, DECISIONS_TAG, decisions_tag)


def _write_decision_tags(mlflow_registry: MlflowRegistry, number: str, decision: Decision) -> None:
    client, name = mlflow_registry.client, mlflow_registry.model_name
    for key in ("who", "when", "reason"):
        client.set_model_version_tag(name, number, f"{decision.action}.{key}", str(getattr(decision, key)))
    if decision.action == "approve":
        client.delete_model_version_tag(name, number, REFUSAL_TAG)


def _changes_champion(decisions: list[Decision]) -> bool:
    return any(decision.action in ("approve", "rollback") for decision in decisions)


def _require_not_ahead(mlflow_registry: MlflowRegistry, unknown_commit: str) -> None:
    if mlflow_registry.is_shared and unknown_commit:
        raise SharedRegistryError(
            "MLflow's champion alias is on a version that this copy of the workspace lacks, and is left unchanged. "
            "Pull it with `morrow restore`, after `git pull` and `dvc pull` if archive.remote is not set."
        )


def _count_synced_decisions(mlflow_registry: MlflowRegistry, decisions_tag: str | None) -> int:
    """Return how many of the ledger's decisions `decisions_tag` covers. Any copy of the workspace may have set it."""
    count_text, lines = (decisions_tag or "").partition(" ")[0], Registry(mlflow_registry.workspace).read_ledger()
    count = int(count_text) if count_text.isdecimal() else 0
    if decisions_tag == _format_decisions_tag(lines.splitlines()[:count]):
        return count
    if decisions_tag and mlflow_registry.is_shared:
        raise SharedRegistryError(
            "Another copy of this workspace has made decisions that this one lacks, so this one cannot record any "
            "or move the champion alias. Pull them with `morrow restore`, after `git pull` and `dvc pull` if "
            f"archive.remote is not set. If that copy is lost, delete the tag {DECISIONS_TAG} of the model in MLflow."
        )
    return 0


def _format_decisions_tag(lines: list[bytes]) -> str:
    return f"{len(lines)} {hashlib.sha256(b''.join(lines)).hexdigest()[:16]}"
