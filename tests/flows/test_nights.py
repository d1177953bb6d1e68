"""Recovery from failures of the nightly run, and the long-running commands."""

import json
import os
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import polars as pl
import psutil
import pytest
from helpers import has_exited, wait_until
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.flows.stages.entrypoints import STAGES
from morrow.flows.subprocesses import find_free_port, run_server_process
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry

pytestmark = pytest.mark.slow

# Runs `morrow run`, and sends it SIGKILL once the function `module.name` has returned `call_count` times.
KILL_AFTER_CALL_SCRIPT = """
import importlib, os, signal, sys
module, name, call_count = sys.argv[1:4]
module = importlib.import_module(f"morrow.flows.{module}")
original, results = getattr(module, name), []

def call_then_kill(*arguments, **options):
    results.append(original(*arguments, **options))
    if len(results) == int(call_count):
        os.kill(os.getpid(), signal.SIGKILL)
    return results[-1]

setattr(module, name, call_then_kill)
sys.argv[1:] = ["run"]
importlib.import_module("morrow.flows.cli.main").main()
"""
SIDE_EFFECTS = {
    "commit": ("storage.commits", "commit_version", 1),
    "materialize": ("storage.commits", "tag_versions", 1),
    "register": ("registry.mlflow_sync", "register_model_version", 1),
    "approval": ("registry.decisions", "commit_files", 1),
}


def copy_if_absent(source, target):
    if not Path(target).exists():
        shutil.copy(source, target)


def prepare_nightly_run(runner):
    runner.write_source_files(22)
    runner.set_param("approval.mode", "auto")
    return runner


def capture_state(runner):
    status, registry = runner.get_status(), MlflowRegistry(Workspace(runner.root))
    aliases = registry.client.get_registered_model("morrow").aliases
    runs = registry.client.search_runs([registry.client.get_experiment_by_name("morrow").experiment_id])
    # A condition's message has an age in days, which changes at midnight.
    status["conditions"] = [condition["name"] for condition in status["conditions"]]
    return {
        "status": status,
        "mlflow": (aliases, len(registry.client.search_model_versions()), [run.info.status for run in runs]),
        "git": (runner.run_git("log", "--format=%s %D"), runner.run_git("status", "--porcelain")),
        "lock": (runner.root / "dvc.lock").read_text(),
        "dvc": runner.run_dvc("status"),
        "recommendations": runner.get_recommendations().to_dicts(),
    }


@pytest.fixture(scope="module")
def reference_runner(one_day_template, tmp_path_factory):
    runner = prepare_nightly_run(one_day_template.copy_to(tmp_path_factory.mktemp("reference") / "shop"))
    runner.run_morrow("run")
    state = capture_state(runner)
    assert (state["status"]["champion"], state["mlflow"][0]) == (2, {"champion": 2, "challenger": 2})
    runner.final_state = state
    return runner


def test_run_resumes_after_kill_in_each_stage(one_day_runner, reference_runner):
    runner = prepare_nightly_run(one_day_runner)
    expected_recommendations = runner.get_recommendations()
    for stage in STAGES:
        process = runner.start_morrow("run")

        def find_stage_processes(process=process, stage=stage):
            assert process.poll() is None, process.communicate()[0]
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                return (
                    any(child.cmdline()[-2:] == ["morrow.flows.stage_process", stage] for child in children)
                    and children
                )

        children = wait_until(find_stage_processes)
        time.sleep(0.1)
        process.kill()
        process.communicate()
        wait_until(lambda children=children: all(map(has_exited, children)), timeout=60)
        assert runner.get_recommendations().equals(expected_recommendations), stage
    runner.run_morrow("run")
    assert capture_state(runner) == reference_runner.final_state
    with closing(sqlite3.connect(runner.root / ".morrow" / "prefect" / "prefect.db")) as database:
        states = [row[0] for row in database.execute("SELECT state_type FROM flow_run ORDER BY created")]
    assert states == ["COMPLETED", *["CRASHED"] * len(STAGES), "COMPLETED"]


@pytest.mark.parametrize("side_effect", SIDE_EFFECTS)
def test_run_resumes_after_kill_following_side_effect(one_day_runner, reference_runner, side_effect):
    runner = prepare_nightly_run(one_day_runner)
    # With the reference run's cache, DVC restores the models instead of retraining them for each case.
    shutil.copytree(
        reference_runner.root / ".dvc" / "cache",
        runner.root / ".dvc" / "cache",
        dirs_exist_ok=True,
        copy_function=copy_if_absent,
    )
    runner.run_python(KILL_AFTER_CALL_SCRIPT, *SIDE_EFFECTS[side_effect], exit_code=-signal.SIGKILL)
    assert len(runner.get_recommendations()) == 15
    assert "objectives  " not in runner.run_morrow("run")
    assert capture_state(runner) == reference_runner.final_state


