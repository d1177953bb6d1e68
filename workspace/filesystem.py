"""File-system queries that distinguish an absent path from an unreadable one.

`Path.exists`, `Path.is_dir`, `Path.is_file` and `Path.glob` suppress every `OSError`, so an unreadable ledger or log
would look empty. Here a path is absent only if it or a parent directory is missing. Any other `OSError` propagates.
"""

import stat
from fnmatch import fnmatchcase
from pathlib import Path


def path_exists(path: Path) -> bool:
    """Return whether `path` exists, following symbolic links."""
    return _read_mode(path) != 0


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory, following symbolic links."""
    return stat.S_ISDIR(_read_mode(path))


def is_file(path: Path) -> bool:
    """Return whether `path` is a regular file, following symbolic links."""
    return stat.S_ISREG(_read_mode(path))


def find_paths(directory: Path, pattern: str, *, include_hidden: bool = True) -> list[Path]:
    """Return the paths under `directory` that match the glob `pattern`, in arbitrary order.

    `**` matches any number of directories, and does not follow symbolic links. An absent `directory` has no matches.
    If `include_hidden` is false, wildcards do not match names that start with a dot.
    """
    segment, _, remainder = pattern.partition("/")
    if set(segment).isdisjoint("*?["):
        matches = [directory / segment] if path_exists(directory / segment) else []
    else:
        try:
            entries = [entry for entry in directory.iterdir() if include_hidden or not entry.name.startswith(".")]
        except FileNotFoundError:
            return []
        if segment == "**":
            matches = find_paths(directory, remainder, include_hidden=include_hidden) if remainder else list(entries)
            for entry in entries:
                if entry.info.is_dir(follow_symlinks=False):
                    matches += find_paths(entry, pattern, include_hidden=include_hidden)
            return matches
        matches = [entry for entry in entries if fnmatchcase(entry.name, segment)]
    if not remainder:
        return matches
    subdirectories = filter(is_directory, matches)
    return [path for match in subdirectories for path in find_paths(match, remainder, include_hidden=include_hidden)]


def _read_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it does not exist."""
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0
