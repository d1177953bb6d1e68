"""Construction of the log's day partitions from ingested fragments. A day is rebuilt only if its inputs changed."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import polars as pl

from ...workspace.executor import Executor
from ...workspace.files import link_file, write_bytes_atomically, write_text_atomically
from ...workspace.filesystem import path_exists
from ..canonical_columns import FLAG_COLUMNS
from ..columns import Column
from ..json_cache import read_json_cache
from ..parsing.fragments import FragmentStore, hash_parser_code
from ..schema import (
    BASE_SCHEMA,
    INTERACTION_SCHEMA,
    MANIFEST_FILE,
    compute_digest,
    get_partition_path,
    serialize_parquet,
)
from .attribution import FROM_SERVER_COLUMN, attribute_events, drop_duplicate_events
from .completeness import find_outlier_days
from .deduplication import find_superseded_ids
from .manifest import IngestionManifest, ManifestEntry
from .outliers import drop_outlier_orders
from .source_overlap import merge_duplicate_impressions, merge_duplicate_orders
from .statistics import DayStatistics, compute_day_statistics, count_non_null, is_numeric_column

DUPLICATE_REASON, RETURN_REASON = "a repeat of another row", "a return or a cancellation"
DUPLICATE_ORDER_REASON = "an order that the export has too"
DUPLICATE_IMPRESSION_REASON = "an impression that the export has too"
OUTLIER_DATE_REASON = "a stray date, far before the rest"


@dataclass(frozen=True)
class DayFragments:
    """The fragments ingested for one day."""

    day: date
    fragments: list[tuple[str, bool]]  # each fragment's digest, and whether the server wrote it
    superseded_ids: pl.Series | None  # event ids that now belong to another day
    anonymous_user_ids: list[str]

    def get_cache_key(self) -> str:
        """Return a string that changes whenever the day's fragments, superseded ids or anonymous ids change."""
        ids_key = self.superseded_ids is None or compute_digest(json.dumps(self.superseded_ids.to_list()))
        return f"{self.day} {self.fragments} {ids_key} {self.anonymous_user_ids}"

    def read_events(self, fragment_store: FragmentStore) -> pl.DataFrame:
        """Return the day's events from `fragment_store`, in ingestion order, with null for an anonymous user id."""
        frames = (
            fragment_store.read_fragment(fragment_digest).with_columns(pl.lit(from_server).alias(FROM_SERVER_COLUMN))
            for fragment_digest, from_server in self.fragments
        )
        empty = pl.DataFrame(
            schema={name: dtype for name, dtype in BASE_SCHEMA.items() if name != Column.HOUR}
            | {FROM_SERVER_COLUMN: pl.Boolean}
        )
        user_id = pl.col(Column.USER_ID)
        return pl.concat([empty, *frames], how="diagonal").with_columns(
            pl.when(~user_id.is_in(self.anonymous_user_ids)).then(user_id), day=self.day
        )

    def deduplicate_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return `events` without duplicates and without the rows whose event id was superseded on another day."""
        events = drop_duplicate_events(events)
        if self.superseded_ids is None:
            return events
        return events.filter(~pl.col(Column.EVENT_ID).is_in(self.superseded_ids.implode()).fill_null(False))


def build_partitions(
    manifest: IngestionManifest,
    day: date,
    fragment_store: FragmentStore,
    *,
    log_directory: Path,
    output_directory: Path,
    cache_directory: Path,
    executor: Executor,
) -> dict[date, DayStatistics]:
    """Write the partitions of `manifest` up to `day` into `output_directory`, and return their statistics by day.

    Unchanged partitions are linked from `log_directory`. The others are built from `fragment_store` on `executor`.
    `cache_directory` stores hashes, so that the next call need not reread unchanged days.
    """
    row_counts = {d: sum(entry.rows for entry in entries) for d, entries in manifest.days.items() if d <= day}
    outlier_days = find_outlier_days(row_counts)
    days = [d for d in row_counts if d not in outlier_days]
    superseded_ids = find_superseded_ids(manifest, days, fragment_store, cache_directory / "ids", executor)
    fragments_by_day = {
        d: DayFragments(
            d,
            [(entry.digest, entry.is_from_server) for entry in manifest.days[d] if entry.digest],
            superseded_ids.get(d),
            manifest.anonymous_user_ids,
        )
        for d in days
    }
    digest_cache_path = cache_directory / "partitions.json"
    digests = read_json_cache(digest_cache_path, dict[str, str]) or {}
    statistics_by_day, cache_keys, tasks = {}, {}, {}
    for d in days:
        # Clock skew between the server and the export may put the two copies of an order on adjacent days.
        adjacent_days = [
            fragments_by_day[adjacent]
            for adjacent in (d, d - timedelta(1), d + timedelta(1))
            if adjacent in fragments_by_day
        ]
        adjacent_days = adjacent_days if _has_server_events(adjacent_days) else adjacent_days[:1]
        cache_keys[d] = compute_digest(
            hash_parser_code() + manifest.timezone + "".join(map(DayFragments.get_cache_key, adjacent_days))
        )
        previous, file = manifest.profiles.get(d), get_partition_path(log_directory, d)
        is_unchanged = previous and previous.recipe == cache_keys[d] and path_exists(file)
        if (
            previous
            and is_unchanged
            and (digests.get(_get_file_signature(file)) or compute_digest(file.read_bytes())) == previous.digest
        ):
            link_file(file, get_partition_path(output_directory, d))
            statistics_by_day[d] = previous
        else:
            tasks[d] = adjacent_days
    results = executor.map(
        partial(_build_partition, fragment_store, manifest.timezone, output_directory), tasks.values()
    )
    statistics_by_day |= {
        d: statistics.model_copy(update={"recipe": cache_keys[d]}) for d, statistics in zip(tasks, results, strict=True)
    }
    write_text_atomically(
        digest_cache_path,
        json.dumps(
            {
                _get_file_signature(get_partition_path(output_directory, d)): p.digest
                for d, p in statistics_by_day.items()
                if p.digest
            }
        ),
    )
    for d in outlier_days:
        statistics_by_day[d] = DayStatistics(
            left_out={
                OUTLIER_DATE_REASON: sum(
                    fragment_store.read_fragment(p.digest).height for p in manifest.days[d] if p.digest
                )
            }
        )
    return dict(sorted(statistics_by_day.items()))


def compute_entry_statistics(
    manifest: IngestionManifest, day: date, entries: Sequence[ManifestEntry], fragment_store: FragmentStore
) -> DayStatistics:
    """Return the statistics that `day` of `manifest` would have with only `entries`, read from `fragment_store`.

    Rows that other days supersede or duplicate are not removed.
    """
    fragments = [(entry.digest, entry.is_from_server) for entry in entries if entry.digest]
    day_fragments = DayFragments(day, fragments, None, manifest.anonymous_user_ids)
    with tempfile.TemporaryDirectory(prefix="morrow-") as directory:
        return _build_partition(fragment_store, manifest.timezone, Path(directory), [day_fragments])


def _get_file_signature(file: Path) -> str:
    """Return a signature that changes with the content of `file`, but not when it is hard-linked elsewhere."""
    stat = file.stat()
    return f"{file.name} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns}"


def _has_server_events(days: Sequence[DayFragments]) -> bool:
    return any(from_server for day_fragments in days for _, from_server in day_fragments.fragments)


def _build_partition(
    fragment_store: FragmentStore, timezone: str, output_directory: Path, adjacent_days: Sequence[DayFragments]
) -> DayStatistics:
    """Write the partition of the first of `adjacent_days`. The others may contain duplicates of its orders."""
    target, *neighbors = adjacent_days
    raw_events = target.read_events(fragment_store)
    deduplicated = target.deduplicate_events(raw_events)
    events = distinct_impressions = without_returns = deduplicated.filter(pl.any_horizontal(FLAG_COLUMNS))
    if _has_server_events(adjacent_days):
        orders = [
            neighbor.deduplicate_events(neighbor.read_events(fragment_store)).filter(Column.ORDERED)
            for neighbor in neighbors
        ]
        distinct_impressions = merge_duplicate_impressions(without_returns)
        events = merge_duplicate_orders(pl.concat([distinct_impressions, *orders], how="diagonal")).filter(
            pl.col(Column.DAY) == target.day
        )
    duplicate_order_count = distinct_impressions.height - events.height
    events, outlier_counts = drop_outlier_orders(events)
    statistics = DayStatistics()
    if events.height:
        interactions = attribute_events(events, timezone)
        statistics, content = compute_day_statistics(interactions), serialize_parquet(interactions)
        statistics.digest = compute_digest(content)
        write_bytes_atomically(get_partition_path(output_directory, target.day), content)
    dropped_counts = {
        DUPLICATE_REASON: raw_events.height - deduplicated.height,
        RETURN_REASON: deduplicated.height - without_returns.height,
        DUPLICATE_IMPRESSION_REASON: without_returns.height - distinct_impressions.height,
        DUPLICATE_ORDER_REASON: duplicate_order_count,
    } | outlier_counts
    statistics.left_out = {reason: count for reason, count in dropped_counts.items() if count}
    statistics.exported, statistics.reused_ids = (
        count_non_null(without_returns.filter(~pl.col(FROM_SERVER_COLUMN))),
        _compute_reused_id_fraction(raw_events),
    )
    return statistics


def _compute_reused_id_fraction(events: pl.DataFrame) -> float:
    """Return the fraction of `events` that share an `event_id` with another item, as when the column is an order id."""
    if Column.EVENT_ID not in events.columns:
        return 0
    with_ids = events.select(Column.EVENT_ID, Column.ITEM_ID).drop_nulls()
    return (with_ids.hash_rows().n_unique() - with_ids[Column.EVENT_ID].hash().n_unique()) / events.height


def write_log_manifest(
    statistics_by_day: dict[date, DayStatistics],
    tables: dict[str, dict],
    timezone: str,
    quarantined_days: Sequence[date],
    output_directory: Path,
) -> None:
    """Write the log's manifest into `output_directory`.

    It lists the days of `statistics_by_day`, the entries of `tables`, `timezone` and any `quarantined_days`.
    """
    days = {d: statistics for d, statistics in statistics_by_day.items() if statistics.digest}
    names = {name for statistics in days.values() for name in statistics.filled}
    columns = {name: "role" for name in INTERACTION_SCHEMA if name in BASE_SCHEMA or name in names}
    for name in sorted(names - set(columns)):
        counts = [(statistics.numbers.get(name, 0), statistics.filled.get(name, 0)) for statistics in days.values()]
        columns[name] = "number" if is_numeric_column(*map(sum, zip(*counts, strict=True))) else "text"
    digests = {str(d): statistics.digest for d, statistics in days.items()}
    manifest = {"timezone": timezone, "columns": columns, "days": digests, "tables": tables}
    if quarantined_days:
        manifest["quarantined"] = list(map(str, quarantined_days))
    write_text_atomically(output_directory / MANIFEST_FILE, json.dumps(manifest, indent=1))
