"""Discovery of source files, local or on S3, and detection of changes to them."""

import hashlib
import json
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ...workspace.errors import UsageError
from ...workspace.files import write_text_atomically
from ...workspace.filesystem import find_paths, is_file, path_exists
from ...workspace.paths import Workspace
from ..errors import quote_text
from ..json_cache import read_json_cache
from ..schema import compute_digest
from ..settings import EventSettings
from .paths import TOMBSTONES_FILE, find_internal_files, resolve_local_path, split_glob

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "sheet"),
}
SERVER_LOG_PREFIX = "served:"


@dataclass(frozen=True)
class Source:
    """An input file on an fsspec file system."""

    name: str  # relative to the configured directory, so that the directory can be moved
    path: str
    size: int
    file_signature: str  # changes whenever the content does
    filesystem: Any

    @property
    def is_server_log(self) -> bool:
        """Whether Morrow's server wrote the file."""
        return self.name.startswith(SERVER_LOG_PREFIX)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(Path(self.path).suffix.lower())

    @property
    def format(self) -> str | None:
        """The format of the last suffix that names one, so that a rotated `log.csv.1.gz` is still text."""
        suffixes = [suffix.lower() for suffix in Path(self.path).suffixes]
        while suffixes and (suffixes[-1] in COMPRESSIONS or not re.search("[a-z]", suffixes[-1])):
            suffixes.pop()
        return FORMATS.get(suffixes[-1]) if suffixes else "text" if self.compression else None

    @property
    def is_marker(self) -> bool:
        return self.path.endswith((".done", "/_SUCCESS"))


def parse_date_from_path(relative_path: str) -> date | None:
    """Return the last date in `relative_path`, written as 2024-03-05, 20240305 or year=2024/month=03/day=05."""
    pattern = r"(?<![0-9a-f])((?:19|20)\d\d)[-_./]?(?:month=)?(\d\d)[-_./]?(?:day=)?(\d\d)(?![0-9a-f])"
    for date_parts in reversed(re.findall(pattern, re.sub(r"(?i)[a-z]{4,}(?=\d)", "_", relative_path))):
        try:
            return date(*map(int, date_parts))
        except ValueError:
            continue
    return None


def find_sources(pattern: str, root: Path, settings: EventSettings, *, markers_only: bool = False) -> list[Source]:
    """Return the data files that `pattern` names, in natural sort order. With `markers_only`, return the marker files.

    `pattern` is a file, a directory or a glob. A relative one is resolved against `root`. `settings` gives the S3
    endpoint.
    """
    data_files, other_files = _list_sources(pattern, root, settings, markers_only=markers_only)
    return [source for source in other_files if source.is_marker] if markers_only else data_files


def _list_sources(
    pattern: str, root: Path, settings: EventSettings, *, markers_only: bool = False
) -> tuple[list[Source], list[Source]]:
    """Return the data files and the other files. Hidden files and a workspace's internal files are in neither list."""
    if pattern.startswith("s3://"):
        if not find_spec("s3fs"):
            raise UsageError("Reading from s3:// needs S3 support: pip install 'dvc[s3]'")
        from .s3 import create_filesystem, retry_request

        path = pattern.removeprefix("s3://").rstrip("/")
        sources = retry_request(
            pattern, lambda: _match_sources(create_filesystem(settings.s3_endpoint), path, markers_only)
        )
    elif "://" in pattern:
        raise UsageError(f"{pattern}: only local paths and s3:// URLs can be read. Copy the files to one of those.")
    else:
        path = str(resolve_local_path(pattern, root))
        try:
            sources = _match_sources(LocalFileSystem(), path, markers_only)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{pattern} cannot be listed: {error}\nCheck the path in params.yaml, and your access to it."
            ) from error
    sources.sort(key=lambda source: re.sub(r"\d+", lambda digits: digits[0].zfill(20), source.name))
    data_files = {
        candidate.path: candidate
        for candidate in sources
        if candidate.path == path or (candidate.format and not re.search(r"(^|/)[_~]", candidate.name))
    }
    return list(data_files.values()), [source for source in sources if source.path not in data_files]


