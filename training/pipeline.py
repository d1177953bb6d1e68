"""From tables to a `Recommender` in one process, by the functions that the pipeline's stages call."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..events.dates import from_day_number
from ..events.from_frames import build_event_log
from ..events.log import EventLog
from ..events.readers.frames import Table
from ..features.offline.stage import build_offline_store
from ..features.offline.store import OfflineStore
from ..ranking.components import validate_components
from ..ranking.recommender import Recommender
from ..ranking.version import Version
from ..workspace.plugin_loader import Plugins
from ..workspace.sections import apply_overrides, validate_settings
from .objectives.fit import fit_objectives
from .policy.schedule import fit_version_policies
from .settings import PIPELINE_SECTIONS, ModelSettings
from .weights.fit import fit_weights


def fit(
    events: Table,
    items: Table | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    plugin_directory: str | Path = "plugins",
) -> Recommender:
    """Train on a log, and return the recommender for the day after it. It needs no workspace, and leaves no file.

    The result is that of a first `morrow run --date D` for the log's last day D: the models are fitted on the days
    before D, and the features include D.

    Args:
        events: A Polars or pandas table with a user, an item and a time on each row. Columns are recognized by name, as
            by `morrow init`, or are named in the setting `events.columns`.
        items: The items table, or None.
        settings: Keys of params.yaml, dotted or nested, such as `{"ranking.conversion_budget": 0}`. Sections that only
            the pipeline reads, such as `gate`, are ignored.
        plugin_directory: The directory of the files that the setting `plugins` names.
    """
    overrides = {key: value for key, value in (settings or {}).items() if key.split(".")[0] not in PIPELINE_SECTIONS}
    model_settings = validate_settings(ModelSettings, apply_overrides(ModelSettings(), overrides), "settings")
    plugins = Plugins.from_files(Path(plugin_directory), model_settings.plugins)
    validate_components(model_settings.ranking, plugins)
    log = build_event_log(events, items, model_settings.events, model_settings.checks)
    last_day = log.get_days()[-1]
    store = build_offline_store(log, last_day + timedelta(1), model_settings.features)
    return Recommender(fit_version(log, OfflineStore(log, store.files, last_day), model_settings, plugins), store)


def fit_version(log: EventLog, store: OfflineStore, settings: ModelSettings, plugins: Plugins) -> Version:
    """Return a version fitted from scratch with `settings` and `plugins`, on `log` before the day of `store`."""
    day = from_day_number(store.global_snapshot.day)
    policies = fit_version_policies(log, day, settings)
    objectives = fit_objectives(log, store, policies, settings, plugins)
    weights = fit_weights(log, objectives.tuning, day, settings.ranking).weights
    return Version.assemble(objectives.inputs, objectives.models, weights, settings.ranking)
