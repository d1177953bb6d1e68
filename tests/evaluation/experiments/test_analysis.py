import math
from collections import Counter
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from morrow.evaluation.experiments import long_term, sequential, validity
from morrow.evaluation.experiments.analysis import analyse_experiment, detect_holdback_regression
from morrow.evaluation.experiments.assignment import Arm, Experiment
from morrow.evaluation.experiments.settings import ExperimentSettings
from morrow.evaluation.experiments.user_metrics import aggregate_activity, compute_metric_terms
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.workspace.errors import UsageError
from scipy.stats import norm

START = date(2024, 1, 15)
EXPERIMENT = Experiment(name="test", start=START, arms=(Arm(name="control", version=1), Arm(name="new")))


def test_assignment_is_stable_proportional_and_independent_between_experiments():
    unequal_experiment = Experiment(name="other", start=START, arms=(Arm(name="a", share=1), Arm(name="b", share=3)))
    arm_counts = Counter(
        (EXPERIMENT.assign_arm(f"u{n}").name, unequal_experiment.assign_arm(f"u{n}").name) for n in range(20_000)
    )
    shares = [arm_counts[first, second] / 20_000 for first in ("control", "new") for second in "ab"]
    assert shares == pytest.approx([1 / 8, 3 / 8, 1 / 8, 3 / 8], abs=0.01)
    # A change to these assignments would reassign users during a running experiment.
    assert "".join(EXPERIMENT.assign_arm(str(n)).name[0] for n in range(12)) == "ncnnncnccccn"


def generate_daily_terms(rng, user_count=600, day_count=20, lift=0.0):
    treated, user = rng.random(user_count) < 0.5, np.tile(np.arange(user_count), day_count)
    sessions = rng.poisson(rng.gamma(2, 0.5, user_count)[user])
    orders = rng.binomial(sessions, (rng.beta(2, 4, user_count) * (1 + lift * treated))[user])
    look = np.repeat(np.arange(day_count), user_count)
    return pl.DataFrame({"user": user, "look": look, "numerator": orders * 1.0, "denominator": sessions * 1.0}), treated


def test_sequential_margins_control_false_positive_rate_unlike_fixed_intervals():
    rng = np.random.default_rng(0)
    runs = [sequential.compare_arms(*generate_daily_terms(rng), 20, alpha=0.1) for _ in range(300)]
    assert 0.035 < np.mean([(abs(run.treatment - run.control) > run.margin).any() for run in runs]) < 0.11
    assert np.mean([(abs(run.treatment - run.control) > 1.645 * run.error).any() for run in runs]) > 0.2


def test_effect_is_detected_and_later_days_do_not_change_earlier_looks():
    terms, treated = generate_daily_terms(np.random.default_rng(1), lift=-0.3)
    all_looks, early_looks = (
        sequential.compare_arms(terms.filter(pl.col("look") < n), treated, n, 0.05) for n in (20, 8)
    )
    assert all_looks.treatment[-1] - all_looks.control[-1] + all_looks.margin[-1] < 0
    assert early_looks.margin == pytest.approx(all_looks.margin[:8])


def test_boundaries_of_independent_looks_match_alpha_spending_function():
    crossing_probabilities = 1 - np.cumprod(1 - 2 * norm.sf(sequential.compute_boundaries(np.eye(5), 0.2)))
    assert crossing_probabilities == pytest.approx([0.2 * n / (n + 7) for n in range(1, 6)], rel=0.15)


def test_too_few_users_give_infinite_margin():
    assert np.isinf(
        sequential.compare_arms(*generate_daily_terms(np.random.default_rng(2), user_count=60), 20, 0.05).margin
    ).all()


def build_activity(rows):
    column_names = ["user_id", "day", "session_id", "item_id", "order_id", "value", "fulfilled"]
    table = pl.DataFrame(rows, column_names, orient="row").with_columns(
        day=START + pl.duration(days="day"), timestamp=pl.datetime(2024, 1, 1), shown=True
    )
    catalog = pl.DataFrame({"item_id": ["x", "y"], "provider_id": ["chain", "chain"]})
    return aggregate_activity(table.with_columns(ordered=pl.col("order_id").is_not_null()), catalog)


