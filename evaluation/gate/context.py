"""The `GateCheck` protocol, its inputs and result, and the significance tests that the guardrails share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from ...workspace.components import Component

if TYPE_CHECKING:
    from ..metrics.jackknife import Estimate
    from ..metrics.results import EvaluationResult
    from .champion import ChampionDefect
    from .results import CheckStatus, GateHistory, GateHistoryEntry
    from .settings import GateSettings

STATUS_SEVERITY_ORDER: tuple[CheckStatus, ...] = ("skipped", "passed", "inconclusive", "rejected")
MIN_TRAILING_DAYS = 5
# A guardrail does not pass an estimated loss of this many times its tolerance, however wide its interval is.
MAX_LOSS_FACTOR = 5
# Against a broken or obsolete champion, the tolerances of all but the accuracy checks are multiplied by this.
RELAXATION_FACTOR = 5


class CheckResult(NamedTuple):
    """The status of one check (`passed`, `rejected`, `inconclusive` or `skipped`), and its reason."""

    status: CheckStatus
    reason: str


class GateCheck(Component, Protocol):
    """A condition on the evaluation result. A challenger passes the gate only if every check passes or is skipped.

    Attributes:
        tolerance: The default of the check's setting, which is `gate.checks.NAME` for a plug-in. It is not negative,
            and the check defines its unit.
    """

    kind: ClassVar[str] = "gate check"
    tolerance: float = 0.0

    @abstractmethod
    def run_check(self, context: GateContext, tolerance: float) -> CheckResult:
        """Return the check's result for the evaluation in `context`, under the configured `tolerance`.

        A significance test should use `context.adjusted_alpha`, as `context.compare_with_champion` does.
        """


@dataclass(frozen=True)
class GateContext:
    """The inputs of a gate check.

    `adjusted_alpha` is the significance level of one guardrail: `alpha` with a Bonferroni correction, so that the
    combined false positive rate of the built-in guardrails and the plug-in checks is at most `alpha`.
    `champion_defect` is None unless the champion is broken or obsolete.
    """

    evaluation: EvaluationResult
    history: GateHistory
    settings: GateSettings
    baselines: tuple[str, ...]
    alpha: float
    adjusted_alpha: float
    champion_defect: ChampionDefect | None = None

    def get_comparable_days(self) -> list[GateHistoryEntry]:
        """Return the recent history entries whose rows were selected in the same way as the holdout day's."""
        return [
            entry
            for entry in self.history.get_entries_before(self.evaluation.day)
            if entry.gate.basis == self.evaluation.basis
        ]

    def get_skipped_result(self, *names: str) -> CheckResult | None:
        """Return a skipped result if any of `names`, the metrics or the champion that a check needs, does not apply."""
        reasons = [self.evaluation.absent[name] for name in names if name in self.evaluation.absent]
        return CheckResult("skipped", reasons[0]) if reasons else None

    def skip_undefined_champion(self, name: str, label: str) -> CheckResult | None:
        """Return a skipped result if only the champion's metric `name` is undefined. `label` names it in the reason."""
        if self.evaluation[name].is_defined and not self.evaluation[f"champion_{name}"].is_defined:
            return CheckResult("skipped", f"{label} is undefined for the champion, but not for the challenger.")
        return None

    def compare_with_champion(
        self, name: str, label: str, tolerance: float, *, relative: bool, sign: int = 1, relaxable: bool = True
    ) -> CheckResult:
        """Compare the challenger's metric `name` with the champion's, as `classify_difference` does with `tolerance`.

        `label` names the metric in the reason. If `relative`, `tolerance` is a fraction of the champion's value. With
        `sign` -1, lower values are better. If `relaxable`, `tolerance` is multiplied by RELAXATION_FACTOR against a
        broken or obsolete champion, whose arbitrary lists can be more diverse than accurate ones.
        """
        if skipped := self.get_skipped_result("champion", name, f"champion_{name}"):
            return skipped
        difference, champion_value = self.evaluation[f"{name}_gain"], self.evaluation[f"champion_{name}"].value
        if not difference.is_defined or math.isnan(champion_value):
            return self.skip_undefined_champion(name, label) or build_unmeasured_result(label)
        defect = self.champion_defect if relaxable else None
        tolerance *= RELAXATION_FACTOR if defect else 1
        scale = abs(champion_value) if relative else 1
        change = f"{difference.value / scale:+.1%}" if relative and scale else f"{difference.value:+.4f}"
        allowed = f"{tolerance:.0%}" if relative else f"{tolerance:g}"
        summary = (
            f"{label} differs by {change} from the {f'{defect.kind} ' if defect else ''}champion's {champion_value:.4g}"
        )
        status = classify_difference(
            difference.model_copy(update={"value": sign * difference.value}), tolerance * scale, self.adjusted_alpha
        )
        if status == "rejected":
            return CheckResult(status, f"{summary}: significantly worse than the {allowed} allowed.")
        if status == "inconclusive":
            return CheckResult(status, f"{summary}: {describe_excessive_loss(allowed, difference.users)}.")
        if sign * difference.value < -tolerance * scale:
            caveat = f"among {difference.users:,} users that is not significant"
            return CheckResult("passed", f"{summary}: worse than the {allowed} allowed, but {caveat}.")
        return CheckResult("passed", f"{summary}: no significant harm beyond {allowed}.")


