"""Two shared model versions: one trained on orders only, and one on simulated impressions."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta

import morrow.workspace  # noqa: F401  Disables the libraries' telemetry before any of them is imported.
import numpy as np
import polars as pl
import pytest
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.events.log import EventLog
from morrow.features.offline.store import OfflineStore
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking import Recommender
from morrow.ranking.version import Version
from morrow.workspace.paths import Workspace


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep each directory of `tests` on one worker process, so that its fixtures are built once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(config.rootpath).parts[1]))


@dataclass
class TrainedVersion:
    workspace: Workspace
    log: EventLog
    day: date
    events: pl.DataFrame

    def load_recommender(self):
        return Recommender(
            Version.load(self.workspace.models_directory),
            OfflineStore(self.log, self.workspace.aggregates_directory, self.day),
        )


@pytest.fixture(scope="session")
def train_version(tmp_path_factory):
    def run_training(events, catalog=None, overrides=None, day=None, tables=None):
        workspace = Workspace(tmp_path_factory.mktemp("trained"))
        log = write_log(events, catalog, workspace.log_directory, tables=tables)
        day = day or log.get_days()[-1]
        settings = compose_settings({"objectives.retention_days": 3, **(overrides or {})})
        run_stages(workspace, settings, day, first="features", last="weights")
        return TrainedVersion(workspace, log, day, events)

    return run_training


@pytest.fixture(scope="session")
def synthetic_orders():
    """Return orders in which user u selects from the ten items of category u % 6 with probability 0.9.

    Even users order on 90% of days, at about 50 per order line; odd users on 20% of days, at about 10.
    """
    rng = np.random.default_rng(0)
    rows = [
        (
            f"u{user}",
            f"i{user % 6 * 10 + rng.integers(10) if rng.random() < 0.9 else rng.integers(60)}",
            datetime(2024, 1, 1, 12) + timedelta(day),
            (10.0 if user % 2 else 50.0) * rng.uniform(0.9, 1.1),
        )
        for day in range(30)
        for user in range(120)
        if rng.random() < (0.2 if user % 2 else 0.9)
        for _ in range(2)
    ]
    return pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp", "value"], orient="row")


@pytest.fixture(scope="session")
def orders_only_version(train_version, synthetic_orders):
    items = pl.DataFrame({"item_id": [f"i{n}" for n in range(60)], "category": [f"c{n // 10}" for n in range(60)]})
    return train_version(synthetic_orders, items.with_columns(available=pl.col("item_id") != "i59"))


@pytest.fixture(scope="session")
def impressions_version(train_version):
    simulation = simulate(days=24, users=700, items=40, seed=1)
    return train_version(simulation.events, simulation.items, {"objectives.max_rows": 15_000, "objectives.trees": 80})
