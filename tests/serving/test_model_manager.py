"""The server reloads when the champion, the online store or the experiment changes."""

import shutil
from datetime import date

from morrow.evaluation.experiments.assignment import Arm, Experiment, get_experiment_path
from morrow.features.online.store import get_feast_directory
from morrow.flows.storage.git import commit_files
from morrow.ranking import Recommender
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.workspace.version_files import verify_version_directory
from prometheus_client.parser import text_string_to_metric_families
from registry_records import write_ledger


def request_recommendations(client, user):
    response = client.post("/v1/recommend", json={"user_id": user, "k": 10})
    assert response.status_code == 200
    return response.json()


def recommend_in_python(serving_harness, user, version=None, **options):
    return (
        Recommender.open(serving_harness.workspace.root, version)
        .recommend([user], 10, **options)
        .drop("user_id")
        .to_dicts()
    )


def read_metric(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def test_promotion_and_rollback_take_effect(serving_harness, client):
    user, items_by_version = serving_harness.get_top_buyers()[0], {}
    for action, expected_version in (("approve", 2), ("rollback", 1)):
        serving_harness.record_decision(action, 2)
        serving_harness.model_manager.refresh_state()
        response = request_recommendations(client, user)
        assert response["version"] == client.get("/health").json()["version"] == expected_version
        assert read_metric(client, "morrow_champion_version") == expected_version
        items_by_version[expected_version] = response["items"]
        assert items_by_version[expected_version] == recommend_in_python(serving_harness, user, expected_version)
    assert items_by_version[1] != items_by_version[2]


def test_new_day_is_served_only_after_refresh(serving_harness, client):
    initial_items = {user: request_recommendations(client, user)["items"] for user in serving_harness.get_top_buyers()}
    serving_harness.publish_next_day()
    assert {user: request_recommendations(client, user)["items"] for user in initial_items} == initial_items
    serving_harness.model_manager.refresh_state()
    response = request_recommendations(client, user := serving_harness.get_top_buyers()[0])
    assert response["as_of"] == "2024-01-22" and initial_items[user] != response["items"] == recommend_in_python(
        serving_harness, user
    )


def test_store_outage_serves_popular_items_and_reports_degraded_status(serving_harness, client):
    user, store_directory = serving_harness.get_top_buyers()[0], get_feast_directory(serving_harness.workspace)
    personalized_items, popular_items = (
        request_recommendations(client, user)["items"],
        request_recommendations(client, "nobody")["items"],
    )
    assert personalized_items != popular_items and read_metric(client, "morrow_store_up") == 1
    store_directory.rename(moved_directory := store_directory.with_name("away"))
    for server_client in (client, outage_client := serving_harness.create_client()):
        response, health = request_recommendations(server_client, user), server_client.get("/health").json()
        assert response["degraded"] and response["items"] == popular_items
        assert (health["status"], health["store"]) == ("degraded", "down")
        assert (
            read_metric(server_client, "morrow_store_up"),
            read_metric(server_client, "morrow_degraded_answers_total"),
        ) == (0, 1)

    serving_harness.record_decision("approve", 2)
    serving_harness.model_manager.refresh_state()
    assert request_recommendations(outage_client, user)["version"] == 2
    serving_harness.record_decision("rollback", 2)
    moved_directory.rename(store_directory)
    serving_harness.model_manager.refresh_state()
    assert (
        request_recommendations(outage_client, user)["items"] == personalized_items
        and outage_client.get("/health").json()["status"] == "ok"
    )


def test_previous_champion_is_served_when_new_champion_fails_to_load(serving_harness, client):
    shutil.rmtree(verify_version_directory(serving_harness.workspace, 2) / "weights")
    serving_harness.record_decision("approve", 2)
    serving_harness.model_manager.refresh_state()
    assert request_recommendations(client, "1")["version"] == 1
    assert client.get("/health").json()["problems"] == ["The champion cannot be loaded. The server's log says why."]


def test_server_returns_503_until_first_champion(serving_harness):
    write_ledger(serving_harness.workspace, [])
    client = serving_harness.create_client()
    error_response = client.post("/v1/recommend", json={})
    assert (
        error_response.status_code == client.get("/health").status_code == 503
        and "morrow approve" in error_response.text
    )
    serving_harness.record_decision("approve", 1)
    serving_harness.model_manager.refresh_state()
    assert request_recommendations(client, "1")["version"] == 1


def start_experiment(serving_harness, *arms):
    experiment = Experiment(name="test", start=date(2024, 1, 21), arms=arms)
    path = get_experiment_path(serving_harness.workspace, "test")
    commit_files(serving_harness.workspace, "Start experiment test", {path: experiment.model_dump_json()})
    serving_harness.model_manager.refresh_state()
    return experiment


def test_users_get_version_and_weights_of_their_arm(serving_harness, client):
    weights, result_by_arm = {"retention": 9.0}, {}
    experiment = start_experiment(
        serving_harness, Arm(name="a"), Arm(name="b", version=2), Arm(name="c", weights=weights)
    )
    for user in serving_harness.get_top_buyers():
        response, arm = request_recommendations(client, user), experiment.assign_arm(user)
        assert (response["arm"], response["version"]) == (f"test/{arm.name}", arm.version or 1)
        result_by_arm[arm.name] = user, response["items"]
    for name, version, override in (("a", 1, None), ("b", 2, None), ("c", 1, RankingWeights(lambdas=weights))):
        assert result_by_arm[name][1] == recommend_in_python(
            serving_harness, result_by_arm[name][0], version, weights=override
        )
    assert set(serving_harness.read_event_log("pages")["arm", "version"].rows()) == {
        ("test/a", 1),
        ("test/b", 2),
        ("test/c", 1),
    }
    assert request_recommendations(client, None)["arm"] is None


def test_champion_is_served_when_experiment_fails_to_load(serving_harness, client):
    start_experiment(serving_harness, Arm(name="a"), Arm(name="b", version=9))
    assert {request_recommendations(client, user)["arm"] for user in serving_harness.get_top_buyers()[:6]} == {None}
    assert client.get("/health").json()["status"] == "degraded"
