"""The long-running commands: the scheduler, and the web interfaces of Prefect and MLflow."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ...workspace.errors import UsageError
from ...workspace.lock import acquire_lock, get_lock_owner
from ...workspace.paths import Workspace
from ..console import console, redact_credentials, show_progress
from ..registry.mlflow_registry import MlflowRegistry
from ..registry.publication import watch_alias
from ..settings import load_settings
from ..subprocesses import find_free_port, run_server_process
from .prefect_server import connect_to_prefect, get_configured_api_url, run_prefect_server


def run_scheduler(workspace: Workspace, port: int, run_now: bool, health_port: int | None) -> None:
    """Serve the scheduled flow of `workspace` until interrupted.

    A local Prefect server listens on `port`, unless another server is configured. `run_now` also starts a run
    immediately. `health_port` is the port of the work pool worker's health endpoint, or None for no endpoint.
    """
    settings, url_file = load_settings(workspace), workspace.state_directory / "prefect" / "url"
    if health_port and not settings.schedule.pool:
        raise UsageError("--health-port reports on a work pool's worker. Set schedule.pool in params.yaml.")
    with (
        _watch_alias_until_interrupted(workspace),
        acquire_lock(workspace, "schedule", "`morrow schedule`", wait=False),
        connect_to_prefect(workspace, settings.schedule, port) as url,
    ):
        from .scheduled_flow import serve_schedule

        redacted_url = redact_credentials(url)
        url_file.write_text(redacted_url, encoding="utf-8")
        console.print(f"Prefect: {redacted_url.removesuffix('/api')} (PREFECT_API_URL={redacted_url})")
        serve_schedule(workspace, settings, run_now, health_port)


def serve_web_interfaces(workspace: Workspace, prefect_port: int, mlflow_port: int) -> None:
    """Serve the Prefect and MLflow interfaces of `workspace` on `prefect_port` and `mlflow_port` until interrupted.

    For a server that is configured or already running, only its URL is printed.
    """
    registry, servers = MlflowRegistry(workspace), {}
    urls = {"Prefect": get_configured_api_url(load_settings(workspace).schedule), "MLflow": registry.uri}
    if get_lock_owner(workspace, "schedule"):
        urls["Prefect"] = (workspace.state_directory / "prefect" / "url").read_text(encoding="utf-8")
    with _watch_alias_until_interrupted(workspace), ExitStack() as stack:
        if not urls["Prefect"]:
            servers["Prefect"] = stack.enter_context(run_prefect_server(workspace, prefect_port))
        if not registry.uri.startswith("http"):
            # The URI may hold a password, so it is kept off the command line.
            environment = {
                "MLFLOW_BACKEND_STORE_URI": registry.uri,
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
                "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
            }
            arguments, log_path = (
                ["mlflow", "server", "--workers", "1"],
                workspace.state_directory / "logs" / "mlflow.log",
            )
            servers["MLflow"] = stack.enter_context(
                run_server_process(arguments, find_free_port(mlflow_port), log_path, environment)
            )
        with show_progress("Starting..."):
            for name, server_process in servers.items():
                server_process.wait_until_ready()
                urls[name] = server_process.url
        for name, url in urls.items():
            console.print(f"{name}: {redact_credentials(str(url)).removesuffix('/api')}")
        console.print("Ctrl-C stops them.")
        while True:
            time.sleep(1)
            for server_process in servers.values():
                server_process.require_running()


@contextmanager
def _watch_alias_until_interrupted(workspace: Workspace) -> Iterator[None]:
    """Record approvals made in MLflow during the `with` block, and treat SIGINT and SIGTERM as a normal exit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), watch_alias(workspace):
        yield
