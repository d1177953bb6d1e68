"""The conditions in /health and /metrics."""

import os
import time
from datetime import date, timedelta

import pytest
from morrow.events.dates import get_today
from morrow.flows.storage.git import commit_files
from prometheus_client.parser import text_string_to_metric_families
from registry_records import add_version, build_version

AS_OF = date(2024, 1, 21)


def read_active_conditions(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    (family,) = (family for family in families if family.name == "morrow_condition")
    return [sample.labels["name"] for sample in family.samples if sample.value]


def test_stale_features_degrade_health_until_next_day_is_published(serving_harness):
    age_days = (get_today("UTC") - AS_OF).days
    client = serving_harness.create_client({"schedule.max_feature_age_days": age_days - 1})
    response, message = client.get("/health"), f"The features are stale: as of {AS_OF}, {age_days:,} days ago."
    assert (response.status_code, response.json()["status"], response.json()["problems"]) == (
        200,
        "degraded",
        [message],
    )
    assert response.json()["conditions"] == [{"name": "stale_features", "message": message}]
    assert read_active_conditions(client) == ["stale_features"]
    assert not client.post("/v1/recommend", json={}).json()["degraded"]

    serving_harness.publish_next_day()
    serving_harness.model_manager.refresh_state()
    assert (client.get("/health").json()["status"], read_active_conditions(client)) == ("ok", [])


@pytest.mark.parametrize(("days_since_run", "status"), [(0, "ok"), (3, "ok"), (22, "degraded")])
def test_old_features_degrade_health_once_no_run_has_published_for_days(serving_harness, days_since_run, status):
    path, run_time = serving_harness.workspace.published_date_path, time.time() - days_since_run * 86_400
    path.write_text(AS_OF.isoformat())
    os.utime(path, (run_time, run_time))
    health = serving_harness.create_client({"schedule.max_feature_age_days": 4}).get("/health").json()
    assert (health["status"], [condition["name"] for condition in health["conditions"]]) == (status, ["stale_features"])


def test_rejection_and_stale_champion_are_listed_without_changing_status(serving_harness, client):
    workspace = serving_harness.workspace
    add_version(workspace, build_version(3, get_today("UTC") - timedelta(30)), workspace.models_directory)
    add_version(workspace, build_version(4, get_today("UTC"), "rejected"))
    serving_harness.record_decision("approve", 3)
    serving_harness.model_manager.refresh_state()
    response = client.get("/health")
    assert (response.json()["status"], response.json()["problems"]) == ("ok", [])
    names = [condition["name"] for condition in response.json()["conditions"]]
    assert names == read_active_conditions(client) == ["rejected", "stale_champion"]
    assert "Checks: slices." in response.text and "Ystad" not in response.text and "0.71" not in response.text


def test_unreadable_version_metadata_does_not_hide_stale_features(serving_harness):
    commit_files(serving_harness.workspace, "Version 3: unreadable", {"version.json": "{"})
    assert read_active_conditions(serving_harness.create_client({"schedule.max_feature_age_days": 4})) == [
        "stale_features"
    ]
