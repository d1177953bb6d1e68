import json
import math
from datetime import date, timedelta

import numpy as np
import pytest
from morrow.evaluation.gate.checks import validate_gate_settings
from morrow.evaluation.gate.results import GateHistory, GateHistoryEntry, GateResult
from morrow.evaluation.gate.settings import GateSettings
from morrow.evaluation.gate.stage import run_gate_checks, write_gate_result
from morrow.evaluation.metrics.jackknife import Estimate
from morrow.evaluation.metrics.results import EvaluationResult, FeatureDrift
from morrow.workspace.errors import MorrowError, UsageError
from morrow.workspace.plugin_loader import Plugins
from pydantic import ValidationError
from scipy.stats import norm

DAY = date(2024, 3, 30)
CHAMPION_METRICS = {
    "log_loss": 0.1,
    "calibration_log_ratio": 0.0,
    "retention_auc": 0.7,
    "service_quality_auc": 0.7,
    "basket_value_mae": 10.0,
    "map_at_50": 0.2,
    "served_serendipity_topic": 0.01,
    "served_diversity_topic": 0.8,
    "exposure": 0.5,
    "replay_conversion": 0.1,
    "conversion_auc": 0.8,
    "conversion_auc_without_position": 0.7,
    "request_auc": 0.7,
}
REQUIRED_NAMES = ["conversion_margin", "min_auc", "min_map"]
# The guardrails' keys in the `gate` section of params.yaml.
GUARDRAIL_NAMES = [
    "baseline_auc",
    "baseline_lists",
    "served_auc",
    "request_auc",
    "calibration",
    "log_loss",
    "retention",
    "service_quality",
    "basket_value",
    "list_accuracy",
    "trailing_auc",
    "serendipity",
    "diversity",
    "exposure",
    "slices",
    "replay",
    "package",
]


def make_estimate(value, error=1e-4):
    return Estimate(value=value, error=error, freedom=200, users=400)


def make_evaluation(metadata=None, **overrides):
    """Return the evaluation of a challenger that equals its champion, except for the metrics in `overrides`."""
    metrics = {"popular_map_at_50": 0.05, "own_history_map_at_50": 0.15}
    for name, value in CHAMPION_METRICS.items():
        metrics |= {name: value, f"champion_{name}": value, f"{name}_gain": 0.0}
    for baseline in ("popular", "own_history"):
        metrics |= {f"{name}_over_{baseline}": 0.05 for name in ("conversion_auc", "map_at_50")}
    estimates = {name: v if isinstance(v, Estimate) else make_estimate(v) for name, v in (metrics | overrides).items()}
    fields = {"figures": {"orders": 900, "package_difference": 0}, "slices": {"city a": make_estimate(0)}} | (
        metadata or {}
    )
    return EvaluationResult(day=DAY, champion_day=DAY - timedelta(1), estimates=estimates, **fields)


def make_history(*evaluations):
    """Return a history with `evaluations`, oldest first, on the days immediately before DAY."""
    past_days = [
        GateHistoryEntry(date=DAY - timedelta(len(evaluations) - n), gate=run_gate(evaluation))
        for n, evaluation in enumerate(evaluations)
    ]
    return GateHistory(days=past_days)


def run_gate(evaluation, history=None, **settings):
    return run_gate_checks(evaluation, history or GateHistory(), GateSettings(**settings))


def get_check_names(result, status):
    return [check.name for check in result.checks if check.status == status]


def test_equal_challenger_passes_every_applicable_check():
    result = run_gate(make_evaluation())
    assert result.verdict == "passed"
    assert get_check_names(result, "skipped") == ["trailing_auc"]
    assert not result.alarms


@pytest.mark.parametrize("name", GUARDRAIL_NAMES)
def test_null_setting_disables_only_its_guardrail(name):
    result = run_gate(make_evaluation(), make_history(*[make_evaluation()] * 6), **{name: None})
    expected = dict.fromkeys([*REQUIRED_NAMES, *GUARDRAIL_NAMES], "passed") | {name: "skipped"}
    assert {check.name: check.status for check in result.checks} == expected


