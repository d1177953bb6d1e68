import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import redis
from morrow.events.from_frames import write_log
from morrow.events.log import EventLog
from morrow.features.assembly import compute_base_features
from morrow.features.capabilities import LogCapabilities
from morrow.features.offline.stage import update_daily_aggregates
from morrow.features.offline.store import OfflineStore
from morrow.features.online.materialization import materialize_generation
from morrow.features.online.settings import PASSWORD_VARIABLE, StoreSettings
from morrow.features.online.store import OnlineStore
from morrow.features.settings import FeatureSettings
from morrow.workspace.files import remove_path
from morrow.workspace.paths import Workspace

PASSWORD = "12,3=4"
FIRST_DAY = date(2024, 1, 1)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_redis_server(directory, *options):
    port = find_free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    with subprocess.Popen([*command, *options], cwd=directory, stdout=subprocess.DEVNULL) as server:
        try:
            client = redis.Redis("127.0.0.1", port, password=PASSWORD, retry=None)
            for _ in range(200):
                try:
                    client.ping()
                    break
                except redis.ConnectionError:
                    time.sleep(0.05)
            yield f"127.0.0.1:{port}", client
        finally:
            server.kill()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with run_redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


class StoreHarness:
    """A workspace whose event log a test can rewrite. A `day` is a zero-based offset from FIRST_DAY."""

    def __init__(self, root, settings):
        self.workspace, self.settings = Workspace(root), settings
        self.catalog = pl.DataFrame({"item_id": [f"i{n}" for n in range(8)], "category": ["a", "b"] * 4})
        self.tables = None

    @staticmethod
    def get_date(day):
        return FIRST_DAY + timedelta(day)

    @staticmethod
    def generate_events(days, seed=0, user_count=6, events_per_day=12):
        """Return random impressions on `days`, some viewed and some ordered."""
        rng, event_count = np.random.default_rng(seed), events_per_day * len(days)
        start, draw = datetime(2024, 1, 1, tzinfo=UTC), rng.random(event_count)
        seconds = np.repeat(days, events_per_day) * 86400 + rng.integers(86400, size=event_count)
        return pl.DataFrame(
            {
                "user_id": [f"u{n}" for n in rng.integers(user_count, size=event_count)],
                "item_id": [f"i{n}" for n in rng.integers(12, size=event_count)],
                "timestamp": [start + timedelta(seconds=int(s)) for s in seconds],
                "source": rng.choice(["single", "popular"], event_count),
                "slot": rng.integers(3, size=event_count),
                "viewed": draw < 0.6,
                "ordered": draw < 0.4,
                "value": pl.Series(
                    np.where(draw < 0.4, rng.integers(100, 900, event_count) / 100, np.nan), nan_to_null=True
                ),
            }
        )

    def ingest_events(self, events, day):
        remove_path(self.workspace.log_directory)
        log = write_log(events, self.catalog, self.workspace.log_directory, tables=self.tables)
        update_daily_aggregates(log, self.workspace.aggregates_directory, self.get_date(day), FeatureSettings())

    def materialize_events(self, events, day):
        self.ingest_events(events, day)
        return materialize_generation(self.workspace, self.get_date(day), self.settings, 0)

    def open_snapshot(self):
        return OnlineStore(self.workspace, self.settings).snapshot()

    def open_offline_store(self, day):
        return OfflineStore(
            EventLog(self.workspace.log_directory), self.workspace.aggregates_directory, self.get_date(day + 1)
        )

    @staticmethod
    def compute_features(store):
        """Return the features of every user, item and source in `store`, and of some ids that are not in the log."""
        rows = pl.DataFrame({"user_id": [f"u{n}" for n in range(10)]})
        rows = rows.join(pl.DataFrame({"item_id": [f"i{n}" for n in range(13)]}), how="cross")
        rows = rows.join(pl.DataFrame({"source": ["single", "popular"]}), how="cross")
        return rows.hstack(compute_base_features(store, rows, LogCapabilities(True, True, True, True, True)))

    def matches_offline(self, day):
        return self.compute_features(self.open_snapshot()).equals(self.compute_features(self.open_offline_store(day)))


@pytest.fixture
def sqlite_harness(tmp_path):
    return StoreHarness(tmp_path / "my workspace", StoreSettings())


@pytest.fixture
def redis_harness(tmp_path, redis_server, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    return StoreHarness(tmp_path / "my workspace", StoreSettings(redis=redis_server[0], project=f"p{uuid.uuid4().hex}"))


@pytest.fixture
def start_redis_harness(tmp_path, monkeypatch):
    """A function that starts Redis in `tmp_path / "redis"` with options, and returns a harness and a client for it."""
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    (tmp_path / "redis").mkdir()
    with ExitStack() as stack:

        def start_server(*options):
            address, client = stack.enter_context(run_redis_server(tmp_path / "redis", *options))
            return StoreHarness(tmp_path / "my workspace", StoreSettings(redis=address, timeout=60)), client

        yield start_server


@pytest.fixture(params=["sqlite_harness", "redis_harness"])
def harness(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(name="find_free_port")
def provide_port_finder():
    return find_free_port
