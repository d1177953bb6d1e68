"""An interrupted `forget` is pending until it is finished. The stored workspace of 0.2.0 saves a training run."""

import subprocess
import sys
import tarfile
from pathlib import Path

import polars as pl
import pytest
import yaml
from morrow.events.parsing.tombstones import load_tombstones
from morrow.flows.registry import erasure
from morrow.flows.registry.opening import open_workspace
from morrow.flows.registry.pending_erasure import finish_pending_erasure, has_pending_erasure
from morrow.flows.status_output import build_status_json
from morrow.ranking import Recommender
from morrow.workspace.git import run_git

ERASED_USER = "kundé-001"
KILLED_FORGET_SCRIPT = """
import os, pathlib, signal, sys
from morrow.flows.registry.pending_erasure import has_pending_erasure
assert not {"polars", "feast", "dvc", "mlflow"} & sys.modules.keys()
import polars as pl
from morrow.events.ingestion import stage
from morrow.flows.registry.erasure import forget_users
from morrow.workspace.paths import Workspace
sync_directory = stage.sync_directory
stage.sync_directory = lambda *paths: (sync_directory(*paths), os.kill(os.getpid(), signal.SIGKILL))
forget_users(Workspace(pathlib.Path(sys.argv[1])), pl.Series([sys.argv[2]]))
"""


def find_files_with_user(directory):
    def read_content(path):
        content = path.read_bytes()
        return (
            pl.read_parquet(content).select(pl.col(pl.String)).write_csv().encode()
            if content[:4] == b"PAR1"
            else content
        )

    files = (path for path in directory.rglob("*") if path.is_file() and "source" not in path.parts)
    return [path for path in files if ERASED_USER.encode() in read_content(path)]


def raise_interrupt(*args, **kwargs):
    raise KeyboardInterrupt


def test_interrupted_erasure_is_pending_until_finished(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1") / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    workspace = open_workspace(tmp_path / "workspace")
    params = yaml.safe_load(workspace.params_path.read_bytes())
    params["archive"]["remote"] = str(tmp_path / "remote")
    workspace.params_path.write_text(yaml.safe_dump(params))
    log_path = workspace.server_log_directory / "2024-03-22T10-events-1.jsonl"
    line = f'{{"user_id":"{ERASED_USER}"}}\n'.encode()
    log_path.write_bytes(line + line[:-3] + bytes(4096) + line[5:] + b'{"user_id":"retained"}\n')
    assert not has_pending_erasure(workspace)

    command = [sys.executable, "-c", KILLED_FORGET_SCRIPT, workspace.root, ERASED_USER]
    assert subprocess.run(command).returncode == -9
    assert has_pending_erasure(workspace) and find_files_with_user(tmp_path / "remote")
    assert build_status_json(workspace)["pending_erasure"]
    commit_paths = erasure.commit_paths

    def delete_one_object(objects):
        if objects:
            next(iter(objects.values())).unlink()
            raise KeyboardInterrupt

    def interrupt_last_commit(workspace, message, paths):
        (raise_interrupt if message.startswith("Finish") else commit_paths)(workspace, message, paths)

    for name, replacement in (
        ("_delete_objects", delete_one_object),
        ("commit_paths", interrupt_last_commit),
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(erasure, name, replacement)
            finish_pending_erasure(workspace)
        assert has_pending_erasure(workspace), name
    finish_pending_erasure(workspace)

    assert not has_pending_erasure(workspace) and not run_git(workspace, "status", "--porcelain")
    assert find_files_with_user(tmp_path) == [] and log_path.read_bytes() == b'{"user_id":"retained"}\n'
    assert ERASED_USER not in run_git(workspace, "log", "--patch", "--all")
    assert load_tombstones(workspace).versions.keys() == {1, 2}
    (bundle_path,) = (tmp_path / "remote" / "history").iterdir()
    assert run_git(workspace, "rev-parse", "HEAD").strip() in bundle_path.name
    lists = Recommender.open(workspace.root).recommend([ERASED_USER, "unknown", "kundé-000"], 5, greedy=True)
    erased_items, unknown_items, other_items = (rows["item_id"].to_list() for rows in lists.partition_by("user_id"))
    assert erased_items == unknown_items != other_items
    monkeypatch.setattr(erasure, "resume_erasure", raise_interrupt)
    finish_pending_erasure(workspace)