def test_metric_terms_match_expected_values():
    activity = build_activity(
        [
            ("a", 0, "s0", "x", "o0", 99.0, True),  # Before the first day.
            ("a", 1, "s1", "x", "o1", 10.0, True),
            ("a", 1, "s1", "y", "o1", 5.0, False),  # The same basket.
            ("a", 1, "s2", "z", None, None, None),
            ("a", 3, "s3", "x", "o2", 25.0, True),
            ("a", 6, "s4", "x", "o3", None, None),  # Its retention window has not closed.
            ("b", 1, "s5", "x", "o4", 99.0, True),  # Before b's enrolment.
            ("b", 2, "s6", "y", None, None, None),
            (None, 2, "s7", "y", "o5", 99.0, True),
        ]
    )
    users = pl.DataFrame({"user_id": ["a", "b", "c"], "entered": [START, START + timedelta(2), START]})
    terms = compute_metric_terms(activity, users, START + timedelta(1), START + timedelta(6), START + timedelta(6), 2)
    assert {name: (t["numerator"].sum(), t["denominator"].sum()) for name, t in terms.items()} == {
        "conversion": (3, 5),
        "basket_value": (40, 2),
        "bookings_per_user": (40, 3),
        "retention": (1, 2),
        "orders_per_user": (3, 3),
        "unfulfilled_orders": (1, 2),
        "providers_shown": (3, 3),
        "days_active": (4, 3),
    }
    assert sorted(terms["retention"]["look"]) == [2, 4]


