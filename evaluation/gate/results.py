"""The gate's output, gate.json, and the history of earlier results that the gate reads."""

from datetime import date
from typing import Literal

from ...workspace.records import Verdict
from ..metrics.jackknife import Estimate
from ..metrics.results import ResultModel
from .settings import HISTORY_DAYS

CheckStatus = Verdict | Literal["skipped"]


class NamedCheckResult(ResultModel):
    """The status and reason of one check, as stored in gate.json."""

    name: str
    status: CheckStatus
    reason: str


class Alert(ResultModel):
    """A warning about the champion or the data, which does not affect the verdict."""

    name: Literal["decay", "drift"]
    message: str


class GateResult(ResultModel):
    """The gate's output. `basis` and `estimates` repeat the part of the evaluation result that later days need."""

    verdict: Verdict
    reasons: list[str]
    checks: list[NamedCheckResult]
    alarms: list[Alert]
    champion_date: date | None
    basis: str
    estimates: dict[str, Estimate]

    @property
    def has_ranking_failure(self) -> bool:
        """Whether a ranking check rejected the challenger, whose AUC must then not lower the trailing mean."""
        ranking_checks = ("min_auc", "conversion_margin", "baseline_auc")
        return any(check.status == "rejected" and check.name in ranking_checks for check in self.checks)


class GateHistoryEntry(ResultModel):
    """The gate's result on an earlier day."""

    date: date
    gate: GateResult

    def __getitem__(self, name: str) -> Estimate:
        return self.gate.estimates.get(name, Estimate())


class GateHistory(ResultModel):
    """Earlier gate results."""

    days: tuple[GateHistoryEntry, ...] = ()

    def get_entries_before(self, day: date) -> list[GateHistoryEntry]:
        """Return the entries of the HISTORY_DAYS days before `day`, oldest first."""
        return sorted(
            (entry for entry in self.days if 0 < (day - entry.date).days <= HISTORY_DAYS), key=lambda entry: entry.date
        )
