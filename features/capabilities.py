"""Which signals a log has, and therefore which features it can give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .aggregates import NO_SOURCE
from .store import GlobalSnapshot


@dataclass(frozen=True)
class LogCapabilities:
    """Which signals a log records, and therefore which features can be computed from it."""

    impressions: bool
    views: bool
    value: bool
    source: bool
    position: bool
    anonymous: bool = False  # Orders with no user. The aggregates do not show them, so training sets this.

    @classmethod
    def from_snapshot(cls, snapshot: GlobalSnapshot) -> Self:
        """Detect the capabilities from the daily aggregates of `snapshot`."""
        aggregates = snapshot.daily_aggregates
        return cls(
            impressions=bool(aggregates.get_measure("impressions").any()),
            views=bool(aggregates.get_measure("views").any()),
            value=bool(aggregates.get_measure("value").any()),
            source=bool((snapshot.sources.ids != NO_SOURCE).any()),
            position=aggregates.has_positions(),
        )

    def filter_keys(self, keys: Sequence[str]) -> list[str]:
        """Return `keys`, without those that include the source if the log records none."""
        return [key for key in keys if self.source or "source" not in key]
