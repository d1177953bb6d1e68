"""Polling helpers for tests that run other processes."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, timeout=300, interval=0.05):
    """Call `condition` every `interval` seconds and return its first truthy value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was not true within timeout={timeout} seconds"
        time.sleep(interval)
    return result


def has_exited(process):
    """Return whether `process`, a `psutil.Process`, no longer exists or is a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
