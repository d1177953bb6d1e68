"""Time and peak memory of ingesting ten million events from one unsorted CSV file, and then one more day.

python benchmarks/ingest.py [ROWS]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from morrow.events.ingestion.stage import ingest_sources, publish_staged_log
from morrow.events.log import EventLog
from morrow.events.settings import EventSettings
from morrow.workspace.paths import Workspace

FIRST_DAY, DAY_COUNT, CHUNK_SIZE = date(2024, 1, 1), 120, 500_000


def write_events(path: Path, row_count: int, days: range) -> None:
    """Write `row_count` random events to the CSV file at `path`. `days` are offsets from FIRST_DAY."""
    rng, midnight = np.random.default_rng(days.start), datetime.combine(FIRST_DAY, datetime.min.time())
    with path.open("wb") as file:
        for start in range(0, row_count, CHUNK_SIZE):
            size = min(CHUNK_SIZE, row_count - start)
            seconds = pl.Series(rng.integers(days.start * 86_400, days.stop * 86_400, size))
            pl.select(
                event_id=pl.format(f"{days.start}-{{}}", pl.int_range(start, start + size)),
                user_id=pl.Series(rng.integers(200_000, size=size)),
                item_id=pl.Series(rng.zipf(1.3, size) % 20_000),
                timestamp=midnight + pl.duration(seconds=seconds),
                event=pl.Series(["impression", "view", "order"]).gather(rng.choice(3, size, p=[0.85, 0.12, 0.03])),
                slot=pl.Series(rng.integers(7, size=size)),
                value=pl.Series(rng.gamma(2, 10, size).round(2)),
            ).write_csv(file, include_header=not start, datetime_format="%Y-%m-%d %H:%M:%S")


def time_ingestion(root: Path, day: date, title: str) -> None:
    """Ingest up to `day` in the workspace at `root`, and print the time and peak memory under `title`."""
    workspace, start_time, start_cpu_time = Workspace(root), time.perf_counter(), time.process_time()
    ingest_sources(workspace, day, EventSettings(path="source"))
    publish_staged_log(workspace)
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    row_count = EventLog(workspace.log_directory).read(None, day, ["shown"]).height
    print(
        f"{title}: {wall_seconds:.1f} s, {cpu_seconds:.1f} CPU s, peak {peak_megabytes:,} MB; "
        f"the log has {row_count:,} interactions"
    )


def main(row_count: int = 10_000_000) -> None:
    """Time the ingestion of a history of `row_count` events, and then of one more day."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        (root / "source").mkdir()
        for name, event_count, days in (
            ("history", row_count, range(DAY_COUNT)),
            ("next", row_count // DAY_COUNT, range(DAY_COUNT, DAY_COUNT + 1)),
        ):
            write_events(root / "source" / f"{name}.csv", event_count, days)
            # Use a separate process, as a stage does, so that each run has its own peak memory.
            arguments = (root, FIRST_DAY + timedelta(days[-1]), f"{event_count:,} new events")
            process = multiprocessing.get_context("spawn").Process(target=time_ingestion, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
