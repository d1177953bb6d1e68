"""The output of the `evaluate` stage: all that the gate and the report read about a day. It holds no user ids."""

import math
import re
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from ..offpolicy import OffPolicyEstimates
from .jackknife import Estimate

EVALUATION_FILE_NAME = "evidence.json"
BASELINES = ("popular", "own_history")
FAILED_CHAMPION_FIGURE = "champion_failed"
SHIFT_THRESHOLD = 0.5
_UNIT_METRIC = re.compile(r".*(?:_auc|_ndcg|map_at_50)(?:_without_position)?(?P<difference>_gain|_over_\w+)?")


def compute_bounds(name: str, estimate: Estimate, alpha: float) -> tuple[float, float]:
    """Return the lower and the upper bound of `estimate`, each at the one-sided significance level `alpha`.

    If the metric `name` is an AUC, NDCG or mAP, they are clipped to [0, 1], and for a difference of two to [-1, 1].
    """
    low, high = estimate.get_lower_bound(alpha), estimate.get_upper_bound(alpha)
    if estimate.is_defined and (match := _UNIT_METRIC.fullmatch(name)):
        return max(low, -1.0 if match["difference"] else 0.0), min(high, 1.0)
    return low, high


class ResultModel(BaseModel):
    """The base of stored results, which serializes NaN and infinity as JSON strings."""

    model_config = ConfigDict(ser_json_inf_nan="strings")


class CalibrationBin(ResultModel):
    """Rows with similar predictions: their mean prediction, their observed order rate and their count."""

    predicted: float
    observed: float
    rows: int


class FeatureDrift(ResultModel):
    """A feature's `shift`, and the `noise` that sampling alone could cause, both in standard deviations."""

    feature: str
    shift: float
    noise: float

    @property
    def threshold(self) -> float:
        return SHIFT_THRESHOLD + self.noise

    @property
    def has_drifted(self) -> bool:
        return self.shift > self.threshold


class DriftResult(NamedTuple):
    """The drift of each of `features` since `reference_day`, largest first."""

    reference_day: date
    features: list[FeatureDrift]


class SampleItem(ResultModel):
    """An item of a sample list. `known` is whether the buyer had ordered it before the holdout day."""

    item: str
    ordered: bool
    known: bool


class SampleLists(ResultModel):
    """The first items of one buyer's lists, by model role. `past_items` counts the distinct items ordered earlier."""

    past_items: int
    lists: dict[str, list[SampleItem]]


class EvaluationResult(ResultModel):
    """All metrics of one holdout day.

    `estimates` holds the challenger's NAME, `champion_NAME` and, on shared rows, their difference `NAME_gain`. `absent`
    holds the reason why a metric does not apply, and `unsound` the error that invalidates one. Any other missing
    estimate counts against the challenger.
    """

    model_config = ConfigDict(frozen=True)

    day: date
    champion_day: date | None = None
    rows: Literal["impressions", "candidates"] = "impressions"
    # Two days' AUCs are comparable only if `basis`, which describes how the rows were selected, is equal.
    basis: str = "impressions"
    simulated: bool = False
    exposure_of: Literal["providers", "items"] = "items"
    figures: dict[str, float] = {}
    estimates: dict[str, Estimate] = {}
    slices: dict[str, Estimate] = {}
    absent: dict[str, str] = {}
    unsound: dict[str, str] = {}
    calibration: dict[str, list[CalibrationBin]] = {}
    off_policy: dict[str, OffPolicyEstimates] = {}
    drift_since: date | None = None
    drift: list[FeatureDrift] = []
    samples: list[SampleLists] = []

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates.get(name, Estimate())

    def get_metrics(self) -> dict[str, float]:
        """Return every finite metric as a flat dictionary, sorted by name."""
        low, high = compute_bounds("conversion_auc", self["conversion_auc"], 0.025)
        values = {name: estimate.value for name, estimate in self.estimates.items()} | self.figures
        values |= {"conversion_auc_low": low, "conversion_auc_high": high}
        for reward, result in self.off_policy.items():
            values[f"{reward}_effective_size"] = result.effective_size
            for name, interval in {"ips": result.ips, "snips": result.snips, "dr": result.dr}.items():
                if interval and not result.inconclusive:
                    values[f"{reward}_{name}"] = interval.value
        return {name: round(value, 8) for name, value in sorted(values.items()) if math.isfinite(value)}

    def save(self, directory: Path) -> None:
        """Write evidence.json to `directory`, which is created if necessary."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / EVALUATION_FILE_NAME).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read evidence.json from `directory`."""
        return cls.model_validate_json((directory / EVALUATION_FILE_NAME).read_bytes())