@pytest.mark.parametrize(("name", "value"), [("conversion_margin", 0.001), ("min_auc", 0.75)])
def test_stricter_setting_fails_only_its_required_check(name, value):
    evaluation = make_evaluation(conversion_auc_gain=-0.005)
    assert run_gate(evaluation).verdict == "passed"
    assert get_check_names(run_gate(evaluation, **{name: value}), "rejected") == [name]


@pytest.mark.parametrize(
    ("difference", "error", "expected"),
    [
        (-0.006, 0.002, "passed"),
        (-0.007, 0.002, "inconclusive"),
        (-0.014, 0.002, "rejected"),
        (0, 0.01, "inconclusive"),
    ],
)
def test_conversion_auc_must_be_non_inferior_within_margin(difference, error, expected):
    assert run_gate(make_evaluation(conversion_auc_gain=make_estimate(difference, error))).verdict == expected


@pytest.mark.parametrize(("auc", "expected"), [(0.49, "rejected"), (0.51, "inconclusive"), (0.54, "passed")])
def test_auc_must_be_significantly_above_minimum(auc, expected):
    assert run_gate(make_evaluation(conversion_auc_without_position=make_estimate(auc, 0.01))).verdict == expected


REGRESSIONS = [
    ("baseline_auc", "conversion_auc_over_own_history", -0.02),
    ("baseline_auc", "conversion_auc_over_popular", -0.02),
    ("baseline_lists", "map_at_50_over_own_history", -0.03),
    ("served_auc", "conversion_auc_without_position_gain", -0.03),
    ("request_auc", "request_auc_gain", -0.05),
    ("log_loss", "log_loss_gain", 0.004),
    ("retention", "retention_auc_gain", -0.04),
    ("service_quality", "service_quality_auc_gain", -0.04),
    ("basket_value", "basket_value_mae_gain", 0.8),
    ("list_accuracy", "map_at_50_gain", -0.016),
    ("serendipity", "served_serendipity_topic_gain", -0.003),
    ("diversity", "served_diversity_topic_gain", -0.1),
    ("exposure", "exposure_gain", -0.15),
    ("replay", "replay_conversion_gain", -0.008),
    ("calibration", "calibration_log_ratio", 0.4),
    ("calibration", "calibration_log_ratio", -0.4),
]


def test_passing_check_reports_insignificant_regression_beyond_tolerance():
    reasons = {
        difference: next(
            c.reason
            for c in run_gate(make_evaluation(retention_auc_gain=make_estimate(difference, 0.1))).checks
            if c.name == "retention"
        )
        for difference in (-0.09, -0.01)
    }
    assert reasons[-0.09].endswith("worse than the 0.02 allowed, but among 400 users that is not significant.")
    assert "worse" not in reasons[-0.01]


@pytest.mark.parametrize(("check", "metric", "regression"), REGRESSIONS)
def test_guardrail_rejects_only_significant_regression_and_never_passes_nan(check, metric, regression):
    rejected = run_gate(make_evaluation(**{metric: regression}))
    assert (rejected.verdict, get_check_names(rejected, "rejected")) == ("rejected", [check])
    assert rejected.reasons == [check_result.reason for check_result in rejected.checks if check_result.name == check]
    assert run_gate(make_evaluation(**{metric: regression / 3})).verdict == "passed"
    assert run_gate(make_evaluation(**{metric: make_estimate(regression, error=abs(regression))})).verdict == "passed"
    assert check in get_check_names(run_gate(make_evaluation(**{metric: regression}), **{check: None}), "skipped")

    assert get_check_names(run_gate(make_evaluation(**{metric: math.nan})), "inconclusive") == [check]
    missing = make_evaluation()
    del missing.estimates[metric]
    assert run_gate(missing).verdict == "inconclusive"


