"""The limits and timeouts of connections, with a real HTTP server and sockets on loopback."""

import fcntl
import http.client
import os
import resource
import signal
import socket
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from helpers import wait_until
from http_server import start_server
from morrow.serving import executor, protocol
from morrow.serving.errors import ErrorResponse
from morrow.serving.schemas import MAX_BODY_BYTES

TOKEN = "0123456789abcdef"
HEALTH_HEADERS = b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n"
HEALTH_REQUEST = HEALTH_HEADERS + b"\r\n"
POST_HEADERS = b"POST /v1/recommend HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
POST_REQUEST = POST_HEADERS + b"Content-Length: 2\r\n\r\n{}"
CHUNKED_HEADERS = POST_HEADERS + b"Transfer-Encoding: chunked\r\n\r\n"
SERVER_SCRIPT = """
import resource, socket, sys
from fastapi import FastAPI
from morrow.serving.server import create_http_server

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
app = FastAPI()

@app.post("/v1/recommend")
async def open_files(body: dict):
    return len([open(sys.executable, "rb") for _ in range(400)])

create_http_server(app).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as server_socket:
        yield server_socket


@pytest.fixture
def send_bytes(listener):
    """A function that opens a connection, sends its argument and returns the socket."""
    with ExitStack() as stack:

        def connect_and_send(data=b""):
            connection = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=60))
            connection.sendall(data)
            return connection

        yield connect_and_send


def read_response(connection):
    """Return the next response on `connection`, after checking that an error has the declared shape."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        body = response.read()
    if response.status >= 400:
        ErrorResponse.model_validate_json(body, extra="forbid")
        assert response.headers["Retry-After"] == ("1" if response.status == 503 else None)
    return response


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            data += chunk
    return data


@contextmanager
def block_requests(workspace):
    """Hold the lock of the event log's directory, as `morrow forget` does."""
    workspace.server_log_directory.mkdir(exist_ok=True)
    descriptor = os.open(workspace.server_log_directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_100_mib_header_gets_431_without_being_buffered(serving_harness, listener, send_bytes, token):
    with start_server(serving_harness.create_client(token=token).app, listener) as (_, http_client):
        http_client.get("/health").raise_for_status()
        padding = b"a" * (1 << 20)
        tracemalloc.start()
        try:
            connection = send_bytes(POST_HEADERS + b"Padding: ")
            for _ in range(100):
                connection.sendall(padding)
            assert tracemalloc.get_traced_memory()[1] < 5 << 20
        finally:
            tracemalloc.stop()
        assert read_response(connection).status == 431


def test_header_limit_is_exact_for_each_request_and_excludes_body(client, listener, send_bytes):
    def build_request(size):
        return (HEALTH_HEADERS + b"Padding: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    body = b"{}".ljust(MAX_BODY_BYTES)
    requests = [
        (POST_HEADERS + b"Content-Length: %d\r\n\r\n" % len(body) + body, 200),
        (CHUNKED_HEADERS + b"1\r\n \r\n" * 10_000 + b"2\r\n{}\r\n0\r\n\r\n", 200),
        *[(build_request(protocol.MAX_HEADER_BYTES), 200)] * 2,
        (build_request(protocol.MAX_HEADER_BYTES + 1), 431),
    ]
    with start_server(client.app, listener):
        connection = send_bytes()
        for request, expected_status in requests:
            connection.sendall(request)
            assert read_response(connection).status == expected_status
        assert read_until_closed(connection) == b""


def test_invalid_requests_get_declared_errors(client, listener, send_bytes):
    padding = b"a" * 3 * protocol.MAX_HEADER_BYTES
    requests = [
        (b"GET /" + padding, 431),
        (HEALTH_HEADERS + b"a: b\r\n" * 10_000, 431),
        (CHUNKED_HEADERS + b"2\r\n{}\r\n0\r\nTrailer-Padding: " + padding, 431),
        (b"not HTTP\r\n\r\n", 400),
        (CHUNKED_HEADERS + b"not a size\r\n", 400),
        (POST_HEADERS + b"Content-Length: 9999999999\r\n\r\n", 413),
        (CHUNKED_HEADERS + b"%x\r\n" % (MAX_BODY_BYTES + 1) + b" " * (MAX_BODY_BYTES + 1), 413),
    ]
    with start_server(client.app, listener):
        for request, expected_status in requests:
            with send_bytes(request) as connection:
                assert read_response(connection).status == expected_status


def test_stalled_clients_are_disconnected(client, listener, send_bytes, monkeypatch):
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 2)
    with start_server(client.app, listener) as (server, _):
        reused, idle = send_bytes(HEALTH_REQUEST), send_bytes(HEALTH_REQUEST)
        assert read_response(reused).status == read_response(idle).status == 200
        reused.sendall(HEALTH_HEADERS)
        silent, stalled = send_bytes(), [reused, send_bytes(HEALTH_HEADERS), send_bytes(POST_REQUEST[:-1])]
        oversized = send_bytes(POST_HEADERS + b"Content-Length: 9999999999\r\n\r\n")
        assert [read_response(connection).status for connection in (*stalled, oversized)] == [408, 408, 408, 413]
        assert read_until_closed(silent) == read_until_closed(oversized) == b""
        wait_until(lambda: len(server.server_state.connections) == 1 and not server.server_state.tasks, timeout=60)
        idle.sendall(HEALTH_REQUEST)
        assert read_response(idle).status == 200


def test_slow_sender_does_not_extend_read_timeout(client, listener, send_bytes, monkeypatch):
    def send_byte():
        connection.sendall(b"a")
        with suppress(BlockingIOError):
            return connection.recv(12)

    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 2)
    with start_server(client.app, listener):
        (connection := send_bytes(HEALTH_HEADERS + b"Padding: ")).setblocking(False)
        assert wait_until(send_byte, timeout=60) == b"HTTP/1.1 408"


