"""A holdout day as tables of each ranker's predictions and the observed outcomes. Every table has a `user_id`."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

import polars as pl

from ...events.columns import Column
from ..offpolicy import OffPolicyEstimates
from .results import SampleLists

CHALLENGER, CHAMPION = "challenger", "champion"
METRIC_PREFIXES = {CHALLENGER: "", CHAMPION: "champion_"}
SLICE_COLUMNS = ("tenure", Column.CITY, Column.DEVICE)


@dataclass(frozen=True)
class HoldoutPredictions:
    """The predictions and labels of a holdout day. ROLE is `challenger` or, if there is one, `champion`.

    The fields from `day` on need no aggregation, and are those of `EvaluationResult`.

    Attributes:
        conversion: `label`, both baselines, the logged SLICE_COLUMNS, ROLE (as served, without position), `ROLE_own`
            (whether that version retrieved the row) and, for a version trained on such rows, `ROLE_placed` (with
            position). `session_index` numbers the sessions, and is 0 for a row with none.
        objectives: By metric name, `label` and ROLE.
        lists: By ranker (ROLE, `ROLE_policy` or a baseline), the list metrics of each buyer, in the same order.
        exposure: By ROLE, each `group` (provider or item) in each buyer's list.
        group_count: The total number of groups.
        replay: A row for each randomly ranked page: `reward` and each ROLE's weight.
        counts: Further entries of `EvaluationResult.figures`.
    """

    conversion: pl.DataFrame
    objectives: dict[str, pl.DataFrame]
    lists: dict[str, pl.DataFrame]
    exposure: dict[str, pl.DataFrame]
    group_count: int
    replay: pl.DataFrame | None
    counts: dict[str, int]

    day: date
    champion_day: date | None
    rows: Literal["impressions", "candidates"]
    basis: str
    simulated: bool
    exposure_of: Literal["providers", "items"]
    absent: dict[str, str]
    unsound: dict[str, str]
    off_policy: dict[str, OffPolicyEstimates]
    samples: list[SampleLists]
