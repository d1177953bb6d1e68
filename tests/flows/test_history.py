"""Audit, reproduce, prune and backtest."""

import json
import shutil
from datetime import datetime

import polars as pl
import pytest
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from registry_records import replace_metadata, write_ledger


def test_audit_reports_version_provenance(three_day_template):
    audit = three_day_template.get_audit(1)
    assert audit["commit"] == three_day_template.run_git("rev-parse", "v1")
    assert (len(audit["sources"]), len(audit["partitions"])) == (22, 21)
    assert audit["settings"]["objectives"]["retention_days"] == 3
    assert audit["libraries"]["polars"] == pl.__version__
    assert [decision["reason"] for decision in audit["decisions"]] == ["The first one"]
    assert {"passed", "skipped"} == {check["status"] for check in audit["gate"]}
    assert audit["data_checks"]["checks"]
    assert audit["store"]["checked_rows"] > 0

    changes = three_day_template.get_audit(1, 3)
    assert list(changes["partitions"]) == [str(three_day_template.get_date(day_index)) for day_index in (21, 22)]
    assert changes["version"]["rival"] == [None, 1]
    assert "The same in both: settings, libraries." in three_day_template.run_morrow("audit", 1, 3)


def test_audit_by_date_reports_served_and_evaluated_versions(workspace_runner):
    workspace_runner.run_morrow("approve", 3, "--override", "--reason", "For the sale")
    workspace_runner.run_morrow("rollback", "--reason", "Complaints")
    workspace_runner.set_param("events.timezone", "Asia/Tokyo")
    registry = Registry(Workspace(workspace_runner.root))
    # In Tokyo these are Friday, Tuesday morning and Thursday.
    timestamps = ["2024-03-22T03:00:00Z", "2024-03-25T22:00:00Z", "2024-03-28T03:00:00Z"]
    decisions = [
        decision.model_copy(update={"when": datetime.fromisoformat(timestamp)})
        for decision, timestamp in zip(registry.read_decisions(), timestamps, strict=True)
    ]
    write_ledger(registry.workspace, decisions)

    audits = {day: workspace_runner.get_audit(f"2024-03-{day}") for day in (21, 23, 25, 26, 28)}
    assert {
        day: (audit["version"], audit["day"]["served"], audit["day"]["judged"]) for day, audit in audits.items()
    } == {
        21: (1, [], [1]),
        23: (1, [1], [3]),
        25: (1, [1], []),
        26: (3, [1, 3], []),
        28: (1, [3, 1], []),
    }
    text = workspace_runner.run_morrow("audit", "2024-03-26")
    assert text.startswith("Tuesday 2024-03-26 (Asia/Tokyo)")
    assert "until 2024-03-28T03:00:00Z, when version 3 was rolled back" in text
    assert all(fragment in text for fragment in ("For the sale", "Complaints", "objectives.retention_days = 3"))
    assert "gate.confidence" not in text
    assert "gate.confidence = 0.95" in workspace_runner.run_morrow("audit", "--all")
    assert "No version was served or evaluated" in workspace_runner.run_morrow("audit", "2024-03-01", exit_code=2)
    assert "not a version or a date" in workspace_runner.run_morrow("audit", "tuesday", exit_code=2)


@pytest.mark.slow
def test_old_version_reproduces_after_late_data_workspace_move_and_source_deletion(workspace_runner, webhook):
    late_orders = pl.read_csv(workspace_runner.get_source_path(10)).head(5).with_columns(sku=pl.lit("i79"), value=1.5)
    late_orders.write_csv(workspace_runner.root / "source" / "late.csv")
    workspace_runner.set_param("approval.webhook", webhook.url)
    workspace_runner.run_day(23)
    assert ["version 4" in text and "awaits approval" in text for text in webhook.messages] == [True]
    assert str(workspace_runner.get_date(10)) in workspace_runner.get_audit(3, 4)["partitions"]

    shutil.rmtree(workspace_runner.root / "source")
    workspace_runner.root = workspace_runner.root.rename(workspace_runner.root.with_name("moved"))
    assert "largest difference in a prediction: 0)" in workspace_runner.run_morrow("reproduce", 1)
    assert workspace_runner.run_git("status", "--porcelain") == ""


def test_reproduce_reports_code_release_worker_and_prediction_mismatches(workspace_runner):
    workspace_runner.get_status()
    registry = Registry(Workspace(workspace_runner.root))
    metadata = registry.get_version(2)
    replace_metadata(
        registry.workspace,
        metadata.model_copy(update={"provenance": metadata.provenance.model_copy(update={"code": "0" * 16})}),
    )
    assert "Check out the source" in workspace_runner.run_morrow("reproduce", 2, exit_code=2)

    older_provenance = metadata.provenance.model_copy(update={"code": "0" * 16, "release": "morrow==0.0.1"})
    replace_metadata(registry.workspace, metadata.model_copy(update={"provenance": older_provenance}))
    assert "Install morrow==0.0.1" in workspace_runner.run_morrow("reproduce", 2, exit_code=2)
    metadata.reports["objectives"]["fits"]["conversion"]["workers"] = 3
    replace_metadata(registry.workspace, metadata)
    assert "fitted by 3 Dask workers" in workspace_runner.run_morrow("reproduce", 2, exit_code=2)

    workspace_runner.set_param("objectives.trees", 2)
    other_settings = workspace_runner.run_git("hash-object", "-w", "params.yaml")
    workspace_runner.run_git("replace", "v3:params.yaml", other_settings)
    assert "did not reproduce" in workspace_runner.run_morrow("reproduce", 3, exit_code=1)


@pytest.mark.slow
def test_prune_keeps_data_of_champions(workspace_runner):
    workspace_runner.run_day(23)
    assert "Pruned versions: 2, 3." in workspace_runner.run_morrow("prune", "--before", "2030-01-01")
    assert "pruned" in workspace_runner.run_morrow("reproduce", 2, exit_code=1)
    assert workspace_runner.get_audit(2)["verdict"] == "passed"
    assert "reproduces" in workspace_runner.run_morrow("reproduce", 1)
    assert "up to date" in workspace_runner.run_dvc("status")
    assert "nothing has changed" in workspace_runner.run_day(23)
    workspace_runner.run_day(21)


@pytest.mark.slow
def test_backtest_matches_real_runs_and_leaves_workspace_unchanged(one_day_runner, three_day_template):
    runner = one_day_runner
    runner.write_source_files(22)
    initial_state = runner.get_status(), runner.run_git("rev-parse", "HEAD"), runner.read_files("data", "models")
    assert "3 of 3 days passed" in runner.run_morrow(
        "backtest", "--from", runner.get_date(20), "--to", runner.get_date(22)
    )
    assert initial_state == (
        runner.get_status(),
        runner.run_git("rev-parse", "HEAD"),
        runner.read_files("data", "models"),
    )
    assert runner.run_git("status", "--porcelain") == ""
    results_path = runner.root / "reports" / f"backtest-{runner.get_date(20)}-{runner.get_date(22)}"
    backtest_aucs = [
        day["metrics"]["conversion_auc"] for day in json.loads(results_path.with_suffix(".json").read_text())
    ]
    assert backtest_aucs == [
        version["metrics"]["conversion_auc"] for version in three_day_template.get_status()["versions"]
    ]
    assert results_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
