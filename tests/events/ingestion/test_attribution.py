"""Attribution of views and orders to impressions, and merging of the server's log with the source files."""

import json
import random
from collections import Counter
from datetime import date, datetime, timedelta

import polars as pl
import pytest
from morrow.events.from_frames import write_log
from morrow.events.ingestion.completeness import list_complete_days

HEADER = "user_id,item_id,timestamp"


def compute_reference_attribution(events):
    rows = [dict(event, shown=True, viewed=False, ordered=False) for event in events if event["event"] == "impression"]
    impressions = list(rows)
    for event in events:
        if flag := {"view": "viewed", "order": "ordered"}.get(event["event"]):
            matches = [
                impression
                for impression in impressions
                if impression["timestamp"] <= event["timestamp"]
                and impression["timestamp"].date() == event["timestamp"].date()
                and all(event[key] in (None, impression[key]) for key in ("user_id", "item_id", "source"))
            ]
            if matches and not matches[-1][flag]:
                matches[-1][flag] = True
            else:
                rows.append(dict(event, shown=False, viewed=flag == "viewed", ordered=flag == "ordered"))
    return Counter(tuple(row[key] for key in ("timestamp", "source", "shown", "viewed", "ordered")) for row in rows)


@pytest.mark.parametrize("seed", range(6))
def test_attribution_matches_reference_in_any_row_order(tmp_path, seed):
    rng = random.Random(seed)
    events = [
        {
            "user_id": rng.choice("abc"),
            "item_id": rng.choice("xyz"),
            "timestamp": datetime(2024, 3, 1) + timedelta(minutes=20 * i),
            "event": (kind := rng.choice(["impression", "impression", "view", "order"])),
            "source": rng.choice(["top", "new", *[None] * 2 * (kind != "impression")]),
        }
        for i in range(200)
    ]
    log = write_log(pl.DataFrame(events).sample(fraction=1, shuffle=True, seed=seed), None, tmp_path / "shuffled")
    rows = log.read(None, date.max, ["timestamp", "source", "shown", "viewed", "ordered"])
    assert Counter(
        rows.with_columns(pl.col("timestamp").dt.replace_time_zone(None)).rows()
    ) == compute_reference_attribution(events)
    assert write_log(pl.DataFrame(events), None, tmp_path / "sorted").get_day_digests() == log.get_day_digests()


def test_ingest_parses_flags_baskets_and_returns(harness):
    rows = [
        "A,2024-03-01 10:00,1,1,2.5,2",
        "B,2024-03-01 10:00,0,1,1,1",
        "C,2024-03-01 10:00,1,0,9,",
        "D,2024-03-01 11:00,0,1,4,-1",
    ]
    harness.write_file("log.csv", f"{HEADER},viewed,ordered,price,quantity\n" + "".join(f"u,{row}\n" for row in rows))
    log = harness.ingest_through()
    assert log["shown"].all()
    assert log.select("viewed", "ordered", "value").rows() == [(1, 1, 5), (0, 1, 1), (1, 0, None), (0, 0, None)]
    assert log["order_id"].drop_nulls().n_unique() == 1


def test_event_values_are_mapped_and_unknown_values_counted(harness):
    harness.options["event_values"] = {4: "order"}
    event_values = ["Impression", "click", "4", "add_to_cart", "refund", "wish"]
    harness.write_file(
        "log.csv",
        f"{HEADER},event\n"
        + "".join(f"u,{i},2024-03-01,{event_value}\n" for i, event_value in enumerate(event_values)),
    )
    assert harness.ingest_through().select("shown", "viewed", "ordered").rows() == [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
    assert harness.read_row_errors() == [("ignored", 1, 5), ("event", 1, 7)]


def write_server_log(harness, *events, tail=""):
    file = harness.workspace.state_directory / "served" / "2024-03-01T10-events-1.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    base = {"user_id": "u", "item_id": "A", "timestamp": "2024-03-01T10:00:00Z"}
    file.write_text("".join(json.dumps(base | event) + "\n" for event in events) + tail)


def test_cross_source_duplicate_order_counts_once(harness):
    harness.options["columns"] = {"user_id": "customer"}
    harness.write_file("log.csv", "customer,item_id,timestamp,order_id,value\nu,A,2024-03-01 10:07:00,o1,12\n")
    page = {"event": "impression", "event_id": "p", "session_id": "s", "slot": 0, "version": 3, "extra_app": "ios"}
    order = {"event": "order", "event_id": "e1", "order_id": "o1", "session_id": "s", "fulfilled": True}
    second = {"event": "order", "event_id": "e2", "order_id": "o2", "timestamp": "2024-03-01T19:00:00Z"}
    write_server_log(harness, page, order, order, second, tail='{"event": "order", "item_id": "é')
    rows = harness.ingest_through().select("shown", "order_id", "value", "fulfilled", "version", "extra_app").rows()
    assert rows == [(True, "o1", 12, True, 3, "ios"), (False, "o2", None, None, None, None)]
    assert harness.read_row_errors() == []


def test_orders_without_ids_match_one_to_one_across_midnight(harness):
    harness.write_file("log.csv", f"{HEADER}\nu,A,2024-03-01 09:00:00\nu,B,2024-03-02 00:00:02\n")
    orders = [{}, {"timestamp": "2024-03-01T20:00:00Z"}, {"item_id": "B", "timestamp": "2024-03-01T23:59:59Z"}]
    write_server_log(harness, *(order | {"event": "order", "order_id": f"o{i}"} for i, order in enumerate(orders)))
    assert harness.ingest_through().select("item_id", "hour").rows() == [("A", 9), ("A", 20), ("B", 0)]


def test_day_with_only_server_impressions_is_incomplete(harness):
    harness.write_days([1, 2])
    pages = [{"event": "impression", "timestamp": f"2024-03-0{day}T10:00:00Z"} for day in (3, 4)]
    write_server_log(harness, *pages)
    assert list_complete_days(harness.workspace, harness.settings)[-1] == harness.get_day(2)
    write_server_log(harness, *pages, pages[0] | {"event": "order"})
    assert list_complete_days(harness.workspace, harness.settings)[-1] == harness.get_day(3)


@pytest.mark.parametrize("action", ["view", "order"])
def test_attribution_does_not_copy_context_to_impression(harness, action):
    harness.options["extra"] = ["coupon"]
    rows = ["A,2024-03-01 10:00,impression,,,,", "B,2024-03-01 10:00,impression,,,,web"]
    rows.append(f"A,2024-03-01 10:05,{action},2.5,SPRING,3,ios")
    harness.write_file(
        "log.csv", f"{HEADER},event,delivery_fee,coupon,slot,device\n" + "".join(f"u,{row}\n" for row in rows)
    )
    log = harness.ingest_through()
    assert log.select(pl.col("viewed") | pl.col("ordered"), "device").rows() == [(True, None), (False, "web")]
    assert {"delivery_fee", "extra_coupon", "slot"}.isdisjoint(log.columns)
