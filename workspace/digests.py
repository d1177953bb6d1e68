"""Digests of the files in a directory."""

import hashlib
import json
from pathlib import Path

from .files import write_text_atomically
from .filesystem import find_paths, is_file

DIGESTS_FILE = "sha256.json"


def compute_file_digests(directory: Path, algorithm: str = "sha256") -> dict[str, str]:
    """Return the hexadecimal digest by `algorithm` of each file under `directory`, by relative name in sorted order.

    Hidden files, such as a writer's temporary ones, are left out.
    """
    digests = {}
    for path in filter(is_file, find_paths(directory, "**", include_hidden=False)):
        with path.open("rb") as file:
            digests[path.relative_to(directory).as_posix()] = hashlib.file_digest(file, algorithm).hexdigest()
    return dict(sorted(digests.items()))


def write_digests(directory: Path, prefixes: tuple[str, ...]) -> None:
    """List in the DIGESTS_FILE of `directory` the SHA-256 of its files whose relative names start with `prefixes`."""
    digests = {name: digest for name, digest in compute_file_digests(directory).items() if name.startswith(prefixes)}
    write_text_atomically(directory / DIGESTS_FILE, json.dumps(digests, indent=1))


def find_changed_files(directory: Path) -> list[str]:
    """Return the names of the files under `directory` that differ from its DIGESTS_FILE. Added files are ignored."""
    try:
        expected = json.loads((directory / DIGESTS_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        return [DIGESTS_FILE]
    actual = compute_file_digests(directory)
    return [name for name, digest in expected.items() if actual.get(name) != digest]
