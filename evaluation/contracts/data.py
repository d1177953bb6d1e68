"""The inputs that components are checked on."""

from datetime import timedelta
from functools import cache, cached_property, lru_cache

import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...features.offline.store import OfflineStore
from ...ranking.day import UserState
from ...ranking.recommender import Recommender
from ...workspace.errors import UsageError
from ..gate.settings import GateSettings
from ..holdout.evaluate import evaluate_version
from ..metrics.results import EvaluationResult
from ..simulator.logs import simulate

UNKNOWN_ID = "morrow-unknown-id"
_USER_COUNT = 12
_DEFAULT_SETTINGS = {
    "checks.min_orders": 100,
    "features.dimensions": 8,
    "policy.dimensions": 8,
    "objectives.retention_days": 3,
    "objectives.training_days": 4,
    "objectives.trees": 10,
}


class ContractData:
    """The day, the log and a sample of the users of `recommender`, which `fit` returned."""

    def __init__(self, recommender: Recommender) -> None:
        if not isinstance(recommender.store, OfflineStore):
            raise UsageError("recommender must be a result of morrow.training.fit, since the checks read its log.")
        self.version, self.store, self.day = recommender.version, recommender.store, recommender.engine.day
        self.last_day = from_day_number(self.day.snapshot.day) - timedelta(1)
        self.events = self.store.log.scan_interactions(None, self.last_day)

    @cached_property
    def user_ids(self) -> list[str]:
        """Known users, evenly spaced in descending order of order count."""
        counts = self.events.drop_nulls(Column.USER_ID).group_by(Column.USER_ID).agg(pl.col(Column.ORDERED).sum())
        user_ids = counts.sort(Column.ORDERED, Column.USER_ID, descending=True).collect()[Column.USER_ID]
        return user_ids.gather_every(max((len(user_ids) - 1) // (_USER_COUNT - 1), 1)).to_list()

    def create_user_batch(self, user_ids: list[str]) -> UserState:
        """Return a new batch of `user_ids`."""
        return self.day.create_user_batch(self.store, pl.Series(Column.USER_ID, user_ids, pl.String))

    @cached_property
    def evaluation_with_champion(self) -> EvaluationResult:
        """The version's metrics on its holdout day, with itself as the champion."""
        return self._evaluate_version(has_champion=True)

    @cached_property
    def evaluation_without_champion(self) -> EvaluationResult:
        """The version's metrics on its holdout day, as in a first run."""
        return self._evaluate_version(has_champion=False)

    def _evaluate_version(self, *, has_champion: bool) -> EvaluationResult:
        store, champion = self.store.get_view_as_of(self.version.day), self.version if has_champion else None
        evaluation = evaluate_version(store.log, store, self.version, champion, GateSettings(), seed=0)
        return evaluation.model_copy(update={"figures": evaluation.figures | {"package_difference": 0.0}})


@lru_cache(maxsize=2)
def get_contract_data(recommender: Recommender | None) -> ContractData:
    """Return the inputs from `recommender`, or for None from the default one. Consecutive checks share them."""
    return ContractData(fit_default_recommender() if recommender is None else recommender)


@cache
def fit_default_recommender() -> Recommender:
    """Return a small fit on a simulated log with impressions. It is made once per process."""
    from ...training.pipeline import fit  # Imports torch and LightGBM.

    simulation = simulate(days=14, users=300, items=30, seed=0)
    return fit(simulation.events, simulation.items, _DEFAULT_SETTINGS)
