"""Content-addressed fragments, each the rows of one file for one day, and the cache of parse results."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path

import polars as pl
from filelock import FileLock
from pydantic import BaseModel

from ...workspace.errors import UsageError
from ...workspace.executor import Executor
from ...workspace.files import write_bytes_atomically, write_text_atomically
from ...workspace.filesystem import find_paths, path_exists
from ...workspace.paths import Workspace
from ..canonical_columns import REQUIRED_COLUMNS
from ..errors import RowError
from ..json_cache import read_json_cache
from ..schema import compute_digest, list_non_null_columns, serialize_parquet


class Fragment(BaseModel):
    """The metadata of one file's rows for one day."""

    digest: str | None  # the name of the Parquet file; None if every row was dropped
    rows: int  # including dropped rows
    has_orders: bool = False
    problems: list[RowError] = []


class FileError(BaseModel):
    """The reason that a whole file is unreadable, and the earliest day that it could affect."""

    cause: str
    advice: str
    day: date | None
    missing_column: bool = False


class ParsedFile(BaseModel):
    """The result of parsing one file: its header, canonical columns and fragments by day, or a file error."""

    header: list[str] = []
    roles: list[str] = []
    days: dict[date, Fragment] = {}
    fault: FileError | None = None

    def get_digests(self) -> set[str]:
        """Return the digests of the non-empty fragments."""
        return {fragment.digest for fragment in self.days.values() if fragment.digest}


@dataclass(frozen=True)
class FragmentStore:
    """Fragments stored by content digest in any of `directories`. New fragments are written to the first."""

    directories: tuple[Path, ...]

    def find_path(self, fragment_digest: str) -> Path:
        """Return the path of the fragment with `fragment_digest`. Raise UsageError if no directory has it."""
        for directory in self.directories:
            if path_exists(file := get_fragment_path(directory, fragment_digest)):
                return file
        raise UsageError(
            f"Part of the event history is missing ({fragment_digest}). Restore it with `dvc checkout` or `dvc pull`."
        )

    def read_fragment(self, fragment_digest: str) -> pl.DataFrame:
        """Return the rows of the fragment with `fragment_digest`."""
        return pl.read_parquet(self.find_path(fragment_digest).read_bytes())

    def copy_from_cache(self, fragment_digests: Iterable[str], cache_directory: Path) -> None:
        """Copy those of `fragment_digests` that are only under `cache_directory` to the first of `directories`.

        With a hard link, corruption of the cache's file would also corrupt the history and DVC's copy of it.
        """
        for fragment_digest in fragment_digests:
            if (file := self.find_path(fragment_digest)).is_relative_to(cache_directory):
                write_bytes_atomically(get_fragment_path(self.directories[0], fragment_digest), file.read_bytes())

    def save(self, rows: pl.DataFrame) -> str | None:
        """Save `rows` as a fragment and return its digest, or None if `rows` is empty."""
        return save_fragment(rows, self.directories[0])


def get_fragment_path(directory: Path, fragment_digest: str) -> Path:
    """Return the path in `directory` of the fragment with `fragment_digest`, which may not exist."""
    return directory / f"slices/{fragment_digest}.parquet"


def save_fragment(rows: pl.DataFrame, directory: Path) -> str | None:
    """Save `rows` as a fragment in `directory` and return its digest, or None if `rows` is empty."""
    if rows.is_empty():
        return None
    retained_columns = {*REQUIRED_COLUMNS, *list_non_null_columns(rows)}
    content = serialize_parquet(rows[[name for name in rows.columns if name in retained_columns]])
    if not path_exists(file := get_fragment_path(directory, compute_digest(content))):
        write_bytes_atomically(file, content)
    return file.stem


def get_parse_cache_directory(workspace: Workspace) -> Path:
    """Return the parse cache directory of `workspace`. All of its content can be regenerated."""
    return workspace.state_directory.absolute() / "parsed"


@cache
def hash_parser_code() -> str:
    """Return a digest of the `events` source and the Polars version, which may change hashes and Parquet bytes."""
    files = sorted(find_paths(Path(__file__).parents[1], "**/*.py"))
    return compute_digest(pl.__version__.encode() + b"".join(file.read_bytes() for file in files))


def run_cached(
    directory: Path, history_directory: Path, jobs: Mapping[str, Callable[[], ParsedFile]], executor: Executor
) -> list[ParsedFile]:
    """Return the result of each of `jobs`, running on `executor` only those with no valid result in `directory`.

    Each job saves its fragments in `directory`. The results and fragments of all other keys are deleted, and so are
    the fragments that `history_directory` has. Only fragments that are not yet ingested therefore need verification.
    """
    results = {}
    with FileLock(directory.with_suffix(".lock")):
        ingested_digests = {file.stem for file in find_paths(history_directory, "slices/*")}
        stored_digests = set(ingested_digests)
        for file in find_paths(directory, "slices/*"):
            if file.stem not in ingested_digests and compute_digest(file.read_bytes()) == file.stem:
                stored_digests.add(file.stem)
            else:
                file.unlink()
        for file in find_paths(directory, "files/*"):
            if (
                file.stem in jobs
                and (cached := read_json_cache(file, ParsedFile))
                and cached.get_digests() <= stored_digests
            ):
                results[file.stem] = cached
            else:
                file.unlink()
        uncached_keys = [cache_key for cache_key in jobs if cache_key not in results]
        for cache_key, parsed_file in zip(
            uncached_keys, executor.map(operator.call, [jobs[cache_key] for cache_key in uncached_keys]), strict=True
        ):
            write_text_atomically(
                directory / "files" / f"{cache_key}.json", parsed_file.model_dump_json(exclude_defaults=True)
            )
            results[cache_key] = parsed_file
        used_digests = {
            fragment_digest for parsed_file in results.values() for fragment_digest in parsed_file.get_digests()
        }
        for file in find_paths(directory, "slices/*"):
            if file.stem not in used_digests or file.stem in ingested_digests:
                file.unlink()
    return [results[cache_key] for cache_key in jobs]