def classify_difference(difference: Estimate, tolerance: float, alpha: float) -> CheckStatus:
    """Return a guardrail's status for `difference`, which is negative for a loss.

    It is `rejected` if the loss exceeds `tolerance` at the one-sided significance level `alpha`, and otherwise
    `inconclusive` if its estimate is at least MAX_LOSS_FACTOR times `tolerance`.
    """
    if is_significantly_worse(difference, tolerance, alpha):
        return "rejected"
    return "inconclusive" if is_excessive_loss(-difference.value, tolerance) else "passed"


def is_excessive_loss(loss: float, tolerance: float) -> bool:
    """Return whether `loss` is positive and, up to rounding, at least MAX_LOSS_FACTOR times `tolerance`."""
    return loss > 0 and loss >= MAX_LOSS_FACTOR * tolerance * (1 - 1e-9)


def describe_excessive_loss(allowed: str, user_count: int) -> str:
    """Return why a loss is inconclusive. `allowed` is the formatted tolerance, and `user_count` the sample size."""
    return f"at least {MAX_LOSS_FACTOR} times the {allowed} allowed, though not significant among {user_count:,} users"


def is_significantly_worse(difference: Estimate, tolerance: float, alpha: float) -> bool:
    """Return whether `difference` is below -`tolerance` at the one-sided significance level `alpha`."""
    return difference.get_upper_bound(alpha) < -tolerance


def build_unmeasured_result(label: str) -> CheckResult:
    """Return the inconclusive result for the undefined metric that `label` names."""
    return CheckResult(
        "inconclusive", f"{label} could not be measured: too few buyers, or scores that are not numbers."
    )


def merge_check_results(results: Iterable[CheckResult]) -> CheckResult:
    """Return the most severe status among `results`, with the reasons of all that have it."""
    results = list(results)
    status = max((result.status for result in results), key=STATUS_SEVERITY_ORDER.index)
    return CheckResult(status, " ".join(result.reason for result in results if result.status == status))


def subtract_trailing_mean(current: Estimate, trailing_values: list[float]) -> Estimate:
    """Return `current` minus the mean of `trailing_values`, which has one value per earlier day.

    The error is that of a prediction interval, which includes the variance between days.
    """
    day_count = len(trailing_values)
    error = max(stdev(trailing_values), current.error) * math.sqrt(1 + 1 / day_count)
    return current.model_copy(
        update={"value": current.value - fmean(trailing_values), "error": error, "freedom": day_count - 1}
    )
