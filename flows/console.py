"""Console output of the commands."""

import re
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..workspace.paths import Workspace

# Markup, emoji codes and highlighting are off, so that names and reasons are printed as they were written.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
error_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

PROGRESS_DELAY_SECONDS, PROGRESS_INTERVAL_SECONDS = (
    5.0,
    30.0,
)  # Seconds. A step shorter than the initial delay logs nothing.


def show_progress(description: str) -> AbstractContextManager[object]:
    """Return a context manager that shows `description`: with a spinner on a terminal, else as periodic log lines."""
    return console.status(Text(description)) if console.is_terminal else _log_progress(description)


@contextmanager
def _log_progress(description: str) -> Iterator[None]:
    stop_event, start_time = threading.Event(), time.monotonic()

    def print_elapsed_time() -> None:
        timeout_seconds = PROGRESS_DELAY_SECONDS
        while not stop_event.wait(timeout_seconds):
            error_console.print(f"{description} {time.monotonic() - start_time:,.0f} s so far")
            timeout_seconds = PROGRESS_INTERVAL_SECONDS

    thread = threading.Thread(target=print_elapsed_time, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def format_command(workspace: Workspace, arguments: str) -> str:
    """Return the `morrow` command line that runs `arguments` on `workspace` from the working directory."""
    root, cwd = workspace.root.resolve(), Path.cwd()
    if cwd.is_relative_to(root):
        return f"morrow {arguments}"
    return f"morrow -C {shlex.quote(str(root.relative_to(cwd) if root.is_relative_to(cwd) else root))} {arguments}"


def redact_credentials(text: str) -> str:
    """Return `text` with the username and password removed from each URL in it."""
    return re.sub(r"(?<=://)\S*@", "", text)
