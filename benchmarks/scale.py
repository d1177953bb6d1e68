"""Time and memory by step of a first `morrow run` on a simulated log of 150 days, and of the next day's run.

    python benchmarks/scale.py [--millions 100] [--cluster]

Memory is the resident set size summed over the command and its descendants, so shared pages count once per process.
`--cluster` repeats the first run on two Dask workers, and compares the features and the AUC. The workers' memory is
included, and the scheduler's is not.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
from morrow.evaluation.simulator.logs import write_simulation
from morrow.evaluation.simulator.settings import MarketSettings
from morrow.features.offline.files import read_manifest
from morrow.workspace.paths import Workspace

MORROW_EXECUTABLE = Path(sys.executable).with_name("morrow")
# Starting a LocalCluster limits this process's environment to one thread, which the runs must not inherit.
ENVIRONMENT = dict(os.environ)
DAY_COUNT = 150
USERS_PER_MILLION_IMPRESSIONS = 1240
STEP_PATTERN = re.compile(r"  (\w+) +([\d.]+) s\b")


class MemoryMonitor(threading.Thread):
    """Tracks the peak resident memory of this process's descendants."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._max_bytes, self.stop_event = 0, threading.Event()

    def run(self) -> None:
        """Sample the memory every 100 ms until `stop_event` is set."""
        while not self.stop_event.wait(0.1):
            total_bytes = 0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    total_bytes += process.memory_info().rss
            self._max_bytes = max(self._max_bytes, total_bytes)

    def pop_peak_gigabytes(self) -> float:
        """Return the peak memory in GB since the previous call, and reset it."""
        max_bytes, self._max_bytes = self._max_bytes, 0
        return max_bytes / 1e9


def measure_run(root: Path, day: str) -> dict[str, tuple[float, float]]:
    """Run `day` in the workspace at `root`. Return the seconds and GB of each step, the remainder and the total."""
    monitor, steps, start = MemoryMonitor(), {}, time.perf_counter()
    monitor.start()
    command = [MORROW_EXECUTABLE, "-C", root, "run", "--date", day]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if match := STEP_PATTERN.match(line):
                steps[match[1]] = float(match[2]), monitor.pop_peak_gigabytes()
    seconds = time.perf_counter() - start
    monitor.stop_event.set()
    if process.returncode not in (0, 4):  # Exit code 4 is a gate verdict, which main() reports.
        sys.exit(f"The run failed with exit code {process.returncode}.")
    steps["start-up and shutdown"] = (
        seconds - sum(step_seconds for step_seconds, _ in steps.values()),
        monitor.pop_peak_gigabytes(),
    )
    return steps | {"**total**": (seconds, max(memory for _, memory in steps.values()))}


def create_workspace(root: Path, data_directory: Path, *options: str) -> Workspace:
    """Run `morrow init` at `root` on the events and items in `data_directory`, with the extra `options`."""
    command = [
        MORROW_EXECUTABLE,
        "init",
        root,
        "--events",
        data_directory / "events",
        "--items",
        data_directory / "items.parquet",
        *options,
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return Workspace(root)


def read_first_version(workspace: Workspace) -> dict:
    """Return the first entry of `versions` in the JSON status of `workspace`."""
    status = subprocess.check_output([MORROW_EXECUTABLE, "-C", workspace.root, "status", "--json"])
    return json.loads(status)["versions"][0]


def main() -> None:
    """Measure the first, cluster and incremental runs, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, default=10, help="Minimum impression count, in millions.")
    parser.add_argument("--cluster", action="store_true")
    arguments = parser.parse_args()
    settings = MarketSettings(users=round(arguments.millions * USERS_PER_MILLION_IMPRESSIONS))
    last_day, next_day = (str(settings.start + timedelta(days)) for days in (DAY_COUNT - 1, DAY_COUNT))
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory, withheld_path = Path(temporary_directory, "data"), Path(temporary_directory, "next_day")
        summary = write_simulation(data_directory, DAY_COUNT + 1, settings)
        (data_directory / "events" / f"{next_day}.parquet").rename(withheld_path)
        print(f"{summary.impression_count:,} impressions and {summary.order_count:,} orders, including the extra day.")

        local_workspace = create_workspace(Path(temporary_directory, "local"), data_directory)
        runs = {"First run": measure_run(local_workspace.root, last_day)}
        manifest, version = read_manifest(local_workspace.aggregates_directory), read_first_version(local_workspace)
        print(f"Version 1 {version['verdict']}, with a conversion AUC of {version['metrics']['conversion_auc']:.4f}.")
        if arguments.cluster:
            from distributed import LocalCluster

            with LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0
            ) as cluster:
                scheduler_flag = f"--set=cluster.scheduler={cluster.scheduler_address}"
                cluster_workspace = create_workspace(
                    Path(temporary_directory, "cluster"), data_directory, scheduler_flag, "--set=cluster.tree_workers=2"
                )
                runs["On two Dask workers"] = measure_run(cluster_workspace.root, last_day)
            auc_difference = (
                read_first_version(cluster_workspace)["metrics"]["conversion_auc"]
                - version["metrics"]["conversion_auc"]
            )
            if read_manifest(cluster_workspace.aggregates_directory) != manifest:
                sys.exit("The cluster's daily aggregates differ from the local run's.")
            print(
                f"On the cluster the daily aggregates are byte-identical, and the AUC differs by {auc_difference:+.4f}."
            )
        withheld_path.rename(data_directory / "events" / f"{next_day}.parquet")
        subprocess.run(
            [
                MORROW_EXECUTABLE,
                "-C",
                local_workspace.root,
                "approve",
                "1",
                "--override",
                "--reason=Benchmark champion",
            ],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        runs["Incremental run"] = measure_run(local_workspace.root, next_day)

    print(f"\n| Step | {' | '.join(runs)} |\n|---|{'---|' * len(runs)}")
    for step in (name for name, (seconds, _) in runs["First run"].items() if seconds):
        print(f"| {step} | " + " | ".join("{:.1f} s, {:.1f} GB".format(*run[step]) for run in runs.values()) + " |")


if __name__ == "__main__":
    main()
