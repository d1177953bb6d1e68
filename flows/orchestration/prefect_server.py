"""The Prefect server that a workspace's runs report to."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from uuid import UUID

from ...workspace.databases import get_sqlite_url
from ...workspace.errors import MorrowError, PrefectUnavailableError
from ...workspace.paths import Workspace
from ..console import redact_credentials
from ..settings import ScheduleSettings
from ..subprocesses import LOOPBACK_HOST, ServerProcess, find_free_port, run_server_process

# Prefect's page contacts an analytics host even with analytics disabled. This policy allows only its own server.
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


def configure_prefect(workspace: Workspace) -> None:
    """Set the environment variables that Prefect reads on import, with its home directory in `workspace`.

    Prefect's log goes to its run history, not to the terminal.
    """
    (workspace.state_directory / "prefect").mkdir(parents=True, exist_ok=True)
    # Each retry waits twice as long as the last, and Prefect's default of five would delay a failure by minutes.
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")
    os.environ.update(
        PREFECT_HOME=str(workspace.state_directory / "prefect"),
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        PREFECT_LOGGING_INTERNAL_LEVEL="CRITICAL",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        no_proxy=",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK_HOST])),
    )


def run_prefect_server(workspace: Workspace, port: int | None = None) -> AbstractContextManager[ServerProcess]:
    """Return a context manager that runs a Prefect server on the run history of `workspace`.

    With `port`, the server includes the web interface and the scheduler. With None, it is ephemeral, on any free port.
    """
    configure_prefect(workspace)
    home_directory, server_port = workspace.state_directory / "prefect", find_free_port(port or 0)
    environment = {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": get_sqlite_url(home_directory / "prefect.db", "sqlite+aiosqlite"),
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_API_URL": f"http://{LOOPBACK_HOST}:{server_port}/api",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK_HOST}:{server_port}",
        # A relative URL keeps the page's requests same-origin, also at `localhost` or through a forwarded port.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_UI_STATIC_DIRECTORY": str(home_directory / "ui"),
    }
    if port is None:
        environment |= {"PREFECT_UI_ENABLED": "false", "PREFECT__SERVER_EPHEMERAL": "1"}
    arguments = ["uvicorn", "--factory", f"{__package__}.prefect_app:create_prefect_app", "--no-access-log"]
    arguments += ["--header", f"Content-Security-Policy:{_CONTENT_SECURITY_POLICY}"]
    # A connection that was closed during a long stage costs the client a retry of two seconds.
    arguments += ["--timeout-keep-alive", "3600"]
    log_path = (
        workspace.state_directory / "logs" / ("prefect-temporary.log" if port is None else f"prefect-{server_port}.log")
    )
    return run_server_process(arguments, server_port, log_path, environment)


def get_configured_api_url(settings: ScheduleSettings) -> str | None:
    """Return the Prefect API URL from `settings.server`, or else from PREFECT_API_URL, or None."""
    return os.path.expandvars(settings.server) if settings.server else os.environ.get("PREFECT_API_URL")


@contextmanager
def connect_to_prefect(workspace: Workspace, settings: ScheduleSettings, port: int | None = None) -> Iterator[str]:
    """Connect Prefect to the server of `settings`, and yield the API URL.

    If none is configured, run a server for `workspace` on `port` for the duration of the `with` block.
    """
    configure_prefect(workspace)
    if url := get_configured_api_url(settings):
        with _use_api_url(url):
            yield url
        return
    with run_prefect_server(workspace, port) as server_process:
        # Every run needs these imports, and they take as long as the server's startup, so overlap the two.
        import dvc.repo  # noqa: F401
        import mlflow.pyfunc  # noqa: F401
        import prefect.flow_engine  # noqa: F401

        server_process.wait_until_ready()
        with _use_api_url(f"{server_process.url}/api"):
            yield f"{server_process.url}/api"


@contextmanager
def _use_api_url(url: str) -> Iterator[None]:
    import httpx
    from prefect import get_client
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        with get_client(sync_client=True) as client:
            if error := client.api_healthcheck():
                message = f"Prefect's server at {url} does not answer ({error}). Check schedule.server."
                raise MorrowError(redact_credentials(message))
        background_workers: list[Any] = [APILogWorker, EventsWorker]
        try:
            yield
        except httpx.HTTPError as error:
            cause = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
            background_workers.clear()
            raise PrefectUnavailableError(
                f"Prefect's server at {redact_credentials(url)} failed ({cause}). Check it, and any login in "
                "PREFECT_API_AUTH_STRING. The same command then resumes the run."
            ) from None
        finally:
            # If drained only at interpreter exit, these would retry against the stopped server for over a minute.
            for worker in background_workers:
                worker.drain_all(timeout=30, at_exit=False)


def mark_crashed_runs(flow_name: str, workspace: Workspace) -> None:
    """Mark as crashed the runs of `flow_name` in `workspace` that Prefect still lists as pending or running.

    The caller must hold the run lock, which guarantees that none of them is alive.
    """
    from prefect import get_client
    from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
    from prefect.states import Crashed

    state_filter = FlowRunFilter.model_validate({"state": _build_state_filter("PENDING", "RUNNING")})
    name_filter = FlowFilter.model_validate({"name": {"any_": [flow_name]}})
    with get_client(sync_client=True) as client:
        for flow_run in client.read_flow_runs(flow_filter=name_filter, flow_run_filter=state_filter):
            if flow_run.parameters.get("root") == str(workspace.root):
                client.set_flow_run_state(flow_run.id, Crashed(message="Its process was killed."), force=True)


def wait_for_task_states(task_run_ids: set[UUID], timeout_seconds: float = 30) -> None:
    """Wait up to `timeout_seconds` until the server has a final state for each of `task_run_ids`.

    Tasks report asynchronously, so a server that is stopped earlier would lose those states.
    """
    from prefect import get_client
    from prefect.client.schemas.filters import TaskRunFilter

    final_state_filter = TaskRunFilter.model_validate(
        {"id": {"any_": task_run_ids}, "state": _build_state_filter("COMPLETED", "FAILED", "CRASHED")}
    )
    deadline = time.monotonic() + timeout_seconds
    with get_client(sync_client=True) as client:
        while (
            len(client.read_task_runs(task_run_filter=final_state_filter)) < len(task_run_ids)
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)


def _build_state_filter(*states: str) -> dict[str, object]:
    return {"type": {"any_": states}}
