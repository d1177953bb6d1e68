"""Decisions through the command line, and their races with other commands."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pytest
from helpers import wait_until
from morrow.flows.notifications import send_notification
from morrow.flows.operations.pruning import prune_versions
from morrow.flows.registry import approval
from morrow.flows.registry.decisions import record_decision
from morrow.flows.registry.experiments import start_experiment, stop_experiment
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.flows.registry.opening import open_workspace
from morrow.flows.registry.publication import pick_up_alias_request
from morrow.flows.settings import ApprovalSettings
from morrow.flows.storage import commits
from morrow.ranking import Recommender
from morrow.workspace.errors import GateNotPassedError, MissingArtifactError, UsageError
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from registry_records import replace_metadata

FUTURE_DATE = date(2030, 1, 1)


@pytest.fixture
def workspace(workspace_runner):
    return open_workspace(workspace_runner.root)


@pytest.fixture
def registry(workspace):
    return Registry(workspace)


def list_actions(registry):
    return [(decision.action, decision.version) for decision in registry.read_decisions()]


def get_champion_in_mlflow(workspace):
    return MlflowRegistry(workspace).client.get_model_version_by_alias("morrow", "champion")


def test_workspace_ignores_global_git_settings_except_identity_and_keeps_databases_inside(one_day_template):
    assert one_day_template.run_git("log", "-2", "--format=%an: %s").splitlines() == [
        "Night Shift: Approve version 1",
        "Night Shift: Version 1: 2024-03-21, passed",
    ]
    assert one_day_template.run_git("rev-parse", "--show-object-format") == "sha1"
    assert [path.name for path in one_day_template.root.parent.glob("a shop*")] == ["a shop?%20"]
    assert (one_day_template.root / ".morrow" / "mlflow.db").stat().st_size


def test_decisions_reach_own_branch_and_mlflow_whatever_is_checked_out(workspace_runner, workspace, registry):
    workspace_runner.run_git("config", "user.name", "On Call")
    workspace_runner.run_git("config", "user.email", "call@example.org")
    workspace_runner.run_git("checkout", "--quiet", "v1")
    initial_lists = Recommender.open(workspace.root).recommend("u001")
    workspace_runner.run_morrow("approve", 2, "--reason", "[bold]$(looks) fine")
    assert registry.get_champion() == 2
    assert not Recommender.open(workspace.root).recommend("u001").equals(initial_lists)
    tags = get_champion_in_mlflow(workspace).tags
    assert (tags["approve.who"], tags["approve.reason"]) == ("On Call <call@example.org>", "[bold]$(looks) fine")
    assert (tags["morrow.version"], tags["approve.when"]) == ("2", str(registry.read_decisions()[-1].when))
    assert workspace_runner.run_git("log", "-1", "--format=%an %B", "main").startswith(
        "On Call Approve version 2\n\n[bold]$(looks) fine"
    )
    assert "by On Call <call@example.org>: [bold]$(looks) fine" in workspace_runner.run_morrow("audit", 2)

    workspace_runner.run_git("switch", "--quiet", "main")
    workspace_runner.run_morrow("rollback", "--reason", "Complaints")
    workspace_runner.run_morrow("reject", 3)
    assert (registry.get_champion(), get_champion_in_mlflow(workspace).tags["morrow.version"]) == (1, "1")
    assert Recommender.open(workspace.root).recommend("u001").equals(initial_lists)
    assert "--override" in workspace_runner.run_morrow("approve", 3, exit_code=2)
    assert list_actions(registry) == [("approve", 1), ("approve", 2), ("rollback", 2), ("reject", 3)]
    assert workspace_runner.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("git_command", "advice"), [(["checkout"], "git switch main"), (["reset", "--hard"], "reflog")]
)
def test_run_from_old_checkout_is_refused(workspace_runner, git_command, advice):
    workspace_runner.run_git(*git_command, "--quiet", "v1")
    references = workspace_runner.run_git("show-ref", "--head")
    assert advice in workspace_runner.run_morrow("run", exit_code=2)
    assert workspace_runner.run_git("show-ref", "--head") == references


def test_approving_failed_version_requires_override(workspace_runner, workspace, registry):
    metadata = registry.get_version(2)
    metadata.reports["gate"] |= {"verdict": "rejected", "reasons": ["Its AUC is too low."]}
    replace_metadata(workspace, metadata.model_copy(update={"verdict": "rejected"}))
    assert "Its AUC is too low." in workspace_runner.run_morrow("approve", 2, exit_code=4)
    assert registry.get_champion() == 1
    workspace_runner.run_morrow("approve", 2, "--override", "--reason", "The champion is worse")
    assert registry.get_champion() == 2
    assert workspace_runner.get_audit(2)["decisions"][0]["override"] is True


def test_concurrent_approvals_leave_one_champion_and_reevaluate_second_version(workspace, registry):
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda version: approval.approve_version(workspace, version, "a test"), (2, 3)))
    _, (_, first_version), evaluation, second_approval = list_actions(registry)
    assert (evaluation, second_approval) == (("judge", 5 - first_version), ("approve", 5 - first_version))
    assert registry.read_decisions()[2].rival == first_version
    assert get_champion_in_mlflow(workspace).tags["morrow.version"] == str(5 - first_version)


def test_version_that_fails_reevaluation_is_not_approved(workspace_runner, workspace, registry):
    approval.approve_version(workspace, 2, "a test")
    workspace_runner.set_param("gate.min_auc", 0.999)
    with pytest.raises(GateNotPassedError, match="did not pass against version 2"):
        approval.approve_version(workspace, 3, "a test")
    MlflowRegistry(workspace).client.set_registered_model_alias("morrow", "champion", "3")
    pick_up_alias_request(workspace)
    assert registry.get_champion() == 2


def test_rejection_during_reevaluation_refuses_approval(workspace_runner, workspace, registry):
    record_decision(workspace, "approve", "a test", "", version=2)
    process = workspace_runner.start_morrow("approve", 3)
    assert any("Re-evaluating" in line for line in process.stdout)
    record_decision(workspace, "reject", "on call", "", version=3)
    assert "on call rejected version 3" in process.communicate()[0]
    assert (process.returncode, registry.get_champion()) == (2, 2)


def test_approval_during_prune_is_refused(workspace, registry, monkeypatch, capsys):
    def approve_then_prune_cache(*arguments):
        futures.append(executor.submit(approval.approve_version, workspace, 1, "a test", "Late", override=True))
        wait_until(lambda: "Waiting for pruning" in capsys.readouterr().err)
        return prune_dvc_cache(*arguments)

    # With no later version that was evaluated against it, nothing else holds the files of version 1.
    replace_metadata(workspace, registry.get_version(3).model_copy(update={"rival": None}))
    record_decision(workspace, "approve", "a test", "The latest", version=3, override=True)
    prune_dvc_cache, futures = commits.prune_dvc_cache, []
    monkeypatch.setattr(commits, "prune_dvc_cache", approve_then_prune_cache)
    with ThreadPoolExecutor(1) as executor:
        pruned_versions, freed_bytes = prune_versions(workspace, FUTURE_DATE, former_champion_count=0)
    assert (pruned_versions, freed_bytes > 0) == ([1, 2], True)
    assert isinstance(futures[0].exception(), MissingArtifactError)
    assert registry.get_champion() == 3


def test_version_that_an_arm_serves_is_not_pruned_rejected_or_rolled_back(workspace, registry):
    start_experiment(workspace, "next", ["a", "b:version=2"])
    assert prune_versions(workspace, FUTURE_DATE, former_champion_count=0)[0] == []
    with pytest.raises(UsageError, match="morrow experiment stop"):
        record_decision(workspace, "reject", "a test", "", version=2)
    record_decision(workspace, "approve", "a test", "", version=2)
    with pytest.raises(UsageError, match="morrow experiment stop"):
        record_decision(workspace, "rollback", "a test", "")
    stop_experiment(workspace)
    assert record_decision(workspace, "rollback", "a test", "") == 1


def test_rollback_and_serving_need_neither_mlflow_nor_valid_settings(workspace_runner, workspace, registry):
    expected_lists = Recommender.open(workspace.root).recommend(["u001", "u002", "u003"], 5)
    record_decision(workspace, "approve", "a test", "", version=2)
    os.truncate(workspace.state_directory / "mlflow.db", 5000)
    workspace.params_path.write_text("events: [")
    workspace_runner.run_git("-c", "user.name=a", "-c", "user.email=a", "commit", "--all", "--message=A typo")
    output = workspace_runner.run_morrow("rollback")
    assert "Version 1 is the champion again" in output and "`morrow restore` rebuilds it" in output
    assert workspace_runner.get_status()["champion"] == 1
    assert workspace_runner.get_recommendations().equals(expected_lists)


@pytest.mark.parametrize("max_file_bytes", [100, 12 * 1024])
def test_exit_code_of_rollback_says_whether_it_took_effect(workspace_runner, workspace, registry, max_file_bytes):
    record_decision(workspace, "approve", "a test", "", version=2)
    process = workspace_runner.start_morrow(
        "rollback", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    )
    output = process.communicate()[0]
    assert (process.returncode, registry.get_champion()) == ((1, 2) if max_file_bytes == 100 else (0, 1)), output


def test_lock_files_of_killed_git_do_not_block_decision(workspace_runner, workspace):
    for name in ("index.lock", "refs/heads/main.lock"):
        (workspace.root / ".git" / name).touch()
    assert record_decision(workspace, "approve", "a test", "", version=2) == 2
    assert workspace_runner.run_git("status", "--porcelain") == ""


def test_decision_and_rebuilt_files_are_flushed_to_disk(workspace, registry, monkeypatch):
    def record_fsync(descriptor):
        synced_paths.add(Path(f"/proc/self/fd/{descriptor}").readlink())
        fsync(descriptor)

    fsync, synced_paths = os.fsync, set()
    model_path = registry.get_package_directory(2) / "artifacts" / "version" / "objectives" / "conversion.txt"
    model_path.unlink()
    monkeypatch.setattr(os, "fsync", record_fsync)
    record_decision(workspace, "approve", "a test", "", version=2)
    assert {model_path, model_path.parent, workspace.root / ".git" / "refs" / "heads"} <= synced_paths


def test_read_commands_write_nothing_and_leave_moved_alias_pending(workspace_runner, workspace, registry):
    MlflowRegistry(workspace).client.set_registered_model_alias("morrow", "champion", "2")
    files = workspace_runner.read_files(".git", ".morrow/versions", ".morrow/records")
    assert workspace_runner.get_status()["champion"] == workspace_runner.get_audit()["version"] == 1
    assert workspace_runner.read_files(".git", ".morrow/versions", ".morrow/records") == files
    assert "nothing has changed" in workspace_runner.run_morrow("run")
    assert (registry.get_champion(), registry.read_decisions()[-1].who) == (2, "a user of MLflow")


def test_webhook_escapes_text_and_omits_url_from_errors(tmp_path, webhook, capsys):
    send_notification(Workspace(tmp_path), ApprovalSettings(webhook=webhook.url), "line 3: <!channel> & co")
    assert webhook.messages[0].endswith("line 3: &lt;!channel&gt; &amp; co")
    send_notification(Workspace(tmp_path), ApprovalSettings(webhook=f"{webhook.url}/gone"), "text")
    stderr = capsys.readouterr().err
    assert "(404)" in stderr
    assert "/hook" not in stderr
