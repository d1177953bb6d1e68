"""The validation report, which is stored with the run and printed in the terminal."""

from datetime import date

from pydantic import BaseModel


class DataCheckResult(BaseModel):
    """The result of one data check."""

    name: str
    passed: bool
    message: str


class HeldBackRows(BaseModel):
    """The number of a published day's late or changed rows that are not in the log, and the checks that they fail."""

    rows: int
    reason: str


class ValidationReport(BaseModel):
    """The contents of checks.json."""

    day: date
    refused: bool = False
    closed: bool = False  # the day has no events, as expected, so training is skipped
    accepted: str | None = None  # the user's reason for accepting a day that failed a check
    rows: int  # up to and including the day
    rows_of_day: int
    days: int
    checks: list[DataCheckResult]
    left_out: dict[str, int]  # counts of dropped rows up to and including the day, by reason
    emptied: dict[str, int]  # counts of rows kept with a value set to null, by reason
    oddities: list[str]  # anomalies: checks that earlier days in the log would have failed
    outlived: int  # the number of days with rows that are no longer in any source file
    quarantined: dict[date, str] = {}  # days that are not in the log -> the checks that they fail
    held_back: dict[date, HeldBackRows] = {}  # published days whose late or changed rows are not in the log
    warnings: list[str] = []  # about the source files: a missing directory, or skipped files
    off: dict[str, str]  # disabled capability -> the columns that would enable it

    def format_lines(self) -> list[str]:
        """Return the report as lines of text for the terminal."""
        lines = [f"{self.rows:,} rows over {self.days:,} days, {self.rows_of_day:,} of them on {self.day}."]
        if self.closed:
            lines.append(f"{self.day} has no events and counts as closed.")
        if self.accepted:
            failed = " ".join(check.message for check in self.checks if not check.passed)
            lines.append(f"Accepted ({self.accepted}) although: {failed}")
        for title, counts in (("Left out", self.left_out), ("Kept with an empty cell", self.emptied)):
            if counts:
                lines.append(
                    f"{title}: "
                    + "; ".join(f"{row_count:,} with {reason}" for reason, row_count in counts.items())
                    + "."
                )
        if self.outlived:
            lines.append(f"{self.outlived:,} days keep rows that the source files no longer hold.")
        lines += self._format_quarantine() + self.warnings
        if self.oddities:
            suffix = f" ({len(self.oddities) - 1:,} more in the report)" if len(self.oddities) > 1 else ""
            lines.append(f"Earlier anomaly{suffix}: {self.oddities[-1]}")
        if self.off:
            lines.append(
                "Off: " + "; ".join(f"{capability} (needs {hint})" for capability, hint in self.off.items()) + "."
            )
        return lines

    def _format_quarantine(self) -> list[str]:
        lines = [f"Quarantined: {reason}" for reason in self.quarantined.values()]
        lines += [
            f"Held back {held.rows:,} late or changed rows; {day} keeps its earlier content. {held.reason}"
            for day, held in self.held_back.items()
        ]
        if days := [*self.quarantined, *self.held_back]:
            day_argument = days[0] if len(days) == 1 else "DAY"
            lines.append(f'To release a day, correct its files, or: morrow run --date {day_argument} --accept "REASON"')
        return lines
