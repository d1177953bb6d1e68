"""A log too large for memory is read one user partition at a time. These tests force very small partitions."""

import json
import shutil

import polars as pl
import pytest
from morrow.features.assembly import compute_point_in_time_features
from morrow.features.offline import stage as offline_stage
from morrow.features.offline import user_reader
from morrow.features.offline.files import read_manifest
from morrow.features.offline.store import OfflineStore
from morrow.features.settings import FeatureSettings
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking.scoring.models import ObjectiveModels
from morrow.training.objectives import fit as objectives_fit
from morrow.workspace.paths import Workspace
from polars.testing import assert_frame_equal

SETTINGS = compose_settings({"objectives.retention_days": 3, "objectives.max_rows": 15_000, "objectives.trees": 80})


@pytest.fixture
def enable_partitioning(monkeypatch):
    return lambda: monkeypatch.setattr(user_reader, "MAX_ROWS_PER_READ", 15_000)


@pytest.fixture
def workspace_copy(impressions_version, tmp_path):
    return Workspace(shutil.copytree(impressions_version.workspace.root, tmp_path / "copy"))


def open_store(trained_version):
    return OfflineStore(trained_version.log, trained_version.workspace.aggregates_directory, trained_version.day)


def test_partitions_contain_each_user_once_and_only_their_rows(impressions_version, enable_partitioning):
    enable_partitioning()
    store = open_store(impressions_version)
    user_partitions = []
    for user_partition in store.iter_user_partitions(store.users):
        user_partitions.append(user_partition)
        assert 0 < len(store._user_cache._cached_users.daily_aggregates.day) < 16_000
    assert len(user_partitions) > 2
    assert pl.concat(user_partitions).equals(store.users)


def test_aggregates_are_invariant_to_user_and_day_partitioning(
    impressions_version, enable_partitioning, tmp_path, monkeypatch
):
    enable_partitioning()
    monkeypatch.setattr(offline_stage, "_MAX_BATCH_BYTES", 1)
    offline_stage.update_daily_aggregates(impressions_version.log, tmp_path, impressions_version.day, FeatureSettings())
    assert read_manifest(tmp_path) == read_manifest(impressions_version.workspace.aggregates_directory)


def test_features_are_invariant_to_user_partitioning(impressions_version, enable_partitioning):
    rows = impressions_version.log.read(None, impressions_version.day, ["user_id", "item_id", "source", "day"])
    rows = rows.filter(pl.col("day").dt.day() % 8 == 0).sample(300, seed=0, shuffle=True)
    rows = pl.concat([rows, rows.head(1).with_columns(user_id=pl.lit("unknown user"))])
    unpartitioned = compute_point_in_time_features(open_store(impressions_version), rows)
    enable_partitioning()
    assert_frame_equal(
        compute_point_in_time_features(open_store(impressions_version), rows), unpartitioned, check_exact=True
    )


def test_evaluation_metrics_are_invariant_to_user_partitioning(
    impressions_version, workspace_copy, enable_partitioning
):
    def run_evaluation():
        run_stages(workspace_copy, SETTINGS, impressions_version.day, first="evaluate", last="evaluate")
        return json.loads((workspace_copy.metrics_directory / "metrics.json").read_text())

    unpartitioned = run_evaluation()
    enable_partitioning()
    assert run_evaluation() == pytest.approx(unpartitioned, rel=1e-9)


def test_impression_training_rows_are_invariant_to_user_partitioning(
    impressions_version, workspace_copy, enable_partitioning, monkeypatch
):
    tables, original_table = [], objectives_fit.TrainingTable

    def record_table(batches, *args):
        rows = pl.concat(
            batch.matrix.to_frame().hstack(batch.labels.select(pl.all().name.prefix("label_"))) for batch in batches
        )
        tables.append(rows.sort(rows.columns))
        return original_table(batches, *args)

    monkeypatch.setattr(objectives_fit, "TrainingTable", record_table)
    single_tree_settings = compose_settings({"objectives.trees": 1}, SETTINGS)
    for _ in range(2):
        run_stages(workspace_copy, single_tree_settings, impressions_version.day, first="objectives", last="objectives")
        enable_partitioning()
    assert (
        ObjectiveModels.load(workspace_copy.models_directory / "objectives").summary.fits["retention"].rows
        == len(tables[1])
        > 0
    )
    for unpartitioned, partitioned in zip(tables[:2], tables[2:], strict=True):
        assert_frame_equal(partitioned, unpartitioned, check_exact=True)


def test_orders_only_training_keeps_every_order_under_user_partitioning(orders_only_version, tmp_path, monkeypatch):
    """Negatives are sampled per batch, so they may differ."""
    monkeypatch.setattr(user_reader, "MAX_ROWS_PER_READ", 1500)
    workspace_copy = Workspace(shutil.copytree(orders_only_version.workspace.root, tmp_path / "copy"))
    store = open_store(orders_only_version)
    assert len(list(store.iter_user_partitions(store.users))) > 2
    run_stages(
        workspace_copy,
        compose_settings({"objectives.retention_days": 3}),
        orders_only_version.day,
        first="objectives",
        last="objectives",
    )
    unpartitioned, partitioned = (
        ObjectiveModels.load(workspace.models_directory / "objectives").summary.fits
        for workspace in (orders_only_version.workspace, workspace_copy)
    )
    for name, fit in unpartitioned.items():
        assert partitioned[name].rows == pytest.approx(fit.rows, rel=0.01 if name == "conversion" else 0)
    assert partitioned["conversion"].intercept == pytest.approx(unpartitioned["conversion"].intercept, abs=0.3)
