"""A real Dask cluster of two workers on loopback, compared with a single machine."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path

import pytest
from distributed import Client
from morrow.evaluation.simulator.logs import write_simulation
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.features.offline.files import read_manifest
from morrow.flows.settings import compose_settings
from morrow.flows.stages.dask_executor import ClusterError, connect_to_cluster
from morrow.flows.stages.entrypoints import run_stages
from morrow.flows.stages.executors import open_executor
from morrow.flows.subprocesses import find_free_port
from morrow.workspace.errors import UsageError
from morrow.workspace.paths import Workspace
from polars.testing import assert_frame_equal

pytestmark = pytest.mark.slow
DAY = date(2024, 1, 16)


@contextmanager
def start_cluster(worker_count):
    """Start a cluster of `worker_count` workers with the manual's commands, and yield its address."""
    port, dask = find_free_port(), Path(sys.executable).with_name("dask")
    address, loopback_options = f"tcp://127.0.0.1:{port}", ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    commands = [
        ["scheduler", f"--port={port}"],
        *[["worker", address, "--nthreads=1", "--memory-limit=0"]] * worker_count,
    ]
    processes = [subprocess.Popen([dask, *command, *loopback_options], start_new_session=True) for command in commands]
    try:
        with Client(address, timeout=120, set_as_default=False):
            pass
        yield address
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(worker_count=2) as address:
        yield address


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as dask_client:
        dask_client.wait_for_workers(2, 120)
        yield dask_client


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    simulation_directory = tmp_path_factory.mktemp("market")
    write_simulation(simulation_directory, 16, MarketSettings(users=12_000, items=60, seed=2))
    paths = {
        "events.path": str(simulation_directory / "events"),
        "events.items": str(simulation_directory / "items.parquet"),
    }
    return compose_settings(
        paths | {"objectives.retention_days": 3, "objectives.max_rows": 60_000, "objectives.trees": 60}
    )


@pytest.fixture(scope="module")
def single_machine_workspace(settings, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("alone"))
    run_stages(workspace, settings, DAY, last="evaluate")
    return workspace


def compose_cluster_settings(cluster, settings=None, **changes):
    changes = {f"cluster.{name}": value for name, value in changes.items()}
    return compose_settings({"cluster.scheduler": cluster, **changes}, settings)


def read_conversion_auc(workspace):
    return json.loads((workspace.metrics_directory / "metrics.json").read_text())["conversion_auc"]


def kill_worker_during_task(client, task_substring):
    """Kill the first worker that runs a task whose name contains `task_substring`.

    Return a list, to which a background thread appends that task's name.
    """
    pids, killed_tasks = client.run(os.getpid), []

    def poll_tasks():
        while not killed_tasks and client.status == "running":
            with suppress(Exception):
                for address, tasks in client.processing().items():
                    if matches := [name for name in map(str, tasks) if task_substring in name and not killed_tasks]:
                        os.kill(pids[address], signal.SIGKILL)
                        killed_tasks.append(matches[0])
            time.sleep(0.01)

    threading.Thread(target=poll_tasks, daemon=True).start()
    return killed_tasks


def test_cluster_run_equals_single_machine_run_despite_killed_workers(
    cluster, client, settings, single_machine_workspace, tmp_path
):
    cluster_workspace, settings = Workspace(tmp_path), compose_cluster_settings(cluster, settings)
    for first_stage, last_stage, task_substring in (
        ("ingest", "validate", "build"),
        ("features", "policy", "write_user_aggregates"),
    ):
        client.wait_for_workers(2, 120)
        killed_tasks = kill_worker_during_task(client, task_substring)
        run_stages(cluster_workspace, settings, DAY, first=first_stage, last=last_stage)
        assert killed_tasks
    assert (cluster_workspace.log_directory / "manifest.json").read_bytes() == (
        single_machine_workspace.log_directory / "manifest.json"
    ).read_bytes()
    assert read_manifest(cluster_workspace.aggregates_directory) == read_manifest(
        single_machine_workspace.aggregates_directory
    )
    for file in (single_machine_workspace.models_directory / "policy").rglob("*.*"):
        assert (
            cluster_workspace.root / file.relative_to(single_machine_workspace.root)
        ).read_bytes() == file.read_bytes(), file

    settings = compose_cluster_settings(cluster, settings, tree_workers=2)
    client.wait_for_workers(2, 120)
    kill_worker_during_task(client, "train_part")
    with pytest.raises(ClusterError, match="was lost while the trees were being fitted"):
        run_stages(cluster_workspace, settings, DAY, first="objectives", last="objectives")
    run_stages(cluster_workspace, settings, DAY, first="objectives", last="evaluate")
    fits = json.loads((cluster_workspace.models_directory / "objectives" / "summary.json").read_text())["fits"]
    assert fits["conversion"]["workers"] == 2
    assert read_conversion_auc(cluster_workspace) == pytest.approx(
        read_conversion_auc(single_machine_workspace), abs=0.002
    )
    assert read_conversion_auc(cluster_workspace) > 0.8


