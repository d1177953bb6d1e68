"""The MLflow package, through the application that `mlflow models serve` runs."""

import shutil
import sys
from datetime import timedelta

import mlflow
import polars as pl
import pytest
from fastapi.testclient import TestClient
from mlflow.pyfunc import scoring_server
from morrow.features.online.materialization import materialize_generation
from morrow.flows.settings import compose_settings
from morrow.ranking import Recommender
from morrow.ranking.opening import online_store
from morrow.ranking.packaging.export import export_mlflow_model, load_mlflow_model
from morrow.ranking.version import Version
from morrow.workspace.digests import find_changed_files
from morrow.workspace.errors import MorrowError
from morrow.workspace.paths import Workspace
from registry_records import init_registry


@pytest.fixture(scope="module")
def workspace(impressions_version, tmp_path_factory):
    root = shutil.copytree(impressions_version.workspace.root, tmp_path_factory.mktemp("packaged") / "shop")
    workspace = init_registry(Workspace(root))
    materialize_generation(workspace, impressions_version.day - timedelta(1), compose_settings({}).store, 0)
    export_mlflow_model(workspace.models_directory, root / "package")
    return workspace


@pytest.mark.parametrize("content_type", ["text/csv", "application/json"])
def test_served_model_keeps_leading_zeros_and_context(workspace, impressions_version, content_type):
    order = impressions_version.events.filter("ordered").drop_nulls("user_id").row(0, named=True)
    user_ids = [str(order["user_id"]), f"00{order['user_id']}"]
    rows = pl.DataFrame({"user_id": user_ids, "item_id": order["item_id"], "hour": 3, "device": "web"})
    recommender = Recommender(Version.load(workspace.models_directory), online_store(workspace).snapshot())
    expected = recommender.predict(rows)
    assert expected.row(0) != expected.row(1)
    assert not expected.equals(recommender.predict(rows.select("user_id", "item_id")))

    client = TestClient(scoring_server.init(mlflow.pyfunc.load_model(str(workspace.root / "package"))))
    body = rows.write_csv() if content_type == "text/csv" else f'{{"dataframe_records": {rows.write_json()}}}'
    response = client.post("/invocations", content=body, headers={"content-type": content_type})
    assert response.json()["predictions"] == [pytest.approx(row) for row in expected.to_dicts()]


def test_package_does_not_require_morrow_from_public_index(workspace):
    for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
        assert "morrow" not in (workspace.root / "package" / name).read_text()


def test_package_loads_after_it_was_loaded_and_exported_again(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for _ in range(2):
        export_mlflow_model(workspace.models_directory, tmp_path)
        load_mlflow_model(tmp_path)
    assert list(tmp_path.glob("__pycache__/*")) and not find_changed_files(tmp_path)


def test_damaged_package_does_not_load(workspace, tmp_path):
    package_directory = shutil.copytree(workspace.root / "package", tmp_path / "package")
    model_path = package_directory / "artifacts" / "version" / "objectives" / "conversion.txt"
    model_path.write_bytes(model_path.read_bytes()[:4096])
    with pytest.raises(MorrowError, match=r"conversion\.txt is damaged"):
        load_mlflow_model(package_directory)
