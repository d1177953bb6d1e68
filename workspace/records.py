"""The stored metadata of model versions and human decisions."""

import datetime as dt
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

Verdict = Literal["passed", "rejected", "inconclusive"]


class Provenance(BaseModel):
    """The inputs of a version, other than the settings and source hashes in its commit."""

    identity: str
    """A hash of the data up to the day, the settings, the code and the run inputs. Equal hashes give equal models."""
    code: str
    release: str
    python: str | None = None
    """The interpreter's version, which format 1 did not record."""
    libraries: dict[str, str]
    threads: int


class VersionMetadata(BaseModel):
    """The contents of version.json. `rival` is the champion that the version was evaluated against."""

    version: int
    date: dt.date
    verdict: Verdict
    metrics: dict[str, float]
    parent: int | None
    rival: int | None
    history: list[int]
    reports: dict[str, Any]
    """The run's JSON files by name: `gate`, `evidence`, `checks`, `objectives`, `policy`, `weights`."""
    provenance: Provenance
    files: dict[str, str] | None = None
    """The SHA-256 of each of the version's files, which format 1 did not record."""
    commit: str | None = None

    @property
    def reasons(self) -> list[str]:
        return self.reports["gate"]["reasons"]

    @property
    def alerts(self) -> list[dict[str, str]]:
        return self.reports["gate"]["alarms"]


def get_latest_version(versions: Iterable[VersionMetadata]) -> VersionMetadata:
    """Return the highest-numbered of `versions` with the latest date.

    It may not be the most recently created, since an earlier day can be rerun.
    """
    return max(versions, key=lambda metadata: (metadata.date, metadata.version))


class Decision(BaseModel):
    """One line of decisions.jsonl. `judge` is a re-evaluation; `accept` overrides a day's failed data checks."""

    action: Literal["approve", "reject", "rollback", "judge", "accept"]
    who: str
    when: dt.datetime
    reason: str
    version: int | None = None
    date: dt.date | None = None
    override: bool = False
    rival: int | None = None
    gate: dict[str, Any] | None = None

    def __str__(self) -> str:
        subject = self.date if self.action == "accept" else f"version {self.version}"
        return f"{self.action.capitalize()} {subject}"
