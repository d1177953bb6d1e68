"""A version's two policies. They are loaded without torch, which must not share a process with LightGBM on macOS."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..events.columns import Column
from ..ranking.policy.model import Policy


@dataclass(frozen=True)
class PolicyPair:
    """`lagged` ends before the training window and feeds its rows, and `current` is served. `summary` is of both."""

    lagged: Policy
    current: Policy
    summary: dict[str, Any]

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the policies that `save` wrote to `directory`."""
        summary = json.loads((directory / "summary.json").read_bytes())
        return cls(Policy.load(directory / "lagged"), Policy.load(directory / "current"), summary)

    def save(self, directory: Path) -> None:
        """Write both policies, the current one's topics and the summary to `directory`."""
        self.lagged.save(directory / "lagged")
        self.current.save(directory / "current")
        self.current.items.select(Column.ITEM_ID, "topic").drop_nulls().write_parquet(directory / "topics.parquet")
        (directory / "summary.json").write_text(json.dumps(self.summary, indent=2), encoding="utf-8")
