"""Ids over HTTP follow the rule of the log and the library."""

import pytest
from morrow.events.parsing.values import NULL_ID_STRINGS
from morrow.ranking import Recommender

EVENT = {"event": "order", "user_id": "u", "item_id": "a", "timestamp": "2024-01-21T10:00Z"}


def test_long_ids_are_ranked_and_logged_whole(serving_harness, client):
    user_id, item_id, label = "u" * 300, "i" * 300, "c" * 300
    body = {"user_id": user_id, "candidates": [item_id], "exclude_categories": [label], "context": {"city": label}}
    assert client.post("/v1/recommend", json=body).json()["items"][0]["item_id"] == item_id
    event = EVENT | {"user_id": user_id, "item_id": item_id, "order_id": label, "event_id": label}
    assert client.post("/v1/events", json={"events": [event]}).json() == {"stored": 1}
    for kind in ("pages", "events"):
        assert serving_harness.read_event_log(kind)["user_id", "item_id"].rows() == [(user_id, item_id)]


def test_logged_size_of_response_is_limited(serving_harness, client):
    body = {"user_id": "u" * 500_000, "k": 21}
    response = client.post("/v1/recommend", json=body)
    assert response.status_code == 422 and "10,000,000" in response.text
    assert client.post("/v1/recommend", json=body | {"log": False}).status_code == 200
    assert not serving_harness.workspace.server_log_directory.exists()


def test_null_spellings_in_request_match_library(serving_harness, client):
    candidates = ["", "NULL", " a ", "b"]
    expected = Recommender.open(serving_harness.workspace.root).recommend([""], candidates=candidates)
    for user_id in ("", " ", "NULL"):
        response = client.post("/v1/recommend", json={"user_id": user_id, "candidates": candidates}).json()
        assert response["items"] == expected.drop("user_id").to_dicts()


@pytest.mark.parametrize("has_champion", [True, False])
def test_event_with_null_item_id_is_refused(serving_harness, client, has_champion):
    if not has_champion:
        serving_harness.model_manager.serving_state = None
    for item_id in ("", " ", " NULL ", *NULL_ID_STRINGS):
        response = client.post("/v1/events", json={"events": [EVENT, EVENT | {"item_id": item_id}]})
        assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", "events", 1, "item_id"])
    assert not serving_harness.workspace.server_log_directory.exists()


def test_null_event_ids_do_not_merge_distinct_events(serving_harness, client):
    null_ids = {"event_id": "NULL", "order_id": "", "request_id": "nan"}
    events = [EVENT | null_ids | {"item_id": item_id} for item_id in "ab"]
    assert client.post("/v1/events", json={"events": events}).json() == {"stored": 2}
    assert serving_harness.read_event_log("events")["order_id", "session_id"].rows() == [(None, None)] * 2
