from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from morrow.events.from_frames import write_log
from morrow.features.assembly import compute_point_in_time_features
from morrow.features.catalog import ItemCatalog
from morrow.features.offline.files import read_manifest
from morrow.features.offline.stage import update_daily_aggregates
from morrow.features.offline.store import OfflineStore
from morrow.features.settings import FeatureSettings
from morrow.features.windows import GLOBAL_KEYS, USER_KEYS, WINDOWS

TIMEZONE = ZoneInfo("America/New_York")
START = date(2024, 1, 1)
ENTITY_COLUMNS = {"user": "user_id", "item": "item_id", "source": "source"}


def build_store(directory, events, last_day, catalog=None, churn_days=28, **options):
    log = write_log(events, catalog, directory / "log", **options)
    update_daily_aggregates(log, directory / "totals", last_day, FeatureSettings(churn_days=churn_days))
    return OfflineStore(log, directory / "totals", last_day + timedelta(1))


def make_orders(*lines):
    rows = [(user, item, datetime(2024, 1, 1, 12) + timedelta(day)) for user, item, day in lines]
    return pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp"], orient="row")


def query_features(store, *rows):
    table = [(user, item, START + timedelta(day)) for user, item, day in rows]
    return compute_point_in_time_features(
        store, pl.DataFrame(table, schema=["user_id", "item_id", "day"], orient="row")
    )


def generate_events(rng):
    """Return events at and within a second of local midnight, around both DST transitions, with gaps between days."""
    days = [date(2024, 3, 10) + timedelta(int(n)) for n in (-1, 0, 1, *rng.integers(100, 245, 22), 237, 238, 239)]
    lines = []
    for page in range(120):
        midnight = datetime.combine(days[rng.integers(len(days))], datetime.min.time(), TIMEZONE).astimezone(UTC)
        timestamp = midnight + timedelta(seconds=int(rng.choice([-1, 0, 1, 7200, 84_000])))
        user = rng.choice(["007", "7", "b", None])
        for _ in range(rng.integers(1, 5)):
            ordered = rng.random() < 0.5
            lines.append(
                {
                    "event_id": str(len(lines)),
                    "user_id": user,
                    "item_id": f"i{rng.integers(3)}",
                    "source": f"s{rng.integers(2)}",
                    "timestamp": timestamp,
                    "viewed": ordered or rng.random() < 0.5,
                    "ordered": ordered,
                    "order_id": f"o{page}" if ordered else None,
                    "value": round(rng.uniform(1, 30), 2) if ordered else None,
                }
            )
    return lines