def _match_sources(filesystem: Any, path: str, markers_only: bool) -> list[Source]:
    """Return the files, or with `markers_only` the marker files, of the file, directory or glob `path`."""
    is_local = isinstance(filesystem, LocalFileSystem)
    if filesystem.isfile(path):
        base_directory, matches = posixpath.dirname(path), [path]
    elif filesystem.isdir(path):
        base_directory, matches = path, _list_files(filesystem, path)
    elif is_local:
        directory, relative_pattern = split_glob(Path(path))
        base_directory, matches = (
            str(directory),
            [str(match) for match in find_paths(directory, str(relative_pattern), include_hidden=False)],
        )
    else:
        base_directory, matches = posixpath.dirname(re.split(r"[*?\[]", path)[0]), filesystem.glob(path)
    if markers_only:
        matches = [
            file
            for directory in sorted({base_directory, *map(posixpath.dirname, matches)})
            for file in _list_marker_files(filesystem, directory)
        ]
    files = {
        file for match in matches for file in (_list_files(filesystem, match) if filesystem.isdir(match) else [match])
    }
    if not markers_only and files != {path}:
        files = {file for file in files if not re.search(r"(^|/)\.", posixpath.relpath(file, base_directory or "."))}
        files -= find_internal_files(files, Path(base_directory)) if is_local else set()
    # A key that ends in `/`, which the AWS console creates for a directory, is not a file.
    return [
        _stat_source(filesystem, file, base_directory) for file in sorted(files) if is_local or filesystem.isfile(file)
    ]


@contextmanager
def fetch_source(source: Source, directory: Path) -> Iterator[Source]:
    """Yield `source` if it is local, and otherwise a copy in `directory`, which is deleted afterwards.

    A decoder that read from S3 itself would report a failed request as corrupt data.
    """
    if isinstance(source.filesystem, LocalFileSystem):
        yield source
        return
    from .s3 import download_object

    with tempfile.TemporaryDirectory(dir=directory) as download_directory:
        # The suffixes determine the format and the compression. A key may be longer than a file name can be.
        local_path = Path(download_directory, "object" + "".join(Path(source.path).suffixes)[-50:])
        download_object(source.filesystem, source.path, local_path)
        yield replace(source, path=str(local_path), filesystem=LocalFileSystem())


def is_source_directory_missing(workspace: Workspace, settings: EventSettings) -> bool:
    """Return whether the local directory of `settings.path`, resolved against `workspace`, does not exist.

    An empty directory, which is normal between exports, is not missing.
    """
    if (
        not settings.path
        or "://" in settings.path
        or path_exists(path := resolve_local_path(settings.path, workspace.root))
    ):
        return False
    directory, relative_pattern = split_glob(path)
    is_file_pattern = len(relative_pattern.parts) == 1 and not {*FORMATS, *COMPRESSIONS}.isdisjoint(
        map(str.lower, relative_pattern.suffixes)
    )
    return not (
        is_file_pattern
        or re.search("[*?]", relative_pattern.parts[0])
        or any(find_paths(directory, relative_pattern.parts[0]))
    )


def list_source_warnings(workspace: Workspace, settings: EventSettings) -> list[str]:
    """Return warnings about a missing source directory or skipped files, for the paths of `settings` in `workspace`."""
    if is_source_directory_missing(workspace, settings):
        return ["The directory of events.path does not exist, so no new day can be read. Correct it in params.yaml."]
    other_files = _list_sources(settings.path, workspace.root, settings)[1] if settings.path else []
    table_paths = {
        source.path for sources in find_dimension_sources(workspace, settings).values() for source in sources
    }
    if not (
        skipped_names := [
            quote_text(skipped.name)
            for skipped in other_files
            if not skipped.is_marker and skipped.path not in table_paths
        ]
    ):
        return []
    suffix = f" and {len(skipped_names) - 5:,} more" if len(skipped_names) > 5 else ""
    return [
        f"Skipped for an unknown extension, or a name that begins with _ or ~: {', '.join(skipped_names[:5])}{suffix}."
    ]


def get_file_source(path: Path) -> Source:
    """Return the Source for the local file at `path`. Raise UsageError if it is not a file."""
    if not is_file(path):
        raise UsageError(f"{path} is not a file. Check the path.")
    return _stat_source(LocalFileSystem(), str(path.absolute()), str(path.absolute().parent))


