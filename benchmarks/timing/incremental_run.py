"""Measure an incremental run: its duration, the time in each of the five MLOps tools, and its disk usage."""

import json
import os
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

from morrow.workspace.paths import Workspace

from .clock import CLOCK, run_command


@dataclass(frozen=True)
class IncrementalRun:
    """The measurements of one incremental run. `data_bytes` and `model_bytes` are the sizes of that day's outputs."""

    seconds: float
    seconds_by_tool: Counter[str]
    added_bytes_by_path: Counter[str]
    data_bytes: int
    model_bytes: int


def measure_incremental_run(base_command: list[object], workspace: Workspace, day: date) -> IncrementalRun:
    """Run `base_command` with `run --date day` on `workspace` under the sampling profiler, and return measurements."""
    previous_sizes = _measure_disk_usage(workspace)
    with TemporaryDirectory() as profile_directory:
        python_path = os.pathsep.join(
            filter(None, [str(Path(__file__).with_name("profiler")), os.environ.get("PYTHONPATH")])
        )
        environment = os.environ | {"PYTHONPATH": python_path, "PROFILE_DIRECTORY": profile_directory}
        seconds = CLOCK.time_call(lambda: run_command([*base_command, "run", "--date", day], (0, 4), env=environment))
        seconds_by_tool = sum(
            (Counter(json.loads(file.read_bytes())) for file in Path(profile_directory).iterdir()), Counter()
        )
    added_bytes_by_path = _measure_disk_usage(workspace)
    added_bytes_by_path.subtract(previous_sizes)
    data_paths = [
        *workspace.log_directory.rglob(f"{day}.*"),
        *workspace.aggregates_directory.rglob(f"{day}.*"),
        *workspace.evaluation_directory.rglob("*"),
    ]
    return IncrementalRun(
        seconds,
        seconds_by_tool,
        added_bytes_by_path,
        _sum_file_sizes(data_paths),
        _sum_file_sizes(list(workspace.models_directory.rglob("*"))),
    )


def _sum_file_sizes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _measure_disk_usage(workspace: Workspace) -> Counter[str]:
    """Return the bytes in `workspace` by top-level path, or by second-level path under .morrow and .dvc.

    A hard-linked file counts once, under its first path in sorted order, which is DVC's cache if it is cached.
    """
    for file in workspace.state_directory.rglob("*.db-wal"):
        # Checkpoint the write-ahead log, which is transient and must not count as growth.
        with closing(sqlite3.connect(file.with_suffix(".db"))) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    sizes, seen_inodes = Counter(), set()
    for path in sorted(workspace.root.rglob("*")):
        if path.is_file() and (file := path.stat()).st_ino not in seen_inodes:
            seen_inodes.add(file.st_ino)
            parts = path.relative_to(workspace.root).parts
            sizes["/".join(parts[: 2 if parts[0] in (".morrow", ".dvc") else 1])] += file.st_size
    return sizes
