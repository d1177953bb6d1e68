"""An unreadable path raises an error, and is never reported as absent."""

import ast
import os
import random
import subprocess
import sys

import pytest
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.workspace.filesystem import find_paths

PRELUDE = """
from pathlib import Path
from morrow.events.ingestion.manifest import read_ingestion_manifest
from morrow.events.parsing.tombstones import load_tombstones
from morrow.events.settings import EventSettings
from morrow.events.sources.discovery import find_event_sources, is_source_directory_missing
from morrow.features.offline.files import read_manifest
from morrow.workspace.digests import compute_file_digests
from morrow.workspace.paths import Workspace
workspace = Workspace(Path("root").absolute())
"""


@pytest.mark.parametrize(
    ("directory", "call"),
    [
        (".morrow/versions", "compute_file_digests(workspace.state_directory)"),
        (".morrow/served", "find_event_sources(workspace, EventSettings())"),
        (".", "load_tombstones(workspace)"),
        ("data", "read_ingestion_manifest(workspace.ingested_directory)"),
        ("data", "read_manifest(workspace.aggregates_directory)"),
        ("log", "is_source_directory_missing(workspace, EventSettings(path='log/2024'))"),
        ("log", "find_event_sources(workspace, EventSettings(path='log/*.csv'))"),
        ("log/2024", "find_event_sources(workspace, EventSettings(path='log'))"),
        ("log/2024", "find_event_sources(workspace, EventSettings(path='log/*/orders.csv'))"),
    ],
)
def test_unreadable_directory_raises(tmp_path, directory, call):
    (path := tmp_path / "root" / directory).mkdir(parents=True)
    (tmp_path / "root" / "params.yaml").touch()
    # Without these capabilities, root obeys permission bits.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    script = f"{PRELUDE}\n{call}\nprint('readable')\nPath({str(path)!r}).chmod(0)\n{call}"
    result = subprocess.run([*prefix, sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    path.chmod(0o700)
    assert result.stdout == "readable\n", result.stderr
    assert "Permission denied" in result.stderr


def test_source_uses_no_query_that_suppresses_errors():
    calls = [
        f"{path}:{node.lineno}"
        for marker in PACKAGE_DIRECTORY.glob("*/__init__.py")
        for path in marker.parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("exists", "is_dir", "is_file", "glob", "rglob", "walk")
        # `info` is an entry of a listing that succeeded, and `system` an fsspec file system.
        and not ast.unparse(node.value).endswith((".info", "system"))
    ]
    assert not calls


@pytest.mark.parametrize("pattern", ["*", "**/*", "**/a*", "a/*.csv", "*/b/*", "[!.]*/**/*.csv", "?/a.csv", "c/*"])
def test_find_paths_matches_pathlib(tmp_path, pattern):
    rng = random.Random(0)
    for _ in range(60):
        directory = tmp_path.joinpath(*rng.choices(["a", "b", ".h"], k=rng.randrange(4)))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / rng.choice(["a.csv", "b.txt", ".c.csv"])).touch()
    assert sorted(find_paths(tmp_path, pattern)) == sorted(tmp_path.glob(pattern))
