import re

import polars as pl
import pytest
from morrow.events.log import EventLog
from morrow.ranking import Recommender
from morrow.serving import schemas
from morrow.serving.auth import check_auth_settings
from morrow.workspace.errors import UsageError

TOKEN = "0123456789abcdef"


def request_items(client, **body):
    response = client.post("/v1/recommend", json=body)
    assert response.status_code == 200, response.text
    return schemas.Recommendations.model_validate(response.json(), extra="forbid").items


def request_item_ids(client, **body):
    return [item.item_id for item in request_items(client, **body)]


def test_recommendations_equal_python_batch_results(serving_harness, client):
    users = [*serving_harness.get_top_buyers(), "unknown user"]
    expected = Recommender.open(serving_harness.workspace.root).recommend(users, 10)
    for user in users:
        response = client.post("/v1/recommend", json={"user_id": user, "k": 10}).json()
        assert response["items"] == expected.filter(user_id=user).drop("user_id").to_dicts()
        assert (response["version"], response["as_of"], response["degraded"]) == (1, "2024-01-21", False)
    assert {"conversion", "basket_value", "retention", "service_quality", "exploration"} < response["items"][0].keys()


def test_page_equals_python_result(serving_harness, client):
    user, context = serving_harness.get_top_buyers()[0], {"hour": 19, "device": "ios"}
    page = client.post("/v1/page", json={"user_id": user, "length": 8, "context": context}).json()
    schemas.Page.model_validate(page, extra="forbid")
    actual_rows = [
        {"row": row["row"], "source": row["source"], **item} for row in page["rows"] for item in row["items"]
    ]
    request = pl.DataFrame([{"user_id": user, **context}])
    assert actual_rows == Recommender.open(serving_harness.workspace.root).page(request, length=8).to_dicts()
    assert len(page["rows"]) == 8


def test_request_accepts_candidates_rows_and_exclusions(serving_harness, client):
    user = serving_harness.get_top_buyers()[0]
    ranked_ids = request_item_ids(client, user_id=user)
    assert sorted(request_item_ids(client, user_id=user, candidates=[*ranked_ids[3:6], "new"])) == sorted(
        [*ranked_ids[3:6], "new"]
    )
    assert request_item_ids(client, user_id=user, candidates=[]) == []
    assert request_item_ids(client, user_id=user, k=3, exclude_items=ranked_ids[:2]) == ranked_ids[2:5]
    category_by_item = dict(
        EventLog(serving_harness.workspace.log_directory)
        .read_catalog(serving_harness.model_manager.serving_state.store.manifest.as_of)["item_id", "category"]
        .rows()
    )
    remaining_ids = request_item_ids(client, user_id=user, exclude_categories=[category_by_item[ranked_ids[0]]])
    assert remaining_ids and category_by_item[ranked_ids[0]] not in map(category_by_item.get, remaining_ids)

    body = {"user_id": user, "candidates": [], "rows": {"<b>open now</b>": ranked_ids[:3]}}
    (row,) = client.post("/v1/page", json=body).json()["rows"]
    assert row["source"] == "<b>open now</b>" and {item["item_id"] for item in row["items"]} == set(ranked_ids[:3])
    assert client.post("/v1/page", json={"candidates": [], "rows": {}, "explain": 2}).json()["rows"] == []


def test_unknown_and_anonymous_users_get_same_popular_items(client):
    assert (
        request_item_ids(client, k=5)
        == request_item_ids(client, user_id="nobody", k=5)
        == request_item_ids(client, user_id=7, k=5)
    )
    assert len(request_item_ids(client, k=5)) == 5


