"""The conditions that follow from a registry, an as-of date and today's date."""

from datetime import date, timedelta

import pytest
from morrow.workspace.conditions import DEFAULT_LIMITS, ConditionLimits, find_conditions
from registry_records import build_decision, build_gate_result, build_version

TODAY = date(2024, 3, 31)
FIRST_APPROVAL = build_decision("approve", 1)


def build_history(*verdicts):
    """Return a version for each of `verdicts`, on consecutive days up to yesterday."""
    return [
        build_version(index + 1, TODAY - timedelta(len(verdicts) - index), verdict)
        for index, verdict in enumerate(verdicts)
    ]


def find_names(versions, decisions=(FIRST_APPROVAL,), champion=1, as_of=TODAY, limits=DEFAULT_LIMITS):
    return [condition.name for condition in find_conditions(versions, list(decisions), champion, as_of, TODAY, limits)]


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["passed"], []),
        (["rejected"], ["rejected"]),
        (["rejected", "passed"], []),
        (["inconclusive"] * 2, []),
        (["inconclusive"] * 3, ["inconclusive"]),
        (["inconclusive"] * 3 + ["passed"], []),
        (["inconclusive", "inconclusive", "passed", "inconclusive"], []),
    ],
)
def test_gate_conditions_follow_latest_verdicts(verdicts, expected):
    assert find_names(build_history("passed", *verdicts)) == expected


def test_workspace_without_versions_has_no_conditions():
    assert find_names([], [], champion=None, as_of=None) == []


def test_reruns_of_one_day_count_once_and_supersede_each_other():
    versions = build_history("passed", "rejected")
    assert find_names([*versions, *(build_version(n, versions[-1].date, "inconclusive") for n in (3, 4, 5))]) == []
    assert find_names([*versions, build_version(3, versions[0].date)]) == ["rejected"]


@pytest.mark.parametrize("verdict", ["rejected", "inconclusive"])
def test_override_ends_gate_condition(verdict):
    decisions = [FIRST_APPROVAL, build_decision("approve", 4, override=True)]
    assert find_names(build_history("passed", *[verdict] * 3), decisions, champion=4) == []


def test_rejection_names_failed_checks_and_their_metrics():
    versions = [*build_history("passed"), build_version(2, TODAY, "rejected", ("basket_value", "slices"))]
    (condition,) = find_conditions(versions, [FIRST_APPROVAL], 1, TODAY, TODAY, DEFAULT_LIMITS)
    assert condition.format_with_metrics() == (
        "The gate rejected version 2 (2024-03-31). Checks: basket_value, slices. "
        "Metrics: basket_value_mae 9766 (champion 10.5), conversion_auc 0.71 (champion 0.83), users 120."
    )


def test_rejection_in_reevaluation_has_its_own_checks_and_metrics():
    decisions = [FIRST_APPROVAL, build_decision("judge", 2, gate=build_gate_result("rejected", ("log_loss",)))]
    (condition,) = find_conditions(build_history("passed", "passed"), decisions, 1, TODAY, TODAY, DEFAULT_LIMITS)
    assert (condition.name, condition.checks, condition.metrics) == (
        "rejected",
        ("log_loss",),
        {"conversion_auc": 0.65},
    )


@pytest.mark.parametrize(
    ("age_days", "expected"),
    [(4, []), (5, ["stale_features"]), (14, ["stale_features"]), (15, ["stale_champion", "stale_features"])],
)
def test_staleness_starts_after_default_limits(age_days, expected):
    day = TODAY - timedelta(age_days)
    assert find_names([build_version(1, day)], as_of=day) == expected


def test_stale_champion_names_version_that_awaits_approval():
    versions = build_history("passed", "passed", *["inconclusive"] * 28)
    condition = find_conditions(versions, [FIRST_APPROVAL], 1, TODAY, TODAY, DEFAULT_LIMITS)[-1]
    assert condition.message == (
        "The champion is stale: version 1 (2024-03-01) is 30 days old, and version 2 awaits approval."
    )


def test_null_limits_disable_conditions():
    versions = build_history("passed", *["inconclusive"] * 30)
    assert find_names(versions, as_of=date(2017, 1, 1), limits=ConditionLimits(None, None, None)) == []
