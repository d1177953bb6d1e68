"""The server's event log: JSON Lines files that the next daily run ingests."""

import fcntl
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import chain
from pathlib import Path

import orjson

from ..events.columns import Column
from ..events.readers.server_log import iter_gzip_members, iter_intact_lines
from ..workspace.filesystem import find_paths, path_exists

_HOUR_FORMAT = "%Y-%m-%dT%H"

type Events = Sequence[Mapping[str, object]]


class EventLogWriter:
    """Appends events to hourly files in `directory` whose names contain `name`. If `durable`, each write is fsynced.

    Each instance has its own files. Events are passed through `anonymize` under the lock that an erasure waits for.
    """

    def __init__(self, directory: Path, name: str, anonymize: Callable[[Events], Events], *, durable: bool) -> None:
        self._directory, self._anonymize, self._durable = directory, anonymize, durable
        self._name = f"{name}-{uuid.uuid4().hex[:8]}"
        self._write_lock = threading.Lock()

    def append_events(self, events: Events) -> None:
        """Append `events`. After this returns they survive a process crash, and a power failure if `durable` is set."""
        self._directory.mkdir(parents=True, exist_ok=True)
        with self._write_lock, _lock_directory(self._directory, fcntl.LOCK_SH) as descriptor:
            lines = b"".join(orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE) for event in self._anonymize(events))
            path = self._directory / f"{datetime.now(UTC):{_HOUR_FORMAT}}-{self._name}.jsonl"
            with path.open("a+b", buffering=0) as file:
                initial_size = file.tell()
                if initial_size and os.pread(file.fileno(), 1, initial_size - 1) != b"\n":  # The file was truncated.
                    lines = b"\n" + lines
                try:
                    while lines:
                        lines = lines[file.write(lines) :]
                    if self._durable:
                        os.fsync(file.fileno())
                        if not initial_size:
                            os.fsync(descriptor)
                except OSError:
                    file.truncate(initial_size)
                    raise


def compress_event_logs(directory: Path) -> None:
    """Gzip the files in `directory` whose hour ended over an hour ago, which no server still writes to.

    The caller must hold the `run` lock.
    """
    cutoff = f"{datetime.now(UTC) - timedelta(hours=1):{_HOUR_FORMAT}}"
    for path in sorted(find_paths(directory, "????-??-??T??-*.jsonl")):
        if path.name < cutoff:
            gzip_path = path.with_name(f"{path.name}.gz")
            # Both files exist after an interruption. Ingest deduplicates repeated lines by event id.
            inputs = [gzip_path, path] if path_exists(gzip_path) else [path]
            _replace_durably(gzip_path, (line for line, _ in chain.from_iterable(map(iter_intact_lines, inputs))))
            path.unlink()


def erase_from_event_logs(directory: Path, is_erased: Callable[[object], bool]) -> int:
    """Remove the events whose user id satisfies `is_erased` from the files in `directory`, and return their count.

    Corrupt lines are removed too, since they may contain an id. This is safe while a server is running, provided that
    the tombstones were saved first. The caller must hold the `run` lock.
    """
    if not path_exists(directory):
        return 0
    erased_count, is_erased = 0, lru_cache(maxsize=1024)(is_erased)

    def iter_retained_lines(path: Path) -> Iterator[bytes]:
        nonlocal erased_count
        for line, event in iter_intact_lines(path):
            if is_erased(event.get(Column.USER_ID)):
                erased_count += 1
            else:
                yield line

    with _lock_directory(directory, fcntl.LOCK_EX):  # Wait for the writes that began before the tombstones were saved.
        paths = sorted(find_paths(directory, "*.jsonl*"))
    for path in paths:
        with _lock_directory(directory, fcntl.LOCK_EX) if path.suffix == ".jsonl" else nullcontext():
            _replace_durably(path, iter_retained_lines(path))
    return erased_count


def _replace_durably(path: Path, lines: Iterable[bytes]) -> None:
    """Replace `path` with `lines` and fsync it, since it is the only copy of its events until they are ingested."""
    temporary_path = path.with_name(".draft")
    with temporary_path.open("wb") as file:
        file.writelines(iter_gzip_members(lines) if path.suffix == ".gz" else lines)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    with _open_directory(path.parent) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _lock_directory(directory: Path, mode: int) -> Iterator[int]:
    with _open_directory(directory) as descriptor:
        fcntl.flock(descriptor, mode)
        yield descriptor
