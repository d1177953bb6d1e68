"""The files of the offline store: each day's per-user aggregates, its global aggregates, and a manifest of both."""

import json
from collections.abc import Sequence

import polars as pl

from ...events.columns import Column
from ...workspace.file_tree import FileTree, has_file, read_file, scan_parquet_files
from ..aggregates import AGGREGATE_KEY_SCHEMA, GLOBAL_MEASURES, MEASURES

MANIFEST_FILENAME = "manifest.json"


def read_manifest(files: FileTree) -> dict[str, dict[str, str]]:
    """Return the manifest in `files`: under `users` and `market`, the digest of each day's file."""
    if not has_file(files, MANIFEST_FILENAME):
        return {"users": {}, "market": {}}
    return json.loads(read_file(files, MANIFEST_FILENAME))


def scan_daily_aggregates(files: FileTree, level: str, days: Sequence[str]) -> pl.LazyFrame:
    """Scan the aggregates of `days` (ISO dates) in `files`, in day order. `level` is `users` or `market`."""
    measures = MEASURES if level == "users" else GLOBAL_MEASURES
    schema = {name: dtype for name, dtype in AGGREGATE_KEY_SCHEMA.items() if level == "users" or name != Column.USER_ID}
    names = [f"{level}/{day}.parquet" for day in sorted(days)]
    empty = pl.LazyFrame(schema=schema | dict.fromkeys(measures, pl.Float32))
    return scan_parquet_files(files, names) if names else empty