def test_weekly_topics_and_level_transitions_match_expected_values():
    visits = [("a", day, "s", "x", None, None, None) for day in (-14, -1, *range(2, 14))]
    orders = [("b", day, "s", item, f"o{day}", 1.0, True) for day, item in ((0, "x"), (1, "x"), (6, "y"), (7, "y"))]
    activity = build_activity([*orders, ("b", 13, "s", "x", None, None, None), *visits])
    users, last_day = pl.DataFrame({"user_id": ["a", "b", "c"], "arm": "one"}), START + timedelta(13)
    weeks = long_term.compute_weekly_topics(
        activity, users, pl.DataFrame({"item_id": ["x", "y"], "topic": [0, 1]}), START, last_day
    )
    assert weeks["topics"].to_list() == [2, 1]
    assert weeks["entropy"].to_list() == pytest.approx([math.log(3) - 2 / 3 * math.log(2), 0])
    expected = [[1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert long_term.count_level_transitions(activity, users["user_id"], START, last_day).tolist() == expected


@pytest.fixture(scope="module")
def experiment_data():
    simulation = simulate(30, users=1200, items=20)
    arms = {
        user: EXPERIMENT.format_arm_label(EXPERIMENT.assign_arm(user)) for user in simulation.events["user_id"].unique()
    }
    is_in_experiment = pl.col("timestamp").dt.date() >= START
    events = simulation.events.with_columns(arm=pl.when(is_in_experiment).then(pl.col("user_id").replace_strict(arms)))
    return events, simulation.items


def drop_orders(events, condition, modulus=3):
    return events.with_columns(
        ordered=pl.col("ordered") & ~(condition.fill_null(False) & (pl.col("event_id") % modulus == 0))
    )


def run_analysis(events, items, log_directory, experiment=EXPERIMENT):
    topics = items.select("item_id", topic="category")
    return analyse_experiment(write_log(events, items, log_directory), experiment, ExperimentSettings(), 7, topics)


def test_injected_conversion_loss_is_detected_without_false_positives(experiment_data, tmp_path):
    events, items = experiment_data
    result = run_analysis(drop_orders(events, pl.col("arm") == "test/new"), items, tmp_path / "log")
    effects = result.comparisons["new"].effects
    assert len(effects) == 8
    assert effects["conversion"].finding == "lower"
    assert effects["conversion"].low < -effects["conversion"].control / 3 < effects["conversion"].high
    assert effects["basket_value"].finding == effects["days_active"].finding == "no clear difference"
    assert (result.problems, result.notes, result.simulated) == ([], [], True)
    assert {arm: np.sum(matrix) for arm, matrix in result.transitions.items()} == result.users


def test_analysis_excludes_first_three_days(experiment_data, tmp_path):
    events, items = experiment_data
    novelty_events = drop_orders(
        events, pl.col("timestamp").dt.day().is_between(15, 17) & (pl.col("arm") == "test/new")
    )
    original, modified = (
        run_analysis(log, items, tmp_path / name).comparisons for name, log in (("a", events), ("b", novelty_events))
    )
    assert original["new"].effects == modified["new"].effects


def test_sample_ratio_mismatch_and_pre_period_difference_are_reported(experiment_data, tmp_path):
    events, items = experiment_data
    is_dropped = (pl.col("arm") == "test/new") & pl.col("user_id").str.contains("[0-3]$")
    assert "shares" in run_analysis(events.remove(is_dropped), items, tmp_path / "a").problems[0]
    treated = (pl.col("arm") == "test/new").any().over("user_id")
    (problem,) = run_analysis(drop_orders(events, treated, modulus=2), items, tmp_path / "b").problems
    assert "already differed" in problem


def test_orders_only_log_is_split_by_hash_and_reports_missing_metrics(experiment_data, tmp_path):
    events, items = experiment_data
    result = run_analysis(events.filter("ordered").select("user_id", "item_id", "timestamp"), items, tmp_path / "a")
    assert list(result.comparisons["new"].effects) == ["retention", "orders_per_user", "days_active"]
    assert "hash alone" in result.notes[0]
    assert "conversion, basket_value" in result.notes[1]


def test_experiment_without_analysable_days_is_reported(experiment_data, tmp_path):
    with pytest.raises(UsageError, match="log ends on 2024-01-30"):
        run_analysis(*experiment_data, tmp_path / "a", EXPERIMENT.model_copy(update={"start": date(2024, 2, 1)}))
    result = run_analysis(*experiment_data, tmp_path / "b", EXPERIMENT.model_copy(update={"start": date(2024, 1, 29)}))
    assert result.comparisons["new"].effects == {}
    assert any("begin with 2024-02-01" in note for note in result.notes)


def test_experiment_with_too_few_users_reports_too_little_data(experiment_data, tmp_path):
    events, items = experiment_data
    sampled_users = events["user_id"].drop_nulls().unique().sort().head(40).to_list()
    result = run_analysis(events.filter(pl.col("user_id").is_in(sampled_users)), items, tmp_path / "log")
    effects = result.comparisons["new"].effects.values()
    assert [(effect.finding, effect.low, effect.high) for effect in effects] == [("too little data", None, None)] * 8


@pytest.mark.parametrize("user_count", [800, 6000])
def test_pre_period_check_has_uniform_p_values(user_count):
    simulation = simulate(14, users=user_count, items=10)
    events = simulation.events.with_columns(day=pl.col("timestamp").dt.date(), shown=True)
    activity, rng = aggregate_activity(events, simulation.items), np.random.default_rng(0)
    users = simulation.market.users.table.head(user_count)
    results = [validity.run_aa_test(activity, users, rng.random(user_count) < 0.3, START, 14, 7) for _ in range(30)]
    assert 0.35 < np.mean([result.ks_p_value for result in results]) < 0.65
    assert 0.35 < np.mean([result.p_values["conversion"] for result in results]) < 0.65


@pytest.mark.parametrize(("degraded_arm", "expected"), [("test/new", True), ("test/control", False), ("none", False)])
def test_harm_is_detected_only_when_champion_converts_worse(experiment_data, tmp_path, degraded_arm, expected):
    events, items = experiment_data
    log = write_log(drop_orders(events, pl.col("arm") == degraded_arm), items, tmp_path / "log")
    assert bool(detect_holdback_regression(log, EXPERIMENT, START + timedelta(6), 0.05)) == expected
    assert (
        detect_holdback_regression(
            log, EXPERIMENT.model_copy(update={"name": "never-served"}), START + timedelta(6), 0.05
        )
        is None
    )
