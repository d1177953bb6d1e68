"""Erasure of users from the event history."""

import shutil
from collections.abc import Iterable
from datetime import date
from functools import cache
from pathlib import Path

import polars as pl

from ..workspace.files import write_bytes_atomically
from ..workspace.filesystem import find_paths
from ..workspace.paths import Workspace
from .columns import Column
from .ingestion.manifest import read_ingestion_manifest
from .ingestion.stage import publish_staged_log, write_staged_log
from .parsing.fragments import FragmentStore, get_parse_cache_directory
from .parsing.tombstones import Tombstones
from .schema import serialize_parquet


def contains_users(file: Path, users: pl.Series) -> bool:
    """Return whether `file`, regardless of its extension, is a Parquet table with rows of any of `users`."""
    return _scan_user_ids(file).select(pl.col(Column.USER_ID).is_in(users.implode()).any()).collect().item()


def find_erased_users(files: Iterable[Path], tombstones: Tombstones) -> pl.Series:
    """Return the distinct user ids in the Parquet tables among `files` whose hashes are in `tombstones`."""
    user_ids = pl.Series(Column.USER_ID, [], pl.String)
    batch: list[pl.Series] = []
    for file in files:
        batch.append(_scan_user_ids(file).unique().collect().to_series())
        if sum(map(len, batch)) > len(user_ids):  # This bounds both the memory and the number of passes.
            user_ids, batch = pl.concat([user_ids, *batch]).unique(), []
    user_ids = pl.concat([user_ids, *batch]).unique()
    return user_ids.filter(tombstones.get_erased_mask(user_ids))


def _scan_user_ids(file: Path) -> pl.LazyFrame:
    """Scan the user id column of `file`. It is empty unless `file` is a Parquet table with that column."""
    with file.open("rb") as stream:
        is_parquet = stream.read(4) == b"PAR1"
    if is_parquet:
        table = pl.scan_parquet(file, glob=False, hive_partitioning=False)
        if table.collect_schema().get(Column.USER_ID) == pl.String:
            return table.select(Column.USER_ID)
    return pl.LazyFrame(schema={Column.USER_ID: pl.String})


def drop_users(rows: pl.DataFrame, users: pl.Series) -> pl.DataFrame:
    """Return the `rows` whose `user_id` is not in `users`."""
    return rows.filter(~pl.col(Column.USER_ID).is_in(users.implode()).fill_null(False))


def erase_from_tables(directory: Path, users: pl.Series) -> None:
    """Rewrite every Parquet file under `directory` without the rows of `users`."""
    for file in sorted(find_paths(directory, "**/*.parquet")):
        if contains_users(file, users):
            write_bytes_atomically(file, serialize_parquet(drop_users(pl.read_parquet(file.read_bytes()), users)))


def erase_from_history(workspace: Workspace, users: pl.Series, day: date) -> int:
    """Rewrite the fragments and the log of `workspace` without `users`, and return the number of rows erased.

    `day` is the last day of the log.
    """
    shutil.rmtree(get_parse_cache_directory(workspace), ignore_errors=True)
    manifest = read_ingestion_manifest(workspace.ingested_directory)
    if not manifest.days:
        return 0
    for name in ("log", "delivered"):
        shutil.rmtree(workspace.staging_directory / name, ignore_errors=True)
    fragment_store, erased_count = (
        FragmentStore((workspace.staging_directory / "delivered", workspace.ingested_directory)),
        0,
    )

    @cache  # A quarantine record may list a fragment again, whose rows count once.
    def rewrite_fragment(fragment_digest: str | None) -> str | None:
        nonlocal erased_count
        if fragment_digest is None or not contains_users(fragment_store.find_path(fragment_digest), users):
            return fragment_digest
        rows = fragment_store.read_fragment(fragment_digest)
        retained_rows = drop_users(rows, users)
        erased_count += rows.height - retained_rows.height
        return fragment_store.save(retained_rows)

    for entry in manifest.iter_entries():
        entry.digest = rewrite_fragment(entry.digest)
    for table in manifest.tables.values():
        table.parts = {
            since: new_digest
            for since, old_digest in table.parts.items()
            if (new_digest := rewrite_fragment(old_digest))
        }
    write_staged_log(manifest, day, fragment_store, workspace)
    publish_staged_log(workspace)
    return erased_count
