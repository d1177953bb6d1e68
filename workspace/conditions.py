"""The conditions that need an operator's attention, as the webhook, `morrow status` and the server report them.

A condition is built from check names, version numbers, dates and metrics. It never includes a check's reason, which
can quote a value from the log or an error message.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum
from typing import Any

from .records import Decision, VersionMetadata
from .version_status import AWAITING_APPROVAL_STATUS, get_version_status

_MAIN_METRICS = ("conversion_auc", "map_at_50")
# The metrics that a check reads, if they are not among _MAIN_METRICS and are not named like the check.
_METRICS_BY_CHECK = {
    "min_auc": ("conversion_auc_without_position",),
    "served_auc": ("conversion_auc_without_position",),
    "baseline_auc": ("popular_auc", "own_history_auc"),
    "baseline_lists": ("popular_map_at_50", "own_history_map_at_50"),
    "retention": ("retention_auc",),
    "service_quality": ("service_quality_auc",),
    "basket_value": ("basket_value_mae",),
    "serendipity": ("served_serendipity_topic",),
    "diversity": ("served_diversity_topic",),
    "replay": ("replay_conversion",),
    "package": ("package_difference",),
}


class ConditionName(StrEnum):
    """The name of a condition in JSON output and in Prometheus labels."""

    REJECTED = "rejected"
    INCONCLUSIVE = "inconclusive"
    STALE_CHAMPION = "stale_champion"
    STALE_FEATURES = "stale_features"


@dataclass(frozen=True)
class ConditionLimits:
    """The largest values, in days, that raise no condition. None disables one. Days are cut in `timezone`."""

    max_inconclusive_days: int | None = 2
    max_champion_age_days: int | None = 14
    # A daily export from a business that is closed at weekends is four days old before Tuesday's run.
    max_feature_age_days: int | None = 4
    timezone: str = "UTC"


DEFAULT_LIMITS = ConditionLimits()


@dataclass(frozen=True)
class Condition:
    """An active condition. `checks` are the gate checks that caused it, and `metrics` are those of `version`."""

    name: ConditionName
    message: str
    version: int | None = None
    checks: tuple[str, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)

    def format_with_metrics(self) -> str:
        """Return `message`, followed by each of `metrics` and the champion's value of it."""
        metric_texts = []
        for name, value in self.metrics.items():
            if not name.startswith("champion_"):
                champion_value = self.metrics.get(f"champion_{name}")
                suffix = "" if champion_value is None else f" (champion {_format_number(champion_value)})"
                metric_texts.append(f"{name} {_format_number(value)}{suffix}")
        return f"{self.message} Metrics: {', '.join(metric_texts)}." if metric_texts else self.message


def find_conditions(
    versions: Sequence[VersionMetadata],
    decisions: list[Decision],
    champion: int | None,
    as_of: date | None,
    today: date,
    limits: ConditionLimits,
) -> list[Condition]:
    """Return the conditions that are active on `today` under `limits`, in the order of `ConditionName`.

    `versions` and `decisions` are the registry's, and `champion` is the number of the version that is served. `as_of`
    is the online store's as-of date, or None if nothing has been published.
    """
    # The last version of each day, latest day first: a rerun supersedes the day's earlier version.
    by_date = {metadata.date: metadata for metadata in sorted(versions, key=lambda metadata: metadata.version)}
    daily_versions = [by_date[day] for day in sorted(by_date, reverse=True)]
    conditions = [
        describe_rejection(daily_versions[0], decisions) if daily_versions else None,
        _find_inconclusive_days(daily_versions, decisions, limits.max_inconclusive_days),
        _find_stale_champion(versions, decisions, champion, today, limits.max_champion_age_days),
        _find_stale_features(as_of, today, limits.max_feature_age_days),
    ]
    return [condition for condition in conditions if condition]


def describe_rejection(metadata: VersionMetadata, decisions: list[Decision]) -> Condition | None:
    """Return the gate's rejection of the version `metadata`, or None if there is none or `decisions` overrode it."""
    gate = _get_effective_gate_result(metadata, decisions)
    if gate is None or gate["verdict"] != "rejected":
        return None
    return _build_gate_condition(
        ConditionName.REJECTED, f"The gate rejected version {metadata.version} ({metadata.date})", metadata, gate
    )


