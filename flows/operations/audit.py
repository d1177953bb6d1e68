"""The audit of a version: its inputs, its evaluation and its approvals."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

import yaml

from ...events.parsing.tombstones import load_unreproducible_versions
from ...events.validation.report import DataCheckResult, ValidationReport
from ...workspace.errors import UsageError
from ...workspace.git import read_file_at_revision
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ...workspace.version_status import DeploymentPeriod, list_deployment_periods
from ..settings import Settings, load_settings
from ..status_output import HEADLINE_METRICS
from ..storage.commits import PARTITION_DIGESTS_PATH, read_publication_report

Audit = dict[str, Any]
_HASH_SECTIONS = ("sources", "partitions")
_TAIL_LINE_COUNT = 5


def resolve_audit(workspace: Workspace, subject: str | None) -> Audit:
    """Return the audit of `subject` in `workspace`: a version number, a tag, an ISO date, or None for the champion."""
    if subject is None:
        if (champion := Registry(workspace).get_champion()) is None:
            raise UsageError("There is no champion to audit. Name one of the versions that `morrow status` lists.")
        return build_version_audit(workspace, champion)
    if version_match := re.fullmatch(r"v?([0-9]{1,18})", subject):
        return build_version_audit(workspace, int(version_match[1]))
    try:
        day = date.fromisoformat(subject)
    except ValueError:
        raise UsageError(f"{subject!r} is not a version or a date. Give one such as 3 or 2017-10-31.") from None
    return build_day_audit(workspace, day)


def build_day_audit(workspace: Workspace, day: date) -> Audit:
    """Return the audit of the last version that `workspace` served on `day` or, if none, of the one evaluated on it.

    The result's "day" key lists all versions that were served or evaluated on that day.
    """
    registry, timezone = Registry(workspace), ZoneInfo(load_settings(workspace).events.timezone)
    periods, now = list_deployment_periods(registry.read_decisions()), datetime.now(timezone)

    def includes_day(period: DeploymentPeriod) -> bool:
        first_day, last_day = (
            timestamp.astimezone(timezone).date()
            for timestamp in (period.start_decision.when, period.end_decision.when if period.end_decision else now)
        )
        return first_day <= day <= last_day

    served_versions = [period.version for period in periods if includes_day(period)]
    evaluated_versions = [metadata.version for metadata in registry.list_versions() if metadata.date == day]
    champions = {period.version for period in periods}
    matching_versions = (
        served_versions or [version for version in evaluated_versions if version in champions] or evaluated_versions
    )
    if not matching_versions:
        raise UsageError(f"No version was served or evaluated on {day}. `morrow status` lists the versions and days.")
    return {
        "day": {"date": str(day), "timezone": timezone.key, "served": served_versions, "judged": evaluated_versions}
    } | build_version_audit(workspace, matching_versions[-1])


def build_version_audit(workspace: Workspace, version: int) -> Audit:
    """Return the audit of `version` in `workspace` as a JSON-serializable dict."""
    registry = Registry(workspace)
    metadata = registry.get_version(version)
    decisions = [
        entry for entry in registry.read_decisions() if version == entry.version or entry.date == metadata.date
    ]
    return {
        **metadata.model_dump(mode="json", include={"version", "date", "verdict", "commit", "parent", "rival"}),
        "tag": f"v{version}",
        "champion": registry.get_champion() == version,
        "reasons": metadata.reasons,
        "served": [
            _serialize_period(period)
            for period in list_deployment_periods(registry.read_decisions())
            if period.version == version
        ],
        "decisions": [decision.model_dump(mode="json", exclude_none=True) for decision in decisions],
        "gate": metadata.reports["gate"]["checks"],
        "alarms": metadata.alerts,
        "data_checks": metadata.reports["checks"],
        "store": read_publication_report(workspace, version),
        "files": metadata.files,
        "metrics": metadata.metrics,
        **metadata.provenance.model_dump(include={"release", "python", "code", "libraries", "threads"}),
        "settings": yaml.safe_load(read_file_at_revision(workspace, metadata.commit, workspace.params_path.name)),
        "sources": json.loads(read_file_at_revision(workspace, metadata.commit, workspace.sources_path.name)),
        "partitions": json.loads(read_file_at_revision(workspace, metadata.commit, PARTITION_DIGESTS_PATH)),
        "unreproducible": load_unreproducible_versions(workspace).get(version),
    }


def _serialize_period(period: DeploymentPeriod) -> dict[str, Any]:
    boundaries = {"began": period.start_decision, "ended": period.end_decision}
    return {
        name: decision and decision.model_dump(mode="json", exclude_none=True) for name, decision in boundaries.items()
    }


def diff_audits(left_audit: Audit, right_audit: Audit) -> dict[str, dict[str, list[Any]]]:
    """Return the values that differ between `left_audit` and `right_audit`, as {section: {name: [left, right]}}."""

    def flatten_sections(audit_data: Audit) -> dict[str, dict[str, Any]]:
        summary_keys = (
            "version",
            "date",
            "verdict",
            "commit",
            "parent",
            "rival",
            "release",
            "python",
            "code",
            "threads",
        )
        return {
            "version": {name: audit_data[name] for name in summary_keys},
            "gate": {check["name"]: check["status"] for check in audit_data["gate"]},
            **{
                section: dict(_flatten_mapping(audit_data[section]))
                for section in ("settings", "libraries", "metrics", *_HASH_SECTIONS)
            },
        }

    changes = {}
    for (section, left), right in zip(
        flatten_sections(left_audit).items(), flatten_sections(right_audit).values(), strict=True
    ):
        pairs = {name: [left.get(name), right.get(name)] for name in left | right}
        if changed_pairs := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            changes[section] = changed_pairs
    return changes


def format_audit(audit_data: Audit, show_all: bool) -> Iterator[str]:
    """Yield `audit_data` as lines of text. With `show_all`, list every metric, setting and hash."""
    if day := audit_data.get("day"):
        served, evaluated = ([f"version {version}" for version in day[key]] for key in ("served", "judged"))
        yield f"{date.fromisoformat(day['date']):%A %Y-%m-%d} ({day['timezone']})"
        yield f"  served that day: {', then '.join(served) or 'none'}"
        yield f"  evaluated on that day's events: {', '.join(evaluated) or 'none'}\n"
    yield (
        f"Version {audit_data['version']} ({audit_data['date']}): {audit_data['verdict']}"
        + ", the champion" * audit_data["champion"]
    )
    yield from (f"  {reason}" for reason in audit_data["reasons"])
    yield f"  commit {audit_data['commit']} (tag {audit_data['tag']})"
    initialization = f"started from version {audit_data['parent']}" if audit_data["parent"] else "started from scratch"
    yield f"  {initialization}, evaluated against " + (
        f"version {audit_data['rival']}" if audit_data["rival"] else "the baselines alone"
    )
    if audit_data["unreproducible"]:
        yield f"  It no longer reproduces: {audit_data['unreproducible']}"
    checks = ValidationReport.model_validate(audit_data["data_checks"])
    environment = {"Python": audit_data["python"], **audit_data["libraries"]}
    metrics, settings = audit_data["metrics"], dict(_flatten_mapping(audit_data["settings"]))
    defaults = dict(_flatten_mapping(Settings().model_dump(mode="json")))
    headline_metrics = {name: metrics[name] for name in HEADLINE_METRICS if name in metrics}
    non_default_settings = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    sections = {
        "Served": [line for period in audit_data["served"] for line in _format_period(period)] or ["never"],
        "Decisions": [_format_decision(decision) for decision in audit_data["decisions"]] or ["none"],
        "Gate": [f"{check['status']:<13}{check['name']}: {check['reason']}" for check in audit_data["gate"]],
        "Alerts": [f"{alert['name']}: {alert['message']}" for alert in audit_data["alarms"]],
        "Data checks": [*(_format_data_check(check) for check in checks.checks), *checks.format_lines()],
        "Online store": _format_assignments(audit_data["store"]),
        "Metrics": _append_omitted_count(
            _format_assignments(metrics if show_all else headline_metrics), len(metrics), "more"
        ),
        "Code": [f"{audit_data['release']}, source hash {audit_data['code']}, {audit_data['threads']} threads"],
        "Libraries": [", ".join(f"{name} {release}" for name, release in environment.items() if release)],
        "Settings": _append_omitted_count(
            _format_assignments(settings if show_all else non_default_settings), len(settings), "at their defaults"
        ),
    }
    for key in _HASH_SECTIONS:
        hashes = [f"{digest}  {name}" for name, digest in audit_data[key].items()]
        sections[f"{key.capitalize()} ({len(hashes):,})"] = hashes if show_all else _truncate_to_tail(hashes)
    for title, lines in sections.items():
        if lines:
            yield from (f"\n{title}", *(f"  {line}" for line in lines))


def format_audit_diff(changes: dict[str, dict[str, list[Any]]], show_all: bool) -> Iterator[str]:
    """Yield `changes`, a result of `diff_audits`, as lines of text. With `show_all`, list every metric and hash."""
    for section, changed_pairs in changes.items():
        lines = {
            name: f"{name}: {_format_value(left)} -> {_format_value(right)}"
            for name, (left, right) in changed_pairs.items()
        }
        displayed_lines = list(lines.values())
        if section in _HASH_SECTIONS and not show_all:
            displayed_lines = _truncate_to_tail(displayed_lines)
        elif section == "metrics" and not show_all:
            displayed_lines = _append_omitted_count(
                [lines[name] for name in HEADLINE_METRICS if name in lines], len(lines), "more"
            )
        yield from (section.capitalize(), *(f"  {line}" for line in displayed_lines))
    unchanged_sections = [section for section in ("settings", "libraries", *_HASH_SECTIONS) if section not in changes]
    if unchanged_sections:
        yield f"The same in both: {', '.join(unchanged_sections)}."


def _format_decision(decision: Mapping[str, Any]) -> str:
    action = decision["action"] + " (override)" * decision["override"]
    comparison = f" against version {decision['rival']}" if "rival" in decision else ""
    return f"{decision['when']}  {action}{comparison} by {decision['who']}: {decision['reason'] or 'no reason given'}"


def _format_period(period: Mapping[str, Any]) -> Iterator[str]:
    for label, decision in (("from", period["began"]), ("until", period["ended"])):
        if decision:
            verb = "rolled back" if decision["action"] == "rollback" else "approved"
            yield f"{label:<6}{decision['when']}, when version {decision['version']} was {verb}"


def _format_assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{name} = {_format_value(value)}" for name, value in values.items()]


def _append_omitted_count(lines: list[str], total_count: int, description: str) -> list[str]:
    return lines + [f"... and {total_count - len(lines)} {description}, which --all shows"] * (total_count > len(lines))


def _format_data_check(check: DataCheckResult) -> str:
    return f"{'passed' if check.passed else 'failed':<13}{check.name}: {check.message}"


def _truncate_to_tail(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _TAIL_LINE_COUNT
    return (
        [f"... and {omitted_count:,} before these, which --all shows", *lines[-_TAIL_LINE_COUNT:]]
        if omitted_count > 1
        else lines
    )


def _flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
