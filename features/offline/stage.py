"""The `features` stage: update the offline store's daily aggregates from the event log."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...events.schema import compute_digest, serialize_parquet
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.file_tree import FileTree, load_file_tree
from ...workspace.files import write_bytes_atomically, write_text_atomically
from ..aggregates import GLOBAL_MEASURES, PLACEMENT_KEY, compute_daily_aggregates
from ..settings import FeatureSettings
from .buyer_counts import compute_buyer_counts
from .files import MANIFEST_FILENAME, read_manifest, scan_daily_aggregates
from .store import OfflineStore
from .user_reader import UserAggregateReader

# The limits of one task. Small days are batched, since each query has a fixed cost.
_MAX_BATCH_DAYS, _MAX_BATCH_BYTES = 16, 2_000_000
_ROW_GROUP_SIZE = 16_384  # Rows: the minimum read from a day's file for a range of users.


def build_offline_store(log: EventLog, day: date, settings: FeatureSettings) -> OfflineStore:
    """Return an in-memory store as of `day`, with the aggregates of the days of `log` before it.

    They are the files that `update_daily_aggregates` writes with `settings` for the day before `day`.
    """
    with tempfile.TemporaryDirectory(prefix="morrow-") as directory:
        update_daily_aggregates(log, Path(directory), day - timedelta(1), settings)
        files = load_file_tree(Path(directory))
    return OfflineStore(log, files, day)


def update_daily_aggregates(
    log: EventLog, directory: Path, day: date, settings: FeatureSettings, executor: Executor = THREAD_EXECUTOR
) -> None:
    """Write to `directory` the aggregates of the days of `log` up to `day` that are new or changed.

    Days that `log` lacks are deleted. A day's buyer counts depend on earlier days and on `settings.churn_days`, so
    the global files are recomputed from the first changed day onwards. `executor` runs the batches.
    """
    directory, previous_manifest = directory.absolute(), read_manifest(directory)
    cache_keys = {
        d.isoformat(): f"{day_digest} {settings.churn_days}"
        for d, day_digest in log.get_day_digests().items()
        if d <= day
    }
    previous_keys = previous_manifest.get("made_from", {})
    changed_days = sorted(
        d for d in cache_keys.keys() | previous_keys.keys() if cache_keys.get(d) != previous_keys.get(d)
    )
    file_sizes = {d: log.get_partition_size(date.fromisoformat(d)) for d in cache_keys}
    user_digests = {d: day_digest for d, day_digest in previous_manifest["users"].items() if d not in changed_days}
    batches = _iter_day_batches([d for d in changed_days if d in cache_keys], file_sizes)
    for digests in executor.map(partial(_write_user_aggregates, log.files, directory), batches):
        user_digests |= digests

    # Churn is counted on the day that its horizon ends, which may be a day with no events.
    first_day = min(
        [*changed_days, _get_next_day(previous_manifest.get("until", {}).get("day")), _get_next_day(day.isoformat())]
    )
    global_digests = {d: day_digest for d, day_digest in previous_manifest["market"].items() if d < first_day}
    reader = UserAggregateReader(directory, list(user_digests))
    buyer_counts = compute_buyer_counts(reader, date.fromisoformat(first_day), day, settings.churn_days, executor)
    tasks = (
        ([d for d in days if d in user_digests], buyer_counts.filter(pl.col(Column.DAY).cast(str).is_in(days)))
        for days in _iter_day_batches(
            sorted({d for d in user_digests if d >= first_day} | set(buyer_counts[Column.DAY].unique().cast(str))),
            file_sizes,
        )
    )
    for digests in executor.map(partial(_write_global_aggregates, directory), tasks):
        global_digests |= digests

    for level, retained_days in (("users", user_digests), ("market", global_digests)):
        (directory / level).mkdir(parents=True, exist_ok=True)
        for path in (directory / level).iterdir():
            if path.name.removesuffix(".parquet") not in retained_days:
                path.unlink()
    manifest = {
        "users": user_digests,
        "market": global_digests,
        "made_from": cache_keys,
        "until": {"day": day.isoformat()},
    }
    write_text_atomically(directory / MANIFEST_FILENAME, json.dumps(manifest, indent=1, sort_keys=True))


def _write_user_aggregates(log_files: FileTree, directory: Path, days: list[str]) -> dict[str, str]:
    events = EventLog(log_files).read(date.fromisoformat(days[0]), date.fromisoformat(days[-1]))
    return _write_days(compute_daily_aggregates(events), directory / "users")


def _write_global_aggregates(directory: Path, task: tuple[list[str], pl.DataFrame]) -> dict[str, str]:
    days, buyer_counts = task
    table = pl.concat(
        [scan_daily_aggregates(directory, "users", days).drop(Column.USER_ID).collect(), buyer_counts], how="diagonal"
    )
    sums = table.group_by(Column.DAY, *PLACEMENT_KEY).agg(
        pl.col(GLOBAL_MEASURES).cast(pl.Float64).sum().cast(pl.Float32)
    )
    return _write_days(sums.sort(Column.DAY, *PLACEMENT_KEY), directory / "market")


def _get_next_day(day: str | None) -> str:
    return (date.fromisoformat(day) + timedelta(1) if day else date.min).isoformat()


def _iter_day_batches(days: list[str], file_sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Yield the sorted `days` in batches of bounded size. A batch never spans a day of `file_sizes` that it omits."""
    batch: list[str] = []
    day_indices = {d: index for index, d in enumerate(sorted({*file_sizes, *days}))}
    for day in days:
        is_full = len(batch) >= _MAX_BATCH_DAYS or sum(file_sizes.get(d, 0) for d in (*batch, day)) > _MAX_BATCH_BYTES
        if batch and (is_full or day_indices[day] > day_indices[batch[-1]] + 1):
            yield batch
            batch = []
        batch.append(day)
    if batch:
        yield batch


def _write_days(table: pl.DataFrame, directory: Path) -> dict[str, str]:
    digests = {}
    for (day,), rows in table.partition_by(Column.DAY, as_dict=True).items():
        write_bytes_atomically(directory / f"{day}.parquet", content := serialize_parquet(rows, _ROW_GROUP_SIZE))
        digests[str(day)] = compute_digest(content)
    return digests
