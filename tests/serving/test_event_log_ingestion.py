"""The next run ingests the server's event log without any configuration."""

from datetime import date

import polars as pl
from morrow.events.log import EventLog
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import run_stages
from morrow.ranking.scoring.models import ObjectiveModels
from morrow.serving.event_log import compress_event_logs
from morrow.workspace.files import remove_path

DAY = date(2024, 1, 21)


def test_next_run_joins_pages_events_and_exported_orders(serving_harness, client):
    workspace, user = serving_harness.workspace, serving_harness.get_top_buyers()[0]
    orders = (
        EventLog(workspace.log_directory)
        .read(None, DAY)
        .filter("ordered")["user_id", "item_id", "timestamp", "order_id", "value"]
    )
    response = client.post("/v1/recommend", json={"user_id": user, "k": 4, "timestamp": "2024-01-21T10:00Z"}).json()
    first, second, third, fourth = (item["item_id"] for item in response["items"])

    common_fields = {"user_id": user, "request_id": response["request_id"], "timestamp": "2024-01-21T10:01Z"}
    events = [
        common_fields | {"event": "view", "item_id": first},
        common_fields | {"event": "order", "item_id": second, "order_id": "in both", "value": 7.0},
        common_fields | {"event": "order", "item_id": third, "value": 9.0},
    ]
    for batch in (events, events, [events[2] | {"fulfilled": True}]):
        client.post("/v1/events", json={"events": batch}).raise_for_status()
    with next((workspace.state_directory / "served").glob("*-events-*")).open("a") as file:
        file.write('{"event": "order", "user_id": "truncated by SIGK')
    duplicate_order = orders.tail(1).with_columns(
        user_id=pl.lit(user), item_id=pl.lit(second), order_id=pl.lit("in both"), value=7.0
    )
    duplicate_order = duplicate_order.with_columns(timestamp=pl.datetime(2024, 1, 21, 10, 2, time_zone="UTC"))
    other_orders = orders.filter((pl.col("user_id") != user) | (pl.col("timestamp").dt.date() < DAY))
    pl.concat([other_orders, duplicate_order]).write_parquet(export_path := workspace.root / "orders.parquet")

    remove_path(workspace.log_directory)
    run_stages(workspace, compose_settings({"events.path": str(export_path)}), DAY, last="validate")
    ingested = EventLog(workspace.log_directory).read(DAY, DAY).filter(user_id=user).sort("row")
    assert ingested["item_id", "row", "shown", "ordered", "value", "fulfilled"].rows() == [
        (first, 0, True, False, None, None),
        (second, 1, True, True, 7.0, None),
        (third, 2, True, True, 9.0, True),
        (fourth, 3, True, False, None, None),
    ]
    assert (ingested["viewed"][0], ingested["viewed"][3]) == (True, False)
    assert ingested["session_id", "version", "propensity"].unique().rows() == [(response["request_id"], 1, 1.0)]


def test_compressing_server_logs_changes_neither_log_nor_ingestion_manifest(serving_harness, client):
    workspace, settings = (
        serving_harness.workspace,
        compose_settings({"events.path": str(serving_harness.workspace.root / "orders.parquet")}),
    )
    orders = EventLog(workspace.log_directory).read(None, DAY).filter("ordered")["user_id", "item_id", "timestamp"]
    orders.write_parquet(settings.events.path)
    client.post("/v1/page", json={"user_id": serving_harness.get_top_buyers()[0], "timestamp": "2024-01-21T10:00Z"})
    next(workspace.server_log_directory.iterdir()).rename(
        workspace.server_log_directory / "2024-01-21T10-pages-1.jsonl"
    )
    remove_path(workspace.log_directory)
    manifests = []
    for _ in range(2):
        run_stages(workspace, settings, DAY, last="validate")
        manifests.append(
            [
                (directory / "manifest.json").read_bytes()
                for directory in (workspace.log_directory, workspace.ingested_directory)
            ]
        )
        compress_event_logs(workspace.server_log_directory)
    assert [file.name for file in workspace.server_log_directory.iterdir()] == ["2024-01-21T10-pages-1.jsonl.gz"]
    assert manifests[0] == manifests[1] and EventLog(workspace.log_directory).read(DAY, DAY)["shown"].any()
    settings = compose_settings(
        {"events.mirror": True}, settings
    )  # With events.mirror, only the rows still in the files count.
    run_stages(workspace, settings, DAY, last="validate")
    assert EventLog(workspace.log_directory).read(DAY, DAY)["shown"].any()


def test_order_log_with_few_logged_pages_trains_on_all_orders_and_reports_reason(serving_harness, client):
    workspace = serving_harness.workspace
    orders = EventLog(workspace.log_directory).read(None, DAY).filter("ordered")["user_id", "item_id", "timestamp"]
    orders.write_parquet(export_path := workspace.root / "orders.parquet")
    for day in (19, 20):
        client.post(
            "/v1/page", json={"user_id": serving_harness.get_top_buyers()[0], "timestamp": f"2024-01-{day}T10:00Z"}
        )

    remove_path(workspace.log_directory)
    small_settings = {"objectives.trees": 2, "objectives.max_rows": 2000, "policy.epochs": 0.1, "policy.dimensions": 8}
    run_stages(workspace, compose_settings({"events.path": str(export_path), **small_settings}), DAY, last="objectives")
    summary = ObjectiveModels.load(workspace.models_directory / "objectives").summary
    assert not summary.impressions and "so all orders are used" in summary.off["conversion on impressions"]
