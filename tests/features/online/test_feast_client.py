"""Standard Feast client calls on the workspace's feature repository."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pandas as pd
import polars as pl
import pytest
import yaml
from click.testing import CliRunner
from feast import FeatureStore
from feast.cli.cli import cli
from morrow.features.online.store import get_feast_directory
from morrow.workspace.errors import UsageError
from morrow.workspace.paths import Workspace

CLIENT_SCRIPT = """
import json, sys
import pandas as pd
from feast import FeatureStore
store = FeatureStore(sys.argv[1])
refs = ["user_features:user_orders_7d", "user_item_features:user_item_views_14d", "item_features:item_recency"]
online = store.get_online_features(refs, [{"user_id": "u1", "item_id": "i1"}]).to_df()
rows = pd.DataFrame({"user_id": ["u1"], "item_id": ["i1"], "event_timestamp": [pd.Timestamp("2024-01-08T12:00Z")]})
history = store.get_historical_features(rows, refs).to_df()
print(json.dumps([[float(table[name.split(":")[1]][0]) for name in refs] for table in (online, history)]))
"""


def compute_expected_features(events, day):
    age_days = (pl.lit(day) - pl.col("timestamp").dt.date()).dt.total_days()
    events = events.with_columns(age_days=age_days).filter(pl.col("age_days") > 0)
    return [
        len(events.filter("ordered", pl.col("age_days") <= 7, user_id="u1")),
        len(events.filter("viewed", pl.col("age_days") <= 14, user_id="u1", item_id="i1")),
        events.filter("ordered", item_id="i1")["age_days"].min(),
    ]


def run_client(directory, prelude=""):
    process = subprocess.run(
        [sys.executable, "-c", prelude + CLIENT_SCRIPT, directory], stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout.splitlines()[-1])


def test_online_and_historical_views_match_offline_store(harness, tmp_path):
    events = harness.generate_events(range(10))
    harness.tables = {"crm": pl.DataFrame({"user_id": ["u1"], "date": harness.get_date(5), "tier": "gold"})}
    harness.materialize_events(events, 8)
    harness.workspace = Workspace(shutil.move(harness.workspace.root, tmp_path / "moved"))
    store = FeatureStore(str(get_feast_directory(harness.workspace)))
    views = [view for view in store.list_feature_views() if view.name.endswith("_features")]
    assert len(views) == 7
    for day in (8, 9):
        harness.materialize_events(events, day)
        expected = harness.compute_features(harness.open_offline_store(day)).sample(40, seed=0, shuffle=True)
        for view in views:
            names = [field.name for field in view.features]
            refs, keys = [f"{view.name}:{name}" for name in names], expected.select(view.join_keys)
            online = store.get_online_features(refs, keys.to_dicts()).to_dict()
            assert {name: online[name] for name in names} == expected.select(names).to_dict(as_series=False)
    refs = [f"{view.name}:{field.name}" for view in views for field in view.features]
    assert len(refs) == expected.width - 3

    expected = pl.concat([expected, expected.head(3)])
    rows = expected[:, :3].to_pandas().assign(event_timestamp=datetime(2024, 1, 11, 23, 59, tzinfo=UTC))
    historical = pl.from_pandas(store.get_historical_features(rows, refs).to_df())
    assert historical.select(expected.columns).equals(expected)


def test_point_in_time_rows_use_only_earlier_days(sqlite_harness):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(10), user_count=2)
    harness.materialize_events(events, 9)
    store, feature_refs = FeatureStore(str(get_feast_directory(harness.workspace))), ["user_features:user_orders_7d"]
    days = [9, 2, 10, 5]
    rows = pd.DataFrame(
        {"user_id": "u1", "event_timestamp": pd.to_datetime([harness.get_date(d) for d in days], utc=True)}
    )
    actual = store.get_historical_features(rows, feature_refs, full_feature_names=True).to_df()
    assert actual["user_features__user_orders_7d"].tolist() == [
        compute_expected_features(events, harness.get_date(d))[0] for d in days
    ]
    with pytest.raises(UsageError, match="as-of date"):
        store.get_historical_features(rows.assign(event_timestamp=pd.Timestamp("2024-01-12T00:00Z")), feature_refs)


@pytest.mark.slow
def test_client_reads_features_from_separate_process(harness):
    events = harness.generate_events(range(10), user_count=2)
    harness.materialize_events(events, 9)
    assert run_client(get_feast_directory(harness.workspace)) == [
        compute_expected_features(events, harness.get_date(day)) for day in (10, 7)
    ]


@pytest.mark.slow
def test_remote_feast_client_does_not_import_morrow(sqlite_harness, tmp_path, find_free_port):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(10), user_count=2)
    harness.materialize_events(events, 9)
    directory, ports = (
        get_feast_directory(harness.workspace),
        {"serve": find_free_port(), "serve_offline": find_free_port()},
    )
    config = {
        "project": "morrow",
        "provider": "local",
        "registry": str(directory / "registry.db"),
        "entity_key_serialization_version": 3,
        "online_store": {"type": "remote", "path": f"http://127.0.0.1:{ports['serve']}"},
        "offline_store": {"type": "remote", "host": "127.0.0.1", "port": ports["serve_offline"]},
    }
    (tmp_path / "feature_store.yaml").write_text(yaml.safe_dump(config))
    with ExitStack() as stack:
        for name, port in ports.items():
            command = [
                Path(sys.executable).with_name("feast"),
                "-c",
                directory,
                name,
                "-h",
                "127.0.0.1",
                "-p",
                str(port),
            ]
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        for port in ports.values():
            for _ in range(600):
                try:
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                except httpx.ConnectError:
                    time.sleep(0.2)
                except httpx.TransportError:
                    break
        actual = run_client(tmp_path, "import sys; sys.modules['morrow'] = None")
    assert actual == [compute_expected_features(events, harness.get_date(day)) for day in (10, 7)]


def test_feast_apply_does_not_delete_views(sqlite_harness, monkeypatch):
    sqlite_harness.materialize_events(sqlite_harness.generate_events(range(3)), 2)
    directory = get_feast_directory(sqlite_harness.workspace)
    registry_content = (directory / "registry.db").read_bytes()
    # `feast apply` changes these three.
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    result = CliRunner().invoke(cli, ["-c", str(directory), "apply"])
    assert "read-only" in str(result.exception)
    assert len(FeatureStore(str(directory)).list_feature_views()) == 9
    assert (directory / "registry.db").read_bytes() == registry_content


def test_views_are_read_only_and_materialization_restores_definitions(sqlite_harness):
    harness, events = sqlite_harness, sqlite_harness.generate_events(range(3))
    harness.materialize_events(events, 2)
    store = FeatureStore(directory := str(get_feast_directory(harness.workspace)))
    with pytest.raises(UsageError, match="morrow run"):
        store.teardown()
    with pytest.raises(UsageError, match="morrow run"):
        store.materialize(datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 9, tzinfo=UTC))
    store.delete_feature_view("user_features")
    harness.materialize_events(events, 2)
    assert FeatureStore(directory).get_feature_view("user_features").join_keys == ["user_id"]
    assert harness.matches_offline(2)