def find_pending_version(
    versions: Sequence[VersionMetadata], decisions: list[Decision], champion: int | None
) -> VersionMetadata | None:
    """Return the latest of `versions` that awaits approval to replace `champion`, given `decisions`, or None."""
    champion_versions = [metadata for metadata in versions if metadata.version == champion]
    for metadata in sorted(versions, key=lambda metadata: (metadata.date, metadata.version), reverse=True):
        if metadata.version == champion:
            break
        if get_version_status(metadata, decisions, champion, champion_versions) == AWAITING_APPROVAL_STATUS:
            return metadata
    return None


def _find_inconclusive_days(
    daily_versions: Sequence[VersionMetadata], decisions: list[Decision], max_days: int | None
) -> Condition | None:
    gate_results = []
    for metadata in daily_versions:
        gate = _get_effective_gate_result(metadata, decisions)
        if gate is None or gate["verdict"] != "inconclusive":
            break
        gate_results.append(gate)
    if max_days is None or len(gate_results) <= max_days:
        return None
    latest = daily_versions[0]
    summary = (
        f"The gate has been inconclusive for {_format_days(len(gate_results))} in a row, "
        f"up to version {latest.version} ({latest.date})"
    )
    return _build_gate_condition(ConditionName.INCONCLUSIVE, summary, latest, gate_results[0])


def _find_stale_champion(
    versions: Sequence[VersionMetadata],
    decisions: list[Decision],
    champion: int | None,
    today: date,
    max_age_days: int | None,
) -> Condition | None:
    day = next((metadata.date for metadata in versions if metadata.version == champion), None)
    if day is None or max_age_days is None or (age_days := (today - day).days) <= max_age_days:
        return None
    message = f"The champion is stale: version {champion} ({day}) is {_format_days(age_days)} old"
    if pending := find_pending_version(versions, decisions, champion):
        message += f", and version {pending.version} awaits approval"
    return Condition(ConditionName.STALE_CHAMPION, f"{message}.", champion)


def _find_stale_features(as_of: date | None, today: date, max_age_days: int | None) -> Condition | None:
    if as_of is None or max_age_days is None or (age_days := (today - as_of).days) <= max_age_days:
        return None
    return Condition(
        ConditionName.STALE_FEATURES, f"The features are stale: as of {as_of}, {_format_days(age_days)} ago."
    )


def _get_effective_gate_result(metadata: VersionMetadata, decisions: list[Decision]) -> dict[str, Any] | None:
    """Return the last gate result of `metadata`, including re-evaluations, or None if it was approved after that."""
    gate = metadata.reports["gate"]
    for decision in decisions:
        if decision.version == metadata.version and decision.action in ("judge", "approve"):
            gate = decision.gate
    return gate


def _build_gate_condition(
    name: ConditionName, summary: str, metadata: VersionMetadata, gate: dict[str, Any]
) -> Condition:
    checks = tuple(check["name"] for check in gate["checks"] if check["status"] == gate["verdict"])
    # A version's metrics are those of its first evaluation. A re-evaluation stores only a few estimates.
    values = (
        metadata.metrics
        if gate is metadata.reports["gate"]
        else {name: estimate["value"] for name, estimate in gate["estimates"].items()}
    )
    metrics = {name: values[name] for name in _iter_metric_names(checks) if name in values}
    return Condition(name, f"{summary}. Checks: {', '.join(checks)}.", metadata.version, checks, metrics)


def _iter_metric_names(checks: Sequence[str]) -> Iterator[str]:
    check_metrics = (name for check in checks for name in _METRICS_BY_CHECK.get(check, (check,)))
    for name in (*check_metrics, *_MAIN_METRICS, "users"):
        yield from (name, f"champion_{name}")


def _format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format_days(day_count: int) -> str:
    return f"{day_count:,} day{'s' * (day_count != 1)}"
