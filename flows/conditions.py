"""The active conditions of a workspace, from its files and today's date."""

from contextlib import suppress
from datetime import date, timedelta

from ..events.dates import get_today
from ..workspace.conditions import Condition, ConditionLimits, find_conditions
from ..workspace.paths import Workspace
from ..workspace.records import Decision, VersionMetadata


def read_conditions(
    workspace: Workspace,
    versions: list[VersionMetadata],
    decisions: list[Decision],
    champion: int | None,
    limits: ConditionLimits,
) -> list[Condition]:
    """Return today's conditions under `limits`, given the `versions`, `decisions` and `champion` of `workspace`."""
    as_of = _read_published_date(workspace, versions)
    return find_conditions(versions, decisions, champion, as_of, get_today(limits.timezone), limits)


def _read_published_date(workspace: Workspace, versions: list[VersionMetadata]) -> date | None:
    """Return the online store's as-of date without opening the store, which takes seconds and may be down."""
    with suppress(FileNotFoundError, ValueError):
        return date.fromisoformat(workspace.published_date_path.read_text(encoding="utf-8"))
    # A workspace of format 1 has no such file until its next run. Each of its runs published its day.
    return max(metadata.date for metadata in versions) + timedelta(1) if versions else None
