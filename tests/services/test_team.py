"""Morrow against the real Postgres, Redis, S3, Prefect and MLflow servers of the Compose file."""

import base64
import json
import re
import shlex
import subprocess
from dataclasses import replace

import httpx
import psycopg
import pytest
import redis
import s3fs
from helpers import wait_until

from .stack import BASE_ENVIRONMENT, POLL_INTERVAL

# Prints the job configuration that prefect-docker's worker would pass to Docker for a flow run.
DOCKER_JOB_SCRIPT = """
import asyncio, sys
from prefect import get_client
from prefect_docker.worker import DockerWorkerJobConfiguration as Job

async def main():
    async with get_client() as client:
        run, pool = await client.read_flow_run(sys.argv[1]), await client.read_work_pool("morrow-docker")
        job = await Job.resolve_for_flow_run(run, client=client, work_pool=pool, worker_name="a worker")
        print(job.model_dump_json())

asyncio.run(main())
"""
MLFLOW_PREDICT_SCRIPT = """
import mlflow, pandas
result = mlflow.pyfunc.load_model("models:/morrow@champion").predict(pandas.DataFrame({"user_id": ["u001"]}))
print("best", result["item_id"][0])
"""


def create_flow_run(team_runner, day):
    with team_runner.create_api_client("prefect") as prefect:
        deployment = prefect.get("deployments/name/morrow/morrow").json()
        body = {"parameters": {"date": str(day)}}
        return prefect.post(f"deployments/{deployment['id']}/create_flow_run", json=body).json()["id"]


def get_flow_run(team_runner, run_id):
    with team_runner.create_api_client("prefect") as prefect:
        return prefect.get(f"flow_runs/{run_id}").json()


def wait_for_flow_run(team_runner, run_id):
    wait_until(
        lambda: get_flow_run(team_runner, run_id)["state_type"] in ("COMPLETED", "FAILED", "CRASHED"),
        timeout=900,
        interval=POLL_INTERVAL,
    )
    assert get_flow_run(team_runner, run_id)["state_type"] == "COMPLETED", team_runner.stack.read_log("worker")


def request_recommendations(team_runner):
    headers = {"Authorization": f"Bearer {team_runner.stack.secrets['MORROW_TOKEN']}"}
    url = team_runner.stack.localize_text("http://server:8000/v1/recommend")
    return httpx.post(url, json={"user_id": "u001", "k": 5}, headers=headers, timeout=60).json()


def open_s3_filesystem(team_runner):
    credentials = {"key": "morrow", "secret": team_runner.stack.secrets["S3_PASSWORD"]}
    return s3fs.S3FileSystem(
        endpoint_url=team_runner.stack.localize_text("http://s3:8333"), skip_instance_cache=True, **credentials
    )


def get_archived_commit(team_runner):
    (bundle,) = open_s3_filesystem(team_runner).ls("morrow/archive/history")
    return re.search(r"-(\w+)\.bundle", bundle)[1]


def test_one_command_migrates_local_history(team_runner):
    for local_database in ("mlflow.db", "feast/online.db"):
        (team_runner.root / ".morrow" / local_database).unlink()
    assert team_runner.get_status() == team_runner.before_migration["status"]
    assert team_runner.get_recommendations().equals(team_runner.before_migration["recommendations"])
    assert team_runner.get_aliases() == {"champion": 1, "challenger": 2}
    with team_runner.create_api_client("mlflow") as mlflow:
        versions = mlflow.get("model-versions/search").json()["model_versions"]
    tags = {version["version"]: {tag["key"]: tag["value"] for tag in version["tags"]} for version in versions}
    assert (tags["1"]["approve.reason"], tags["2"]["rollback.reason"]) == ("On the laptop", "Complaints")
    assert len(open_s3_filesystem(team_runner).glob("morrow/mlflow/**/MLmodel")) == 2
    output = team_runner.run_python(
        MLFLOW_PREDICT_SCRIPT, env={"MLFLOW_TRACKING_URI": team_runner.stack.localize_text("http://mlflow:5000")}
    )
    assert f"best {team_runner.before_migration['recommendations']['item_id'][0]}" in output
    assert (get_archived_commit(team_runner), team_runner.run_git("status", "--porcelain")) == (
        team_runner.run_git("rev-parse", "HEAD"),
        "",
    )


def test_services_listen_on_loopback_and_require_authentication(team_runner):
    stack = team_runner.stack
    stack.start_services("worker", "server")
    for name, process in stack.processes.items():
        connections = [
            connection
            for tree_process in stack.get_process_tree(process)
            for connection in tree_process.net_connections()
        ]
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}, (
            name
        )
        assert {connection.raddr.ip for connection in connections if connection.raddr} <= {"127.0.0.1"}, name
    expected_statuses = {
        "POST http://prefect:4200/api/flow_runs/filter": 401,
        "GET http://mlflow:5000/api/2.0/mlflow/registered-models/search": 401,
        "GET http://s3:8333/morrow": 403,
        "POST http://server:8000/v1/recommend": 401,
    }
    assert {
        request: httpx.request(*stack.localize_text(request).split(), timeout=60).status_code
        for request in expected_statuses
    } == expected_statuses
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", int(stack.ports["6379"])).ping()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(stack.localize_text("postgresql://mlflow@postgres:5432/mlflow"))


