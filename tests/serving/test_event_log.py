"""The server's event log: its content, user erasure and compression."""

import gzip
import hashlib
import json
import threading

import polars as pl
import pytest
from morrow.events.parsing.event_files import parse_sources
from morrow.events.parsing.tombstones import Tombstones
from morrow.events.readers.server_log import MEMBER_BYTES, iter_intact_lines
from morrow.events.settings import EventSettings
from morrow.serving.event_log import EventLogWriter, compress_event_logs, erase_from_event_logs
from morrow.serving.responses import is_in_random_share
from morrow.workspace.paths import Workspace

ORDER = {"event": "order", "user_id": "u", "item_id": "i", "timestamp": "2024-01-21T12:00:00+01:00", "value": 9.5}


def is_erased(user_id):
    return user_id == "gone"


def test_page_is_logged_with_positions_version_and_propensities(serving_harness):
    client, user = serving_harness.create_client({"events.extra": ["Weather"]}), serving_harness.get_top_buyers()[0]
    context = {"city": 'a"b\nc', "extra": {"Weather": "rain"}}
    page = client.post("/v1/page", json={"user_id": user, "length": 5, "context": context}).json()
    client.post("/v1/page", json={"user_id": user, "log": False})
    logged = serving_harness.read_event_log("pages")
    assert logged["row", "slot", "source", "item_id", "propensity"].rows() == [
        (row["row"], item["slot"], row["source"], item["item_id"], item["propensity"])
        for row in page["rows"]
        for item in row["items"]
    ]
    page_fields = logged["event", "user_id", "session_id", "version", "random", "city", "extra_weather"].unique()
    assert page_fields.rows() == [("impression", user, page["request_id"], 1, False, context["city"], "rain")]
    assert logged["event_id"].is_unique().all()


def test_random_sessions_are_uniform_and_flagged(serving_harness):
    client, body = (
        serving_harness.create_client({"serving.random_share": 1}),
        {"user_id": serving_harness.get_top_buyers()[0], "k": 2},
    )
    candidates = [item["item_id"] for item in client.post("/v1/recommend", json={"log": False}).json()["items"][:4]]
    assert all(client.post("/v1/recommend", json=body | {"candidates": candidates}).json()["random"] for _ in range(80))
    logged = serving_harness.read_event_log("pages")
    assert logged["random", "propensity", "candidates"].unique().rows() == [(True, 0.25, 4)]
    assert logged.filter(row=0)["item_id"].n_unique() == 4


def test_fraction_of_random_sessions_matches_setting():
    sessions = [str(n) for n in range(20_000)]
    assert sum(is_in_random_share(session, 0.03) for session in sessions) == pytest.approx(600, abs=75)
    assert not any(is_in_random_share(session, 0) for session in sessions)


def test_duplicate_event_has_same_id(serving_harness, client):
    duplicate_order = ORDER | {"timestamp": "2024-01-21T11:00:00Z", "fulfilled": True}
    assert client.post("/v1/events", json={"events": [ORDER, ORDER, ORDER | {"item_id": "j"}]}).json() == {"stored": 2}
    client.post("/v1/events", json={"events": [duplicate_order]})
    first_id, other_id, duplicate_id = serving_harness.read_event_log("events")["event_id"]
    assert first_id == duplicate_id != other_id


def test_unwritable_log_fails_event_requests_but_not_recommendations(serving_harness, client):
    (log_path := serving_harness.workspace.state_directory / "served").write_text("")
    assert client.post("/v1/events", json={"events": [ORDER]}).status_code == 503
    assert client.post("/v1/recommend", json={}).status_code == 200
    for body_without_impressions in ({"log": False}, {"candidates": []}):
        assert client.post("/v1/recommend", json=body_without_impressions).status_code == 200
        assert client.get("/health").json()["problems"] == ["The event log cannot be written."]
    log_path.unlink()
    assert client.post("/v1/events", json={"events": [ORDER]}).status_code == 200
    assert client.get("/health").json()["status"] == "ok"