def test_client_that_does_not_read_is_disconnected(client, listener, send_bytes, monkeypatch):
    monkeypatch.setattr(protocol, "KEEP_ALIVE_TIMEOUT_SECONDS", 2)
    with start_server(client.app, listener) as (server, _):
        connection = send_bytes(b"GET /static/swagger-ui-bundle.js HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n" * 30)
        with suppress(ConnectionResetError):
            connection.recv(1)  # Returns once the server has accepted the connection.
        wait_until(lambda: not server.server_state.connections and not server.server_state.tasks, timeout=60)


def test_pipelined_requests_are_limited(client, listener, send_bytes):
    last_request = HEALTH_HEADERS + b"Connection: close\r\n\r\n"
    with start_server(client.app, listener):
        connection = send_bytes(HEALTH_REQUEST * (protocol.MAX_PIPELINED_REQUESTS - 1) + last_request)
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == protocol.MAX_PIPELINED_REQUESTS
        assert read_until_closed(send_bytes(HEALTH_REQUEST * 2 * protocol.MAX_PIPELINED_REQUESTS)) == b""


def test_full_queues_answer_503_and_recover(serving_harness, client, listener, send_bytes, monkeypatch):
    body = b'{"events": [{"event": "view", "item_id": "a", "timestamp": "2024-01-21T10:00Z"}]}'
    event_request = POST_HEADERS.replace(b"recommend", b"events") + b"Content-Length: %d\r\n\r\n" % len(body) + body
    monkeypatch.setattr(executor, "MAX_PENDING_REQUESTS", 4)
    with start_server(client.app, listener) as (server, http_client):
        with block_requests(serving_harness.workspace):
            accepted = [send_bytes(request) for request in (POST_REQUEST, event_request) for _ in range(4)]
            wait_until(lambda: len(server.server_state.tasks) == 8, timeout=60)
            http_client.get("/health").raise_for_status()
            assert [read_response(send_bytes(request)).status for request in (POST_REQUEST, event_request)] == [503] * 2
        assert [read_response(connection).status for connection in accepted] == [200] * 8
        assert [read_response(send_bytes(request)).status for request in (POST_REQUEST, event_request)] == [200] * 2


def test_connection_limit_evicts_only_connections_that_wait_for_client(
    serving_harness, client, listener, send_bytes, monkeypatch
):
    monkeypatch.setattr(protocol, "MAX_CONNECTIONS", 2)
    with start_server(client.app, listener) as (server, _):
        with block_requests(serving_harness.workspace):
            busy, stalled = [send_bytes(POST_REQUEST)], send_bytes(POST_REQUEST[:-1])
            wait_until(lambda: len(server.server_state.tasks) == 2, timeout=60)
            initial_tasks = set(server.server_state.tasks)
            busy.append(send_bytes(POST_REQUEST))
            assert read_until_closed(stalled) == b""
            wait_until(lambda: server.server_state.tasks - initial_tasks, timeout=60)
            assert read_response(send_bytes(HEALTH_REQUEST)).status == 503
        assert [read_response(connection).status for connection in busy] == [200, 200]


def test_shutdown_finishes_requests_until_timeout(serving_harness, client, listener, send_bytes, monkeypatch):
    monkeypatch.setattr(protocol, "SHUTDOWN_TIMEOUT_SECONDS", 3)
    with block_requests(serving_harness.workspace), start_server(client.app, listener) as (server, _):
        idle, blocked = send_bytes(), send_bytes(POST_REQUEST)
        stalled, finishing = send_bytes(POST_REQUEST[:-1]), send_bytes(POST_REQUEST[:-1])
        wait_until(lambda: len(server.server_state.tasks) == 3, timeout=60)
        server.should_exit = True
        assert read_until_closed(idle) == b""
        finishing.sendall(b"]")  # An invalid body is answered without the blocked log.
        assert [read_response(connection).status for connection in (finishing, stalled, blocked)] == [422, 503, 503]


def test_1050_idle_sockets_leave_descriptors_and_partial_body_does_not_block_sigterm(listener, send_bytes):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
    command = [sys.executable, "-W", "ignore", "-c", SERVER_SCRIPT, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
        try:
            idle_connections = [send_bytes() for _ in range(1050)]
            stalled = send_bytes(POST_REQUEST[:-1])
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/recommend"
            assert httpx.post(url, json={}, timeout=120, trust_env=False).json() == 400
            assert read_until_closed(idle_connections[0]) == b""
            server.terminate()
            assert read_response(stalled).status == 503
            assert server.wait(60) == -signal.SIGTERM
        finally:
            server.kill()
