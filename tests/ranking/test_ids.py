"""One rule converts ids in every interface."""

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
from fastapi.testclient import TestClient
from morrow.features.online.materialization import materialize_generation
from morrow.flows.settings import compose_settings
from morrow.ranking import Recommender
from morrow.ranking.ids import convert_to_text
from morrow.ranking.packaging.export import export_mlflow_model
from morrow.serving.app import create_app
from morrow.serving.model_manager import ModelManager
from morrow.serving.service import RecommendationService
from morrow.workspace.errors import UsageError
from morrow.workspace.registry import Registry
from polars.testing import assert_frame_equal
from registry_records import add_version, append_decision, build_version, init_registry


@pytest.fixture(scope="module")
def numeric_version(train_version, synthetic_orders):
    """Users from 500 and items from 1000. The user `7.0` and the item `3.0` are spelled so in the log."""
    user, item = (pl.col(name).str.slice(1).cast(pl.Int64) for name in ("user_id", "item_id"))
    events = synthetic_orders.with_columns(
        user_id=pl.when(user == 2).then(pl.lit("7.0")).otherwise((user + 500).cast(pl.String)),
        item_id=pl.when(item == 3).then(pl.lit("3.0")).otherwise((item + 1000).cast(pl.String)),
    )
    return train_version(events, overrides={"objectives.trees": 20, "objectives.training_days": 7})


@pytest.fixture(scope="module")
def recommender(numeric_version):
    return numeric_version.load_recommender()


@pytest.mark.parametrize(
    "users",
    [
        *(500, 500.0, "500.0", " 500 ", np.int32(500), [500.0], ["500.0", 500], {500}, np.array([500.0])),
        *(pl.Series([500]), pd.Series([500], dtype="Int64"), pd.Index(["500"]), pd.Series(["500"], dtype="category")),
        *(pd.DataFrame({"user_id": [500.0]}), pl.DataFrame({"user_id": [500]}), pl.LazyFrame({"user_id": ["500.0"]})),
    ],
    ids=lambda users: type(users).__name__,
)
def test_every_spelling_of_user_gives_same_list(recommender, users):
    expected = recommender.recommend(["500"], 5)
    assert expected["item_id"].to_list() != recommender.recommend(["unknown"], 5)["item_id"].to_list()
    assert_frame_equal(recommender.recommend(users, 5), expected)


@pytest.mark.parametrize("items", [[1006], 1006, "1006", ["1006.0"], [1006.0], pd.Series([1006, None])], ids=str)
def test_every_spelling_of_item_selects_it(recommender, items):
    assert "1006" in recommender.recommend("500", 20)["item_id"]
    assert "1006" not in recommender.recommend("500", 20, exclude_items=items)["item_id"]
    assert recommender.recommend("500", candidates=items)["item_id"].to_list() == ["1006"]
    assert recommender.page("500", {"mine": items}, candidates=[])["item_id"].to_list() == ["1006"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([np.int64(1006), "85123A"], ["1006", "85123A"]),
        ([10**17 + 1, float("nan")], ["100000000000000001", None]),
        ([None, "a", 500.0, np.int32(3), np.str_("b"), 2.5], [None, "a", "500", "3", "b", "2.5"]),
        ([None, np.int64(7), 10**20], [None, "7", "100000000000000000000"]),
    ],
)
def test_mixed_types_keep_every_id(values, expected):
    assert convert_to_text(values, "users").to_list() == expected


def test_id_that_log_spells_with_fraction_is_kept(recommender):
    result = recommender.recommend(["7.0", "500.0"], candidates=["3.0", "1006.0"])
    assert set(result.select("user_id", "item_id").rows()) == {(u, i) for u in ("7.0", "500") for i in ("3.0", "1006")}


def test_null_spellings_are_anonymous_and_leading_zeros_are_kept(recommender):
    assert recommender.recommend([None, "NULL", "", "0500"], 1)["user_id"].to_list() == ["", "0500"]


def test_predict_converts_pandas_ids(recommender):
    expected = recommender.predict(pl.DataFrame({"user_id": ["500", "501"], "item_id": ["1006", "1011"]}))
    actual = recommender.predict(pd.DataFrame({"user_id": [500.0, 501.0], "item_id": [1006, 1011]}))
    assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"users": None}, "users must be an id"),
        ({"users": {"user_id": ["500"]}}, "users must be an id"),
        ({"users": [True]}, "users must contain strings or numbers"),
        ({"users": pd.DataFrame({"customer": [1]})}, "users needs the column user_id"),
        ({"users": "500", "exclude_items": [["1006"]]}, "exclude_items must contain"),
        ({"users": "500", "candidates": object()}, "candidates must be an id"),
        ({"users": "500", "ranker": "popular"}, "ranker must be 'full' or 'policy'"),
        ({"users": "500", "k": "5"}, "k must be between"),
    ],
)
def test_invalid_argument_is_named(recommender, arguments, message):
    with pytest.raises(UsageError, match=message):
        recommender.recommend(**arguments)


def test_server_and_mlflow_model_follow_same_rule(numeric_version, monkeypatch):
    workspace, settings = numeric_version.workspace, compose_settings({})
    init_registry(workspace)
    materialize_generation(workspace, numeric_version.day, settings.store, 0)
    registry = Registry(workspace)
    add_version(workspace, build_version(1, numeric_version.day), workspace.models_directory)
    append_decision(workspace, "approve", 1)
    export_mlflow_model(workspace.models_directory, registry.get_package_directory(1))
    recommender = Recommender.open(workspace.root)

    monkeypatch.setenv("MORROW_WORKSPACE", str(workspace.root))
    model = mlflow.pyfunc.load_model(str(registry.get_package_directory(1)), suppress_warnings=True)
    assert_frame_equal(
        pl.from_pandas(model.predict(pd.DataFrame({"user_id": ["500.0"]}))), recommender.recommend("500")
    )

    (manager := ModelManager(workspace, settings.store, settings.experiment)).refresh_state()
    app = create_app(RecommendationService(workspace, manager, settings.serving, []), token=None)
    client = TestClient(app, base_url="http://127.0.0.1")
    response = client.post("/v1/recommend", json={"user_id": 500.0, "k": 9, "exclude_items": [1006.0]}).json()
    expected = recommender.recommend("500", 9, exclude_items=["1006"])
    assert [item["item_id"] for item in response["items"]] == expected["item_id"].to_list()
    event = {"event": "order", "user_id": "500.0", "item_id": 1006.0, "timestamp": "2024-01-31T12:00:00Z"}
    assert client.post("/v1/events", json={"events": [event]}).status_code == 200
    assert client.post("/v1/events", json={"events": [event | {"item_id": "NULL"}]}).status_code == 422
    logged = pl.concat(pl.read_ndjson(p).select("user_id", "item_id") for p in workspace.server_log_directory.iterdir())
    assert set(logged["user_id"]) == {"500"}
    assert sorted(logged["item_id"]) == sorted([*expected["item_id"], "1006"])
