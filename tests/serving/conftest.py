import shutil
from datetime import date, timedelta

import polars as pl
import pytest
from fastapi.testclient import TestClient
from morrow.evaluation.simulator.logs import simulate
from morrow.events.dates import get_today
from morrow.events.from_frames import write_log
from morrow.events.log import EventLog
from morrow.features.offline.stage import update_daily_aggregates
from morrow.features.online.materialization import materialize_generation
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.serving.app import create_app
from morrow.serving.model_manager import ModelManager
from morrow.serving.service import RecommendationService
from morrow.workspace.paths import Workspace
from registry_records import add_version, append_decision, build_version, init_registry

DAY = date(2024, 1, 20)
SMALL_SETTINGS = {"objectives.trees": 15, "objectives.retention_days": 5, "policy.epochs": 0.3, "policy.dimensions": 8}


@pytest.fixture(scope="session")
def trained_workspace(tmp_path_factory):
    """A workspace with one materialized day and two versions that rank differently. Version 1 is the champion."""
    workspace, simulation = Workspace(tmp_path_factory.mktemp("served")), simulate(days=21, users=500, items=40, seed=0)
    write_log(simulation.events, simulation.items, workspace.log_directory)
    run_stages(workspace, compose_settings(SMALL_SETTINGS), DAY, first="features", last="weights")
    init_registry(workspace)
    materialize_generation(workspace, DAY, compose_settings({}).store, 0)
    for version, lambdas in ((1, {}), (2, {"basket_value": 5.0})):
        weights_path = workspace.models_directory / "weights" / "weights.json"
        weights_path.write_text(RankingWeights(lambdas=lambdas).model_dump_json())
        add_version(workspace, build_version(version, get_today("UTC")), workspace.models_directory)
    append_decision(workspace, "approve", 1)
    return workspace


class ServingHarness:
    """Creates test clients for `workspace`. Their servers reload only on `model_manager.refresh()`."""

    def __init__(self, workspace):
        self.workspace = workspace

    def create_client(self, changes=None, token=None):
        # The log is historical, and stale features would hide every other cause of a degraded status.
        settings = compose_settings({"schedule.max_feature_age_days": None, **(changes or {})})
        self.model_manager = ModelManager(
            self.workspace, settings.store, settings.experiment, settings.get_condition_limits()
        )
        self.model_manager.refresh_state()
        self.service = RecommendationService(
            self.workspace, self.model_manager, settings.serving, settings.events.extra
        )
        return TestClient(create_app(self.service, token=token), base_url="http://127.0.0.1")

    def record_decision(self, action, version):
        append_decision(self.workspace, action, version)

    def publish_next_day(self):
        settings, day = compose_settings({}), DAY + timedelta(1)
        update_daily_aggregates(
            EventLog(self.workspace.log_directory), self.workspace.aggregates_directory, day, settings.features
        )
        materialize_generation(self.workspace, day, settings.store, 0)

    def get_top_buyers(self):
        orders = EventLog(self.workspace.log_directory).read(None, DAY).filter("ordered")
        return orders["user_id"].value_counts().sort("count", "user_id", descending=True)["user_id"].head(20).to_list()

    def read_event_log(self, kind):
        files = sorted((self.workspace.state_directory / "served").glob(f"*-{kind}-*.jsonl"))
        return pl.read_ndjson(b"".join(path.read_bytes() for path in files), infer_schema_length=None)


@pytest.fixture
def serving_harness(trained_workspace, tmp_path):
    return ServingHarness(Workspace(shutil.copytree(trained_workspace.root, tmp_path / "site")))


@pytest.fixture
def client(serving_harness):
    return serving_harness.create_client()