def test_day_is_rerun_after_worker_kill_then_approved_served_and_reproduced(team_runner):
    stack, day = team_runner.stack, team_runner.write_next_day()
    stack.start_services("worker", "server")
    initial_version = request_recommendations(team_runner)["version"]
    create_flow_run(team_runner, day)
    wait_until(
        lambda: re.search(rf"Running {day}.*validate", stack.read_log("worker"), re.DOTALL), interval=POLL_INTERVAL
    )
    stack.kill_services("worker")
    stack.start_services("worker")
    wait_for_flow_run(team_runner, run_id := create_flow_run(team_runner, day))
    assert get_flow_run(team_runner, run_id)["work_pool_name"] == "morrow-process"
    version = team_runner.get_aliases()["challenger"]
    assert (request_recommendations(team_runner)["version"], get_archived_commit(team_runner)) == (
        initial_version,
        team_runner.run_git("rev-parse", f"v{version}"),
    )

    # A version approved in MLflow's UI is served, and the worker commits and pushes the decision.
    with team_runner.create_api_client("mlflow") as mlflow:
        alias = {"name": "morrow", "alias": "champion", "version": str(version)}
        mlflow.post("registered-models/alias", json=alias).raise_for_status()
    wait_until(lambda: request_recommendations(team_runner)["version"] == version, interval=POLL_INTERVAL)
    wait_until(lambda: f"Approve version {version}" in team_runner.run_git("log", "-1"), interval=POLL_INTERVAL)
    wait_until(
        lambda: (
            open_s3_filesystem(team_runner)
            .glob("morrow/archive/history/*")[0]
            .endswith(f"{team_runner.run_git('rev-parse', 'HEAD')}.bundle")
        ),
        interval=POLL_INTERVAL,
    )
    assert [
        item["item_id"] for item in request_recommendations(team_runner)["items"]
    ] == team_runner.get_recommendations(users=["u001"])["item_id"].to_list()
    stack.kill_services("worker", "server")
    assert f"Version {version} reproduces" in team_runner.run_morrow("reproduce", version)


def test_docker_pool_job_configuration_runs_day(team_runner):
    """Without a Docker engine, the container's command runs as a process with only the container's variables."""
    stack = team_runner.stack
    team_runner.set_param("schedule.pool", "docker")
    stack.kill_services(*{"worker"} & stack.processes.keys())
    stack.start_services("worker")
    stack.kill_services("worker")
    run_id = create_flow_run(team_runner, day := team_runner.write_next_day())
    assert get_flow_run(team_runner, run_id)["work_pool_name"] == "morrow-docker"
    worker_env = stack.get_environment("worker") | {"MORROW_WORKSPACE": str(team_runner.root)}
    job = json.loads(
        subprocess.check_output([team_runner.bin_directory / "python", "-c", DOCKER_JOB_SCRIPT, run_id], env=worker_env)
    )
    assert (job["image"], job["volumes"]) == (
        stack.services["worker"]["image"],
        [f"{team_runner.root}:{team_runner.root}"],
    )
    image_env = BASE_ENVIRONMENT | {"HOME": worker_env["HOME"]}
    with (stack.directory / "worker.log").open("ab") as log:
        subprocess.run(
            shlex.split(job["command"]), env=image_env | job["env"], cwd=image_env["HOME"], stdout=log, stderr=log
        )
    wait_for_flow_run(team_runner, run_id)
    latest_version = team_runner.get_status()["versions"][-1]
    assert latest_version["date"] == str(day)
    team_runner.run_morrow("approve", latest_version["version"], "--reason", "From a container")
    assert team_runner.get_aliases() == dict.fromkeys(("champion", "challenger"), latest_version["version"])
    assert get_archived_commit(team_runner) == team_runner.run_git("rev-parse", "HEAD")