def test_baseline_and_calibration_checks_apply_without_champion():
    metadata = {"absent": {"champion": "There is no champion yet."}}
    result = run_gate(make_evaluation(metadata, conversion_auc_gain=math.nan))
    assert result.verdict == "passed"
    assert {"conversion_margin", "slices", "replay", "exposure"} <= set(get_check_names(result, "skipped"))
    assert run_gate(make_evaluation(metadata, conversion_auc_over_popular=-0.1)).verdict == "rejected"
    assert run_gate(make_evaluation(metadata, calibration_log_ratio=math.log(2))).verdict == "rejected"
    assert run_gate(make_evaluation(metadata, retention_auc=math.nan)).verdict == "inconclusive"


def test_miscalibration_shared_with_champion_passes():
    assert run_gate(make_evaluation(calibration_log_ratio=0.52, champion_calibration_log_ratio=0.5)).verdict == "passed"


def test_doubled_probabilities_are_rejected_despite_noisy_order_count():
    doubled = make_evaluation(
        calibration_log_ratio=make_estimate(math.log(2), 0.3),
        calibration_log_ratio_gain=make_estimate(math.log(2), 0.01),
    )
    assert get_check_names(run_gate(doubled), "rejected") == ["calibration"]


def test_serendipity_gain_increases_list_accuracy_tolerance():
    challenger = make_evaluation(map_at_50_gain=-0.02, served_serendipity_topic_gain=0.0024)
    assert run_gate(challenger).verdict == "passed"
    assert run_gate(challenger, serendipity_trade=0).verdict == "rejected"
    assert run_gate(make_evaluation(map_at_50_gain=-0.02)).verdict == "rejected"


@pytest.mark.parametrize(("served_count", "verdict"), [(50, "rejected"), (100, "passed"), (1000, "passed")])
def test_orders_from_served_lists_increase_list_accuracy_tolerance(served_count, verdict):
    figures = {"orders": 900, "package_difference": 0, "served_order_lines": served_count, "order_lines": 1000}
    assert run_gate(make_evaluation({"figures": figures}, map_at_50_gain=-0.026)).verdict == verdict


@pytest.mark.parametrize("slice_count", [3, 200])
def test_false_rejection_rate_does_not_grow_with_slice_count(slice_count):
    rng = np.random.default_rng(0)
    daily_slices = [
        {f"city {n}": make_estimate(rng.normal(0, 0.1), 0.1) for n in range(slice_count)} for _ in range(100)
    ]
    assert sum(run_gate(make_evaluation({"slices": slices})).verdict == "rejected" for slices in daily_slices) <= 1
    degraded = run_gate(make_evaluation({"slices": daily_slices[0] | {"device watch": make_estimate(-0.1, 0.01)}}))
    assert degraded.verdict == "rejected"
    assert "device watch" in degraded.reasons[0]


def test_packaged_model_must_load_and_match_scores():
    assert run_gate(make_evaluation({"figures": {"orders": 9, "package_difference": 1e-3}})).verdict == "rejected"
    assert run_gate(make_evaluation({"unsound": {"package": "It does not load."}})).reasons == ["It does not load."]
    assert run_gate(make_evaluation({"figures": {"orders": 9}})).verdict == "inconclusive"


def make_noisy_evaluation(difference):
    return make_evaluation(conversion_auc_gain=make_estimate(difference, 0.007))


def test_earlier_days_do_not_help_challenger():
    healthy_days = make_history(*[make_noisy_evaluation(0.001)] * 14)
    assert run_gate(make_noisy_evaluation(0), healthy_days).verdict == "inconclusive"


def test_challenger_worse_by_margin_passes_at_nominal_rate_after_healthy_days():
    healthy_days = make_history(*[make_noisy_evaluation(0)] * 14)
    differences = -0.01 + 0.007 * norm.ppf((np.arange(200) + 0.5) / 200)
    verdicts = [run_gate(make_noisy_evaluation(difference), healthy_days).verdict for difference in differences]
    assert verdicts.count("passed") == 10


