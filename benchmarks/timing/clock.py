"""Wall-clock and CPU timing, and subprocess helpers."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil


@dataclass
class Clock:
    """Measures wall-clock time, or CPU time if `use_cpu_time` is true."""

    use_cpu_time: bool = False

    def get_seconds(self) -> float:
        """Return the clock's value in seconds. CPU time includes all descendant processes, running or terminated."""
        if not self.use_cpu_time:
            return time.perf_counter()
        seconds = sum(
            sum(resource.getrusage(target)[:2]) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:4])
        return seconds

    def time_call(self, function: Callable[[], object]) -> float:
        """Return the duration in seconds of one call of `function`."""
        start = self.get_seconds()
        function()
        return self.get_seconds() - start

    def time_mean_call(self, function: Callable[[object], object], values: Sequence) -> float:
        """Return the mean seconds per call of `function` over `values`, after up to three warm-up calls."""
        for value in values[:3]:
            function(value)
        return self.time_call(lambda: [function(value) for value in values]) / len(values)


CLOCK = Clock()


def run_command(command: Sequence[object], allowed_exit_codes: Sequence[int] = (0,), **options) -> None:
    """Run `command` with the subprocess `options`, and exit if its exit code is not in `allowed_exit_codes`."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode not in allowed_exit_codes:
        sys.exit(f"{' '.join(result.args)} exited with code {result.returncode}:\n{result.stdout}{result.stderr}")


@contextmanager
def start_server(command: Sequence[object], ready_message: str) -> Iterator[tuple[float, str]]:
    """Start `command`, and yield the seconds until it prints `ready_message`, and that line. Terminate it on exit."""
    start, lines = CLOCK.get_seconds(), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            for line in process.stdout:
                lines.append(line)
                if ready_message in line:
                    break
            else:
                sys.exit(f"{' '.join(process.args)} exited before printing {ready_message!r}:\n{''.join(lines)}")
            yield CLOCK.get_seconds() - start, line
        finally:
            process.terminate()
            process.communicate()
