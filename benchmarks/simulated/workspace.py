"""A workspace on a simulated market's log, for training in the current process."""

from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from morrow.events.log import EventLog
from morrow.features.offline.store import OfflineStore
from morrow.flows.settings import Settings, compose_settings
from morrow.workspace.paths import Workspace

CONTEXT_COLUMNS = ("user_id", "hour", "city", "device", "language", "latitude", "longitude")


def parse_indices(table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the simulator's user index and item index for each row of `table`."""
    user, item = (table[name].str.extract(r"(\d+)").cast(pl.Int64).to_numpy() for name in ("user_id", "item_id"))
    return user, item


class SimulatedWorkspace:
    """A workspace and its source files, both in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.workspace = directory, Workspace(directory / "workspace")
        self.workspace.root.mkdir(parents=True)

    def build_settings(self, overrides: dict[str, Any]) -> Settings:
        """Return the default settings with this workspace's source paths and `overrides`."""
        sources = {"events.path": str(self.directory / "events"), "events.items": str(self.directory / "items.parquet")}
        return compose_settings(sources | overrides)

    def write_source_files(self, day: date, events: pl.DataFrame, items: pl.DataFrame) -> None:
        """Write the `events` of `day`, and replace the items table with `items`."""
        events.write_parquet(self.directory / "events" / f"{day}.parquet", mkdir=True)
        items.write_parquet(self.directory / "items.parquet")

    def open_next_day_store(self, day: date) -> OfflineStore:
        """Return the offline store as of the day after `day`."""
        return OfflineStore(
            EventLog(self.workspace.log_directory), self.workspace.aggregates_directory, day + timedelta(1)
        )
