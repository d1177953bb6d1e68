from datetime import UTC, date, datetime, timedelta

from morrow.flows.stages.run_inputs import resolve_run_inputs
from morrow.workspace.ledger import get_champion_stack, is_eligible
from morrow.workspace.records import Decision, VersionMetadata


def get_date(day_index):
    return date(2024, 1, 1) + timedelta(day_index)


def make_version(version, day_index, verdict="passed", **run_inputs):
    run_inputs = {"parent": None, "rival": None, "history": []} | run_inputs
    return VersionMetadata.model_construct(version=version, date=get_date(day_index), verdict=verdict, **run_inputs)


def make_decisions(*pairs, **details):
    now = datetime.now(UTC)
    return [
        Decision(action=action, version=version, who="a", when=now, reason="", **details) for action, version in pairs
    ]


def test_parent_and_champion_predate_run_date():
    versions = [make_version(1, 1), make_version(2, 2), make_version(3, 5)]
    run_inputs = resolve_run_inputs(get_date(3), versions, make_decisions(("approve", 1), ("approve", 3)))
    assert (run_inputs.parent, run_inputs.rival, run_inputs.history) == (2, 1, [1, 2])
    run_inputs = resolve_run_inputs(get_date(0), versions, make_decisions(("approve", 3)))
    assert (run_inputs.parent, run_inputs.rival, run_inputs.history) == (None, None, [])


def test_rerun_keeps_run_inputs_after_later_approvals():
    versions = [make_version(1, 1), make_version(2, 2), make_version(3, 3, parent=2, rival=1, history=[1, 2])]
    run_inputs = resolve_run_inputs(get_date(3), versions, make_decisions(("approve", 1), ("approve", 2)))
    assert (run_inputs.parent, run_inputs.rival, run_inputs.history) == (2, 1, [1, 2])


def test_rejected_version_is_parent_only_without_alternative():
    versions = [make_version(1, 1, "inconclusive"), make_version(2, 2), make_version(3, 3, "rejected")]
    assert resolve_run_inputs(get_date(4), versions, []).parent == 2
    assert resolve_run_inputs(get_date(4), versions, make_decisions(("reject", 2))).parent == 1
    assert resolve_run_inputs(get_date(4), versions[2:], []).parent == 3


def test_history_has_last_version_of_each_recent_day():
    versions = [make_version(1, 8), make_version(2, 9), make_version(3, 20), make_version(4, 9)]
    assert resolve_run_inputs(get_date(30), versions, []).history == [4, 3]


def test_rollbacks_pop_champion_stack():
    approvals = make_decisions(("approve", 1), ("approve", 2), ("approve", 3))
    assert get_champion_stack(approvals + make_decisions(("rollback", 3))) == [1, 2]
    assert get_champion_stack(approvals + make_decisions(("rollback", 3), ("rollback", 2), ("approve", 4))) == [1, 4]
    assert get_champion_stack(approvals + make_decisions(("reject", 2), ("rollback", 3))) == [1]


def test_failed_reevaluation_makes_version_ineligible():
    assert is_eligible(make_version(2, 2), make_decisions(("judge", 2), gate={"verdict": "passed"}))
    assert not is_eligible(make_version(2, 2), make_decisions(("judge", 2), gate={"verdict": "inconclusive"}))
    assert not is_eligible(make_version(2, 2, "rejected"), make_decisions(("judge", 2), gate={"verdict": "passed"}))