def test_killed_stage_is_retried(one_day_runner, reference_runner):
    process = prepare_nightly_run(one_day_runner).start_morrow("run")

    def find_policy_processes():
        with suppress(psutil.NoSuchProcess):
            return [
                child
                for child in psutil.Process(process.pid).children(recursive=True)
                if child.cmdline()[-1:] == ["policy"]
            ]

    wait_until(find_policy_processes)[-1].kill()
    assert "policy failed, and is retried" in process.communicate()[0]
    assert capture_state(one_day_runner) == reference_runner.final_state


@pytest.mark.parametrize("max_file_bytes", [20_000, 2_000_000])
def test_run_resumes_after_running_out_of_disk_space(one_day_runner, reference_runner, webhook, max_file_bytes):
    """The lower limit applies to every process. The higher case limits the stages only, at their first model file."""
    runner = prepare_nightly_run(one_day_runner)
    expected_recommendations = runner.get_recommendations()
    if max_file_bytes < 100_000:
        output = runner.run_morrow(
            "run",
            exit_code=1,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
        )
    else:
        script_path = runner.root / "stage.sh"
        original_script = script_path.read_text()
        script_path.write_text(f'[ "$1" = objectives ] && ulimit -f 8\n{original_script}')
        output = runner.run_morrow("run", exit_code=1)
        script_path.write_text(original_script)
        assert "To resume: morrow run --date" in output
    assert "Traceback" not in output
    assert runner.get_recommendations().equals(expected_recommendations)
    runner.run_morrow("run")
    assert capture_state(runner) == reference_runner.final_state


def test_invalid_day_does_not_block_later_days_and_can_be_accepted(one_day_runner):
    runner = one_day_runner
    runner.write_source_files(22, 23)
    pl.read_csv(runner.get_source_path(21)).head(15).write_csv(runner.get_source_path(21))
    assert "The later days are still run" in runner.run_morrow("run", exit_code=3)
    assert [version["date"] for version in runner.get_status()["versions"]] == [
        str(runner.get_date(n)) for n in (20, 22)
    ]

    expected_recommendations = runner.get_recommendations()
    process = runner.start_morrow("run", "--date", runner.get_date(21), "--accept", "A public holiday")
    output = process.communicate()[0]
    assert process.returncode in (0, 4), output
    audit = runner.get_audit(3)
    assert (audit["date"], audit["parent"], max(audit["partitions"])) == (
        str(runner.get_date(21)),
        1,
        str(runner.get_date(21)),
    )
    assert [(decision["action"], decision["reason"]) for decision in audit["decisions"]] == [
        ("accept", "A public holiday")
    ]
    # The online store and the workspace's data remain at the later date.
    assert runner.get_recommendations().equals(expected_recommendations)
    assert str(runner.get_date(22)) in (runner.root / "run.yaml").read_text()
    assert runner.run_git("status", "--porcelain") == ""
    # The later day's version was trained without the quarantined day, so it is trained again.
    runner.start_morrow("run").communicate()
    assert [str(runner.get_date(21)) in runner.get_audit(version)["partitions"] for version in (2, 4)] == [False, True]


def test_changed_setting_registers_new_version_even_if_gate_fails(one_day_runner):
    one_day_runner.set_param("gate.min_auc", 0.999)
    one_day_runner.set_param("approval.mode", "auto")
    output = one_day_runner.run_morrow("run", exit_code=4)
    assert re.search(r"objectives .* unchanged", output)
    status = one_day_runner.get_status()
    assert (status["champion"], [version["verdict"] for version in status["versions"]]) == (1, ["passed", "rejected"])
    assert one_day_runner.get_audit(1, 2)["settings"]["gate.min_auc"] == [0.5, 0.999]
    one_day_runner.run_morrow("run", exit_code=4)


def test_decayed_champion_triggers_alert(one_day_runner, webhook):
    """From day 21, orders alternate between two sets of new items, which only a retrained model can predict."""
    for day_index in range(21, 27):
        one_day_runner.write_source_files(day_index)
        orders = pl.read_csv(one_day_runner.get_source_path(day_index))
        orders.with_columns(sku=pl.format("new{}", (pl.int_range(pl.len()) % 6) + 6 * (day_index % 2))).write_csv(
            one_day_runner.get_source_path(day_index)
        )
    one_day_runner.set_param("approval.webhook", webhook.url)
    output = one_day_runner.start_morrow("run", "--date", one_day_runner.get_date(26)).communicate()[0]
    assert "Alert (decay)" in output
    assert "Alert (decay)" in one_day_runner.run_morrow("status")
    assert sum("the champion has decayed" in text for text in webhook.messages) == 1