@pytest.mark.parametrize(
    ("service", "error_pattern"),
    [
        ("redis", "The online store at"),
        ("s3", "The archive at"),
        ("mlflow", "MLflow cannot be reached"),
        ("prefect", "Prefect's server at"),
        ("postgres", "MLflow cannot be reached|Prefect's server at"),
    ],
)
def test_run_reports_service_outage_and_rerun_completes(team_runner, service, error_pattern):
    """Changing a gate setting creates a new version, with every side effect, from the models in DVC's cache."""
    initial_versions, aliases = team_runner.get_status()["versions"], team_runner.get_aliases()
    day, version = initial_versions[-1]["date"], len(initial_versions) + 1
    team_runner.set_param("gate.conversion_margin", 0.05 + version / 1000)
    process = team_runner.start_morrow("run", "--date", day)
    assert any(line.startswith("  pin") for line in process.stdout)
    team_runner.stack.kill_services(service)
    team_runner.outputs.append(output := process.communicate(timeout=600)[0])
    assert process.returncode == 1, output
    assert re.search(error_pattern, "\n".join(output.splitlines()[-3:])) and "Traceback" not in output, output
    assert "is retried" in output or service == "prefect"
    if warning := {"s3": "not in the archive yet", "postgres": "MLflow cannot be reached"}.get(service):
        assert warning in team_runner.run_morrow("reject", 2, "--reason", f"Without {service}")

    team_runner.stack.start_services(service)
    team_runner.run_morrow("run", "--date", day)
    assert team_runner.get_aliases() == aliases | {"challenger": version}
    assert get_archived_commit(team_runner) == team_runner.run_git("rev-parse", "HEAD")


def test_workspace_is_rebuilt_from_archive_and_outdated_copy_cannot_record_decisions(team_runner, tmp_path):
    team_runner.run_morrow("approve", 2, "--override", "--reason", "The last word before the loss")
    status, recommendations = team_runner.get_status(), team_runner.get_recommendations()
    redis.Redis(
        "127.0.0.1", int(team_runner.stack.ports["6379"]), password=team_runner.stack.secrets["REDIS_PASSWORD"]
    ).flushall()
    moved_root = team_runner.root.rename(tmp_path / "lost")
    try:
        (rebuilt_runner := replace(team_runner, root=tmp_path / "rebuilt")).root.mkdir()
        rebuilt_runner.run_morrow("clone", "s3://morrow/archive", ".")
        assert rebuilt_runner.get_status() == status
        assert rebuilt_runner.get_recommendations().equals(recommendations)
        # This version was trained before the remote was configured.
        assert "Version 1 reproduces" in rebuilt_runner.run_morrow("reproduce", 1)
        rebuilt_runner.run_morrow("rollback")
    finally:
        moved_root.rename(team_runner.root)

    champion = team_runner.get_aliases()["champion"]
    assert champion != 2
    assert "morrow restore" in team_runner.run_morrow("reject", 1, exit_code=2)
    assert team_runner.get_aliases()["champion"] == champion
    team_runner.run_morrow("restore")
    assert (team_runner.get_status()["champion"], team_runner.run_git("rev-parse", "HEAD")) == (
        champion,
        rebuilt_runner.run_git("rev-parse", "HEAD"),
    )


def test_postgres_database_works_as_registry_without_mlflow_server(team_runner, tmp_path):
    copied_runner = replace(team_runner, root=team_runner.copy_to(tmp_path / "copy").root)
    for name, value in {"registry.uri": "$DATABASE", "registry.model": "direct", "archive.remote": None}.items():
        copied_runner.set_param(name, value)
    password = team_runner.stack.secrets["MLFLOW_DATABASE_PASSWORD"]
    env = {"DATABASE": team_runner.stack.localize_text(f"postgresql+psycopg://mlflow:{password}@postgres:5432/mlflow")}
    copied_runner.run_morrow("restore", env=env)
    with team_runner.create_api_client("mlflow") as mlflow:
        response = mlflow.get("registered-models/alias", params={"name": "direct", "alias": "champion"}).json()
    assert int(response["model_version"]["version"]) == team_runner.get_aliases()["champion"]


def test_no_secret_is_persisted_or_printed(team_runner):
    """This test runs last, so that it also scans the output of the outage tests."""
    stack, s3_filesystem = team_runner.stack, open_s3_filesystem(team_runner)

    def concatenate_files(directory):
        return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())

    # Each location has a sentinel string that it must contain, so that empty content cannot pass.
    locations = {
        "the workspace": (concatenate_files(team_runner.root), "s3://morrow/archive"),
        "git": (
            subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"], cwd=team_runner.root),
            "Comp",
        ),
        "MLflow": (stack.run_postgres_tool("pg_dump", "mlflow"), "On the laptop"),
        "Prefect": (stack.run_postgres_tool("pg_dump", "prefect"), "morrow"),
        "S3": (b"".join(s3_filesystem.cat(s3_filesystem.find("morrow")).values()), "python_function"),
        "Redis": (concatenate_files(stack.directory / "redis"), "morrow"),
        "the servers' logs": (b"".join(log.read_bytes() for log in stack.directory.glob("*.log")), "ready to accept"),
        "the terminal": ("".join(team_runner.outputs).encode(), "champion"),
    }
    for location, (content, sentinel) in locations.items():
        assert sentinel.encode() in content, location
        for name, secret in stack.secrets.items():
            encodings = (secret.encode(), base64.b64encode(f"morrow:{secret}".encode()))
            assert not any(encoding in content for encoding in encodings), f"{name} is in {location}"
