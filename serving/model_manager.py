"""The loaded models, and their reloading when the champion, the online store or the experiment changes."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl

from ..evaluation.experiments.assignment import Experiment, find_active_experiment
from ..evaluation.experiments.settings import ExperimentSettings
from ..events.columns import Column
from ..events.dates import from_day_number
from ..events.log import EventLog
from ..features.aggregates import MEASURES
from ..features.offline.store import OfflineStore
from ..features.online.errors import StoreUnavailableError
from ..features.online.settings import StoreSettings
from ..features.online.store import OnlineStore, read_as_of_date
from ..features.store import GlobalSnapshot, Store, UserHistories
from ..ranking.recommender import Recommender
from ..ranking.scoring.scalarization import RankingWeights
from ..ranking.version import Version
from ..workspace.conditions import DEFAULT_LIMITS, ConditionLimits
from ..workspace.errors import MorrowError
from ..workspace.paths import Workspace
from ..workspace.registry import Registry
from ..workspace.version_files import verify_version_directory
from .conditions import ConditionMonitor

logger = logging.getLogger(__name__)

PROBLEM_MESSAGES = {
    "store": "The online store is down, so all users get popular items.",
    "rows": "Some rows of the online store are corrupt, so their users get popular items. Run `morrow restore`.",
    "champion": "The champion cannot be loaded. The server's log says why.",
    "experiment": "The experiment cannot be loaded, so all users get the champion.",
    "log": "The event log cannot be written.",
}


@dataclass(frozen=True, eq=False)
class ColdStartStore:
    """A store in which no user has a history, so every list is the popularity ranking."""

    global_snapshot: GlobalSnapshot

    def read_histories(self, users: Sequence[str]) -> UserHistories:
        """Return an empty history for each of `users`."""
        empty = self.global_snapshot.daily_aggregates.take(np.empty(0, np.intp))
        aggregates = replace(empty, measures=empty.measures[:, : len(MEASURES)])
        return UserHistories(aggregates, pl.Series(Column.USER_ID, users, pl.String).to_frame())


class Route(NamedTuple):
    """The model that handles a request, with the weight overrides and the label of the experiment arm, if any."""

    version: int
    recommender: Recommender
    weights: RankingWeights | None = None
    arm: str | None = None


@dataclass(frozen=True)
class ServingState:
    """One day's store snapshot and the versions that serve from it. A request uses one state, so it cannot mix two."""

    champion: int
    store: Store
    experiment: Experiment | None
    recommenders: Mapping[int, Recommender]

    @property
    def as_of(self) -> date:
        """The as-of date of `store`."""
        return from_day_number(self.store.global_snapshot.day)

    def select_route(self, user_id: str | None) -> Route:
        """Return the route of the experiment arm of `user_id`, or the champion's if there is no experiment or user."""
        if self.experiment is None or user_id is None:
            return Route(self.champion, self.recommenders[self.champion])
        arm = self.experiment.assign_arm(user_id)
        recommender = self.recommenders[version := arm.version or self.champion]
        version_weights = recommender.version.weights
        weights = None if arm.weights is None else version_weights.model_copy(update={"lambdas": arm.weights})
        return Route(version, recommender, weights, self.experiment.format_arm_label(arm))

    def get_fallback_route(self) -> Route:
        """Return a route to the champion that does not read the online store."""
        recommender = copy.copy(self.recommenders[self.champion])
        recommender.store = ColdStartStore(self.store.global_snapshot)
        return Route(self.champion, recommender)


class ModelManager:
    """Loads the versions that `workspace` serves, according to `store_settings` and `experiment_settings`.

    `refresh_state` builds a new state outside the request path, then swaps it in with one assignment. It also
    updates `condition_monitor`, under `condition_limits`.
    """

    def __init__(
        self,
        workspace: Workspace,
        store_settings: StoreSettings,
        experiment_settings: ExperimentSettings,
        condition_limits: ConditionLimits = DEFAULT_LIMITS,
    ) -> None:
        self._workspace, self._experiment_settings = workspace, experiment_settings
        self._registry, self._online_store = Registry(workspace), OnlineStore(workspace, store_settings)
        self.condition_monitor = ConditionMonitor(workspace, condition_limits)
        self.serving_state: ServingState | None = None
        self.problems: dict[str, str] = {}
        self._corrupt_user_id = ""

    def report_problem(self, component: str, error: Exception | None) -> None:
        """Record `error` for `component`, a key of PROBLEM_MESSAGES, or clear it if None. Only changes are logged."""
        if error is None:
            if self.problems.pop(component, None) is not None:
                logger.info("The %s has recovered.", component)
        elif self.problems.get(component) != str(error):
            self.problems[component] = str(error)
            logger.error(
                "%s %s", PROBLEM_MESSAGES[component], error, exc_info=not isinstance(error, MorrowError | OSError)
            )

    def report_corrupt_row(self, user_id: str, error: Exception) -> None:
        """Record `error` as the `rows` problem, until a refresh can read the row of `user_id`."""
        self._corrupt_user_id = user_id
        self.report_problem("rows", error)

    def refresh_state(self) -> None:
        """Reload the champion, the store snapshot and the experiment. On an error, the previous state keeps serving."""
        self._reload_serving_state()
        state = self.serving_state
        if state and "rows" in self.problems and "store" not in self.problems:
            with suppress(StoreUnavailableError):
                state.store.read_histories([self._corrupt_user_id])
                self.report_problem("rows", None)
        self.condition_monitor.refresh_conditions(state.champion if state else None, state.as_of if state else None)

    def _reload_serving_state(self) -> None:
        store_error = None
        try:
            champion, store = self._registry.get_champion(), self.serving_state.store if self.serving_state else None
            try:
                store = self._online_store.snapshot()
            except StoreUnavailableError as error:
                self.report_problem("store", store_error := error)
            state = None if champion is None else self._build_state(champion, store or self._load_fallback_store())
        except Exception as error:
            self.report_problem("champion", error)
            return
        if state and state != self.serving_state:
            logger.info("Serving version %s with features as of %s.", champion, state.as_of)
        self.serving_state = state
        self.report_problem("champion", None)
        self.report_problem("store", store_error)

    def _load_fallback_store(self) -> Store:
        """Return a store with the offline global snapshot, for a server that starts while the online store is down."""
        aggregates_directory = self._workspace.aggregates_directory
        return ColdStartStore(
            OfflineStore(
                EventLog(self._workspace.log_directory), aggregates_directory, read_as_of_date(aggregates_directory)
            ).global_snapshot
        )

    def _build_state(self, champion: int, store: Store) -> ServingState:
        recommenders = {champion: self._load_recommender(champion, store)}
        try:
            experiment = find_active_experiment(self._workspace, self._experiment_settings)
            versions = {arm.version for arm in experiment.arms if arm.version} if experiment else set()
            recommenders |= {version: self._load_recommender(version, store) for version in versions - {champion}}
            self.report_problem("experiment", None)
        except Exception as error:
            self.report_problem("experiment", error)
            experiment = None
        return ServingState(champion, store, experiment, recommenders)

    def _load_recommender(self, version_number: int, store: Store) -> Recommender:
        cached = self.serving_state.recommenders.get(version_number) if self.serving_state else None
        if cached and cached.store is store:
            return cached
        recommender = Recommender(
            cached.version if cached else Version.load(verify_version_directory(self._workspace, version_number)), store
        )
        # Warm up: the first call loads compiled kernels and builds lookup tables, which would delay a request.
        with suppress(StoreUnavailableError):
            recommender.page("")
            recommender.recommend("")
        return recommender
