"""The archive in a local directory. tests/services covers the archive on S3."""

import hashlib
from datetime import date

import pytest
from morrow.flows.operations.create import create_workspace
from morrow.flows.registry.decisions import record_decision
from morrow.flows.registry.opening import open_workspace, write_local_config
from morrow.flows.registry.packages import ensure_version_directory
from morrow.flows.registry.publication import publish_decisions
from morrow.flows.registry.restore import restore_workspace
from morrow.flows.settings import compose_settings
from morrow.flows.storage import remote as storage_remote
from morrow.flows.storage.bundles import BundleStore
from morrow.ranking import Recommender
from morrow.workspace.errors import MissingArtifactError, UsageError
from morrow.workspace.git import run_git
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from morrow.workspace.version_files import get_object_name


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "the archive"


@pytest.fixture
def original(remote, tmp_path):
    workspace = create_workspace(tmp_path / "original", compose_settings({"archive.remote": str(remote)}))
    record_and_push_decision(workspace, "First")
    return workspace


def record_and_push_decision(workspace, reason):
    with publish_decisions(workspace):
        record_decision(workspace, "accept", "ann", reason, date=date(2024, 3, 1))


def clone_workspace(remote, root):
    storage_remote.clone_workspace(str(remote), root)
    return open_workspace(root)


def get_head_commit(workspace):
    return run_git(workspace, "rev-parse", "HEAD").strip()


def list_archived_commits(remote):
    return BundleStore({"url": str(remote)}).commits


def test_decision_replaces_bundle_and_outdated_clone_can_restore(original, remote, tmp_path):
    copy = clone_workspace(remote, tmp_path / "copy")
    record_and_push_decision(original, "Second")
    assert list_archived_commits(remote) == [get_head_commit(original)]
    with pytest.raises(UsageError, match="morrow restore"):
        storage_remote.require_up_to_date(copy)
    restore_workspace(copy)
    assert (get_head_commit(copy), [decision.reason for decision in Registry(copy).read_decisions()]) == (
        get_head_commit(original),
        ["First", "Second"],
    )


def test_diverged_clone_does_not_overwrite_archive(original, remote, tmp_path, capsys):
    copy = clone_workspace(remote, tmp_path / "copy")
    record_and_push_decision(original, "Second")
    record_and_push_decision(copy, "Another")
    assert "is not in the archive" in capsys.readouterr().err
    with pytest.raises(UsageError, match="have diverged"):
        restore_workspace(copy)
    assert list_archived_commits(remote) == [get_head_commit(original)]


def test_decision_survives_archive_failure_and_is_pushed_later(original, remote, tmp_path, capsys):
    remote.rename(tmp_path / "away")
    remote.touch()
    record_and_push_decision(original, "Second")
    assert "cannot be used" in capsys.readouterr().err
    remote.unlink()
    restore_workspace(original)
    assert [decision.reason for decision in Registry(clone_workspace(remote, tmp_path / "copy")).read_decisions()] == [
        "First",
        "Second",
    ]


def test_clone_pushes_to_archive_it_was_cloned_from(remote, tmp_path):
    record_and_push_decision(
        create_workspace(tmp_path / "original", compose_settings({"archive.remote": f"../{remote.name}"})), "First"
    )
    record_and_push_decision(copy := clone_workspace(remote, tmp_path / "deeper" / "copy"), "Second")
    assert list_archived_commits(remote) == [get_head_commit(copy)]


def test_new_archive_receives_files_stored_only_in_old_archive(workspace_runner, remote, tmp_path):
    workspace_runner.set_param("archive.remote", str(remote))
    storage_remote.push_workspace(open_workspace(workspace_runner.root))
    storage_remote.clone_workspace(str(remote), (copy := type(workspace_runner)(tmp_path / "copy")).root)
    write_local_config(Workspace(copy.root))
    copy.set_param("archive.remote", str(new_remote := tmp_path / "new"))
    storage_remote.push_workspace(Workspace(copy.root))
    old_files, new_files = (
        {path.name for path in (directory / "files").rglob("*")} for directory in (remote, new_remote)
    )
    assert old_files == new_files != set()


def test_restore_sends_objects_that_archive_lacks_and_damaged_cache_is_repaired_from_it(workspace_runner, remote):
    workspace_runner.set_param("archive.remote", str(remote))
    storage_remote.push_workspace(workspace := open_workspace(workspace_runner.root))
    expected = {path: path.read_bytes() for path in (remote / "files").rglob("*") if path.is_file()}
    deleted_path, truncated_path = sorted(path for path in expected if path.suffix != ".dir")[:2]
    deleted_path.unlink()
    truncated_path.unlink()
    truncated_path.write_bytes(expected[truncated_path][:1])
    storage_remote.push_workspace(workspace, repair=True)
    assert {path: path.read_bytes() for path in expected} == expected

    model_path = ensure_version_directory(workspace, 1) / "objectives" / "conversion.txt"
    cache_path = workspace.dvc_cache_directory / get_object_name(
        hashlib.md5(text := model_path.read_bytes()).hexdigest()
    )
    for path in (model_path, cache_path):
        path.unlink()
        path.write_bytes(text[:4096])
    with pytest.raises(MissingArtifactError, match="morrow restore 1"):
        Recommender.open(workspace.root)
    ensure_version_directory(workspace, 1)
    assert model_path.read_bytes() == cache_path.read_bytes() == text


def test_clone_requires_history_and_empty_directory(original, remote, tmp_path):
    with pytest.raises(UsageError, match="contains no workspace"):
        storage_remote.clone_workspace(str(tmp_path / "nothing"), tmp_path / "copy")
    with pytest.raises(UsageError, match="exists already"):
        storage_remote.clone_workspace(str(remote), original.root)
    assert not (tmp_path / "copy").exists()