def test_later_days_are_ignored():
    history = make_history(*[make_evaluation()] * 6)
    later_days = [entry.model_copy(update={"date": entry.date + timedelta(6)}) for entry in history.days]
    assert "trailing_auc" in get_check_names(run_gate(make_evaluation(), GateHistory(days=later_days)), "skipped")


# A check, its metric, and the value at which the loss is five times the default tolerance.
EXCESSIVE_LOSSES = [
    ("baseline_auc", "conversion_auc_over_popular", -0.05),
    ("baseline_lists", "map_at_50_over_own_history", -0.1125),
    ("served_auc", "conversion_auc_without_position_gain", -0.075),
    ("request_auc", "request_auc_gain", -5 * GateSettings().request_auc),
    ("calibration", "calibration_log_ratio", math.log(2.25)),
    ("calibration", "calibration_log_ratio", -math.log(2.25)),
    ("log_loss", "log_loss_gain", 0.01),
    ("retention", "retention_auc_gain", -0.1),
    ("service_quality", "service_quality_auc_gain", -0.1),
    ("basket_value", "basket_value_mae_gain", 2.5),
    ("list_accuracy", "map_at_50_gain", -0.05),
    ("serendipity", "served_serendipity_topic_gain", -0.01),
    ("diversity", "served_diversity_topic_gain", -0.4),
    ("exposure", "exposure_gain", -0.5),
    ("replay", "replay_conversion_gain", -0.025),
]


@pytest.mark.parametrize(("check", "metric", "value"), EXCESSIVE_LOSSES)
def test_loss_of_five_tolerances_with_wide_interval_is_inconclusive(check, metric, value):
    result = run_gate(make_evaluation(**{metric: make_estimate(value, 100)}))
    assert (result.verdict, get_check_names(result, "inconclusive")) == ("inconclusive", [check])
    assert "at least 5 times" in result.reasons[0]
    assert run_gate(make_evaluation(**{metric: make_estimate(0.99 * value, 100)})).verdict == "passed"


@pytest.mark.parametrize(("factor", "expected"), [(1, ["trailing_auc", "slices"]), (0.99, [])])
def test_trailing_and_slice_losses_of_five_tolerances_are_inconclusive(factor, expected):
    slices = {"city a": make_estimate(0), "city b": make_estimate(-0.1 * factor, 1)}
    evaluation = make_evaluation({"slices": slices}, conversion_auc=make_estimate(0.8 - 0.04 * factor, 1))
    assert get_check_names(run_gate(evaluation, make_history(*[make_evaluation()] * 6)), "inconclusive") == expected


OBSOLETE_CHAMPION = {"map_at_50": 0.4, "map_at_50_gain": 0.2}


@pytest.mark.parametrize(
    "loss",
    [{"exposure_gain": -0.3}, {"calibration_log_ratio": 0.5}, {"retention_auc_gain": make_estimate(-0.11, 0.05)}],
)
def test_obsolete_champion_does_not_block_on_secondary_metric(loss):
    assert run_gate(make_evaluation(**loss)).verdict != "passed"
    assert run_gate(make_evaluation(**loss, **OBSOLETE_CHAMPION)).verdict == "passed"
    noisy_gain = OBSOLETE_CHAMPION | {"map_at_50_gain": make_estimate(0.2, 0.1)}
    assert run_gate(make_evaluation(**loss, **noisy_gain)).verdict != "passed"


@pytest.mark.parametrize(
    "loss",
    [
        {"basket_value_mae_gain": make_estimate(9765, 9765)},
        {"calibration_log_ratio": 1.0},
        {"conversion_auc_gain": -0.02},
        {"request_auc_gain": -0.05},
        {"conversion_auc_over_popular": -0.02},
        {"retention_auc": math.nan},
    ],
)
def test_defective_challenger_does_not_pass_against_obsolete_champion(loss):
    assert run_gate(make_evaluation(**loss, **OBSOLETE_CHAMPION)).verdict != "passed"