def test_explanations_are_returned_on_request(serving_harness, client):
    user = serving_harness.get_top_buyers()[0]
    assert request_items(client, user_id=user, k=1)[0].explanation is None
    (top_item,) = request_items(client, user_id=user, k=1, explain=3)
    rows = pl.DataFrame({"user_id": [user], "item_id": [top_item.item_id]})
    expected = Recommender.open(serving_harness.workspace.root).explain_predictions(rows, 3)
    assert [[effect.model_dump() for effect in top_item.explanation]] == expected and len(expected[0]) == 3
    page = client.post("/v1/page", json={"user_id": user, "length": 3, "explain": 2}).json()
    assert all(len(item["explanation"]) == 2 for row in page["rows"] for item in row["items"])


@pytest.mark.parametrize(
    ("route", "body", "expected_fragment"),
    [
        ("recommend", '{"k": 0}', "k"),
        ("recommend", '{"k": 1001}', "1000"),
        ("recommend", '{"k": 101, "explain": 1}', "100"),
        ("recommend", '{"userid": "1"}', "userid"),
        ("recommend", '{"user_id": "\\ud800"}', "user_id"),
        ("recommend", '{"candidates": ["\\ud800"]}', "candidates"),
        ("recommend", '{"context": {"latitude": NaN}}', "latitude"),
        ("recommend", '{"context": {"extra": {"mood": 1}}}', "events.extra"),
        ("recommend", '{"candidates": [' + '"a",' * 5000 + '"a"]}', "5000"),
        ("recommend", "{", "JSON"),
        ("page", '{"length": 51}', "50"),
        ("page", '{"rows": {"a": [' + '"a",' * 4999 + '"a"], "b": ["a"]}}', "5,000"),
        ("events", '{"events": []}', "at least 1"),
        ("events", '{"events": [{"event": "order", "item_id": "a", "timestamp": "2024-01-01T10:00"}]}', "timezone"),
        ("events", '{"events": [{"event": "order", "item_id": "a", "timestamp": "2999-01-01T10:00Z"}]}', "future"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_request_returns_specific_error_and_logs_nothing(
    serving_harness, client, route, body, expected_fragment
):
    response = client.post(f"/v1/{route}", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 422 and expected_fragment in response.text and len(response.text) < 500
    assert not (serving_harness.workspace.state_directory / "served").exists()


def test_oversized_body_is_rejected_with_or_without_content_length(client):
    body, headers = b" " * schemas.MAX_BODY_BYTES + b"{}", {"content-type": "application/json"}
    assert client.post("/v1/recommend", content=body, headers=headers).status_code == 413
    assert client.post("/v1/recommend", content=iter([body]), headers=headers).status_code == 413
    assert client.post("/v1/recommend", content=body[2:], headers=headers).status_code == 200


def test_token_is_required_except_for_health_and_docs(serving_harness):
    client = serving_harness.create_client(token=TOKEN)
    for header in ({}, {"authorization": "Bearer wrong"}, {"authorization": f"Basic {TOKEN}"}):
        for route in ("/v1/recommend", "/v1/page", "/v1/events"):
            assert client.post(route, json={}, headers=header).status_code == 401
        assert client.get("/metrics", headers=header).status_code == 401
    assert client.post("/v1/recommend", json={}, headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert client.get("/health").status_code == client.get("/docs").status_code == 200


def test_non_loopback_host_requires_long_token():
    for host in ("127.0.0.1", "localhost", "::1"):
        check_auth_settings(host, None)
    check_auth_settings("0.0.0.0", TOKEN)
    for host, token in (("0.0.0.0", None), ("", None), ("::", None), ("0.0.0.0", "short")):
        with pytest.raises(UsageError, match="MORROW_TOKEN"):
            check_auth_settings(host, token)


def test_server_without_token_rejects_cross_site_requests(client):
    assert client.post("/v1/recommend", json={}, headers={"host": "shop.example"}).status_code == 400
    assert client.post("/v1/recommend", content="{}", headers={"content-type": "text/plain"}).status_code == 415


def test_openapi_page_loads_only_local_assets(client):
    page = client.get("/docs").text
    assert "//" not in page and '"validatorUrl": null' in page
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) == 3 and all(client.get(link).status_code == 200 for link in links)
    assert len(client.get("/openapi.json").json()["paths"]) == 5
