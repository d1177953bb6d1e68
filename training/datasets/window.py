"""The range of days that a run trains on."""

from datetime import date, timedelta
from typing import NamedTuple

from ...events.log import EventLog
from ..settings import ObjectiveSettings


class TrainingWindow(NamedTuple):
    """An inclusive range of days."""

    first: date
    last: date


def get_training_window(log: EventLog, day: date, settings: ObjectiveSettings) -> TrainingWindow:
    """Return the days before `day` that provide labelled rows, at most `settings.training_days` of them.

    A short `log` provides only the later half of its days with events, so that the rows have a history and the lagged
    fits have separate training days.
    """
    last = day - timedelta(1)
    earlier_days = [log_day for log_day in log.get_days() if log_day < day] or [last]
    return TrainingWindow(max(day - timedelta(settings.training_days), earlier_days[len(earlier_days) // 2]), last)
