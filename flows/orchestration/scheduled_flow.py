"""The scheduled flow, and the deployment that `morrow schedule` serves."""

import asyncio
import datetime as dt
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.deployments import run_deployment
from prefect.deployments.runner import EntrypointType
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import PREFECT_WORKER_WEBSERVER_HOST, PREFECT_WORKER_WEBSERVER_PORT, temporary_settings

from ...events.dates import get_today
from ...events.ingestion.completeness import list_complete_days
from ...workspace.errors import DataValidationError, GateNotPassedError, MorrowError, UsageError
from ...workspace.lock import WorkspaceBusyError, acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..console import console, error_console
from ..notifications import send_due_notices
from ..registry.opening import open_workspace
from ..settings import Settings, load_settings
from ..stages.executors import open_executor
from ..subprocesses import LOOPBACK_HOST
from . import work_pool
from .runner import run_workspace
from .work_pool import WORKSPACE_VARIABLE

# The run lock serializes runs, and unlike a limit on the deployment it is released when its holder is killed.
# The limit of 2 admits a manually triggered run while the scheduled run waits for data.
_CONCURRENCY_LIMIT = 2
_NOTICE_INTERVAL_SECONDS = 3600


@flow(name="morrow")
def run_nightly_flow(date: dt.date | None = None) -> None:
    """Run the day `date`. If it is None, run the missed days, wait for yesterday's data, and run that day too."""
    # The runner pickles a flow with the globals that it references, and a console cannot be pickled.
    _run_scheduled_days(date)


def _run_scheduled_days(date: dt.date | None) -> None:
    workspace = open_workspace(Path(os.environ[WORKSPACE_VARIABLE]))
    settings = load_settings(workspace)
    yesterday = get_today(settings.events.timezone) - dt.timedelta(1)
    try:
        if date is None and _is_day_pending(available_days := _poll_complete_days(workspace, settings), yesterday):
            last_run_date = max(
                (metadata.date for metadata in Registry(workspace).list_versions()), default=dt.date.min
            )
            if available_days and available_days[-1] > last_run_date:
                with suppress(
                    GateNotPassedError, DataValidationError
                ):  # Both have been reported, and block no later day.
                    run_workspace(workspace)
            wait_for_data(workspace, settings, yesterday)
        run_workspace(workspace, date)
    except GateNotPassedError as verdict:
        console.print(verdict)  # A negative gate verdict is not a flow failure.
    except MorrowError as error:
        error_console.print(error)
        raise


@task(name="wait for data", cache_policy=NO_CACHE)
def wait_for_data(workspace: Workspace, settings: Settings, day: dt.date) -> None:
    """Poll the sources of `workspace` until `day` is complete, at the interval of `settings.schedule`.

    Send a notification and raise MorrowError after `schedule.wait_hours`.
    """
    console.print(f"Waiting for the data of {day}.")
    deadline = time.monotonic() + settings.schedule.wait_hours * 3600
    while _is_day_pending(_poll_complete_days(workspace, settings), day):
        if time.monotonic() >= deadline:
            message = f"{day} is not complete after {settings.schedule.wait_hours:g} hours. The next run catches up."
            with acquire_lock(workspace, "run", "the scheduler's notification"):
                send_due_notices(workspace, settings, message)
            raise MorrowError(message)
        time.sleep(max(0, min(settings.schedule.poll_minutes * 60, deadline - time.monotonic())))


def _poll_complete_days(workspace: Workspace, settings: Settings) -> list[dt.date]:
    # A file that is still being written may be unreadable. If that persists, the run itself reports the error.
    with (
        suppress(DataValidationError, UsageError),
        acquire_lock(workspace, "run", "the scheduler's poll for new data"),
        open_executor(workspace, settings) as executor,
    ):
        return list_complete_days(workspace, settings.events, executor)
    return []


def _is_day_pending(available_days: list[dt.date], day: dt.date) -> bool:
    """Return whether data for `day` is still expected. None is expected on a weekday with no recent events."""
    is_closed_weekday = len(available_days) >= 14 and all(
        past_day.weekday() != day.weekday() for past_day in available_days[-28:]
    )
    return not is_closed_weekday and not (available_days and available_days[-1] >= day)


def serve_schedule(workspace: Workspace, settings: Settings, run_now: bool, health_port: int | None) -> None:
    """Register the deployment of `workspace` with the schedule of `settings`, and execute its runs until interrupted.

    `run_now` also starts a run immediately. `health_port` is the port of the work pool worker's health endpoint.
    """
    os.environ[WORKSPACE_VARIABLE] = str(workspace.root)
    try:
        cron = Cron(settings.schedule.cron, timezone=settings.events.timezone)
    except ValueError as error:
        raise UsageError(f"schedule.cron cannot be used: {error}") from None
    name = settings.registry.model
    deployment: Any = run_nightly_flow.to_deployment(name, schedule=cron, entrypoint_type=EntrypointType.MODULE_PATH)
    if settings.schedule.pool:
        worker = work_pool.deploy_to_work_pool(deployment, workspace, settings, _CONCURRENCY_LIMIT)
        start_worker = partial(worker.start, with_healthcheck=health_port is not None, printer=console.print)
    else:
        runner = Runner(name=name, limit=_CONCURRENCY_LIMIT, query_seconds=2, prefetch_seconds=0, webserver=False)
        runner.add_deployment(deployment)
        start_worker = partial(runner.start)
    # These loggers are the only place where a run that fails to start is reported.
    error_handler = logging.StreamHandler()
    error_handler.setLevel(logging.ERROR)
    for logger_name in ("prefect.runner", "prefect.flow_runs.runner", "prefect.workers", "prefect.flow_runs.worker"):
        logging.getLogger(logger_name).addHandler(error_handler)
    console.print(f"The flow runs at '{settings.schedule.cron}' ({settings.events.timezone}). Ctrl-C stops it.")
    console.print(f"To run a day now: prefect deployment run morrow/{name} --param date=YYYY-MM-DD")
    if run_now:
        run_deployment(f"{run_nightly_flow.name}/{name}", timeout=0)
    worker_settings: dict[Any, Any] = {
        PREFECT_WORKER_WEBSERVER_HOST: LOOPBACK_HOST,
        PREFECT_WORKER_WEBSERVER_PORT: health_port or 0,
    }
    with temporary_settings(worker_settings), send_notices_periodically(workspace, _NOTICE_INTERVAL_SECONDS):
        asyncio.run(start_worker())


@contextmanager
def send_notices_periodically(workspace: Workspace, interval_seconds: float) -> Iterator[None]:
    """Send the due notices of `workspace` every `interval_seconds` during the block, even if no run ever starts."""
    stop_event = threading.Event()

    def poll_notices() -> None:
        while not stop_event.wait(interval_seconds):
            try:
                # A run in progress sends them when it ends.
                with (
                    suppress(WorkspaceBusyError),
                    acquire_lock(workspace, "run", "the scheduler's notification", wait=False),
                ):
                    send_due_notices(workspace, load_settings(workspace))
            except Exception as error:
                error_console.print(f"Notifications could not be sent, and are retried: {error}")

    threading.Thread(target=poll_notices, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
