"""Placeholder and dominant user ids."""

import polars as pl
import pytest
import yaml
from morrow.events.dominant_users import describe_dominant_users, find_dominant_users
from morrow.flows.cli.init import handle_init_command
from morrow.workspace.git import run_git
from morrow.workspace.paths import Workspace


def write_days(harness, day_numbers, user_id, basket_count):
    """Write days of 100 one-line baskets, the first `basket_count` of which belong to `user_id`."""
    for day_number in day_numbers:
        user_ids = pl.when(pl.int_range(pl.len()) < basket_count).then(pl.lit(user_id)).otherwise("user_id")
        orders = harness.make_orders(day_number).with_columns(user_id=user_ids)
        harness.write_file(f"{harness.get_day(day_number)}.csv", orders)


@pytest.mark.parametrize("user_id", ["0", "NA", "-1", "guest", "Guest"])
def test_dominant_placeholder_is_anonymous(harness, user_id):
    write_days(harness, range(1, 11), user_id, 50)
    rows = harness.ingest_through()
    assert (rows.height, rows["user_id"].null_count()) == (1000, 500)


@pytest.mark.parametrize(
    ("day_count", "basket_count", "is_anonymous"), [(9, 11, False), (10, 10, True), (25, 5, False), (25, 6, True)]
)
def test_placeholder_needs_100_baskets_and_over_5_percent(harness, day_count, basket_count, is_anonymous):
    write_days(harness, range(1, day_count + 1), "0", basket_count)
    assert harness.ingest_through()["user_id"].has_nulls() == is_anonymous


def test_run_names_a_new_placeholder_which_then_stays_anonymous(harness):
    harness.write_days(range(1, 15))
    harness.ingest_through(14)
    write_days(harness, range(15, 19), "guest", 30)
    assert [line for line in harness.validate_day(18).warnings if "'guest'" in line and "anonymous" in line]
    harness.write_days(range(19, 50))
    assert harness.ingest_through()["user_id"].null_count() == 120


def test_other_dominant_id_is_named_and_anonymous_only_while_configured(harness):
    write_days(harness, range(1, 11), "7001", 50)
    assert not harness.ingest_through()["user_id"].has_nulls()
    assert find_dominant_users(harness.log, harness.get_day(10)).rows() == [("7001", 500, 0.5)]
    assert "'7001' has 50%" in describe_dominant_users(harness.log, harness.get_day(10))[0]
    harness.options["anonymous_user_ids"] = [7001]
    assert harness.ingest_through()["user_id"].null_count() == 500
    assert find_dominant_users(harness.log, harness.get_day(10)).is_empty()
    harness.options.clear()
    assert not harness.ingest_through()["user_id"].has_nulls()


def test_init_commits_the_placeholder_to_the_settings(harness, tmp_path, capsys):
    write_days(harness, range(1, 11), "0", 50)
    handle_init_command(tmp_path / "shop", str(harness.source_directory))
    params = yaml.safe_load(run_git(Workspace(tmp_path / "shop"), "show", "HEAD:params.yaml"))
    assert params["events"]["anonymous_user_ids"] == ["0"]
    assert "events.anonymous_user_ids" in capsys.readouterr().out
