"""A workspace that is operated only through the `morrow` command and its server's HTTP interface."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date, timedelta
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import psutil
from morrow.serving.schemas import MAX_EVENTS

MORROW_EXECUTABLE = Path(sys.executable).with_name("morrow")
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
SERVER_TIMEOUT_SECONDS = 120

JsonObject = dict[str, Any]


class RunResult(NamedTuple):
    """The exit code of `morrow run`, its day's verdict (None without a version), and the champion after it."""

    exit_code: int
    verdict: str | None
    champion: int


class Deployment:
    """A workspace, its source files and the logs of its commands, all in `directory`. Call `close` after use."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._workspace_directory = directory, directory / "workspace"
        self._events_directory, self._items_path = directory / "events", directory / "items.parquet"
        self._log_path = directory / "commands.log"
        self._processes: list[psutil.Popen] = []
        self._port: int | None = None
        self._is_closed = False
        self._events_directory.mkdir(parents=True)

    def export_day(self, day: date, events: pl.DataFrame, items: pl.DataFrame) -> None:
        """Write the `events` of `day` and its completion marker, and replace the items table with `items`."""
        events.write_parquet(self._events_directory / f"{day}.parquet")
        items.write_parquet(self._items_path)
        (self._events_directory / f"{day}.done").touch()

    def init_workspace(self, settings: JsonObject) -> None:
        """Run `morrow init` on the exported days, with `settings` as overrides of params.yaml."""
        sources = ["--events", self._events_directory, "--items", self._items_path]
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        if self._start_command("init", self._workspace_directory, *sources, *overrides).wait():
            raise self._build_error("`morrow init` failed")

    def start_server(self) -> None:
        """Start `morrow serve` on a free loopback port, and wait until it listens."""
        server = self._start_command("-C", self._workspace_directory, "serve", "--port", 0, stdout=subprocess.PIPE)
        if not (match := re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())):
            raise self._build_error("`morrow serve` did not start")
        self._port = int(match[1])

    def run_pipeline(self, day: date) -> RunResult:
        """Run `morrow run` with `day` as the last complete day, and wait until the server has loaded its result."""
        exit_code = self._start_command("-C", self._workspace_directory, "run").wait()
        process = self._start_command("-C", self._workspace_directory, "status", "--json", stdout=subprocess.PIPE)
        output = process.communicate()[0]
        if process.returncode:
            raise self._build_error("`morrow status` failed")
        status = json.loads(output)
        if status["champion"] is None:
            raise self._build_error(f"There is no champion after the run for {day}")
        verdicts = {date.fromisoformat(version["date"]): version["verdict"] for version in status["versions"]}
        self._wait_until_loaded(status["champion"], max(verdicts) + timedelta(1))
        return RunResult(exit_code, verdicts.get(day), status["champion"])

    def post_requests(self, route: str, bodies: Sequence[JsonObject]) -> list[JsonObject]:
        """Post each of `bodies` to `route`, and return the responses. Raise RuntimeError unless each has status 200."""
        responses = []
        with self._open_connection() as connection:
            for body in bodies:
                content = json.dumps(body, default=str).encode()
                connection.request("POST", route, content, {"Content-Type": "application/json"})
                response = connection.getresponse()
                if response.status != 200:
                    raise self._build_error(f"POST {route} returned {response.status}: {response.read().decode()}")
                responses.append(json.load(response))
        return responses

    def post_events(self, events: pl.DataFrame) -> None:
        """Post the rows of `events` to /v1/events, in as few requests as its limit allows."""
        batches = batched(events.to_dicts(), MAX_EVENTS, strict=False)
        self.post_requests("/v1/events", [{"events": batch} for batch in batches])

    def close(self) -> None:
        """Kill the server, any running command and their child processes."""
        self._is_closed = True
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                for descendant in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
            process.wait()

    def _start_command(self, *arguments: object, stdout: int | None = None) -> psutil.Popen:
        if self._is_closed:
            raise RuntimeError(f"The deployment in {self._directory} is closed.")
        command = list(map(str, arguments))
        with self._log_path.open("a", encoding="utf-8") as log_file:
            print("$ morrow", *command, file=log_file, flush=True)
            process = psutil.Popen(
                [MORROW_EXECUTABLE, *command],
                cwd=self._directory,
                env=os.environ | SINGLE_THREAD_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=stdout or log_file,
                stderr=log_file,
                text=True,
            )
        self._processes.append(process)
        return process

    def _open_connection(self) -> closing[http.client.HTTPConnection]:
        assert self._port, "Call start_server first."
        return closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=SERVER_TIMEOUT_SECONDS))

    def _wait_until_loaded(self, champion: int, min_as_of: date) -> None:
        deadline = time.monotonic() + SERVER_TIMEOUT_SECONDS
        while True:
            with self._open_connection() as connection:
                connection.request("GET", "/health")
                health = json.load(connection.getresponse())
            if health["version"] == champion and date.fromisoformat(health["as_of"]) >= min_as_of:
                return
            if time.monotonic() > deadline:
                raise self._build_error(f"Expected version {champion} as of {min_as_of}, but /health returns {health}")
            time.sleep(0.2)

    def _build_error(self, message: str) -> RuntimeError:
        log_tail = self._log_path.read_text(encoding="utf-8")[-3000:]
        return RuntimeError(f"{message}. The end of {self._log_path}:\n{log_tail}")
