"""A daily run from ingestion to approval, through the real CLI and the real tools."""

import json
import os
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from morrow.flows.stages.entrypoints import STAGES
from morrow.workspace.lock import acquire_lock
from morrow.workspace.paths import Workspace


def test_first_run_uses_last_complete_day_and_awaits_approval(one_day_template):
    assert one_day_template.status_before_approval["champion"] is None
    (version,) = one_day_template.status_before_approval["versions"]
    assert (version["version"], version["date"], version["verdict"]) == (
        1,
        str(one_day_template.get_date(20)),
        "passed",
    )
    assert version["metrics"]["conversion_auc"] > 0.8
    assert {"basket_value_mae", "retention_auc", "map_at_50", "policy_map_at_50"} <= version["metrics"].keys()
    assert "morrow approve 1" in one_day_template.first_run_output
    assert not [
        word for word in ("INFO", "WARNING", "Warning", "Traceback") if word in one_day_template.first_run_output
    ]


def test_champion_recommends_planted_preferred_items(one_day_template):
    recommendations = one_day_template.get_recommendations(users=["u001", "u002", "nobody"])
    assert recommendations.columns[:4] == ["user_id", "item_id", "rank", "score"]
    assert recommendations["rank"].to_list() == [1, 2, 3, 4, 5] * 3
    for user in (1, 2):
        preferred_items = {f"i{7 * user + offset:02}" for offset in range(5)}
        assert len(preferred_items & set(recommendations.filter(user_id=f"u{user:03}")["item_id"])) >= 4


def test_missed_days_run_once_each_in_order(three_day_template):
    assert [version["date"] for version in three_day_template.get_status()["versions"]] == [
        str(three_day_template.get_date(n)) for n in (20, 21, 22)
    ]
    assert three_day_template.run_git("tag").split() == ["v1", "v2", "v3"]
    assert [
        (three_day_template.get_audit(version)["parent"], three_day_template.get_audit(version)["rival"])
        for version in (2, 3)
    ] == [(1, 1), (2, 1)]


def test_prefect_records_task_run_for_each_stage(one_day_template):
    with closing(sqlite3.connect(one_day_template.root / ".morrow" / "prefect" / "prefect.db")) as database:
        tasks = database.execute("SELECT name, state_type FROM task_run ORDER BY start_time").fetchall()
    assert tasks == [(name, "COMPLETED") for name in ("pin", *STAGES, "commit", "materialize", "register", "approval")]


def test_run_outputs_are_hard_linked_to_dvc_cache_and_served_files_are_not(one_day_template):
    def collect_inodes(*patterns):
        return {
            path.stat().st_ino for pattern in patterns for path in one_day_template.root.glob(pattern) if path.is_file()
        }

    output_inodes = collect_inodes("data/**/*.parquet", "models/**/*", "evidence/*")
    cache_inodes = collect_inodes(".dvc/cache/**/*")
    # DVC copies a file whose content is already cached.
    assert len(output_inodes) > 50 and len(output_inodes - cache_inodes) <= 3
    assert cache_inodes.isdisjoint(collect_inodes(".morrow/versions/**/*"))


def test_plain_dvc_and_git_commands_work(workspace_runner):
    assert workspace_runner.run_git("status", "--porcelain") == ""
    assert "up to date" in workspace_runner.run_dvc("status")
    assert "conversion_auc" in workspace_runner.run_dvc("metrics", "diff", "v1", "v2")
    workspace_runner.set_param("gate.min_auc", 0.999)
    output = workspace_runner.run_dvc("repro", "--single-item", "gate")
    assert "Running stage 'gate'" in output
    assert json.loads((workspace_runner.root / "metrics" / "gate.json").read_text())["verdict"] == "rejected"


def test_rerun_of_completed_day_trains_nothing(workspace_runner):
    head_commit = workspace_runner.run_git("rev-parse", "HEAD")
    assert "nothing has changed" in workspace_runner.run_morrow("run")
    workspace_runner.write_source_files(24)
    output = workspace_runner.run_day(21)  # An earlier date, which the new source file postdates.
    assert "nothing was trained" in output
    assert "policy  " not in output
    assert (len(workspace_runner.get_status()["versions"]), workspace_runner.run_git("rev-parse", "HEAD")) == (
        3,
        head_commit,
    )
    assert workspace_runner.run_git("status", "--porcelain") == ""


def test_invalid_data_changes_nothing_and_is_reported(workspace_runner, webhook):
    workspace_runner.write_source_files(24)
    pl.read_csv(workspace_runner.get_source_path(23)).with_columns(pl.col("value") * 100).write_csv(
        workspace_runner.get_source_path(23)
    )
    workspace_runner.set_param("approval.webhook", "$HOOK")
    initial_state = (
        workspace_runner.get_status(),
        workspace_runner.run_git("rev-parse", "HEAD"),
        workspace_runner.read_files("data", "models", "metrics", ".morrow/feast"),
    )
    output = workspace_runner.run_morrow("run", exit_code=3, env={"HOOK": webhook.url})
    assert f"--date {workspace_runner.get_date(23)} --accept" in output
    assert "Traceback" not in output
    assert initial_state == (
        workspace_runner.get_status(),
        workspace_runner.run_git("rev-parse", "HEAD"),
        workspace_runner.read_files("data", "models", "metrics", ".morrow/feast"),
    )
    assert workspace_runner.run_git("status", "--porcelain") == "M params.yaml"
    assert "Last time, data validation failed" in workspace_runner.run_morrow("status")
    assert ["data validation failed" in message for message in webhook.messages] == [True]


