"""Atomic and durable file-system writes."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .filesystem import find_paths, is_directory, path_exists


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and atomically rename it to the file `path` if the block raises no exception.

    Files are never modified in place, which makes hard links safe. Each writer has its own temporary path, so two tasks
    can write one file concurrently. A killed process leaves its temporary file: see `remove_temporary_files`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}.draft")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Atomically write `content` to `path`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text_atomically(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    write_bytes_atomically(path, text.encode())


def sync_path(path: Path) -> None:
    """Flush the content of the file `path`, or the entries of the directory `path`, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(directory: Path, since: float = 0) -> None:
    """Flush to the disk `directory` and all under it that changed at or after the Unix time `since`."""
    for path in (*find_paths(directory, "**"), directory, directory.parent):
        with suppress(FileNotFoundError):  # Another writer's temporary file has been renamed.
            if path.stat().st_ctime >= since:
                sync_path(path)


def link_file(source: Path, target: Path) -> None:
    """Hard-link `target` to `source`, or copy the file if the file system does not allow that."""
    if path_exists(target) and target.samefile(source):
        return
    with write_atomically(target) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary_path)


def link_tree(source: Path, target: Path) -> None:
    """Apply `link_file` to every file under the directory `source`, with the same relative path under `target`."""
    shutil.copytree(source, target, copy_function=lambda old, new: link_file(Path(old), Path(new)), dirs_exist_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files that killed writers left under `directory`, so that DVC does not record them.

    Call this only after all writers have exited.
    """
    for temporary_path in list(find_paths(directory, "**/.*.draft")):
        remove_path(temporary_path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a directory, and rename it to `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.name}.draft")
    remove_path(temporary_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        temporary_path.rename(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Remove the file or directory tree `path` if it exists."""
    if is_directory(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
