"""One workspace, created locally and migrated to the team stack. Each test continues from the previous test's state."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest
import yaml
from workspace_runner import WorkspaceRunner

from .stack import CHECKOUT, Stack

SERVERS = ("postgres", "redis", "s3", "mlflow", "prefect")


@dataclass
class TeamWorkspaceRunner(WorkspaceRunner):
    """Runs commands with the environment of Compose's `morrow` service, and records their output in `outputs`."""

    stack: Stack | None = None
    outputs: list[str] = field(default_factory=list)

    def start_process(self, *command, env=None, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = self.stack.get_environment("morrow") | (env or {})
        return subprocess.Popen(
            [str(argument) for argument in command], cwd=self.root, env=environment, **pipes | options
        )

    def run_process(self, *command, **options):
        self.outputs.append(super().run_process(*command, **options))
        return self.outputs[-1]

    def write_next_day(self):
        day_index = len(list((self.root / "source").iterdir()))
        self.write_source_files(day_index)
        return self.get_date(day_index)

    def create_api_client(self, service):
        port, path, password_variable = {
            "mlflow": ("5000", "api/2.0/mlflow", "MLFLOW_PASSWORD"),
            "prefect": ("4200", "api", "PREFECT_PASSWORD"),
        }[service]
        url = f"http://127.0.0.1:{self.stack.ports[port]}/{path}"
        return httpx.Client(
            base_url=url, auth=("morrow", self.stack.secrets[password_variable]), timeout=60, trust_env=False
        )

    def get_aliases(self):
        with self.create_api_client("mlflow") as mlflow:
            model = mlflow.get("registered-models/get", params={"name": "morrow"}).json()["registered_model"]
        return {alias["alias"]: int(alias["version"]) for alias in model["aliases"]}


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    # Outside pytest's temporary directory, which the Postgres user has no permission to enter.
    with tempfile.TemporaryDirectory(prefix="morrow-services-") as directory:
        Path(directory).chmod(0o711)
        (root := tmp_path_factory.mktemp("team") / "a shop").mkdir()
        service_stack = Stack(Path(directory), root)
        try:
            for service_group in (("postgres", "redis", "s3"), ("bucket",), ("mlflow", "prefect")):
                service_stack.start_services(*service_group)
            yield service_stack
        finally:
            service_stack.shut_down()


@pytest.fixture(scope="session")
def migrated_runner(stack):
    """A workspace with two versions and three decisions from the defaults, then configured per docs/deployment.md."""
    local_runner = WorkspaceRunner(Path(stack.services["morrow"]["working_dir"]))
    local_runner.write_source_files(*range(21))
    local_runner.init_workspace()
    local_runner.run_day(20)
    local_runner.run_morrow("approve", 1, "--reason", "On the laptop")
    local_runner.write_source_files(21)
    local_runner.run_day(21)
    local_runner.run_morrow("approve", 2)
    local_runner.run_morrow("rollback", "--reason", "Complaints")
    runner = TeamWorkspaceRunner(local_runner.root, stack=stack)
    runner.before_migration = {
        "status": local_runner.get_status(),
        "recommendations": local_runner.get_recommendations(),
    }

    settings_yaml = re.search(r"```yaml\n(.*?)```", (CHECKOUT / "docs" / "deployment.md").read_text(), re.DOTALL)[1]
    for section, values in yaml.safe_load(settings_yaml).items():
        for key, value in values.items():
            runner.set_param(f"{section}.{key}", stack.localize_text(value))
    stack.start_services("morrow")
    return runner


@pytest.fixture
def team_runner(migrated_runner):
    """`migrated_runner`, after restarting any server that the previous test stopped."""
    migrated_runner.stack.start_services(*SERVERS)
    return migrated_runner
