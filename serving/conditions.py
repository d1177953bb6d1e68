"""The conditions that /health and /metrics report."""

import logging
import time
from contextlib import suppress
from datetime import date, timedelta

from ..events.dates import get_today
from ..workspace.conditions import Condition, ConditionLimits, ConditionName, find_conditions
from ..workspace.errors import MorrowError
from ..workspace.paths import Workspace
from ..workspace.registry import Registry

logger = logging.getLogger(__name__)


class ConditionMonitor:
    """Keeps `conditions` up to date for `workspace` under `limits`, so that a request never reads the registry."""

    def __init__(self, workspace: Workspace, limits: ConditionLimits) -> None:
        self._workspace, self._registry, self._limits = workspace, Registry(workspace), limits
        self._cache_key: object = None
        self.conditions: list[Condition] = []

    def list_problems(self) -> list[str]:
        """Return the message about stale features, unless a run published them recently, as on a historical log.

        Stale features make every response worse. With the other conditions, an approved champion serves as usual.
        """
        messages = [
            condition.message for condition in self.conditions if condition.name == ConditionName.STALE_FEATURES
        ]
        with suppress(OSError):
            if messages:
                age = timedelta(seconds=time.time() - self._workspace.published_date_path.stat().st_mtime)
                return messages if age > timedelta(self._limits.max_feature_age_days or 0) else []
        return messages

    def refresh_conditions(self, champion: int | None, as_of: date | None) -> None:
        """Update `conditions` for a server that serves the version `champion` with features as of `as_of`."""
        today = get_today(self._limits.timezone)
        try:
            decisions = self._registry.read_decisions()
            cache_key = champion, as_of, today, len(decisions), self._registry.list_version_numbers()
            if cache_key == self._cache_key:
                return
            versions = self._registry.list_versions()
        except OSError, ValueError, MorrowError:  # Stale features do not depend on the registry.
            versions, decisions, cache_key = [], [], None
        conditions = find_conditions(versions, decisions, champion, as_of, today, self._limits)
        previous_names = {condition.name for condition in self.conditions}
        if messages := [condition.message for condition in conditions if condition.name not in previous_names]:
            logger.info(" ".join(messages))
        self.conditions, self._cache_key = conditions, cache_key
