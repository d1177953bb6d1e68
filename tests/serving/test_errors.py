"""The shape and the declaration of error responses, and the cost of invalid bodies."""

import json
import tracemalloc

import pytest
from fastapi.testclient import TestClient
from morrow.serving import schemas
from morrow.serving.errors import ErrorResponse
from pydantic import ValidationError

JSON_HEADERS = {"content-type": "application/json"}
UNKNOWN_FIELDS = dict.fromkeys(map(str, range(70_000)), 0)
EVENT = {"event": "view", "item_id": "a", "timestamp": "2024-01-21T10:00Z"}


def parse_error(response):
    assert response.headers["content-type"] == "application/json"
    return ErrorResponse.model_validate_json(response.content, extra="forbid").detail[0]


def test_every_error_has_declared_status_and_shape(serving_harness, client, monkeypatch):
    url, token_client = "/v1/recommend", serving_harness.create_client(token="0123456789abcdef")
    responses = [
        (client.post(url, json={}, headers={"host": "shop.example"}), 400),
        (client.post(url, content=b'"\xff"', headers=JSON_HEADERS), 400),
        (token_client.post(url, json={}), 401),
        (client.post(url, json={}, headers={"origin": "https://shop.example"}), 403),
        (client.post(url, json=" " * schemas.MAX_BODY_BYTES), 413),
        (client.post(url, content=iter([b" " * (schemas.MAX_BODY_BYTES + 1)]), headers=JSON_HEADERS), 413),
        (client.post(url, content="{}", headers={"content-type": "application/x-www-form-urlencoded"}), 415),
        (client.post(url, content="{}"), 415),
        (client.post(url), 422),
        (client.post(url, json={"context": {"extra": {"mood": 1}}}), 422),
        (client.post(url, content='{"\\ud800": 1}', headers=JSON_HEADERS), 422),
        (client.post(url, json={"a" * 100_000: 1}), 422),
    ]
    client = serving_harness.create_client()
    serving_harness.model_manager.serving_state = None
    responses.append((unavailable_response := client.post(url, json={}), 503))
    assert unavailable_response.headers["retry-after"] == "1"
    assert client.head("/health").status_code == 503
    monkeypatch.setattr(serving_harness.service, "handle_request", None)
    crashing_client = TestClient(client.app, base_url="http://127.0.0.1", raise_server_exceptions=False)
    responses.append((crashing_client.post(url, json={}), 500))

    for response, expected_status in [*responses, (client.get("/absent"), 404), (client.get(url), 405)]:
        assert response.status_code == expected_status, response.text
        assert parse_error(response).msg and len(response.content) < 1000
    document = client.get("/openapi.json").json()
    assert "HTTPValidationError" not in document["components"]["schemas"]
    for path in ("/v1/recommend", "/v1/page", "/v1/events"):
        declared_responses = document["paths"][path]["post"]["responses"]
        for status in (408, 431, *(status for _, status in responses)):
            schema = declared_responses[str(status)]["content"]["application/json"]["schema"]
            assert schema == {"$ref": "#/components/schemas/ErrorResponse"}


def test_health_answers_head(client):
    assert client.head("/health").status_code == 200


def test_only_own_origin_is_accepted(client):
    for host in ("127.0.0.1:8000", "localhost:9000", "[::1]:8000", "localhost"):
        response = client.get("/health", headers={"host": host, "origin": f"http://{host}"})
        assert response.status_code == 200 and "access-control-allow-origin" not in response.headers
    for origin in ("null", "", "http://127.0.0.1:1", "http://127.0.0.1.shop.example"):
        assert client.get("/health", headers={"origin": origin}).status_code == 403
    for host in ("", "localhost.shop.example", "127a0a0a1", "localhost:80@shop.example"):
        assert client.get("/health", headers={"host": host}).status_code == 400


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (schemas.PageRequest, {"rows": {str(index): [None] * 5000 for index in range(40)}}),
        (schemas.PageRequest, {"rows": UNKNOWN_FIELDS}),
        (schemas.PageRequest, {"candidates": [None] * 5000}),
        (schemas.PageRequest, UNKNOWN_FIELDS),
        (schemas.PageRequest, {"context": UNKNOWN_FIELDS}),
        (schemas.PageRequest, {"context": {"extra": dict.fromkeys(UNKNOWN_FIELDS)}}),
        (schemas.Events, {"events": [EVENT | {"event": "other"}] * 1000}),
        (schemas.Events, {"events": [UNKNOWN_FIELDS | EVENT]}),
    ],
)
def test_validation_stops_at_first_invalid_element(model, body):
    with pytest.raises(ValidationError) as error:
        model.model_validate(body)
    # A union reports an error for each of its two members.
    assert error.value.error_count() <= 2


def test_megabyte_of_invalid_rows_needs_little_memory(client):
    body = json.dumps({"rows": {str(index): [None] * 5000 for index in range(41)}}, separators=(",", ":"))
    assert 0.95 * schemas.MAX_BODY_BYTES < len(body) < schemas.MAX_BODY_BYTES
    tracemalloc.start()
    try:
        response = client.post("/v1/page", content=body, headers=JSON_HEADERS)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (response.status_code, parse_error(response).loc) == (422, ["body", "rows", "0", 0])
