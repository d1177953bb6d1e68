"""Small fits with a plug-in, on a log of orders and on a log of impressions."""

import morrow.training
import polars as pl
import pytest
from morrow.evaluation.simulator.logs import simulate

SETTINGS = {
    "checks.min_orders": 100,
    "features.dimensions": 8,
    "policy.dimensions": 8,
    "objectives.retention_days": 3,
    "objectives.training_days": 3,
    "objectives.trees": 5,
}
RECORDING_PLUGIN = '''
import polars as pl
from morrow.events.dates import from_day_number
from morrow.features.groups.base import FeatureGroup
from morrow.features.matrix import build_feature_matrix
from morrow.ranking.scoring.objectives import ColumnObjective


class RecordingFeatures(FeatureGroup):
    """Records in `calls` each batch's day, the last day that its state was fitted on, and its context columns."""

    name = "recording"
    calls = []

    def fit(self, events):
        return {"days": events.select(pl.col("day").max()).collect()}

    def bind(self, day, state):
        def compute_features(users, candidates):
            self.calls.append((from_day_number(day.snapshot.day), state["days"].item(), candidates.context.columns))
            yield build_feature_matrix({"item_parity": candidates.item % 2}, len(candidates.item))

        return compute_features


COMPONENTS = [RecordingFeatures(), ColumnObjective("margin", "log", "extra_margin")]
'''


class RecordedFit:
    """A new `recommender` with RECORDING_PLUGIN: the live list of its `calls`, and a copy of the `training_calls`."""

    def __init__(self, recommender):
        self.recommender, self.calls = recommender, recommender.version.plugins.components[0].calls
        self.training_calls = list(self.calls)


@pytest.fixture(scope="session")
def orders_log(synthetic_orders):
    events = synthetic_orders.filter(pl.col("timestamp").dt.day() <= 14)
    return events.with_columns(margin=pl.col("value") / 4)


@pytest.fixture(scope="session")
def fit_with_plugin(tmp_path_factory, orders_log):
    def fit(source, settings=None, events=orders_log):
        """Fit on `events` with `settings` and the plug-in custom.py, whose text is `source`."""
        directory = tmp_path_factory.mktemp("plugins")
        (directory / "custom.py").write_text(source, encoding="utf-8")
        settings = SETTINGS | {"plugins": ["custom.py"], "events.extra": ["margin"]} | (settings or {})
        return morrow.training.fit(events, settings=settings, plugin_directory=directory)

    return fit


@pytest.fixture(scope="session")
def orders_only_fit(fit_with_plugin):
    return RecordedFit(fit_with_plugin(RECORDING_PLUGIN))


@pytest.fixture(scope="session")
def orders_only_recommender(orders_only_fit):
    return orders_only_fit.recommender


@pytest.fixture(scope="session")
def impressions_fit(fit_with_plugin):
    events = simulate(days=14, users=300, items=30).events.with_columns(margin=pl.col("value") / 4)
    # Equal sources share one module, and so one list of calls.
    return RecordedFit(fit_with_plugin(f"{RECORDING_PLUGIN}# For the log of impressions.\n", events=events))