def _list_files(filesystem: Any, directory: str) -> list[str]:
    """Return the files under `directory`, recursively. fsspec's own walk skips unreadable local directories."""
    if not isinstance(filesystem, LocalFileSystem):
        return filesystem.find(directory)
    paths = find_paths(Path(directory), "**", include_hidden=False)
    return [str(path) for path in paths if not path.info.is_dir(follow_symlinks=False)]


def _list_marker_files(filesystem: Any, directory: str) -> list[str]:
    names = filesystem.ls(directory, detail=False) if filesystem.isdir(directory) else []
    return [name for name in names if name.endswith((".done", "/_SUCCESS"))]


def _stat_source(filesystem: Any, path: str, base_directory: str, prefix: str = "") -> Source:
    name = prefix + posixpath.relpath(path, base_directory or ".")
    if isinstance(filesystem, LocalFileSystem):
        stat = Path(path).stat()
        return Source(name, path, stat.st_size, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", filesystem)
    info = filesystem.info(path)
    return Source(name, path, info["size"], f"{info['size']} {info['ETag']}", filesystem)


def find_server_log_sources(workspace: Workspace) -> list[Source]:
    """Return the JSON Lines event files that the server wrote in `workspace`.

    A source's name is unchanged by compression, so that its events are not ingested twice.
    """
    directory = workspace.server_log_directory.absolute()
    files = sorted(
        file for extension in ("jsonl", "jsonl.gz") for file in find_paths(directory, f"**/[!._]*.{extension}")
    )
    sources = (_stat_source(LocalFileSystem(), str(file), str(directory), SERVER_LOG_PREFIX) for file in files)
    return [replace(source, name=source.name.removesuffix(".gz")) for source in sources]


def find_event_sources(workspace: Workspace, settings: EventSettings) -> list[Source]:
    """Return the exports at `settings.path`, then the server's event files in `workspace`.

    Dimension table files are excluded, since they may be in the same directory.
    """
    table_paths = {
        source.path for sources in find_dimension_sources(workspace, settings).values() for source in sources
    }
    exports = find_sources(settings.path, workspace.root, settings) if settings.path else []
    return [source for source in exports if source.path not in table_paths] + find_server_log_sources(workspace)


def find_dimension_sources(workspace: Workspace, settings: EventSettings) -> dict[str, list[Source]]:
    """Return the files of each dimension table in `settings` by table name, resolving paths against `workspace`."""
    patterns = {"items": settings.items, "users": settings.users, **settings.tables}
    return {name: find_sources(pattern, workspace.root, settings) for name, pattern in patterns.items() if pattern}


def compute_content_hashes(workspace: Workspace, sources: list[Source]) -> list[str]:
    """Return the content hash of each of `sources`.

    Hashes are cached in `workspace`. A file is read again only when its size or timestamps change.
    """
    cache_path = workspace.state_directory / "source-hashes.json"
    cached_hashes = read_json_cache(cache_path, dict[str, tuple[str, str]]) or {}
    stale_sources = [source for source in sources if cached_hashes.get(source.path, [None])[0] != source.file_signature]
    for source in stale_sources:
        cached_hashes[source.path] = source.file_signature, _hash_content(source)
    if stale_sources:
        write_text_atomically(cache_path, json.dumps(cached_hashes))
    return [cached_hashes[source.path][1] for source in sources]


def _hash_content(source: Source) -> str:
    if not isinstance(source.filesystem, LocalFileSystem):
        return compute_digest(source.file_signature)
    try:
        with Path(source.path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except PermissionError as error:
        raise UsageError(f"{source.path} cannot be read: {error.strerror}. Give this user access to it.") from error


def compute_source_hashes(workspace: Workspace, settings: EventSettings) -> dict[str, str]:
    """Return, by name, the hash of each file but params.yaml that ingest reads for `workspace` and `settings`."""
    sources_by_name = {source.name: source for source in find_event_sources(workspace, settings)}
    for table_name, sources in find_dimension_sources(workspace, settings).items():
        sources_by_name |= {f"{table_name}:{source.name}": source for source in sources}
    if path_exists(workspace.root / TOMBSTONES_FILE):
        sources_by_name[TOMBSTONES_FILE] = get_file_source(workspace.root / TOMBSTONES_FILE)
    return dict(zip(sources_by_name, compute_content_hashes(workspace, list(sources_by_name.values())), strict=True))
