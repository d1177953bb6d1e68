"""Terminal output for versions and their status."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from ..workspace.conditions import DEFAULT_LIMITS, Condition, ConditionLimits, ConditionName
from ..workspace.errors import UsageError
from ..workspace.paths import Workspace
from ..workspace.records import VersionMetadata, get_latest_version
from ..workspace.registry import Registry
from ..workspace.version_status import (
    AWAITING_APPROVAL_STATUS,
    VERDICT_DESCRIPTIONS,
    get_version_status,
    list_deployment_periods,
)
from .conditions import read_conditions
from .console import console, error_console, format_command
from .registry.pending_erasure import has_pending_erasure

HEADLINE_METRICS = {
    "conversion_auc": "conversion AUC",
    "retention_auc": "retention AUC",
    "service_quality_auc": "quality AUC",
    "basket_value_mae": "basket MAE",
    "map_at_50": "mAP@50",
}
_VERDICT_COLOURS = {"passed": "green", "rejected": "red", "inconclusive": "yellow"}


def print_verdict(workspace: Workspace, version: int) -> None:
    """Print the verdict, headline metrics and alerts of `version` in `workspace`, and the next step."""
    registry = Registry(workspace)
    metadata = registry.get_version(version)
    console.print(
        f"Version {version} ({metadata.date}): {metadata.verdict}", style=f"bold {_VERDICT_COLOURS[metadata.verdict]}"
    )
    metric_texts = [
        f"{label} {metadata.metrics[name]:.4f}" for name, label in HEADLINE_METRICS.items() if name in metadata.metrics
    ]
    disabled_objectives = {
        objective.replace("_", " "): reason for objective, reason in metadata.reports["objectives"]["off"].items()
    }
    disabled_lines = [
        f"Off: {objective} ({reason})."
        for objective, reason in disabled_objectives.items()
        if objective not in metadata.reports["checks"]["off"]
    ]
    for line in filter(None, [", ".join(metric_texts), *metadata.reasons, *disabled_lines]):
        console.print(f"  {line}")
    print_alerts(metadata)
    champion = registry.get_champion()
    if champion == version:
        console.print("It is the champion.")
    elif metadata.verdict != "passed":
        console.print(VERDICT_DESCRIPTIONS[metadata.verdict])
    elif (
        get_version_status(metadata, registry.read_decisions(), champion, registry.list_versions())
        == AWAITING_APPROVAL_STATUS
    ):
        _print_approval_hint(workspace, version)


def _print_approval_hint(workspace: Workspace, version: int) -> None:
    console.print(f"To read why version {version} passed: {format_command(workspace, f'report {version}')}")
    console.print(f"To serve it: {format_command(workspace, f'approve {version}')}")


def print_alerts(metadata: VersionMetadata) -> None:
    """Print the gate alerts in a version's `metadata`."""
    for alert in metadata.alerts:
        console.print(f"  Alert ({alert['name']}): {alert['message']}", style="yellow")


def build_version_table(versions: Sequence[VersionMetadata], annotations: Sequence[str]) -> Table:
    """Return a table with a row for each of `versions`. `annotations` has the last column's text for each."""
    metric_names = [name for name in HEADLINE_METRICS if any(name in metadata.metrics for metadata in versions)]
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("version", justify="right", no_wrap=True)
    table.add_column("date", no_wrap=True)
    table.add_column("verdict", no_wrap=True)
    for name in metric_names:
        table.add_column(HEADLINE_METRICS[name].replace(" ", "\n"), justify="right", no_wrap=True)
    table.add_column("")
    for metadata, annotation in zip(versions, annotations, strict=True):
        metric_texts = [f"{metadata.metrics[name]:.4f}" if name in metadata.metrics else "-" for name in metric_names]
        verdict = Text(metadata.verdict, _VERDICT_COLOURS[metadata.verdict])
        table.add_row(str(metadata.version), str(metadata.date), verdict, *metric_texts, annotation)
    return table


def print_status(workspace: Workspace, max_versions: int = 20) -> None:
    """Print the latest `max_versions` versions of `workspace`, and the champion regardless of its age."""
    registry = Registry(workspace)
    versions, decisions, champion = registry.list_versions(), registry.read_decisions(), registry.get_champion()
    if has_pending_erasure(workspace):
        console.print("An erasure was interrupted, and is pending. The next run finishes it.", style="yellow")
    if not versions:
        console.print(f"There is no version yet. To train one: {format_command(workspace, 'run')}")
        return
    displayed_versions = [metadata for metadata in versions[:-max_versions] if metadata.version == champion] + versions[
        -max_versions:
    ]
    statuses = [get_version_status(metadata, decisions, champion, versions) for metadata in displayed_versions]
    console.print(build_version_table(displayed_versions, statuses), soft_wrap=False)
    if len(displayed_versions) < len(versions):
        console.print(f"{len(versions) - len(displayed_versions)} older versions are listed by `morrow status --json`.")
    print_alerts(get_latest_version(versions))
    if champion is None:
        console.print("There is no champion yet.")
    elif (periods := list_deployment_periods(decisions)) and periods[-1].version == champion:
        start_decision = periods[-1].start_decision
        console.print(
            f"Version {champion} has been the champion since {start_decision.when:%Y-%m-%d %H:%M %Z} "
            f"({start_decision.who})."
        )
    _print_conditions(read_conditions(workspace, versions, decisions, champion, _load_limits(workspace)))
    if pending_versions := [
        metadata.version
        for metadata, status in zip(displayed_versions, statuses, strict=True)
        if status == AWAITING_APPROVAL_STATUS
    ]:
        _print_approval_hint(workspace, pending_versions[-1])


def build_status_json(workspace: Workspace) -> dict[str, Any]:
    """Return the output of `morrow status --json` for `workspace`."""
    registry, fields = Registry(workspace), {"version", "date", "verdict", "metrics"}
    versions, champion = registry.list_versions(), registry.get_champion()
    conditions = read_conditions(workspace, versions, registry.read_decisions(), champion, _load_limits(workspace))
    return {
        "champion": champion,
        "versions": [metadata.model_dump(mode="json", include=fields) for metadata in versions],
        "conditions": [asdict(condition) for condition in conditions],
        "pending_erasure": has_pending_erasure(workspace),
    }


def _load_limits(workspace: Workspace) -> ConditionLimits:
    from .settings import load_settings

    try:
        return load_settings(workspace).get_condition_limits()
    except UsageError as error:  # An invalid setting must not hide the champion.
        error_console.print(f"{error}\nStaleness is reported with the default limits.")
        return DEFAULT_LIMITS


def _print_conditions(conditions: Sequence[Condition]) -> None:
    """Print a line for each gate condition in `conditions`, and one line for all staleness."""
    staleness_messages = []
    for condition in conditions:
        if condition.name in (ConditionName.STALE_CHAMPION, ConditionName.STALE_FEATURES):
            staleness_messages.append(condition.message)
        else:
            console.print(condition.format_with_metrics(), style="yellow")
    if any(condition.name == ConditionName.STALE_FEATURES for condition in conditions):
        staleness_messages.append("That is expected only if the log is historical.")
    if staleness_messages:
        console.print(" ".join(staleness_messages))
