import json
from datetime import UTC, datetime, time

import polars as pl
import pytest
from fastapi.testclient import TestClient
from morrow.evaluation.experiments import assignment
from morrow.evaluation.experiments.settings import ExperimentSettings
from morrow.flows.registry import experiments
from morrow.flows.settings import load_settings
from morrow.serving.app import create_app
from morrow.serving.model_manager import ModelManager
from morrow.serving.service import RecommendationService
from morrow.workspace.errors import MorrowError
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from registry_records import append_decision, init_registry, write_ledger


def test_experiment_starts_assigns_analyses_and_stops(one_day_runner, tmp_path):
    runner, arms = one_day_runner, ("--arm", "control:weights=none", "--arm", "richer:version=1,basket_value=0.5")
    assert "50.0% of users get version 1 with basket_value 0.5" in runner.run_morrow(
        "experiment", "start", "baskets", *arms, "--start", runner.get_date(14)
    )
    assert "baskets is running" in runner.run_morrow("experiment", "start", "other", *arms, exit_code=2)

    pl.DataFrame({"user_id": [f"u{n:03}" for n in range(200)]}).write_csv(tmp_path / "users.csv")
    runner.run_morrow("experiment", "assign", "--users", tmp_path / "users.csv", "--output", tmp_path / "arms.csv")
    arm_sizes = dict(pl.read_csv(tmp_path / "arms.csv")["arm"].value_counts().iter_rows())
    result = json.loads(runner.run_morrow("experiment", "analyse", "--json"))
    assert result["users"] == pytest.approx({name: arm_sizes[f"baskets/{name}"] for name in result["users"]}, abs=3)
    assert (result["first"], result["last"], result["simulated"]) == (
        str(runner.get_date(17)),
        str(runner.get_date(20)),
        False,
    )
    assert result["comparisons"]["richer"]["effects"]["orders_per_user"]["finding"] == "no clear difference"
    assert "Kolmogorov-Smirnov" in runner.run_morrow("experiment", "analyse", "baskets")

    runner.run_morrow("experiment", "stop")
    assert assignment.find_active_experiment(Workspace(runner.root), ExperimentSettings()) is None
    assert runner.run_git("log", "-2", "--format=%s").splitlines() == [
        "Stop experiment baskets",
        "Start experiment baskets",
    ]
    assert "already an experiment" in runner.run_morrow("experiment", "start", "baskets", *arms, exit_code=2)


@pytest.mark.parametrize(
    ("name", "arms", "message"),
    [
        ("../up", ["a", "b"], "name"),
        ("holdback-1", ["a", "b"], "reserved for automatic rollback"),
        ("x", ["a"], "at least 2"),
        ("x", ["a", "a"], "same name"),
        ("x", ["a", "b:share=0"], "share"),
        ("x", ["a", "b:basket_value=nan"], "finite"),
        ("x", ["a", "b:basket_value=-1"], "greater than or equal to 0"),
        ("x", ["a", "b:baskets=1"], "'baskets' cannot be used"),
        ("x", ["a", "b:7"], "has no '='"),
        ("x", ["a", "b:version=9"], "no version 9"),
        ("x", ["a", "b:service_quality=1"], "off in version 1"),
    ],
)
def test_invalid_experiment_is_rejected_and_writes_no_files(one_day_template, name, arms, message):
    with pytest.raises(MorrowError, match=message):
        experiments.start_experiment(Workspace(one_day_template.root), name, arms)
    assert not (one_day_template.root / "experiments").exists()


def test_rejected_version_cannot_be_experiment_arm(workspace_runner):
    workspace_runner.run_morrow("reject", 2, "--reason", "No")
    assert "cannot be an arm" in workspace_runner.run_morrow(
        "experiment", "start", "x", "--arm", "a", "--arm", "b:version=2", exit_code=4
    )


def test_only_recently_approved_champion_has_holdback(tmp_path):
    workspace, rollback_settings = init_registry(Workspace(tmp_path)), ExperimentSettings(auto_rollback=True)

    def decide_and_get_arms(action, version, year=None):
        timestamp = datetime(year, 1, 1, tzinfo=UTC) if year else datetime.now(UTC)
        append_decision(workspace, action, version, when=timestamp)
        experiment = assignment.find_active_experiment(workspace, rollback_settings)
        return experiment and [(arm.version, arm.share) for arm in experiment.arms]

    assert decide_and_get_arms("approve", 1) is None
    assert decide_and_get_arms("approve", 2, year=2020) is None
    assert decide_and_get_arms("approve", 3) == decide_and_get_arms("reject", 4) == [(2, 0.1), (None, 0.9)]
    assert assignment.find_active_experiment(workspace, ExperimentSettings()) is None
    assert decide_and_get_arms("rollback", 3) is None
    assert decide_and_get_arms("approve", 5) == [(2, 0.1), (None, 0.9)]
    assert decide_and_get_arms("reject", 2) is None
    assert decide_and_get_arms("reject", 5) is None
    assert decide_and_get_arms("approve", 6) == [(1, 0.1), (None, 0.9)]


@pytest.mark.slow
def test_champion_that_lowers_conversion_is_rolled_back_with_reason_in_audit(workspace_runner):
    workspace_runner.set_param("experiment.auto_rollback", True)
    workspace_runner.set_param("experiment.holdback", 0.4)
    workspace_runner.run_morrow("approve", 2, "--override", "--reason", "To be taken back")
    workspace, noon = Workspace(workspace_runner.root), datetime.combine(workspace_runner.get_date(23), time(12), UTC)
    settings, registry = load_settings(workspace), Registry(workspace)
    model_manager = ModelManager(workspace, settings.store, settings.experiment)
    model_manager.refresh_state()
    client = TestClient(
        create_app(RecommendationService(workspace, model_manager, settings.serving, ()), token=None),
        "http://127.0.0.1",
    )
    for n in range(200):
        request = {"user_id": f"visitor{n}", "timestamp": noon.isoformat()}
        response = client.post("/v1/recommend", json=request | {"k": 1}).raise_for_status().json()
        if n % 5 < (4 if response["version"] == 1 else 1):
            order = {"event": "order", "item_id": response["items"][0]["item_id"], "order_id": f"web{n}", "value": 6.0}
            client.post("/v1/events", json={"events": [request | order]}).raise_for_status()

    # The log's dates are in the past, so the approval is backdated to match them.
    *earlier_decisions, approval = registry.read_decisions()
    backdated_decisions = [*earlier_decisions, approval.model_copy(update={"when": noon})]
    write_ledger(workspace, backdated_decisions)
    process = workspace_runner.start_morrow("run", "--date", workspace_runner.get_date(23))
    output = process.communicate(timeout=900)[0]
    assert "rolled back" in output, output
    assert workspace_runner.get_status()["champion"] == 1
    audit = workspace_runner.run_morrow("audit", 2)
    assert "experiment.auto_rollback" in audit
    assert "Version 2 harmed conversion" in audit
