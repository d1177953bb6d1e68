"""Reading a log with impressions one day at a time."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from morrow.events.from_frames import write_log
from morrow.training.policy import actions
from morrow.training.policy.schedule import fit_policies
from morrow.training.policy.trajectories import Trajectories, build_trajectories
from morrow.training.policy_pair import PolicyPair
from morrow.training.settings import PolicySettings
from morrow.workspace.executor import THREAD_EXECUTOR

END = date(2024, 1, 13)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Return a log of twelve days of six-item pages. Item `once` is shown only on the first day, and never ordered."""
    rng, noon = np.random.default_rng(0), datetime(2024, 1, 1, 12, tzinfo=UTC)
    rows = [
        (f"u{user}", f"i{item}" if day or slot else "once", noon + timedelta(day), slot > 3 and rng.random() < 0.5)
        for day in range(12)
        for user in range(50)
        for slot, item in enumerate(rng.permutation(20)[:6])
    ]
    table = pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp", "ordered"], orient="row")
    table = table.with_columns(viewed="ordered", propensity=0.3)
    return write_log(table, None, tmp_path_factory.mktemp("shown") / "log")


def read_actions(log, first_day):
    return actions.add_impressions(actions.read_orders(log, END), log, first_day, END, 0, THREAD_EXECUTOR)


def test_daily_reads_match_full_log_read(log):
    actual, expected = (
        Trajectories.from_actions(read_actions(log, None)),
        build_trajectories(log.read(None, END), END, 0),
    )
    assert actual.beta_source == expected.beta_source == "logged"
    assert actual.beta == pytest.approx([0.05] * 3600)
    for name in ("items", "user", "day", "item", "ordered", "shown"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name))


def test_sample_is_bounded_and_preserves_orders_and_total_weight(log, monkeypatch):
    monkeypatch.setattr(actions, "MAX_SKIPPED_IMPRESSIONS", 600)
    rows = read_actions(log, None)
    assert rows["ordered"].sum() == log.read(None, END)["ordered"].sum()
    assert (~rows["ordered"]).sum() == pytest.approx(600, rel=0.1)
    assert rows["shown"].sum() == pytest.approx(3600, rel=0.1)


def test_days_before_window_contribute_only_orders(log):
    first_day = END - timedelta(2)
    rows, all_rows = read_actions(log, first_day), read_actions(log, None)
    is_recent = pl.col("day") >= first_day
    assert rows.filter(is_recent).equals(all_rows.filter(is_recent))
    assert rows.filter(~is_recent).drop("beta").equals(all_rows.filter(~is_recent, "ordered").drop("beta"))


def test_warm_start_keeps_item_shown_only_before_window(log, tmp_path):
    settings = PolicySettings(device="cpu", epochs=0.1)
    fit_policies(log, END - timedelta(1), END - timedelta(6), settings, 0).save(tmp_path / "cold")
    cold = PolicyPair.load(tmp_path / "cold")
    fit_policies(log, END, END - timedelta(5), settings, 0, cold).save(tmp_path / "warm")
    warm = PolicyPair.load(tmp_path / "warm")
    assert warm.current.metadata.born == cold.current.metadata.born
    assert warm.current.items.filter(item_id="once")["row"].item() > 0