def test_run_recommend_and_reproduce_work_on_cluster(cluster, client, one_day_runner):
    users = [f"u{user:03}" for user in range(1200)]
    expected = one_day_runner.get_recommendations(users=users)
    one_day_runner.set_param("cluster.scheduler", cluster)
    executed_count_before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_frame_equal(one_day_runner.get_recommendations(users=users), expected, check_exact=True)
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > executed_count_before

    one_day_runner.set_param("cluster.tree_workers", 2)
    one_day_runner.write_source_files(22)
    kill_worker_during_task(client, "train_part")
    assert "objectives failed, and is retried" in one_day_runner.run_day(21)
    assert one_day_runner.get_status()["versions"][-1]["verdict"] == "passed"
    client.wait_for_workers(2, 120)
    one_day_runner.run_morrow("reproduce", 2)


def test_failed_rank_leaves_no_worker_blocked(cluster, client, tmp_path):
    def _train_part(should_fail):
        time.sleep(2 if should_fail else 3600)
        raise MemoryError

    with open_executor(Workspace(tmp_path), compose_cluster_settings(cluster, tree_workers=2)) as executor:
        worker_addresses = executor.get_worker_addresses()
        rank_futures = [
            executor.client.submit(_train_part, n, workers=[address]) for n, address in enumerate(worker_addresses)
        ]
        with pytest.raises(MemoryError):
            executor.run_collective(worker_addresses, rank_futures[1].result)
    client.wait_for_workers(2, 120)
    assert not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values())


@pytest.mark.parametrize(("tree_workers", "expected_count"), [(None, 0), (1, 0), (2, 2)])
def test_trees_are_distributed_only_on_request(cluster, client, tmp_path, tree_workers, expected_count):
    with open_executor(Workspace(tmp_path), compose_cluster_settings(cluster, tree_workers=tree_workers)) as executor:
        assert len(executor.get_worker_addresses()) == expected_count


def test_map_preserves_result_order_and_exception_type(cluster, tmp_path):
    def raise_usage_error(value):
        raise UsageError(f"no {value}")

    with open_executor(Workspace(tmp_path), compose_cluster_settings(cluster)) as executor:
        assert list(executor.map(partial(pow, 2), range(20))) == [2**n for n in range(20)]
        with pytest.raises(UsageError, match="no x"):
            list(executor.map(raise_usage_error, "x"))


def test_errors_report_insufficient_workers_and_unreachable_scheduler(cluster, client, tmp_path):
    undersized_executor = open_executor(
        Workspace(tmp_path), compose_cluster_settings(cluster, tree_workers=3, wait_seconds=5)
    )
    with undersized_executor as executor, pytest.raises(ClusterError, match="has 2 workers, and this needs 3"):
        executor.get_worker_addresses()
    with start_cluster(worker_count=0) as empty_cluster:
        settings = compose_cluster_settings(empty_cluster, wait_seconds=2)
        with pytest.raises(ClusterError, match="has 0 workers"), open_executor(Workspace(tmp_path), settings):
            pass
    with pytest.raises(ClusterError, match="does not answer"), open_executor(Workspace(tmp_path), settings):
        pass


def test_connect_rejects_worker_without_access_to_workspace(cluster, client, tmp_path):
    process_local_path = Path("/proc/self/fd") / str(
        os.dup2(os.open(tmp_path, os.O_RDONLY), 900)
    )  # The path resolves in this process only.
    with (
        pytest.raises(UsageError, match=r"see .* at that path"),
        connect_to_cluster(compose_cluster_settings(cluster).cluster, process_local_path),
    ):
        pass
    os.close(900)