@pytest.mark.parametrize("seed", range(3))
def test_window_features_match_brute_force_counts(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lines = generate_events(rng)
    store = build_store(tmp_path, pl.DataFrame(lines), date(2024, 11, 20), timezone=TIMEZONE.key)
    basket_values = {}
    for line in lines:
        line["day"] = line["timestamp"].astimezone(TIMEZONE).date()
        basket_values[line["order_id"]] = basket_values.get(line["order_id"], 0) + (line["value"] or 0)
    identified_lines = [line for line in lines if line["user_id"]]
    rows = [
        identified_lines[n] | {"day": identified_lines[n]["day"] + timedelta(int(n % 3) * 7 // 2)}
        for n in rng.choice(len(identified_lines), 25)
    ]
    actual = compute_point_in_time_features(store, pl.DataFrame(rows).select("user_id", "item_id", "source", "day"))

    for row, features in zip(rows, actual.to_dicts(), strict=True):
        for key in (*USER_KEYS, *GLOBAL_KEYS):
            matching_lines = [
                line for line in lines if all(line[ENTITY_COLUMNS[p]] == row[ENTITY_COLUMNS[p]] for p in key.split("_"))
            ]
            for days in WINDOWS:
                window_lines = [line for line in matching_lines if 1 <= (row["day"] - line["day"]).days <= days]
                order_ids = {line["order_id"] for line in window_lines if line["ordered"]}
                views = sum(line["viewed"] for line in window_lines)
                expected = {
                    "impressions": len(window_lines),
                    "views": views,
                    "orders": len(order_ids),
                    "value": sum(line["value"] or 0 for line in window_lines),
                    "view_rate": views / len(window_lines) if window_lines else None,
                    "order_rate": len(order_ids) / len(window_lines) if window_lines else None,
                    "view_order_rate": len(order_ids) / views if views else None,
                    "basket_value": np.mean([basket_values[order] for order in order_ids]) if order_ids else None,
                }
                assert {m: features[f"{key}_{m}_{days}d"] for m in expected} == pytest.approx(expected)
            ages = [age for line in matching_lines if line["ordered"] and (age := (row["day"] - line["day"]).days) > 0]
            assert features[f"{key}_recency"] == min(ages, default=None)


def test_rows_with_same_user_and_timestamp_keep_count_and_order(tmp_path):
    impressions = make_orders(*[("old", f"i{n}", 0) for n in range(10) for _ in range(n + 1)]).with_columns(
        event=pl.lit("impression")
    )
    store = build_store(tmp_path, impressions.with_row_index("event_id"), START)
    actual = query_features(store, *[("new", f"i{n}", 1) for n in (3, 9, 0, 1, 2, 8, 7, 6, 5, 4)])
    assert actual["item_impressions_7d"].to_list() == [4, 10, 1, 2, 3, 9, 8, 7, 6, 5]
    assert actual.select(pl.col("^user_(item_)?(orders|impressions)_.*$")).to_numpy().tolist() == [[0] * 20] * 10


def test_user_inactive_for_121_days_has_zero_counts_and_keeps_recency(tmp_path):
    actual = query_features(
        build_store(tmp_path, make_orders(("a", "x", 0)), date(2024, 6, 1)), ("a", "x", 120), ("a", "x", 121)
    )
    assert actual["user_item_orders_120d"].to_list() == [1, 0]
    assert actual.select(pl.col("^.*_orders_.*$")).row(1) == (0,) * 15
    assert actual["user_recency"].to_list() == [120, 121]


def test_features_with_missing_inputs_are_omitted(tmp_path):
    names = query_features(build_store(tmp_path, make_orders(("a", "x", 0)), START), ("a", "x", 1)).columns
    assert "user_orders_7d" in names
    assert not [
        name for name in names if any(substring in name for substring in ("impression", "value", "source", "category"))
    ]


def test_repeat_purchase_features_match_expected_gaps_decay_and_group_counts(tmp_path):
    events = make_orders(("a", "x", 0), ("a", "x", 4), ("a", "y", 4), ("a", "z", 6), ("a", "x", 14), ("a", "x", 28))
    items = pl.DataFrame({"item_id": ["x", "y", "z"], "category": ["c", "c", "d"], "provider_id": ["p", "q", "q"]})
    x, y = query_features(
        build_store(tmp_path, events, date(2024, 1, 29), items), ("a", "x", 28), ("a", "y", 28)
    ).to_dicts()
    assert (x["user_item_days_ordered"], x["user_item_mean_gap"], x["user_item_last_gap"]) == (3, 7, 10)
    assert (x["user_item_gap_deviation"], x["user_item_due"], x["user_item_visit_share"]) == (3, 2, 0.75)
    assert x["user_item_faded_14d"] == pytest.approx(0.25 + 0.5 ** (24 / 14) + 0.5)
    assert (y["user_category_days_ordered"], y["user_category_days_since"]) == (3, 14)
    assert (y["user_provider_days_ordered"], y["user_item_mean_gap"]) == (2, None)


def test_popularity_counts_buyers_at_any_position(tmp_path):
    events = make_orders(("a", "x", 0), ("b", "x", 0), ("a", "y", 0)).with_columns(source=pl.lit("single"), row=2)
    actual = query_features(build_store(tmp_path, events, START), ("a", "x", 1), ("a", "y", 1))
    assert actual["item_faded_share_1d"].to_list() == pytest.approx([1 / 2.5, 0.5 / 2.5])


def test_churn_is_counted_only_after_horizon(tmp_path):
    events = make_orders(("stays", "x", 0), ("leaves", "x", 0), ("late", "x", 0), ("stays", "y", 5), ("late", "x", 6))
    actual = query_features(
        build_store(tmp_path, events, date(2024, 1, 9), churn_days=5), *[("a", "x", day) for day in (5, 6, 7)]
    )
    assert actual["item_churn_rate_30d"].to_list() == pytest.approx([None, 2 / 3, 2 / 3])
    assert actual["item_reorder_rate_30d"].to_list() == pytest.approx([0, 0, 1 / 4])


def test_custom_tables_and_catalog_are_joined_point_in_time(tmp_path):
    ratings = pl.DataFrame({"item_id": ["x", "x"], "date": [START, START + timedelta(3)], "stars": [2.0, 5.0]})
    items = pl.DataFrame(
        {"item_id": ["x", "y", "y"], "category": ["c", "d", "c"], "since": [None, None, date(2024, 1, 5)]}
    )
    store = build_store(
        tmp_path, make_orders(("a", "x", 0), ("b", "y", 0)), date(2024, 1, 9), items, tables={"r": ratings}
    )
    actual = query_features(store, ("a", "x", 0), ("a", "x", 3), ("a", "x", 4), ("a", "y", 3), ("a", "y", 4))
    assert actual["extra_r_stars"].to_list() == [None, 2, 5, None, None]
    assert actual["user_category_days_ordered"].to_list()[3:] == [0, 1]


def test_incremental_update_writes_only_new_day_and_matches_full_rebuild(tmp_path):
    lines = [(user, item, day) for day in range(8) for user, item in (("a", "x"), (f"b{day}", "y"))]
    build_store(tmp_path, make_orders(*lines[:-2]), date(2024, 1, 7), churn_days=2)
    previous_inodes = {path: path.stat().st_ino for path in (tmp_path / "totals").rglob("*.parquet")}
    build_store(tmp_path, make_orders(*lines), date(2024, 1, 8), churn_days=2)
    written_days = [
        path.stem
        for path in (tmp_path / "totals").rglob("*.parquet")
        if previous_inodes.get(path) != path.stat().st_ino
    ]
    assert written_days == ["2024-01-08"] * 2

    for n, (events, last_day) in enumerate([([*lines, ("b1", "y", 2)], 8), (lines, 5), (lines[4:], 12)]):
        build_store(tmp_path, make_orders(*events), date(2024, 1, last_day), churn_days=2)
        build_store(tmp_path / f"fresh{n}", make_orders(*events), date(2024, 1, last_day), churn_days=2)
        assert read_manifest(tmp_path / "totals") == read_manifest(tmp_path / f"fresh{n}" / "totals")


def test_distance_matches_great_circle_distance(tmp_path):
    items = pl.DataFrame({"item_id": ["london"], "latitude": [51.5074], "longitude": [-0.1278]})
    catalog = ItemCatalog(build_store(tmp_path, make_orders(("a", "london", 0)), START, items).global_snapshot)
    assert catalog.compute_distance(np.array([0]), np.array([48.8566]), np.array([2.3522])) == pytest.approx(
        [343.6], abs=0.1
    )
