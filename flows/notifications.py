"""Webhook notifications."""

import html
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from ..events.dates import get_today
from ..workspace.conditions import ConditionName, describe_rejection, find_pending_version
from ..workspace.files import write_bytes_atomically
from ..workspace.paths import Workspace
from ..workspace.records import get_latest_version
from ..workspace.registry import Registry
from .conditions import read_conditions
from .console import error_console
from .settings import ApprovalSettings, Settings

MAX_TEXT_LENGTH = 3000
_MAX_LISTED_REJECTIONS = 3
_SENT_DATES = TypeAdapter(dict[str, date])


class Notice(NamedTuple):
    """One line of a notification. It is sent once for each `key`, and again as a reminder if `is_recurring`."""

    key: str
    text: str
    is_recurring: bool = False
    is_rejection: bool = False


def send_notification(workspace: Workspace, settings: ApprovalSettings, text: str) -> bool:
    """Post `text`, prefixed with the name of `workspace`, to the webhook of `settings`. Return whether it was accepted.

    A failed request only prints a warning, so it never fails a run.
    """
    if not settings.webhook:
        return False
    import httpx

    # Slack reads <...> as a link or a mention.
    body = {"text": html.escape(f"Morrow ({workspace.root.name}): {text}"[:MAX_TEXT_LENGTH], quote=False)}
    try:
        httpx.post(os.path.expandvars(settings.webhook), json=body, timeout=10).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The exception message contains the URL, which is a secret.
        cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        error_console.print(f"The webhook request failed ({cause}). Check approval.webhook.")
        return False
    return True


def send_due_notices(workspace: Workspace, settings: Settings, failure: str | None = None) -> None:
    """Post one message with `failure` and the notices of `workspace` that are due, to the webhook of `settings`.

    Nothing is posted if there are none. A notice that the webhook did not accept stays due. The caller must hold the
    run lock.
    """
    if not settings.approval.webhook:
        return
    state_path, today = workspace.state_directory / "notified.json", get_today(settings.events.timezone)
    previous_dates = _read_sent_dates(state_path)
    try:
        notices = list(_iter_notices(workspace, settings))
    except Exception as error:  # The registry may be the cause of `failure`, which must still be sent.
        error_console.print(f"The registry could not be read for the webhook's message: {error}")
        send_notification(workspace, settings.approval, failure or "the registry cannot be read.")
        return
    # A condition that has ended loses its date, so its next occurrence is sent immediately.
    sent_dates = {notice.key: previous_dates[notice.key] for notice in notices if notice.key in previous_dates}
    due_notices = [
        notice
        for notice in notices
        if notice.key not in sent_dates
        or (notice.is_recurring and (today - sent_dates[notice.key]).days >= settings.approval.reminder_days)
    ]
    lines = [*filter(None, [failure]), *_format_notices(due_notices)]
    if lines and send_notification(workspace, settings.approval, "\n".join(lines)):
        sent_dates |= {notice.key: today for notice in due_notices}
    if sent_dates != previous_dates:
        with suppress(OSError):  # With a full disk, the notices are sent again.
            write_bytes_atomically(state_path, _SENT_DATES.dump_json(sent_dates))


def _read_sent_dates(path: Path) -> dict[str, date]:
    try:
        return _SENT_DATES.validate_json(path.read_bytes())
    except OSError, ValidationError:
        return {}


def _iter_notices(workspace: Workspace, settings: Settings) -> Iterator[Notice]:
    """Yield every notice that applies, sent or not. Rejections come first, latest first."""
    registry = Registry(workspace)
    versions, decisions, champion = registry.list_versions(), registry.read_decisions(), registry.get_champion()
    # Only the latest version's rejection is a condition, but a catch-up may have had others.
    for metadata in reversed(versions):
        if rejection := describe_rejection(metadata, decisions):
            yield Notice(f"rejected/{metadata.version}", rejection.format_with_metrics(), is_rejection=True)
    if settings.approval.mode == "manual" and (pending := find_pending_version(versions, decisions, champion)):
        yield Notice(
            f"pending/{pending.version}",
            f"version {pending.version} ({pending.date}) passed and awaits approval: morrow approve {pending.version}",
        )
    if versions:
        latest = get_latest_version(versions)
        for alert in latest.alerts:
            if alert["name"] == "decay":
                yield Notice(
                    f"decay/{latest.rival}", f"the champion has decayed. {alert['message']}", is_recurring=True
                )
    for condition in read_conditions(workspace, versions, decisions, champion, settings.get_condition_limits()):
        if condition.name != ConditionName.REJECTED:
            yield Notice(condition.name.value, condition.format_with_metrics(), is_recurring=True)


def _format_notices(notices: list[Notice]) -> list[str]:
    rejections = [notice.text for notice in notices if notice.is_rejection]
    if omitted := rejections[_MAX_LISTED_REJECTIONS:]:
        rejections[_MAX_LISTED_REJECTIONS:] = [f"Earlier rejections: {len(omitted)}. `morrow status` lists them."]
    return rejections + [notice.text for notice in notices if not notice.is_rejection]
