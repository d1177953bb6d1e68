"""MLflow as a copy of the ledger: edited by its users, shared between workspaces, or unreachable."""

import shutil
import sqlite3
from contextlib import closing
from datetime import date

import pytest
from helpers import wait_until
from mlflow import MlflowClient
from morrow.flows.registry import approval
from morrow.flows.registry.mlflow_registry import DECISIONS_TAG, MlflowRegistry
from morrow.flows.registry.mlflow_sync import sync_mlflow
from morrow.flows.registry.mlflow_versions import SharedRegistryError
from morrow.flows.registry.publication import pick_up_alias_request, watch_alias
from morrow.flows.subprocesses import LOOPBACK_HOST, find_free_port
from morrow.workspace.digests import write_digests
from morrow.workspace.errors import RegistryUnavailableError
from morrow.workspace.git import run_git
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from registry_records import add_version, build_version, init_registry


@pytest.fixture(scope="module")
def database_path(one_day_template, tmp_path_factory):
    return shutil.copy(one_day_template.root / ".morrow" / "mlflow.db", tmp_path_factory.mktemp("team"))


@pytest.fixture
def client(database_path, monkeypatch):
    monkeypatch.setenv("TEAM_MLFLOW", uri := f"sqlite:///{database_path}")
    return MlflowClient(uri, uri)


@pytest.fixture
def name(tmp_path):
    return tmp_path.name


def commit_version(workspace, verdict="passed"):
    """Commit the next version, whose package is one small file."""
    version = len(Registry(workspace).list_version_numbers()) + 1
    workspace.models_directory.mkdir(exist_ok=True)
    (workspace.models_directory / "model.txt").write_text(f"{workspace.root} {version}")
    metadata = build_version(version, date(2024, 3, version), verdict).model_copy(update={"rival": version - 1 or None})
    add_version(workspace, metadata, workspace.models_directory)
    write_digests(Registry(workspace).get_package_directory(version), ("artifacts/",))


def create_workspace(root, name):
    workspace = init_registry(Workspace(root), f"registry: {{uri: $TEAM_MLFLOW, model: {name}}}")
    commit_version(workspace)
    return workspace


def copy_workspace(workspace):
    return Workspace(shutil.copytree(workspace.root, workspace.root.with_name("copy")))


@pytest.fixture
def production(client, name, tmp_path):
    workspace = create_workspace(tmp_path / "production", name)
    commit_version(workspace)
    for version in (1, 2):
        approval.approve_version(workspace, version, "production")
    return workspace


@pytest.fixture
def get_aliases(client, name):
    """Return a function that gives Morrow's version number for each alias."""
    return lambda: {
        alias: int(client.get_model_version(name, number).tags["morrow.version"])
        for alias, number in client.get_registered_model(name).aliases.items()
    }


def test_moved_alias_is_approved_by_long_running_command(production, client, name):
    client.set_registered_model_alias(name, "champion", "1")
    assert Registry(production).get_champion() == 2
    with watch_alias(production):
        wait_until(lambda: Registry(production).get_champion() == 1)
    pick_up_alias_request(production)
    assert client.get_model_version(name, "1").tags["approve.who"] == "a user of MLflow"


def test_refused_alias_is_moved_back_with_reason_on_version_page(production, client, name, get_aliases):
    commit_version(production, "rejected")
    sync_mlflow(production)
    client.create_model_version(name, "s3://other/model")
    for number, reason in (("3", "did not pass the gate"), ("4", "not a version of this workspace")):
        client.set_registered_model_alias(name, "champion", number)
        pick_up_alias_request(production)
        assert reason in client.get_model_version(name, number).tags["refusal.reason"]
        assert get_aliases()["champion"] == Registry(production).get_champion() == 2


def test_rejection_of_other_version_leaves_request_pending(production, client, name):
    commit_version(production)
    sync_mlflow(production)
    client.set_registered_model_alias(name, "champion", "3")
    approval.reject_version(production, 1, "on call", "")
    pick_up_alias_request(production)
    assert Registry(production).get_champion() == 3


def test_removed_alias_is_put_back(production, client, name, get_aliases):
    client.delete_registered_model_alias(name, "champion")
    pick_up_alias_request(production)
    assert get_aliases() == {"champion": 2, "challenger": 2}


@pytest.mark.parametrize("edit", ["delete version", "promote model", "delete experiment"])
def test_versions_are_found_by_tag_after_edit_in_mlflow(production, client, name, get_aliases, edit):
    match edit:
        case "delete version":
            client.delete_model_version(name, "2")
        case "promote model":
            client.copy_model_version(f"models:/{name}/1", name)
        case "delete experiment":
            client.delete_experiment(client.get_experiment_by_name(name).experiment_id)
    commit_version(production)
    approval.approve_version(production, 3, "production")
    assert get_aliases() == {"champion": 3, "challenger": 3}
    approval.roll_back_champion(production, "on call", "")
    assert get_aliases() == {"champion": 2, "challenger": 3}


def test_outdated_schema_names_upgrade_command(database_path, tmp_path):
    workspace = init_registry(Workspace(tmp_path))
    commit_version(workspace)
    with closing(sqlite3.connect(shutil.copy(database_path, workspace.state_directory))) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    with pytest.raises(RegistryUnavailableError, match=f"mlflow db upgrade {MlflowRegistry(workspace).uri}"):
        sync_mlflow(workspace)


def test_outdated_copy_neither_moves_aliases_nor_records_decisions(production, client, name, get_aliases):
    copy = copy_workspace(production)
    commit_version(production)
    sync_mlflow(production)
    client.set_registered_model_alias(name, "champion", "3")
    with pytest.raises(SharedRegistryError, match="a version that this copy of the workspace lacks"):
        pick_up_alias_request(copy)
    sync_mlflow(copy)
    pick_up_alias_request(production)
    with pytest.raises(SharedRegistryError, match="Another copy"):
        approval.roll_back_champion(copy, "someone", "")
    assert (get_aliases(), len(Registry(copy).read_decisions())) == ({"champion": 3, "challenger": 3}, 2)

    client.delete_registered_model_tag(name, DECISIONS_TAG)
    assert approval.roll_back_champion(copy, "someone", "") == get_aliases()["champion"] == 1


def test_other_workspace_with_same_model_name_changes_nothing(production, client, name, tmp_path, capsys):
    other_workspace = create_workspace(tmp_path / "other", name)
    approval.approve_version(other_workspace, 1, "other")
    assert "registry.model" in capsys.readouterr().err
    assert Registry(other_workspace).get_champion() == 1
    assert client.get_model_version_by_alias(name, "champion").tags["approve.who"] == "production"
    assert len(client.search_model_versions(f"name = '{name}'")) == 2


def test_rollback_works_during_outage_and_stale_alias_is_no_request(production, get_aliases, monkeypatch, capsys):
    with monkeypatch.context() as outage:
        outage.setenv("TEAM_MLFLOW", f"http://name:secret@{LOOPBACK_HOST}:{find_free_port()}")
        outage.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert approval.roll_back_champion(production, "on call", "Complaints") == 1
    warning = capsys.readouterr().err
    assert "cannot be reached" in warning
    assert "secret" not in warning
    assert run_git(production, "log", "-1", "--format=%s") == "Rollback version 2\n"
    assert get_aliases()["champion"] == 2
    pick_up_alias_request(production)
    assert (get_aliases()["champion"], len(Registry(production).read_decisions())) == (1, 3)