def test_later_events_do_not_affect_run_outputs(one_day_template, empty_runner):
    """The events after day 20 differ and include new items. The stages also run through Python, not the CLI."""
    empty_runner.write_source_files(*range(21))
    empty_runner.write_source_files(21, 22, 23, seed=1)
    pl.read_csv(empty_runner.get_source_path(22)).with_columns(pl.col("sku") + "x", value=9e3).write_csv(
        empty_runner.get_source_path(22)
    )
    empty_runner.init_workspace()
    script = """
import datetime, pathlib
from morrow.flows import settings
from morrow.flows.stages import entrypoints
from morrow.workspace.paths import Workspace
workspace = Workspace(pathlib.Path.cwd())
entrypoints.run_stages(workspace, settings.load_settings(workspace), datetime.date(2024, 3, 21))
"""
    empty_runner.run_python(script)
    directories = ("models", "evidence", "data/log", "data/totals")
    actual_files, expected_files = empty_runner.read_files(*directories), one_day_template.read_files(*directories)
    assert len(actual_files) > 50
    assert [name for name in actual_files | expected_files if actual_files.get(name) != expected_files.get(name)] == []


def test_features_are_point_in_time_correct(three_day_template, tmp_path):
    day_indices = [20, 3, 23]
    timestamps = [f"{three_day_template.get_date(day_index)} 23:00:00" for day_index in day_indices]
    pl.DataFrame({"user_id": "u001", "item_id": "i07", "timestamp": timestamps}).write_csv(tmp_path / "rows.csv")
    three_day_template.run_morrow("features", "--rows", tmp_path / "rows.csv", "--output", tmp_path / "out.csv")
    has_ordered = [
        not pl.read_csv(three_day_template.get_source_path(n)).filter(customer="u001").is_empty() for n in range(23)
    ]
    expected = [sum(has_ordered[max(0, day_index - 7) : day_index]) for day_index in day_indices]
    assert pl.read_csv(tmp_path / "out.csv")["user_orders_7d"].to_list() == expected


def test_mlflow_loads_champion_of_moved_workspace(workspace_runner):
    expected = workspace_runner.get_recommendations("--k", 50, users=["u001"])
    script = """
import mlflow, pandas
mlflow.set_tracking_uri("sqlite:///.morrow/mlflow.db")
client = mlflow.MlflowClient()
challenger = client.get_model_version_by_alias("morrow", "challenger")
assert challenger.version == 3 and client.get_run(challenger.run_id).data.metrics["conversion_auc"] > 0.8
assert "my%20shop" in challenger.source
model = mlflow.pyfunc.load_model("models:/morrow@champion")
model.predict(pandas.DataFrame({"user_id": ["u001"]})).to_parquet("../mlflow.parquet")
"""
    workspace_runner.run_python(script, env={"MLFLOW_DISABLE_TELEMETRY": "true"})
    assert pl.read_parquet(workspace_runner.root.parent / "mlflow.parquet").equals(expected)
    assert not list((workspace_runner.root / ".morrow").rglob("*.pkl"))


def test_concurrent_run_reports_lock_owner_and_waits(workspace_runner):
    workspace_runner.get_status()
    with acquire_lock(Workspace(workspace_runner.root), "run", "the nightly run"):
        process = workspace_runner.start_morrow("run")
        assert f"Waiting for the nightly run (process {os.getpid()}" in process.stdout.readline()
        assert "In progress: the nightly run" in workspace_runner.run_morrow("status")
        assert process.poll() is None
    assert "nothing has changed" in process.communicate()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--date", "31/10/2017"], "not a date"),
        (["run", "--accept", "A sale"], "needs --date"),
        (["approve", "9"], "no version 9"),
        (["approve", "1", "--override"], "needs a --reason"),
        (["rollback"], "no earlier champion"),
        (["reject", "1"], "is the champion"),
        (["-C", "..", "status"], "not a workspace"),
        (["init", ".", "--events", "source", "--column", "timestamp=when"], "a workspace already"),
        (["init", "../other", "--events", "source", "--column", "user_id=buyer"], '"customer", "sku", "when"'),
        (["init", "../other", "--events", "source", "--set", "policy.entropi=1"], "no such setting"),
        (["init", "../other", "--events", "source", "--column", "buyer"], "ROLE=NAME"),
        (["backtest", "--from", "2024-03-02", "--to", "2024-03-01"], "is after"),
    ],
)
def test_invalid_arguments_exit_with_code_2_and_change_nothing(one_day_template, arguments, message):
    output = one_day_template.run_morrow(*arguments, exit_code=2)
    assert message in output
    assert "Traceback" not in output
    assert not (one_day_template.root.parent / "other").exists()
    assert one_day_template.run_git("status", "--porcelain") == ""


def test_unsupported_workspace_format_is_rejected(empty_runner):
    (empty_runner.root / "morrow.json").write_text('{"format": 99}')
    assert "format 99" in empty_runner.run_morrow("status", exit_code=2)
    assert "Traceback" in empty_runner.run_morrow("--verbose", "status", exit_code=2)
