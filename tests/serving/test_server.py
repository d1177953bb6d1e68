"""A real `morrow serve` process, on a workspace created by real runs."""

import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import polars as pl
import pytest
from helpers import wait_until
from morrow.events.log import EventLog
from morrow.flows.registry.approval import approve_version, roll_back_champion
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.ranking import Recommender
from morrow.workspace.paths import Workspace

pytestmark = pytest.mark.slow
MORROW = Path(sys.executable).with_name("morrow")
SMALL_SETTINGS = ["objectives.trees=15", "objectives.retention_days=5", "policy.epochs=0.3", "policy.dimensions=8"]


def run_morrow(*arguments):
    result = subprocess.run([MORROW, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode in (0, 4), result.stdout + result.stderr


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A workspace whose champion is version 1, of 20 January. The source files cover two more days."""
    data_directory, root = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("live")
    run_morrow("simulate", data_directory, "--days", 22, "--users", 500, "--items", 80)
    changes = [f"--set={change}" for change in (*SMALL_SETTINGS, "gate.retention=0.1", "serving.refresh_seconds=0.05")]
    run_morrow(
        "init", root, "--events", data_directory / "events", "--items", data_directory / "items.parquet", *changes
    )
    run_morrow("-C", root, "run", "--date", "2024-01-20")
    approve_version(workspace := Workspace(root), 1, "a test", "a test", override=True)
    return workspace


@pytest.fixture(scope="module")
def users(workspace):
    return (
        EventLog(workspace.log_directory)
        .read(None, date(2024, 1, 20))
        .filter("ordered")["user_id"]
        .unique()
        .sort()[:8]
        .to_list()
    )


@contextmanager
def start_server(workspace):
    command = [MORROW, "-C", workspace.root, "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://[\d.]+:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client, server
        finally:
            server.kill()


def group_by_user(table):
    return {user: rows.drop("user_id").to_dicts() for (user,), rows in table.group_by("user_id")}


def test_http_cli_python_and_mlflow_return_same_recommendations(workspace, users, tmp_path, monkeypatch):
    users = [*users, "unknown user"]
    expected = group_by_user(Recommender.open(workspace.root).recommend(users))
    assert any(item["propensity"] < 1 for items in expected.values() for item in items), "sampling must be covered"

    with start_server(workspace) as (client, _):
        responses = {user: client.post("/v1/recommend", json={"user_id": user, "log": False}).json() for user in users}
    assert {user: response["items"] for user, response in responses.items()} == expected

    pl.DataFrame({"user_id": users}).write_csv(tmp_path / "users.csv")
    run_morrow(
        "-C", workspace.root, "recommend", "--users", tmp_path / "users.csv", "--output", tmp_path / "lists.parquet"
    )
    assert group_by_user(pl.read_parquet(tmp_path / "lists.parquet")) == expected

    monkeypatch.setenv("MLFLOW_TRACKING_URI", MlflowRegistry(workspace).uri)
    monkeypatch.setenv("MORROW_WORKSPACE", str(workspace.root))
    model = mlflow.pyfunc.load_model("models:/morrow@champion")
    assert group_by_user(pl.from_pandas(model.predict(pd.DataFrame({"user_id": users})))) == expected


def test_no_request_fails_during_new_day_promotions_and_rollbacks(workspace, users):
    def record_expected(version):
        recommender = Recommender.open(workspace.root, version)
        expected[version, str(recommender.store.manifest.as_of)] = group_by_user(recommender.recommend(users, 10))

    def generate_load(get_delay):
        for user in itertools.cycle(users):
            if stop_event.wait(get_delay()):
                return
            response = client.post("/v1/recommend", json={"user_id": user, "k": 10, "log": False})
            responses.append((user, response.raise_for_status().json()))

    expected, responses, stop_event, delay_seconds = {}, [], threading.Event(), 0.2
    record_expected(1)
    with start_server(workspace) as (client, _), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(generate_load, lambda: delay_seconds) for _ in range(4)]
        try:
            run_morrow("-C", workspace.root, "run", "--date", "2024-01-21")
            delay_seconds = 0.005
            wait_until(lambda: responses[-1][1]["as_of"] == "2024-01-22", timeout=60)
            for _ in range(10):
                approve_version(workspace, 2, "a test", "a test", override=True)
                wait_until(lambda: responses[-1][1]["version"] == 2, timeout=60)
                roll_back_champion(workspace, "a test", "a test")
                wait_until(lambda: responses[-1][1]["version"] == 1, timeout=60)
        finally:
            stop_event.set()
            for future in futures:
                future.result()
    record_expected(1), record_expected(2)
    assert {(response["version"], response["as_of"]) for _, response in responses} == expected.keys()
    for user, response in responses:
        assert response["items"] == expected[response["version"], response["as_of"]][user]


def test_sigkill_loses_no_acknowledged_event_and_next_run_counts_each_once(workspace, users):
    def send_events(name):
        for n in itertools.count():
            event = {"event": "view", "user_id": "late", "item_id": f"{name}-{n}", "timestamp": "2024-01-22T10:00Z"}
            try:
                client.post("/v1/events", json={"events": [event]}).raise_for_status()
            except httpx.TransportError:
                return
            acknowledged.append(event)

    acknowledged = []
    with start_server(workspace) as (client, server), ThreadPoolExecutor(4) as pool:
        senders = pool.map(send_events, "abcd")
        wait_until(lambda: len(acknowledged) >= 120, timeout=60)
        server.kill()
        list(senders)
    with start_server(workspace) as (client, _):
        client.post("/v1/events", json={"events": acknowledged[:50]}).raise_for_status()
    run_morrow("-C", workspace.root, "run", "--date", "2024-01-22")
    ingested_items = EventLog(workspace.log_directory).read(None, date(2024, 1, 22)).filter(user_id="late")["item_id"]
    assert ingested_items.is_unique().all() and {event["item_id"] for event in acknowledged} <= set(ingested_items)