@pytest.mark.parametrize(("reordered_count", "cause"), [(0, "items sell only once"), (80, "the served lists miss")])
def test_map_of_zero_never_passes_and_names_cause(reordered_count, cause):
    figures = {"orders": 90, "package_difference": 0, "ordered_items": 90, "reordered_items": reordered_count}
    result = run_gate(make_evaluation({"figures": figures}, map_at_50=0.0), min_map=0, baseline_lists=None)
    assert result.verdict == "inconclusive"
    assert cause in result.reasons[0]


def test_auc_bounds_are_within_range():
    names = ("conversion_auc", "conversion_auc_without_position", "conversion_auc_gain")
    evaluation = make_evaluation(**dict.fromkeys(names, make_estimate(0.9, 2)))
    metrics, reasons = evaluation.get_metrics(), " ".join(run_gate(evaluation).reasons)
    assert (metrics["conversion_auc_low"], metrics["conversion_auc_high"]) == (0, 1)
    assert "lower bound 0.0000" in reasons
    assert "at worst -1.0000" in reasons


def test_auc_is_compared_with_trailing_mean():
    trailing = [make_evaluation(conversion_auc=auc) for auc in (0.798, 0.802) * 5]
    assert "trailing_auc" in get_check_names(
        run_gate(make_evaluation(conversion_auc=0.79), make_history(*trailing)), "passed"
    )
    degraded = make_evaluation(conversion_auc=0.77)
    assert get_check_names(run_gate(degraded, make_history(*trailing)), "rejected") == ["trailing_auc"]
    assert (
        run_gate(
            degraded, make_history(*trailing, make_evaluation(conversion_auc=0.49, conversion_auc_gain=-0.3))
        ).verdict
        == "rejected"
    )
    assert (
        run_gate(make_evaluation({"basis": "other rows"}, conversion_auc=0.77), make_history(*trailing)).verdict
        == "passed"
    )
    assert (
        run_gate(make_evaluation(conversion_auc=0.77, conversion_auc_gain=0.01), make_history(*trailing)).verdict
        == "passed"
    )


@pytest.mark.parametrize(
    "overrides",
    [{"champion_conversion_auc": 0.75}, {"conversion_auc_gain": 0.03}, {"champion_conversion_auc_over_popular": -0.03}],
)
def test_decay_raises_non_blocking_alert(overrides):
    history = make_history(*[make_evaluation()] * 6)
    result = run_gate(make_evaluation(**overrides), history)
    assert (result.verdict, [alert.name for alert in result.alarms]) == ("passed", ["decay"])
    assert not run_gate(make_evaluation(), history).alarms


def test_drift_raises_alert():
    drift = [
        FeatureDrift(feature="user_orders_7d", shift=0.9, noise=0.1),
        FeatureDrift(feature="stable", shift=0.3, noise=0.1),
    ]
    (alert,) = run_gate(make_evaluation({"drift": drift})).alarms
    assert "user_orders_7d" in alert.message
    assert "stable" not in alert.message


def test_gate_reads_history_and_writes_strict_json(tmp_path):
    make_evaluation(retention_auc_gain=math.nan).save(tmp_path)
    past_days = [
        {"date": str(day.date), "settings": "same", "metrics": {}, "gate": json.loads(day.gate.model_dump_json())}
        for day in make_history(*[make_evaluation()] * 5).days
    ]
    (tmp_path / "history.json").write_text(json.dumps({"settings": "same", "days": past_days}))
    result = write_gate_result(tmp_path, tmp_path, tmp_path / "history.json", GateSettings(), tmp_path / "gate.json")
    assert (get_check_names(result, "inconclusive"), get_check_names(result, "skipped")) == (["retention"], [])
    assert GateResult.model_validate_json((tmp_path / "gate.json").read_text()) == result
    for name in ("evidence.json", "gate.json"):
        json.loads((tmp_path / name).read_text(), parse_constant=pytest.fail)


