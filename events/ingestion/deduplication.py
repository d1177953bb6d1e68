"""Detection of event ids that were resent with a timestamp on another day, without loading all ids into memory.

Each day's ids are cached on disk as sorted hashes, 8 bytes per row. Only days that share a hash are reread.
"""

import io
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from ...workspace.executor import Executor
from ...workspace.files import write_bytes_atomically
from ...workspace.filesystem import find_paths, path_exists
from ..columns import Column
from ..errors import UnreadableFileError
from ..parsing.fragments import FragmentStore, hash_parser_code
from ..schema import compute_digest
from .manifest import IngestionManifest

HASH_BATCH_SIZE = 4_000_000
_CHECKSUM_BYTES = 4
_MIN_DUPLICATE_LIMIT = 1_000
_EVENT_ID_HASH = pl.col(Column.EVENT_ID).hash()


def find_superseded_ids(
    manifest: IngestionManifest,
    days: Sequence[date],
    fragment_store: FragmentStore,
    cache_directory: Path,
    executor: Executor,
) -> dict[date, pl.Series]:
    """Return, for each of `days`, the event ids whose last occurrence in `manifest` has a timestamp on another day.

    Tasks run on `executor`, read rows from `fragment_store`, and cache their hashes in `cache_directory`.
    """
    file_ranks = {name: index for index, name in enumerate(manifest.files)}
    fragment_ranks = {
        day: {entry.digest: file_ranks[entry.file] for entry in manifest.days[day] if entry.digest} for day in days
    }
    hash_paths = {
        day: cache_directory / f"{compute_digest(hash_parser_code() + ''.join(fragment_ranks[day]))}.npy"
        for day in days
    }
    uncached = [(hash_paths[day], list(fragment_ranks[day])) for day in days if not _is_valid_cache(hash_paths[day])]
    list(executor.map(partial(_save_hashes, fragment_store), uncached))
    for file in set(find_paths(cache_directory, "*")) - set(hash_paths.values()):
        file.unlink()
    shared_hashes: dict[date, list[np.ndarray]] = {}
    for day, matches in _iter_shared_hashes(hash_paths):
        shared_hashes.setdefault(day, []).append(matches)
    if not shared_hashes:
        return {}
    tasks = [(day, fragment_ranks[day], np.concatenate(matches)) for day, matches in shared_hashes.items()]
    occurrences = pl.concat(executor.map(partial(_read_matching_ids, fragment_store), tasks)).sort(
        Column.RANK, Column.DAY
    )
    superseded = occurrences.filter(pl.col(Column.DAY) != pl.col(Column.DAY).last().over(Column.EVENT_ID))
    return {
        day: rows[Column.EVENT_ID].unique().sort()
        for (day,), rows in superseded.partition_by(Column.DAY, as_dict=True).items()
    }


def _scan_event_ids(fragment_store: FragmentStore, fragment_digest: str) -> pl.LazyFrame:
    file, schema = fragment_store.find_path(fragment_digest), {Column.EVENT_ID: pl.String}
    return pl.scan_parquet(
        file, schema=schema, missing_columns="insert", extra_columns="ignore", glob=False, hive_partitioning=False
    ).drop_nulls()


def _save_hashes(fragment_store: FragmentStore, task: tuple[Path, list[str]]) -> None:
    path, fragment_digests = task
    ids = pl.concat(
        [
            pl.LazyFrame(schema={Column.EVENT_ID: pl.String}),
            *(_scan_event_ids(fragment_store, fragment_digest) for fragment_digest in fragment_digests),
        ]
    )
    buffer = io.BytesIO()
    np.save(buffer, ids.select(_EVENT_ID_HASH.sort()).collect().to_series().set_sorted().unique().to_numpy())
    content = buffer.getvalue()
    write_bytes_atomically(path, content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES))


def _is_valid_cache(path: Path) -> bool:
    """Return whether the file `path` exists and ends with the CRC-32 of its array. NumPy ignores those last bytes."""
    content = memoryview(path.read_bytes() if path_exists(path) else b"")
    array, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return len(array) > 0 and zlib.crc32(array) == int.from_bytes(checksum)


def _iter_shared_hashes(files: Mapping[date, Path]) -> Iterator[tuple[date, np.ndarray]]:
    """Yield each day's hashes that also occur on another day, by hash range, so that each hash is read once."""
    sizes = {day: size for day, file in files.items() if (size := len(np.load(file, mmap_mode="r")))}
    range_count = -(-sum(sizes.values()) // HASH_BATCH_SIZE)
    if len(sizes) < 2:
        return
    for low, high in pairwise(2**64 * index // range_count for index in range(range_count + 1)):
        hashes = {day: _read_hash_range(files[day], low, high - 1) for day in sizes}
        all_hashes = np.concatenate(list(hashes.values()))
        all_hashes.sort()
        duplicates = all_hashes[1:][all_hashes[1:] == all_hashes[:-1]]
        if len(duplicates) > max(_MIN_DUPLICATE_LIMIT, len(all_hashes) / 2):
            raise UnreadableFileError(
                "Most event ids recur on other days, so event_id does not uniquely identify a row.",
                'Set events.columns.event_id to "" in params.yaml, or to a column that does.',
            )
        for day, day_hashes in hashes.items() if len(duplicates) else ():
            if len(
                matches := day_hashes[duplicates.take(duplicates.searchsorted(day_hashes), mode="clip") == day_hashes]
            ):
                yield day, matches


def _read_hash_range(file: Path, min_hash: int, max_hash: int) -> np.ndarray:
    hashes = np.load(file, mmap_mode="r")
    return np.array(
        hashes[hashes.searchsorted(np.uint64(min_hash)) : hashes.searchsorted(np.uint64(max_hash), "right")]
    )


def _read_matching_ids(fragment_store: FragmentStore, task: tuple[date, dict[str, int], np.ndarray]) -> pl.DataFrame:
    """Return the day's event ids that have the hashes in `task`, each with the rank of its file."""
    day, ranks, hashes = task
    ids = pl.concat(
        _scan_event_ids(fragment_store, fragment_digest).with_columns(rank=rank)
        for fragment_digest, rank in ranks.items()
    )
    return ids.filter(_EVENT_ID_HASH.is_in(pl.Series(hashes).implode())).with_columns(day=day).collect()
