"""Access to a workspace's real Prefect server, and the requests of its page."""

import os
import shutil
from unittest.mock import patch

import httpx
import pytest
from morrow.flows.orchestration.prefect_server import run_prefect_server
from morrow.workspace.paths import Workspace
from playwright.sync_api import sync_playwright

WEBSOCKET_HEADERS = {
    "connection": "upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "sec-websocket-protocol": "prefect",
}


@pytest.fixture(scope="module")
def prefect_server(tmp_path_factory):
    """The server of `morrow ui` and `morrow schedule`. That of `morrow run` has the same application."""
    with patch.dict(os.environ), run_prefect_server(Workspace(tmp_path_factory.mktemp("prefect")), 0) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def client(prefect_server):
    with httpx.Client(base_url=prefect_server.url, timeout=120, trust_env=False) as http_client:
        yield http_client


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"host": "shop.example"}, 400),
        ({"host": "shop.example", "origin": "http://shop.example"}, 400),
        ({"origin": "http://shop.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
    ],
)
def test_foreign_host_and_origin_are_refused(client, headers, expected_status):
    for response in (
        client.get("/", headers=headers),
        client.post("/api/flow_runs/filter", json={}, headers=headers),
        client.options("/api/flow_runs/filter", headers=headers | {"access-control-request-method": "POST"}),
        client.get("/api/events/out", headers=headers | WEBSOCKET_HEADERS),
    ):
        assert response.status_code == expected_status and "access-control-allow-origin" not in response.headers


def test_own_origin_is_accepted_without_cors_wildcard(prefect_server, client):
    for headers in ({}, {"origin": prefect_server.url}, {"host": "localhost:1", "origin": "http://localhost:1"}):
        response = client.post("/api/flow_runs/filter", json={}, headers=headers)
        assert response.status_code == 200 and response.headers.get("access-control-allow-origin") != "*"
    assert client.get("/api/events/out", headers={"origin": prefect_server.url} | WEBSOCKET_HEADERS).status_code == 101


@pytest.mark.slow
def test_page_shows_runs_and_requests_no_other_host(prefect_server, client):
    def route_request(route):
        if route.request.url.startswith(f"{base_url}/"):
            route.continue_()
        else:
            external_urls.append(route.request.url)
            route.abort()

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flow_id = client.post("/api/flows/", json={"name": "morrow"}).json()["id"]
    flow_run = client.post("/api/flow_runs/", json={"flow_id": flow_id, "name": "example-run"}).json()
    base_url, external_urls = f"http://localhost:{prefect_server.port}", []
    arguments = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=arguments) as browser,
    ):
        (page := browser.new_page()).set_default_timeout(180_000)
        page.route("**", route_request)
        page.goto(f"{base_url}/v2/runs/flow-run/{flow_run['id']}")
        page.get_by_text("example-run").first.wait_for()
    assert external_urls == []
