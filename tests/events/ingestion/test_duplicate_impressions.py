"""Impressions that are both in the shop's export and in the server's log."""

import json

import pytest

HEADER = "user_id,item_id,timestamp,event,session_id\n"


def write_server_log(harness, events):
    path = harness.workspace.state_directory / "served" / "2024-03-01T10-events-1.jsonl"
    path.parent.mkdir(parents=True)
    defaults = {"user_id": "u", "event": "impression", "session_id": "request", "version": 3}
    path.write_text("".join(json.dumps(defaults | event) + "\n" for event in events))


@pytest.mark.parametrize("user_id", ["u", None])
@pytest.mark.parametrize("exported_times", [("10:00:01", "10:00:21"), ("10:00:00", "10:00:00"), ("", "")])
def test_page_in_both_sources_counts_once(harness, user_id, exported_times):
    lines = [
        f"{user_id or ''},{item_id},{f'2024-03-01 {time}'.strip()},impression,s{index}\n"
        for index, time in enumerate(exported_times)
        for item_id in "AB"
    ]
    harness.write_file("log.csv", HEADER + "".join(lines))
    write_server_log(
        harness,
        [
            {"user_id": user_id, "item_id": item_id, "timestamp": f"2024-03-01T10:00:{second}Z"}
            for second in ("02", "20")
            for item_id in "AB"
        ],
    )
    rows = harness.ingest_through().select("session_id", "item_id", "version").rows()
    assert rows == [("s0", "A", 3), ("s0", "B", 3), ("s1", "A", 3), ("s1", "B", 3)]


def test_orders_of_either_source_are_attributed_and_other_pages_are_kept(harness):
    lines = ["u,A,2024-03-01 10:00,impression,s", "u,B,2024-03-01 10:00,impression,s", "u,A,2024-03-01 10:05,order,s"]
    harness.write_file("log.csv", HEADER + "\n".join(lines))
    write_server_log(
        harness,
        [
            {"item_id": "A", "timestamp": "2024-03-01T10:00:00Z"},
            {"item_id": "B", "timestamp": "2024-03-01T10:00:00Z"},
            {"item_id": "B", "timestamp": "2024-03-01T10:06:00Z", "event": "order"},
            {"item_id": "A", "timestamp": "2024-03-01T18:00:00Z", "session_id": "evening"},
        ],
    )
    rows = harness.ingest_through().select("session_id", "item_id", "shown", "ordered").rows()
    assert rows == [("s", "A", True, True), ("s", "B", True, True), ("evening", "A", True, False)]
