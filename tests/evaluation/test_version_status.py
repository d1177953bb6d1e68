import random
from datetime import UTC, datetime, timedelta

import pytest
from morrow.workspace.ledger import get_champion_stack
from morrow.workspace.records import Decision
from morrow.workspace.version_status import list_deployment_periods


@pytest.mark.parametrize("seed", range(10))
def test_exactly_one_deployment_period_is_open_and_matches_champion(seed):
    rng, decisions = random.Random(seed), []
    for minute in range(60):
        champion_stack, action = (
            get_champion_stack(decisions),
            rng.choice(["approve", "approve", "rollback", "reject", "judge"]),
        )
        if action == "rollback" and len(champion_stack) < 2:
            continue
        version = (
            champion_stack[-1]
            if action == "rollback"
            else rng.choice([n for n in range(1, 7) if n not in champion_stack[-1:]])
        )
        when = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)
        decisions.append(Decision(action=action, who="a", when=when, reason="", version=version))
    periods = list_deployment_periods(decisions)
    for count, timestamp in enumerate((decision.when for decision in decisions), 1):
        active_versions = [
            period.version
            for period in periods
            if period.start_decision.when <= timestamp
            and (period.end_decision is None or timestamp < period.end_decision.when)
        ]
        assert active_versions == get_champion_stack(decisions[:count])[-1:]
