"""Child processes that exit with their parent command, even if it is killed."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ..workspace.errors import MorrowError, UsageError

LOOPBACK_HOST = "127.0.0.1"
PARENT_PID_VARIABLE = "MORROW_OWNER"
STARTUP_TIMEOUT_SECONDS = 300


def exit_with_parent() -> None:
    """Start a thread that terminates this process when the process whose id is in MORROW_OWNER exits.

    An orphaned stage would otherwise keep writing during the next run.
    """
    if PARENT_PID_VARIABLE not in os.environ:
        return
    parent_pid = int(os.environ[PARENT_PID_VARIABLE])

    def watch_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent_pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def build_child_environment() -> dict[str, str]:
    """Return the environment variables that make a child exit with this process."""
    return {PARENT_PID_VARIABLE: str(os.getpid())}


def find_free_port(port: int = 0) -> int:
    """Return `port` if it is free, or any free port if it is 0. Raise UsageError if it cannot be bound."""
    try:
        with socket.create_server((LOOPBACK_HOST, port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise UsageError(f"Port {port} cannot be used ({error.strerror}). Choose another: see --help.") from None


class ServerProcess:
    """A `process` that listens on the local `port` and writes its output to `log_path`."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, log_path: Path) -> None:
        self.process, self.port, self.log_path = process, port, log_path
        self.url = f"http://{LOOPBACK_HOST}:{port}"

    def require_running(self) -> None:
        """Raise MorrowError if the process has exited."""
        if self.process.poll() is not None:
            raise MorrowError(f"The server for {self.url} has stopped. Its log is {self.log_path}.")

    def wait_until_ready(self) -> None:
        """Block until the port accepts connections. Raise MorrowError if the process exits or the startup times out."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self.require_running()
            with suppress(OSError), socket.create_connection((LOOPBACK_HOST, self.port), timeout=1):
                return
            time.sleep(0.05)
        raise MorrowError(f"The server for {self.url} did not start. Its log is {self.log_path}.")


@contextmanager
def run_server_process(
    arguments: list[str], port: int, log_path: Path, environment: Mapping[str, str]
) -> Iterator[ServerProcess]:
    """Run `python -m` with `arguments` as a server on `port`, and kill it on leaving the `with` block.

    This does not wait until the server is ready. `environment` extends the inherited environment variables, and the
    output is written to `log_path`.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("wb") as log_stream:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments, "--host", LOOPBACK_HOST, "--port", str(port)],
            env={**os.environ, **environment, **build_child_environment()},
            cwd=log_path.parent,
            stdin=subprocess.DEVNULL,
            stdout=log_stream,
            stderr=log_stream,
            start_new_session=True,
        )
    try:
        yield ServerProcess(process, port, log_path)
    finally:
        # Prefect and MLflow write in transactions, so a graceful shutdown, which takes seconds, is unnecessary.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


if __name__ == "__main__":
    import gc
    import runpy

    exit_with_parent()
    # Imports allocate millions of objects and no garbage. Fewer collections cut the startup time by a quarter.
    gc.set_threshold(200_000)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