def make_plugins(statement, name="novelty", tolerance="0.1"):
    """Return a plug-in with one check, whose `run_check` body is `statement`."""
    source = f"""
from morrow.evaluation.gate.context import CheckResult, GateCheck

class Check(GateCheck):
    name = {name!r}
    tolerance = {tolerance}

    def run_check(self, context, tolerance):
        {statement}

COMPONENTS = [Check()]
"""
    return Plugins({"check.py": source})


NOVELTY_PLUGINS = make_plugins('return context.compare_with_champion("novelty", "Novelty", tolerance, relative=True)')
NOVELTY_REGRESSION = {"champion_novelty": 1.0, "novelty_gain": -0.2}


@pytest.mark.parametrize(
    ("checks", "status", "verdict"),
    [
        ({}, "rejected", "rejected"),
        ({"novelty": 0.3}, "passed", "passed"),
        ({"novelty": 0}, "rejected", "rejected"),
        ({"novelty": None}, "skipped", "passed"),
        ({"added_after_snapshot": 0.3}, "rejected", "rejected"),
    ],
)
def test_plugin_check_runs_last_with_configured_tolerance(checks, status, verdict):
    evaluation = make_evaluation(**NOVELTY_REGRESSION)
    result = run_gate_checks(evaluation, GateHistory(), GateSettings(checks=checks), NOVELTY_PLUGINS)
    assert [check.name for check in result.checks] == [*REQUIRED_NAMES, *GUARDRAIL_NAMES, "novelty"]
    assert (result.checks[-1].status, result.verdict) == (status, verdict)


def test_plugin_check_shares_guardrail_error_rate():
    plugins = make_plugins('return CheckResult("passed", str(context.adjusted_alpha))')
    result = run_gate_checks(make_evaluation(), GateHistory(), GateSettings(), plugins)
    assert float(result.checks[-1].reason) == pytest.approx(0.05 / 18)


@pytest.mark.parametrize(
    "statement",
    [
        "1 / 0",
        "raise SystemExit(0)",
        "return None",
        "return True",
        'return ("passed", "A tuple.")',
        'return CheckResult("failed", "An unknown status.")',
        'return CheckResult("passed", None)',
    ],
)
def test_defective_plugin_check_raises_error_that_names_it(statement):
    with pytest.raises(MorrowError, match=r"The gate check 'novelty' (raised|returned)"):
        run_gate_checks(make_evaluation(), GateHistory(), GateSettings(), make_plugins(statement))


@pytest.mark.parametrize(
    ("checks", "plugins", "message"),
    [
        ({"novlety": None}, NOVELTY_PLUGINS, "'novlety', which no plug-in defines. The plug-in checks are: novelty"),
        ({"replay": 0.1}, Plugins(), "Set gate.replay instead"),
        ({}, make_plugins("pass", name="min_auc"), "Another gate check is already named 'min_auc'"),
        ({}, Plugins(dict.fromkeys(["a.py", "b.py"], NOVELTY_PLUGINS.sources["check.py"])), "Another gate check"),
        ({}, make_plugins("pass", tolerance="float('nan')"), "has tolerance=nan"),
    ],
)
def test_invalid_check_name_or_default_raises_usage_error(checks, plugins, message):
    validate_gate_settings(GateSettings(checks={"novelty": None}), NOVELTY_PLUGINS)
    with pytest.raises(UsageError, match=message):
        validate_gate_settings(GateSettings(checks=checks), plugins)


@pytest.mark.parametrize("tolerance", [-0.1, math.nan, math.inf])
def test_plugin_tolerance_must_be_finite_and_non_negative(tolerance):
    with pytest.raises(ValidationError):
        GateSettings(checks={"novelty": tolerance})


def test_gate_stage_runs_checks_of_challenger_snapshot(tmp_path):
    make_evaluation(**NOVELTY_REGRESSION).save(tmp_path)
    (tmp_path / "version" / "objectives").mkdir(parents=True)
    NOVELTY_PLUGINS.save(tmp_path / "version" / "objectives")
    result = write_gate_result(tmp_path / "version", tmp_path, None, GateSettings(), tmp_path / "gate.json")
    assert get_check_names(result, "rejected") == ["novelty"]
