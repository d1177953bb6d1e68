"""The evaluate and gate stages on trained versions, without mocks."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path
from statistics import fmean

import polars as pl
import pytest
from morrow.evaluation.gate.results import GateHistory
from morrow.evaluation.gate.settings import GateSettings
from morrow.evaluation.gate.stage import run_gate_checks
from morrow.evaluation.holdout import stage
from morrow.evaluation.holdout.evaluate import evaluate_version
from morrow.evaluation.holdout.heuristic_baselines import HeuristicBaselines, read_order_history
from morrow.evaluation.holdout.pointwise import describe_basis, score_day
from morrow.evaluation.metrics.aggregation import aggregate_metrics
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.events.log import EventLog
from morrow.features.offline.store import OfflineStore
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stage, run_stages
from morrow.ranking.recommender import Recommender
from morrow.ranking.scoring.objectives import ColumnObjective
from morrow.ranking.version import Version
from morrow.training.datasets.labels import compute_labels
from morrow.workspace.errors import UsageError
from morrow.workspace.paths import Workspace
from morrow.workspace.plugin_loader import Plugins
from sklearn.metrics import ndcg_score, roc_auc_score

DAY = date(2024, 1, 22)
SETTINGS = compose_settings({"objectives.retention_days": 5, "objectives.trees": 40})
GATE_SETTINGS = GateSettings()
IS_HOLDOUT_DAY = pl.col("timestamp").dt.date() == DAY


@dataclass
class EvaluationHarness:
    """Two model directories: `impressions_model`, and `orders_model`, trained on orders only and a day earlier."""

    events: pl.DataFrame
    items: pl.DataFrame
    workspace: Workspace
    impressions_model: Path
    orders_model: Path

    def run_evaluation(self, output_directory, challenger, champion=None, events=None, gate=GATE_SETTINGS, day=DAY):
        """Run the evaluate stage. `events` replaces `self.events`, and may differ from it only from DAY onward."""
        log = (
            EventLog(self.workspace.log_directory)
            if events is None
            else write_log(events, self.items, output_directory / "log")
        )
        return stage.write_evaluation(
            log,
            self.workspace.aggregates_directory,
            challenger,
            champion,
            day,
            gate,
            0,
            output_directory,
            output_directory / "metrics.json",
        )

    def open_store(self, day=DAY):
        return OfflineStore(EventLog(self.workspace.log_directory), self.workspace.aggregates_directory, day)

    def score_models(self, **model_directories):
        open_store = self.open_store()
        recommenders = {
            role: Recommender(Version.load(model_directory), open_store)
            for role, model_directory in model_directories.items()
        }
        return score_day(EventLog(self.workspace.log_directory), open_store, recommenders, GATE_SETTINGS, 0)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    simulation = simulate(23, users=1200, items=40, random_share=0.3)
    impressions_workspace, orders_workspace = (Workspace(tmp_path_factory.mktemp(name)) for name in ("full", "orders"))
    orders = simulation.events.filter("ordered").select("user_id", "item_id", "timestamp", "value")
    for workspace, events, day in (
        (impressions_workspace, simulation.events, DAY),
        (orders_workspace, orders, DAY - timedelta(1)),
    ):
        write_log(events, simulation.items, workspace.log_directory)
        run_stages(workspace, SETTINGS, day, first="features", last="weights")
    run_stage("features", impressions_workspace, SETTINGS, DAY)
    return EvaluationHarness(
        simulation.events,
        simulation.items,
        impressions_workspace,
        impressions_workspace.models_directory,
        orders_workspace.models_directory,
    )


@pytest.fixture(scope="module")
def first_evaluation(harness, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("first")
    return harness.run_evaluation(output_directory, harness.impressions_model), output_directory


def run_gate(evaluation, settings=GATE_SETTINGS):
    result = run_gate_checks(evaluation, GateHistory(), settings)
    return result.verdict, {check.name: check.status for check in result.checks}


def test_first_version_passes_and_reports_all_documented_metrics(harness, first_evaluation):
    evaluation, output_directory = first_evaluation
    verdict, checks = run_gate(evaluation)
    assert (verdict, checks["conversion_margin"], checks["package"]) == ("passed", "skipped", "passed")
    metrics = json.loads((output_directory / "metrics.json").read_text())
    metric_names = (
        "conversion_auc retention_auc basket_value_mae map_at_50 policy_map_at_50 service_quality_auc novelty_item"
    )
    group_metric_names = {f"{name}_{group}" for name in ("diversity", "serendipity") for group in ("topic", "provider")}
    assert {*metric_names.split(), *group_metric_names, "novelty_provider"} <= set(metrics)
    assert metrics["conversion_auc"] > metrics["conversion_auc_without_position"] > metrics["popular_auc"]
    assert evaluation.simulated
    text = (output_directory / "evidence.json").read_text()
    assert not [user for user in harness.events["user_id"].drop_nulls().unique() if f'"{user}"' in text]


def test_auc_and_calibration_match_holdout_impressions(harness, first_evaluation):
    rows = EventLog(harness.workspace.log_directory).read(DAY, DAY).filter("shown").drop_nulls("user_id")
    recommender = Recommender(Version.load(harness.impressions_model), harness.open_store())
    for name, logged_positions in {"conversion_auc": True, "conversion_auc_without_position": False}.items():
        predicted = recommender.predict(rows, logged_positions=logged_positions)["conversion"]
        assert first_evaluation[0][name].value == pytest.approx(roc_auc_score(rows["ordered"], predicted))
    bins = first_evaluation[0].calibration["challenger"]
    assert sum(calibration_bin.rows for calibration_bin in bins) == len(rows)
    assert sum(calibration_bin.rows * calibration_bin.observed for calibration_bin in bins) == pytest.approx(
        rows["ordered"].sum()
    )
    predicted_per_bin = first_evaluation[0]["calibration"].value * rows["ordered"].sum() / 10
    assert [calibration_bin.rows * calibration_bin.predicted for calibration_bin in bins] == pytest.approx(
        [predicted_per_bin] * 10, abs=1
    )


def test_request_metrics_match_scikit_learn_by_session_and_by_buyer(harness, first_evaluation):
    impressions = EventLog(harness.workspace.log_directory).read(DAY, DAY).filter("shown").drop_nulls("user_id")
    recommender = Recommender(Version.load(harness.impressions_model), harness.open_store())
    impressions = impressions.with_columns(label="ordered", challenger=recommender.predict(impressions)["conversion"])
    scored = harness.score_models(challenger=harness.orders_model)
    for evaluation, rows, key in (
        (first_evaluation[0], impressions, "session_id"),
        (aggregate_metrics(scored), scored.conversion, "user_id"),
    ):
        requests = [table for table in rows.partition_by(key) if table["label"].n_unique() == 2]
        aucs = [roc_auc_score(table["label"], table["challenger"]) for table in requests]
        ndcgs = [ndcg_score([table["label"].to_list()], [table["challenger"].to_list()]) for table in requests]
        assert evaluation["request_auc"].value == pytest.approx(fmean(aucs))
        assert evaluation["request_ndcg"].value == pytest.approx(fmean(ndcgs))


def test_retention_is_evaluated_on_day_whose_horizon_closes(harness):
    orders = harness.events.filter("ordered").drop_nulls("user_id").with_columns(day=pl.col("timestamp").dt.date())
    buyers = set(orders.filter(pl.col("day") == DAY - timedelta(5))["user_id"])
    retained_users = set(orders.filter(pl.col("day").is_between(DAY - timedelta(4), DAY))["user_id"])
    retention_rows = harness.score_models(challenger=harness.impressions_model).objectives["retention_auc"]
    assert dict(retention_rows.select("user_id", "label").iter_rows()) == {
        user: user in retained_users for user in buyers
    }
    assert Version.load(harness.impressions_model).models.summary.fits["retention"].last < DAY - timedelta(5)


def test_output_is_byte_identical_after_shuffling_rows_and_changing_later_days(harness, first_evaluation, tmp_path):
    is_later_day = pl.col("timestamp").dt.date() > DAY
    events = harness.events.with_columns(item_id=pl.when(is_later_day).then(pl.lit("sim-other")).otherwise("item_id"))
    harness.run_evaluation(tmp_path, harness.impressions_model, events=events.sample(fraction=1, shuffle=True, seed=1))
    for name in ("evidence.json", "metrics.json"):
        assert (tmp_path / name).read_bytes() == (first_evaluation[1] / name).read_bytes()


def test_version_compared_with_itself_has_zero_differences_and_passes(harness, tmp_path):
    evaluation = harness.run_evaluation(tmp_path, harness.impressions_model, harness.impressions_model)
    differences = [estimate for name, estimate in evaluation.estimates.items() if name.endswith("_gain")] + [
        *evaluation.slices.values()
    ]
    assert len(differences) > 20
    assert {(estimate.value, estimate.error) for estimate in differences} == {(0, 0)}
    assert {name.split()[0] for name in evaluation.slices} == {"tenure", "city", "device"}
    assert run_gate(evaluation)[0] == "passed"


def test_versions_with_different_features_are_compared_on_same_rows(harness, first_evaluation, tmp_path):
    evaluation = harness.run_evaluation(tmp_path, harness.impressions_model, harness.orders_model)
    assert evaluation["conversion_auc"] == first_evaluation[0]["conversion_auc"]
    difference = evaluation["conversion_auc_without_position"].value - evaluation["champion_conversion_auc"].value
    assert evaluation["conversion_auc_gain"].value == pytest.approx(difference)
    assert difference != 0
    checks = run_gate(evaluation)[1]
    assert (checks["calibration"], checks["log_loss"], checks["service_quality"]) == ("passed", "skipped", "skipped")


def test_position_aware_versions_are_compared_at_logged_positions(harness):
    scored = harness.score_models(challenger=harness.impressions_model, champion=harness.impressions_model)
    rows = scored.conversion.with_columns(pl.col("champion_placed").reverse())
    evaluation = aggregate_metrics(replace(scored, conversion=rows))
    difference = roc_auc_score(rows["label"], rows["challenger_placed"]) - roc_auc_score(
        rows["label"], rows["champion_placed"]
    )
    assert evaluation["conversion_auc_gain"].value == pytest.approx(difference)
    assert evaluation["conversion_auc_without_position_gain"].value == 0


def test_orders_only_model_is_evaluated_on_union_of_candidates(harness, tmp_path):
    restricted_model = shutil.copytree(harness.orders_model, tmp_path / "narrow")
    candidates = {"own": 3, "policy": 2, "similar": 0, "popular": 2, "new": 0}
    (restricted_model / "weights" / "ranking.json").write_text(json.dumps({"candidates": candidates}))
    scored = harness.score_models(challenger=restricted_model, champion=harness.impressions_model)
    rows, orders = scored.conversion, harness.events.filter(IS_HOLDOUT_DAY, "ordered").drop_nulls("user_id")
    for role, model_directory in {"challenger": restricted_model, "champion": harness.impressions_model}.items():
        retrieved = Recommender(Version.load(model_directory), harness.open_store()).retrieve_candidates(
            orders["user_id"]
        )
        assert set(rows.filter(f"{role}_own").select("user_id", "item_id").iter_rows()) == set(retrieved.iter_rows())
    ordered_pairs = set(orders.select("user_id", "item_id").iter_rows())
    assert rows["label"].to_list() == [pair in ordered_pairs for pair in rows.select("user_id", "item_id").iter_rows()]

    with_champion, without_champion = (
        aggregate_metrics(scored),
        aggregate_metrics(harness.score_models(challenger=restricted_model)),
    )
    assert with_champion.rows == "candidates"
    assert with_champion["conversion_auc"].value == pytest.approx(without_champion["conversion_auc"].value)
    assert with_champion.figures["rows"] > without_champion.figures["rows"]


def test_baselines_rank_by_recent_orders_and_decayed_user_history(harness):
    store = harness.open_store()
    orders = EventLog(harness.workspace.log_directory).read(None, DAY - timedelta(1)).filter("ordered")
    baselines = HeuristicBaselines.from_store(store, read_order_history(store, store.users))
    user = orders["user_id"].drop_nulls().mode().min()
    decayed_counts = {}
    for item, day in set(orders.filter(pl.col("user_id") == user).select("item_id", "day").iter_rows()):
        decayed_counts[item] = decayed_counts.get(item, 0) + 0.5 ** ((DAY - day).days / 90)
    lists = baselines.build_lists(pl.Series([user]), 30)
    assert lists["popular"]["item_id"][0] in orders["item_id"].mode()
    assert lists["own_history"]["item_id"][: len(decayed_counts)].to_list() == sorted(
        decayed_counts, key=decayed_counts.get, reverse=True
    )
    assert lists["own_history"]["rank"].to_list() == list(range(1, 31))


@pytest.mark.parametrize("defect", ["constant", "reversed", "nan", "one nan"])
def test_uninformative_model_never_passes(harness, defect):
    scored, score = harness.score_models(challenger=harness.impressions_model), pl.col("challenger")
    settings = GateSettings(package=None)
    corrupted_score = {
        "constant": score.mean(),
        "reversed": score.reverse(),
        "nan": score * float("nan"),
        "one nan": pl.when(pl.int_range(pl.len()) == 7).then(float("nan")).otherwise(score),
    }[defect]
    assert run_gate(aggregate_metrics(scored), settings)[0] == "passed"
    rows = scored.conversion.with_columns(challenger=corrupted_score, challenger_placed=corrupted_score)
    assert run_gate(aggregate_metrics(replace(scored, conversion=rows)), settings)[0] != "passed"


@pytest.mark.parametrize("model_name", ["impressions_model", "orders_model"])
@pytest.mark.parametrize(
    "is_dropped", [IS_HOLDOUT_DAY & pl.col("ordered"), IS_HOLDOUT_DAY], ids=["orders", "everything"]
)
def test_day_without_orders_is_inconclusive(harness, tmp_path, model_name, is_dropped):
    evaluation = harness.run_evaluation(
        tmp_path, getattr(harness, model_name), harness.orders_model, events=harness.events.filter(~is_dropped)
    )
    result = run_gate_checks(evaluation, GateHistory(), GATE_SETTINGS)
    assert (result.verdict, result.reasons) == (
        "inconclusive",
        [f"No order on {DAY} can be used to evaluate the challenger."],
    )
    assert "conversion_auc" not in json.loads((tmp_path / "metrics.json").read_text())


def test_day_without_impressions_is_inconclusive(harness, tmp_path):
    evaluation = harness.run_evaluation(
        tmp_path, harness.impressions_model, events=harness.events.filter(~IS_HOLDOUT_DAY | pl.col("ordered"))
    )
    assert run_gate(evaluation)[0] == "inconclusive"


@pytest.mark.parametrize("propensity", [0, 1e-9])
def test_invalid_propensity_never_passes(harness, tmp_path, propensity):
    is_selected = pl.col("event_id") == harness.events.filter(IS_HOLDOUT_DAY, "random")["event_id"].min()
    events = harness.events.with_columns(
        propensity=pl.when(is_selected).then(float(propensity)).otherwise("propensity")
    )
    verdict, checks = run_gate(harness.run_evaluation(tmp_path, harness.impressions_model, events=events))
    assert (verdict, checks["replay"]) == ("inconclusive", "inconclusive")


def test_replay_prefers_model_whose_top_item_is_ordered(harness, tmp_path):
    users = harness.events["user_id"].drop_nulls().unique().sort()
    recommender = Recommender(Version.load(harness.impressions_model), harness.open_store())
    top_items = recommender.recommend(users.to_frame().with_columns(hour=0), k=2, greedy=True)
    # Each user has one impression of their rank-1 item and one of their rank-2 item, and orders only the first.
    pages = top_items.select(
        "user_id",
        "item_id",
        timestamp=pl.lit(DAY).cast(pl.Datetime("us", "UTC")),
        session_id=pl.format("{}-{}", "user_id", "rank"),
        row=0,
        slot=0,
        random=True,
        propensity=0.5,
        viewed=True,
        ordered=pl.col("rank") == 1,
    )
    evaluation = harness.run_evaluation(tmp_path, harness.impressions_model, harness.orders_model, events=pages)
    assert evaluation["replay_conversion"].value == pytest.approx(1)
    assert evaluation.get_metrics()["conversion_snips"] == pytest.approx(1)
    assert evaluation["replay_conversion_gain"].get_lower_bound(0.01) > 0


def test_large_day_is_sampled_by_user(harness, first_evaluation, tmp_path):
    evaluation = harness.run_evaluation(
        tmp_path, harness.impressions_model, gate=GateSettings(max_users=30, max_impressions=1000)
    )
    assert evaluation["map_at_50"].users == 30
    assert 700 < evaluation.figures["rows"] < 1300 < first_evaluation[0].figures["rows"]


def test_package_with_missing_file_or_changed_score_is_rejected(harness, tmp_path, monkeypatch):
    original_package = stage.export_mlflow_model

    def shift_intercept(model_directory):
        summary = json.loads((model_directory / "summary.json").read_text())
        summary["fits"]["conversion"]["intercept"] += 0.001
        (model_directory / "summary.json").unlink()  # It is a hard link to the shared fixture's file.
        (model_directory / "summary.json").write_text(json.dumps(summary))

    for corrupt_model in (shift_intercept, lambda model_directory: (model_directory / "conversion.txt").unlink()):

        def write_corrupt_package(model_directory, destination, corrupt_model=corrupt_model):
            original_package(model_directory, destination)
            corrupt_model(next(destination.rglob("objectives")))

        monkeypatch.setattr(stage, "export_mlflow_model", write_corrupt_package)
        verdict, checks = run_gate(harness.run_evaluation(tmp_path, harness.impressions_model))
        assert (verdict, checks["package"]) == ("rejected", "rejected")


def test_champion_that_raises_does_not_block_challenger(harness, tmp_path):
    champion_directory = shutil.copytree(harness.orders_model, tmp_path / "champion")
    model_path = champion_directory / "objectives" / "conversion.txt"
    model_path.write_text(model_path.read_text().replace("user_item_faded_14d", "removed_feature"))
    evaluation = harness.run_evaluation(tmp_path, harness.impressions_model, champion_directory)
    result = run_gate_checks(evaluation, GateHistory(), GATE_SETTINGS)
    assert (result.verdict, result.alarms[0].name) == ("passed", "decay")
    assert "The champion raised MorrowError" in result.reasons[0]


def test_evaluation_on_training_day_raises_usage_error(harness, tmp_path):
    with pytest.raises(UsageError, match="champion was trained on 2024-01-21"):
        harness.run_evaluation(tmp_path, harness.orders_model, harness.impressions_model, day=DAY - timedelta(1))
    assert not list(tmp_path.iterdir())


def evaluate_objects(harness, challenger, champion=None):
    log = EventLog(harness.workspace.log_directory)
    return evaluate_version(log, harness.open_store(), challenger, champion, GATE_SETTINGS, 0)


def test_core_equals_stage_without_package_check_and_writes_nothing(harness, first_evaluation):
    paths = set(harness.workspace.root.rglob("*"))
    evaluation = evaluate_objects(harness, Version.load(harness.impressions_model))
    assert set(harness.workspace.root.rglob("*")) == paths
    expected = json.loads(first_evaluation[0].model_dump_json())
    del expected["figures"]["package_difference"]
    assert json.loads(evaluation.model_dump_json()) == expected


@pytest.mark.parametrize(
    ("module", "excluded"),
    [
        ("holdout.evaluate", "mlflow"),
        ("gate.settings", "polars"),
        ("gate.settings", "morrow.evaluation.gate.guardrails"),
    ],
)
def test_module_does_not_import_unneeded_dependency(module, excluded):
    code = f"import sys, morrow.evaluation.{module}; assert {excluded!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def load_with_plugin_objective(model_directory, output_directory, name, source):
    """Return the version with a plug-in objective `name` that has the label and trees of the built-in `source`."""
    directory = shutil.copytree(model_directory, output_directory) / "objectives"
    summary = json.loads((directory / "summary.json").read_text())
    fit = summary["fits"][name] = summary["fits"][source]
    (directory / "summary.json").write_text(json.dumps(summary))
    shutil.copy(directory / f"{source}.txt", directory / f"{name}.txt")
    column = {"basket_value": "basket", "retention": "retained", "service_quality": "fulfilled"}[source]
    plugin = (
        "from morrow.ranking.scoring.objectives import ColumnObjective\n"
        f"COMPONENTS = [ColumnObjective({name!r}, {fit['link']!r}, {column!r})]"
    )
    Plugins({"objective.py": plugin}).save(directory)
    return Version.load(output_directory)


@pytest.mark.parametrize(
    ("source", "statistic"), [("basket_value", "mae"), ("retention", "auc"), ("service_quality", "auc")]
)
def test_plugin_objective_is_evaluated_like_builtin_with_same_label(harness, tmp_path, source, statistic):
    version = load_with_plugin_objective(harness.impressions_model, tmp_path / "version", "custom", source)
    evaluation = evaluate_objects(harness, version, version)
    assert evaluation[f"custom_{statistic}"].is_defined
    for pattern in ("{}_{}", "champion_{}_{}", "{}_{}_gain"):
        assert evaluation[pattern.format("custom", statistic)] == evaluation[pattern.format(source, statistic)]


def test_plugin_objective_is_not_compared_with_champion_that_lacks_its_name_or_link(harness, tmp_path):
    challenger, other_link = (
        load_with_plugin_objective(harness.impressions_model, tmp_path / source, "custom", source)
        for source in ("basket_value", "service_quality")
    )
    for champion in (other_link, Version.load(harness.impressions_model)):
        evaluation = evaluate_objects(harness, challenger, champion)
        assert [name for name in evaluation.estimates if "custom" in name] == ["custom_mae"]
        assert evaluation.absent["champion_custom_mae"] == "The champion does not predict the same custom."


def test_plugin_objective_cannot_replace_metric(harness, tmp_path):
    version = load_with_plugin_objective(harness.impressions_model, tmp_path / "version", "popular", "service_quality")
    with pytest.raises(UsageError, match="popular_auc"):
        evaluate_objects(harness, version)


@pytest.mark.parametrize("name", ["delivery_fee", "conversion", "basket", "retained"])
def test_plugin_objective_cannot_replace_column(harness, name):
    log = EventLog(harness.workspace.log_directory)
    with pytest.raises(UsageError, match=f"objective '{name}' has the name of a column"):
        compute_labels(log, DAY, DAY, DAY, 5, objectives=[ColumnObjective(name, "log", "value")])


def test_basis_names_plugin_retrievers_only_if_rows_are_candidates(harness):
    source = (
        "from morrow.workspace.components import Component\n"
        "class Stub(Component):\n"
        "    def __init__(self, kind, name): self.kind, self.name = kind, name\n"
        "COMPONENTS = [Stub('retriever', 'trending'), Stub('carousel', 'sale'), Stub('retriever', 'nearby')]"
    )
    plugins, version = Plugins({"stubs.py": source}), Version.load(harness.orders_model)
    assert describe_basis(version) == f"candidates {version.settings.candidates}"
    assert describe_basis(replace(version, plugins=plugins)) == f"{describe_basis(version)} + trending, nearby"
    assert describe_basis(replace(Version.load(harness.impressions_model), plugins=plugins)) == "impressions"
