"""Requests whose client disconnects, with a real HTTP server and sockets on loopback."""

import fcntl
import os
import socket
import struct

import pytest
from helpers import wait_until
from http_server import start_server
from morrow.serving.schemas import RecommendRequest

CLIENT_COUNT = 200
BODY = b'{"user_id": "gone", "k": 5}'


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=2 * CLIENT_COUNT) as server_socket:
        yield server_socket


def send_request(listener, body=BODY, missing_bytes=0):
    connection = socket.create_connection(listener.getsockname())
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body) + missing_bytes}"
    connection.sendall(f"POST /v1/recommend HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    return connection


@pytest.fixture
def read_counter(serving_harness, client):
    """A function that returns a counter's increase during the test. Feast makes a process's counters share values."""
    metrics = serving_harness.service.metrics
    counters = {
        "queued": metrics.abandoned_requests.labels("queued"),
        "ranked": metrics.abandoned_requests.labels("ranked"),
        "answers": metrics.responses.labels(1),
        "status_499": metrics.requests.labels("/v1/recommend", 499),
    }

    def read_value(name):
        return counters[name].collect()[0].samples[0].value

    initial_values = {name: read_value(name) for name in counters}
    return lambda name: read_value(name) - initial_values[name]


@pytest.mark.parametrize("is_reset", [False, True])
def test_queued_requests_of_200_disconnected_clients_are_not_ranked_or_logged(
    serving_harness, client, listener, read_counter, is_reset
):
    """Both ranking threads wait for the log directory's lock, as they do during `morrow forget`."""
    (log_directory := serving_harness.workspace.server_log_directory).mkdir()
    with start_server(client.app, listener) as (server, _):
        descriptor = os.open(log_directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            open_connections = [send_request(listener, b'{"user_id": "waiting", "k": 5}') for _ in range(2)]
            wait_until(lambda: read_counter("answers") == 2, timeout=30)
            connections = [send_request(listener) for _ in range(CLIENT_COUNT)]
            wait_until(lambda: len(server.server_state.tasks) == CLIENT_COUNT + 2, timeout=30)
            for connection in connections:
                if is_reset:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.close()
            wait_until(lambda: len(server.server_state.connections) == 2, timeout=30)
            # These reuse the file descriptors of the closed connections.
            open_connections += [send_request(listener, b'{"user_id": "later", "k": 5}') for _ in range(4)]
            wait_until(lambda: len(server.server_state.connections) == 6, timeout=30)
        finally:
            os.close(descriptor)
        for connection in open_connections:
            with connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
    assert [read_counter("queued"), read_counter("ranked")] == [CLIENT_COUNT, 0]
    assert read_counter("answers") == 6
    assert read_counter("status_499") == CLIENT_COUNT
    assert dict(serving_harness.read_event_log("pages")["user_id"].value_counts().rows()) == {
        "waiting": 10,
        "later": 20,
    }


def test_requests_abandoned_before_server_accepts_them_are_dropped(serving_harness, client, listener, read_counter):
    for _ in range(CLIENT_COUNT):
        send_request(listener).close()
    send_request(listener, missing_bytes=1).close()
    with start_server(client.app, listener) as (_, http_client):
        wait_until(lambda: [read_counter("queued"), read_counter("ranked")] == [CLIENT_COUNT + 1, 0], timeout=30)
        for _ in range(2):  # The second request reuses the connection.
            http_client.post("/v1/recommend", json={"user_id": "later", "k": 5}).raise_for_status()
        invalid_response = http_client.post(
            "/v1/recommend", content=b'"\xff"', headers={"Content-Type": "application/json"}
        )
        assert invalid_response.status_code == 400
    assert serving_harness.read_event_log("pages")["user_id"].to_list() == ["later"] * 10


def test_response_is_not_logged_if_client_disconnects_during_ranking(serving_harness, read_counter):
    assert serving_harness.service.handle_request(RecommendRequest(), iter([False, True]).__next__) is None
    assert [read_counter("queued"), read_counter("ranked")] == [0, 1]
    assert not serving_harness.workspace.server_log_directory.exists()
