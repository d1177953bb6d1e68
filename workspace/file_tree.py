"""Read access to a tree of files that is either a directory or in memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from .filesystem import find_paths, is_file, path_exists

type FileTree = Path | Mapping[str, bytes]
"""A directory, or the content of each file by its relative name, such as `days/2024-03-01.parquet`."""


def load_file_tree(directory: Path) -> dict[str, bytes]:
    """Return the content of each file under `directory` by its relative name."""
    paths = sorted(filter(is_file, find_paths(directory, "**")))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def has_file(tree: FileTree, name: str) -> bool:
    """Return whether `tree` has the file `name`."""
    return path_exists(tree / name) if isinstance(tree, Path) else name in tree


def read_file(tree: FileTree, name: str) -> bytes:
    """Return the content of the file `name` in `tree`."""
    return (tree / name).read_bytes() if isinstance(tree, Path) else tree[name]


def get_file_size(tree: FileTree, name: str) -> int:
    """Return the size in bytes of the file `name` in `tree`."""
    return (tree / name).stat().st_size if isinstance(tree, Path) else len(tree[name])


def scan_parquet_files(tree: FileTree, names: Iterable[str], **options: Any) -> pl.LazyFrame:
    """Scan the Parquet files `names` in `tree`, in that order. `options` are those of `polars.scan_parquet`."""
    sources: list[Path] | list[bytes] = (
        [tree / name for name in names] if isinstance(tree, Path) else [tree[name] for name in names]
    )
    return pl.scan_parquet(sources, glob=False, hive_partitioning=False, **options)