def test_clone_serves_audits_and_trains_after_dvc_pull(workspace_runner, tmp_path):
    """A plain `dvc push` uploads only the latest run, and the champion is from an earlier one."""
    workspace_runner.run_dvc("remote", "add", "--default", "archive", tmp_path / "remote")
    workspace_runner.run_git("-c", "user.name=a", "-c", "user.email=a", "commit", "--all", "--message", "Add a remote")
    workspace_runner.run_dvc("push")
    workspace_runner.run_git("clone", "--quiet", "--no-tags", ".", tmp_path / "clone")
    clone, expected_recommendations, audit = (
        type(workspace_runner)(tmp_path / "clone"),
        workspace_runner.get_recommendations(),
        workspace_runner.get_audit(1),
    )
    assert "dvc pull" in clone.run_morrow("status", exit_code=1)
    workspace_runner.root = workspace_runner.root.rename(tmp_path / "elsewhere")
    clone.run_dvc("pull")
    assert clone.get_recommendations().equals(expected_recommendations)
    assert (clone.get_audit(1), clone.get_status()) == (audit | {"store": {}}, workspace_runner.get_status())

    clone.write_source_files(23, 24)  # The clone does not have the older source files.
    clone.set_param("archive.remote", str(tmp_path / "remote"))
    clone.run_morrow("run")
    clone.run_morrow("approve", 4)
    assert (clone.get_audit(4)["parent"], clone.get_audit(4)["rival"], len(clone.get_audit(4)["partitions"])) == (
        3,
        1,
        24,
    )

    workspace_runner.run_git("pull", "--quiet", "--ff-only", clone.root)
    workspace_runner.run_dvc("pull")
    workspace_runner.run_morrow("restore")
    assert workspace_runner.get_recommendations().equals(clone.get_recommendations())


def test_run_opens_only_loopback_connections(empty_runner, tmp_path):
    hook_directory, connection_log = tmp_path / "hooks", tmp_path / "connections"
    hook_directory.mkdir()
    shutil.copy(Path(__file__).with_name("network_hook.py"), hook_directory / "sitecustomize.py")
    paths = os.pathsep.join(filter(None, [str(hook_directory), os.environ.get("PYTHONPATH")]))
    # The libraries disable telemetry when they detect a test or a CI job, so the script unsets those variables.
    env = {"PYTHONPATH": paths, "CONNECTIONS": str(connection_log)}
    script = """
import os, subprocess, sys
prefixes = ("PYTEST", "CI", "GITHUB", "DO_NOT_TRACK", "DVC_", "GX_", "MLFLOW_", "PREFECT_")
env = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
sys.exit(subprocess.call([os.path.join(os.path.dirname(sys.executable), "morrow"), *sys.argv[1:]], env=env))
"""
    empty_runner.write_source_files(*range(22))
    empty_runner.init_workspace(env=env)
    empty_runner.set_param("approval.mode", "auto")
    empty_runner.run_python(script, "run", env=env)
    records = [json.loads(record) for record in connection_log.read_text().splitlines()]
    assert [record for record in records if record["event"] == "blocked"] == []
    monitored_commands = {record["argv"][-1] for record in records if record["event"] == "started"}
    assert monitored_commands >= {*STAGES, "run"}
    assert any("uvicorn" in record["argv"] for record in records)
    assert any(record["event"] == "allowed" for record in records)


def read_url(process, name):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if match := re.match(rf"{name}: (http://127.0.0.1:\d+)", line):
            return match[1]
    raise AssertionError("".join(lines))


def terminate_process(process):
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    output = process.communicate(timeout=120)[0]
    wait_until(lambda: all(map(has_exited, children)), timeout=60)
    assert process.returncode == 0, output
    return output


