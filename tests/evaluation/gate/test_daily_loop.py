"""The gate on trained versions, for the champions and logs that an unattended loop produces."""

import copy
from dataclasses import replace
from datetime import datetime, time

import numpy as np
import polars as pl
import pytest
from loop_dataset import LOOP_SETTINGS, generate_days, get_date
from morrow.evaluation.gate.results import GateHistory
from morrow.evaluation.gate.stage import run_gate_checks
from morrow.evaluation.holdout.evaluate import evaluate_version
from morrow.events.from_frames import build_event_log
from morrow.features.offline.stage import build_offline_store
from morrow.flows.settings import compose_settings
from morrow.training.pipeline import fit_version
from morrow.workspace.plugin_loader import Plugins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered in maximum")]

SETTINGS = compose_settings(LOOP_SETTINGS | {"gate.package": None})
DAY_INDEX = 40
DEFECTS = {
    "nan": lambda conversion: conversion * np.nan,
    "constant": lambda conversion: np.full_like(conversion, 0.02),
    "random": lambda conversion: np.random.default_rng(0).permutation(conversion),
}


def open_day(events, day_index):
    log = build_event_log(events, None, SETTINGS.events, SETTINGS.checks)
    return log, build_offline_store(log, get_date(day_index), SETTINGS.features)


def run_gate(log, store, challenger, champion=None):
    evaluation = evaluate_version(log, store, challenger, champion, SETTINGS.gate, 0)
    return evaluation, run_gate_checks(evaluation, GateHistory(), SETTINGS.gate)


def transform_conversion(version, transform):
    def predict(matrix):
        predictions = version.models.predict(matrix)
        return predictions | {"conversion": transform(predictions["conversion"])}

    models = copy.copy(version.models)
    models.predict = predict
    return replace(version, models=models)


@pytest.fixture(scope="module")
def day():
    return open_day(generate_days(DAY_INDEX + 1), DAY_INDEX)


@pytest.fixture(scope="module")
def version(day):
    return fit_version(*day, SETTINGS, Plugins())


@pytest.mark.parametrize("day_index", [DAY_INDEX + 2, DAY_INDEX + 3])
def test_challenger_replaces_obsolete_champion_after_item_ids_change(version, day_index):
    is_replaced = pl.col("timestamp").dt.date() >= get_date(DAY_INDEX)
    item_id = pl.when(is_replaced).then("new-" + pl.col("item_id")).otherwise("item_id")
    log, store = open_day(generate_days(day_index + 1).with_columns(item_id=item_id), day_index)
    evaluation, result = run_gate(log, store, fit_version(log, store, SETTINGS, Plugins()), version)
    assert result.verdict == "passed", result.reasons
    assert evaluation["map_at_50"].value > 2 * evaluation["champion_map_at_50"].value
    assert "it is obsolete" in result.alarms[0].message


@pytest.mark.parametrize("defect", DEFECTS)
def test_defective_champion_does_not_block_healthy_challenger(day, version, defect):
    _, result = run_gate(*day, version, transform_conversion(version, DEFECTS[defect]))
    assert result.verdict == "passed", result.reasons
    assert f"it is {'obsolete' if defect == 'random' else 'broken'}" in result.alarms[0].message


@pytest.mark.parametrize("champion_defect", ["nan", "constant"])
@pytest.mark.parametrize("transform", [*DEFECTS.values(), lambda conversion: (2 * conversion).clip(max=0.999)])
def test_defective_challenger_does_not_pass_against_broken_champion(day, version, transform, champion_defect):
    champion = transform_conversion(version, DEFECTS[champion_defect])
    assert run_gate(*day, transform_conversion(version, transform), champion)[1].verdict != "passed"


def test_dominant_user_is_excluded_and_only_counted(day, version):
    events = generate_days(DAY_INDEX + 1)
    wholesale_orders = events.with_columns(user_id=pl.lit("wholesaler"), order_id="w-" + pl.col("order_id"))
    evaluation, result = run_gate(*open_day(pl.concat([events, wholesale_orders]), DAY_INDEX), version, version)
    expected = run_gate(*day, version, version)[0]
    assert (evaluation.figures["excluded_users"], expected.figures["excluded_users"]) == (1, 0)
    for name in ("conversion_auc", "request_auc", "map_at_50", "retention_auc", "basket_value_mae"):
        assert evaluation[name].users == expected[name].users
    assert result.verdict == "passed", result.reasons
    assert "wholesaler" not in evaluation.model_dump_json() + result.model_dump_json()


def test_dominant_users_are_kept_if_they_are_most_buyers(version):
    events = generate_days(DAY_INDEX + 1).with_columns(user_id="u" + pl.col("user_id").str.tail(1))
    evaluation, _ = run_gate(*open_day(events, DAY_INDEX), version)
    assert (evaluation.figures["excluded_users"], evaluation.figures["users"]) == (0, 10)


def generate_second_hand_day(day_index):
    """Return 100 sessions of 6 items that are each shown once. An item in the first slot is often ordered."""
    rng, index = np.random.default_rng(day_index), np.arange(600)
    return pl.DataFrame(
        {
            "user_id": [f"u{user}" for user in np.repeat(rng.permutation(300)[:100], 6)],
            "item_id": [f"i{day_index}-{item}" for item in index],
            "timestamp": datetime.combine(get_date(day_index), time(8)),
            "session_id": [f"s{day_index}-{session}" for session in index // 6],
            "shown": True,
            "row": 0,
            "slot": index % 6,
            "ordered": rng.random(len(index)) < np.where(index % 6, 0.05, 0.7),
        }
    )


def test_version_does_not_pass_if_every_item_sells_once():
    log, store = open_day(pl.concat(map(generate_second_hand_day, range(21))), 20)
    evaluation, result = run_gate(log, store, fit_version(log, store, SETTINGS, Plugins()))
    assert (evaluation.rows, evaluation["map_at_50"].value) == ("impressions", 0)
    assert result.verdict != "passed"
    assert "0 had sold on an earlier day" in result.reasons[0]
    assert "items sell only once" in result.reasons[0]