def test_erase_during_concurrent_writes_keeps_other_users(tmp_path):
    log_writer = EventLogWriter(tmp_path, "events", list, durable=False)
    (tmp_path / "killed.jsonl").write_text('{"user_id": "gone"}\n{"user_id": "gone", "item')

    def append_events():
        for n in range(1500):
            log_writer.append_events([{"user_id": "kept", "n": n}, {"user_id": "gone", "n": n}])

    (writer_thread := threading.Thread(target=append_events)).start()
    erased_count = 0
    while writer_thread.is_alive():
        erased_count += erase_from_event_logs(tmp_path, is_erased)
    assert erased_count + erase_from_event_logs(tmp_path, is_erased) == 1501
    remaining = pl.read_ndjson(b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.jsonl"))))
    assert remaining.rows() == [("kept", n) for n in range(1500)]


def test_only_completed_hours_are_compressed_and_remain_erasable(tmp_path):
    EventLogWriter(tmp_path, "events", list, durable=False).append_events([{"user_id": "now"}])
    (current_path,) = tmp_path.iterdir()
    old_path, compressed_path = tmp_path / "2024-01-01T00-events-1.jsonl", tmp_path / "2024-01-01T00-events-1.jsonl.gz"
    for text in ('{"user_id": "a"}\n{"user_id": "gone"}\n{"user_id": "cut', '{"user_id": "b"}\n'):
        old_path.write_text(text)
        compress_event_logs(tmp_path)
    assert set(tmp_path.iterdir()) == {current_path, compressed_path}
    assert erase_from_event_logs(tmp_path, is_erased) == 1
    assert pl.read_ndjson(compressed_path)["user_id"].to_list() == ["a", "b"]


def test_forgotten_user_is_logged_as_anonymous_without_restart(serving_harness):
    client = serving_harness.create_client({"events.extra": ["phone"]})
    catalog = serving_harness.model_manager.serving_state.store.global_snapshot.catalog
    latitude, longitude = catalog["latitude", "longitude"].row(0)  # Items deliver only nearby.
    context = {"latitude": latitude, "longitude": longitude, "city": "Ystad", "extra": {"phone": "555-0100"}}
    client.post("/v1/recommend", json={"user_id": "retained", "k": 1, "context": context})
    Tombstones().start_erasure(pl.Series(["forgotten"]), "").save(serving_harness.workspace)
    client.post("/v1/recommend", json={"user_id": "retained", "k": 1, "context": context})
    response = client.post("/v1/recommend", json={"user_id": "forgotten", "k": 2, "context": context}).json()
    order = ORDER | {"user_id": "forgotten", "request_id": response["request_id"], "order_id": "their-order"}
    for event_client in (client, serving_harness.create_client()):
        events = [order | {"event_id": "their-event"}, ORDER]
        assert event_client.post("/v1/events", json={"events": events}).json() == {"stored": 2}

    impressions, orders = (serving_harness.read_event_log(kind) for kind in ("pages", "events"))
    assert impressions["user_id", "latitude", "longitude", "city", "extra_phone"].rows() == [
        *[("retained", latitude, longitude, "Ystad", "555-0100")] * 2,
        *[(None,) * 5] * 2,
    ]
    assert orders["user_id"].to_list() == [None, "u"] * 2
    assert impressions["event_id"].n_unique() == 4 and orders["event_id"].n_unique() == 2
    assert impressions["session_id"][-1] in orders["session_id"]
    text = "".join(path.read_text() for path in serving_harness.workspace.server_log_directory.iterdir())
    assert not [value for value in ("forgotten", "their-", response["request_id"]) if value in text]


def test_nothing_is_logged_while_tombstones_are_unreadable(serving_harness, client):
    (serving_harness.workspace.root / "forgotten.json").write_text("{")
    assert client.post("/v1/recommend", json={"user_id": "u"}).status_code == 200
    assert client.post("/v1/events", json={"events": [ORDER]}).status_code == 503
    assert client.get("/health").json()["status"] == "degraded"
    assert not list(serving_harness.workspace.server_log_directory.iterdir())


def build_lines():
    events = (
        ORDER | {"user_id": "gone" if n % 2 else "kept", "event_id": hashlib.sha256(bytes(n)).hexdigest()}
        for n in range(2000)
    )
    return [json.dumps(event).encode() + b"\n" for event in events]


def read_lines(path):
    return [line for line, _ in iter_intact_lines(path)]


@pytest.mark.parametrize("file_format", ["plain", "gzip", "single-member gzip"])
@pytest.mark.parametrize("corruption", ["emptied", "truncated", "zeroed start", "zeroed middle"])
def test_corrupt_file_loses_only_affected_lines(tmp_path, file_format, corruption):
    workspace, lines = Workspace(tmp_path), build_lines()
    (directory := workspace.server_log_directory).mkdir(parents=True)
    (directory / "2024-01-21T11-events-1.jsonl").write_bytes(b"".join(lines))
    if file_format != "plain":
        compress_event_logs(directory)
    (path,) = directory.iterdir()
    if file_format == "single-member gzip":  # As 0.2.0 wrote it.
        path.write_bytes(gzip.compress(b"".join(lines), 1, mtime=0))
    content = path.read_bytes()
    assert (content if file_format == "plain" else gzip.decompress(content)) == b"".join(lines)
    size, middle = len(content), len(content) // 2
    start, end = {
        "emptied": (0, size),
        "truncated": (middle, size),
        "zeroed start": (0, 4096),
        "zeroed middle": (middle, middle + 4096),
    }[corruption]
    path.write_bytes(content[:start] + (bytes(end - start) + content[end:] if "zeroed" in corruption else b""))

    intact_lines = read_lines(path)
    assert intact_lines == list(filter(set(intact_lines).__contains__, lines))
    corrupt_count = len(lines) * ((size if file_format == "single-member gzip" else end) - start) / size
    margin = 3 if file_format == "plain" else MEMBER_BYTES / len(lines[0]) + 10
    assert len(lines) - len(intact_lines) <= corrupt_count + margin

    (parsed_file,) = parse_sources(workspace, EventSettings()).values()
    assert not parsed_file.fault and not any(fragment.problems for fragment in parsed_file.days.values())
    assert sum(fragment.rows for fragment in parsed_file.days.values()) == len(intact_lines)
    corrupt_content = path.read_bytes()
    erase_from_event_logs(directory, is_erased)
    erased_content = path.read_bytes() if file_format == "plain" else gzip.decompress(path.read_bytes())
    assert erased_content == b"".join(line for line in intact_lines if b"gone" not in line)
    path.write_bytes(corrupt_content)
    compress_event_logs(directory)
    assert read_lines(*directory.iterdir()) == intact_lines


def test_lines_adjacent_to_zeroed_block_or_truncation_are_retained(tmp_path):
    log_writer = EventLogWriter(tmp_path, "events", list, durable=False)
    log_writer.append_events([{"n": 0}])
    (path,) = tmp_path.iterdir()
    path.write_bytes(b'{"n":1}' + bytes(9) + b'{"n":3}\n{"n')
    log_writer.append_events([{"n": 5}])
    assert [event["n"] for path in sorted(tmp_path.iterdir()) for _, event in iter_intact_lines(path)] == [1, 3, 5]