def test_schedule_waits_for_previous_day_and_accepts_date_from_prefect(empty_runner):
    runner = empty_runner
    yesterday_index = (datetime.now(UTC).date() - timedelta(1) - runner.get_date(0)).days
    runner.write_source_files(*range(yesterday_index - 21, yesterday_index + 1))
    runner.init_workspace()
    runner.set_param("schedule.poll_minutes", 0.01)
    runner.set_param("schedule.cron", "0 3 1 1 *")
    process = runner.start_morrow("schedule", "--port", 0, "--now")
    try:
        api_url = read_url(process, "Prefect") + "/api"

        def list_version_dates():
            return [metadata.date for metadata in Registry(Workspace(runner.root)).list_versions()]

        def count_completed_runs():
            time.sleep(1)
            flow_filter = {"flows": {"name": {"any_": ["morrow"]}}}
            runs = httpx.post(f"{api_url}/flow_runs/filter", json=flow_filter, timeout=60).json()
            assert not [run for run in runs if run["state_type"] in ("FAILED", "CRASHED")]
            return sum(run["state_type"] == "COMPLETED" for run in runs)

        assert "Waiting" in next(line for line in process.stdout if re.search("Waiting for the data|Traceback", line))
        assert list_version_dates() == [runner.get_date(yesterday_index - 1)]
        assert "busy with `morrow schedule`" in runner.run_morrow("schedule", "--port", 0, exit_code=1)
        runner.write_source_files(yesterday_index + 1)
        wait_until(count_completed_runs)
        assert list_version_dates() == [runner.get_date(yesterday_index - 1), runner.get_date(yesterday_index)]

        prefect_command = [Path(sys.executable).with_name("prefect"), "deployment", "run", "morrow/morrow"]
        client_env = {"PREFECT_HOME": str(runner.root.parent / "client")}
        runner.run_process(
            "env",
            f"PREFECT_API_URL={api_url}",
            *prefect_command,
            "--param",
            f"date={runner.get_date(yesterday_index - 2)}",
            env=client_env,
        )
        wait_until(lambda: count_completed_runs() == 2)
        assert list_version_dates()[-1] == runner.get_date(yesterday_index - 2)
        (schedule,) = httpx.get(f"{api_url}/deployments/name/morrow/morrow", timeout=60).json()["schedules"]
        assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 3 1 1 *", "UTC")
    finally:
        terminate_process(process)


def test_ui_shows_workspace_and_records_mlflow_approval(workspace_runner):
    process = workspace_runner.start_morrow("ui", "--prefect-port", 0, "--mlflow-port", 0)
    try:
        prefect_url, mlflow_url = read_url(process, "Prefect"), read_url(process, "MLflow")
        assert [
            "<html" in httpx.get(url, timeout=60, follow_redirects=True).text for url in (prefect_url, mlflow_url)
        ] == [True] * 2
        runs = httpx.post(f"{prefect_url}/api/flow_runs/filter", json={}, timeout=60).json()
        assert sorted(run["name"] for run in runs) == [
            str(workspace_runner.get_date(day_index)) for day_index in (20, 21, 22)
        ]
        alias = {"name": "morrow", "alias": "champion", "version": "3"}
        httpx.post(f"{mlflow_url}/api/2.0/mlflow/registered-models/alias", json=alias, timeout=60).raise_for_status()
        wait_until(lambda: workspace_runner.run_git("log", "-1", "--format=%s") == "Approve version 3")
    finally:
        terminate_process(process)


@pytest.mark.skipif(os.getuid() != 0, reason="Requires root. For any other user, the other tests cover this.")
def test_unprivileged_user_without_name_can_run_day(one_day_runner):
    if subprocess.run(["test", "-x", sys.executable, "-a", "-r", __file__], user=54321).returncode:
        pytest.skip("Only root can access the Python executable or the checkout.")
    with tempfile.TemporaryDirectory() as home_directory:
        runner = prepare_nightly_run(one_day_runner.copy_to(Path(home_directory, "shop")))
        runner.run_process("chown", "-R", "54321", home_directory)
        runner.run_morrow("run", user=54321, env={"HOME": home_directory, "USER": "", "LOGNAME": ""})
        assert runner.run_process("git", "log", "-1", "--format=%an %s", user=54321) == "54321 Approve version 2\n"


def test_registry_migrates_to_mlflow_server(one_day_runner, tmp_path):
    runner, expected_recommendations = one_day_runner, one_day_runner.get_recommendations()
    arguments = ["mlflow", "server", "--workers", "1", "--backend-store-uri", f"sqlite:///{tmp_path}/team.db"]
    with run_server_process(
        arguments, find_free_port(), tmp_path / "server" / "log", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    ) as mlflow_server:
        mlflow_server.wait_until_ready()
        runner.set_param("registry.uri", mlflow_server.url)
        runner.run_morrow("restore")
        champion = MlflowRegistry(Workspace(runner.root)).client.get_model_version_by_alias("morrow", "champion")
        assert (champion.version, champion.tags["approve.reason"]) == ("1", "The first one")
        script = """
import mlflow, pandas
result = mlflow.pyfunc.load_model("models:/morrow@champion").predict(pandas.DataFrame({"user_id": ["u001"]}))
print("best", result["item_id"][0])
"""
        assert f"best {expected_recommendations['item_id'][0]}" in runner.run_python(
            script, env={"MLFLOW_TRACKING_URI": mlflow_server.url}
        )
    # After the server stops, the last approved champion is still served.
    assert runner.get_recommendations().equals(expected_recommendations)
