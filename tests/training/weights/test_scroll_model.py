import json
from datetime import date

import polars as pl
import pytest
from morrow.evaluation.simulator.behaviour import NEXT_SLOT_PROBABILITIES
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.ranking.scoring.scalarization import PAPER_SCROLL_FACTORS, RankingWeights
from morrow.ranking.settings import RankingSettings
from morrow.training.weights.fit import fit_weights
from morrow.training.weights.scroll_model import estimate_scroll_factors


def build_carousels(patterns, first_slot):
    """Return 30 carousels for each of `patterns`. A character is a slot: ordered (o), viewed (v) or only shown (.)."""
    rows = [
        (str(session), 2, slot, True, symbol != ".", symbol == "o")
        for session, pattern in enumerate(patterns * 30)
        for slot, symbol in enumerate(pattern, first_slot)
    ]
    table = pl.DataFrame(rows, ["session_id", "row", "slot", "shown", "viewed", "ordered"], orient="row")
    return table.sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.parametrize("first_slot", [0, 1])
def test_orders_and_short_rows_are_not_counted_as_abandonment(first_slot):
    factors = estimate_scroll_factors(
        [
            build_carousels(["v..", "vv.", "vvo"], first_slot),
            build_carousels(["o..", "vo.", "vv", "v", "..."], first_slot),
        ]
    )
    assert factors == pytest.approx([1, 4 / 5, 1 / 2, 1 / 2, 1 / 2, 1 / 2, 1 / 2])


def test_log_without_views_or_carousels_gives_no_factors():
    assert estimate_scroll_factors([build_carousels(["o..", "..."], 0)]) is None
    assert estimate_scroll_factors([build_carousels(["v", "o"], 0)]) is None


def test_fit_weights_recovers_simulated_factors_from_earlier_days_only(tmp_path):
    simulation = simulate(4, users=12_000)
    log = write_log(simulation.events, None, tmp_path / "log")
    tuning = pl.DataFrame({"request": [0, 0], "item_id": ["a", "b"], "conversion": [0.1, 0.2]})
    fit_weights(log, tuning, date(2024, 1, 5), RankingSettings(greedy=3)).save(tmp_path / "late")
    assert RankingWeights.load(tmp_path / "late").scrolling == pytest.approx(NEXT_SLOT_PROBABILITIES, abs=0.05)
    assert json.loads((tmp_path / "late" / "ranking.json").read_text())["greedy"] == 3
    fit_weights(log, tuning, date(2024, 1, 1), RankingSettings()).save(tmp_path / "early")
    assert RankingWeights.load(tmp_path / "early") == RankingWeights(
        scrolling=PAPER_SCROLL_FACTORS, scrolling_estimated=False
    )
