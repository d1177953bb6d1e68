"""The rules of a `GateCheck`."""

import math
from collections.abc import Iterator, Mapping

from ..gate.checks import BUILTIN_CHECKS
from ..gate.context import STATUS_SEVERITY_ORDER, CheckResult, GateCheck, GateContext
from ..gate.results import GateHistory
from ..gate.settings import GateSettings
from ..metrics.jackknife import Estimate
from ..metrics.results import BASELINES, EvaluationResult
from .data import ContractData
from .rules import check_rule, require_condition


class _UndefinedMetrics[Value](Mapping[str, Value]):
    """Maps each name in `metrics` to `value`, and records whether any name was looked up."""

    def __init__(self, metrics: Mapping[str, Value], value: Value) -> None:
        self._metrics, self.was_read = dict.fromkeys(metrics, value), False

    def __getitem__(self, name: str) -> Value:
        self.was_read = True
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def __ror__(self, other: dict[str, Value]) -> dict[str, Value]:
        return other | dict(self)


def check_gate_check(check: GateCheck, data: ContractData) -> None:
    """Raise AssertionError if `check` breaks a rule on `data`."""
    with_champion, without_champion = data.evaluation_with_champion, data.evaluation_without_champion
    with check_rule(check, "valid result with a champion"):
        expected = _run_check(check, with_champion)
    with check_rule(check, "valid result without a champion"):
        _run_check(check, without_champion)
    with check_rule(check, "determinism"):
        require_condition(_run_check(check, with_champion) == expected, "Two equal calls differ.")
    with check_rule(check, "no pass on NaN"):
        for evaluation in (with_champion, without_champion):
            metrics: dict[str, _UndefinedMetrics] = {
                "estimates": _UndefinedMetrics(evaluation.estimates, Estimate()),
                "slices": _UndefinedMetrics(evaluation.slices, Estimate()),
                "figures": _UndefinedMetrics(evaluation.figures, math.nan),
            }
            status = _run_check(check, evaluation.model_copy(update=metrics)).status
            # A check that reads no metric, such as one of the date, may pass.
            require_condition(
                status != "passed" or not any(mapping.was_read for mapping in metrics.values()),
                "It passes when the metrics that it reads are NaN. Return 'inconclusive' unless they are defined.",
            )


def _run_check(check: GateCheck, evaluation: EvaluationResult) -> CheckResult:
    """Return the validated result of `check` for `evaluation`, with the default settings and no history."""
    settings = GateSettings()
    alpha = 1 - settings.confidence
    context = GateContext(evaluation, GateHistory(), settings, BASELINES, alpha, alpha / len(BUILTIN_CHECKS))
    result = check.run_check(context, check.tolerance)
    require_condition(
        isinstance(result, CheckResult) and result.status in STATUS_SEVERITY_ORDER,
        f"It returned {result!r}, not a CheckResult whose status is one of {', '.join(STATUS_SEVERITY_ORDER)}.",
    )
    require_condition(isinstance(result.reason, str) and result.reason, "The reason must be a non-empty string.")
    return result
