"""Fitting of the plug-in components that learn from the log."""

import re
from datetime import date, timedelta

import polars as pl

from ..events.columns import Column
from ..events.log import EventLog
from ..features.groups.base import FeatureGroup
from ..ranking.retrieval.base import Retriever
from ..workspace.components import ComponentStates, State, Trainable
from ..workspace.errors import UsageError
from ..workspace.plugin_loader import NAME_PATTERN, Plugins


def fit_component_states(plugins: Plugins, log: EventLog, until: date) -> ComponentStates:
    """Return what the retrievers and feature groups of `plugins` learn from the days of `log` before `until`."""
    trainable = [component for component in plugins.components if component.kind in (Retriever.kind, FeatureGroup.kind)]
    events = log.scan_interactions(None, until - timedelta(1))
    return ComponentStates({(c.kind, c.name): fit_component(c, events) for c in trainable})


def fit_component(component: Trainable, events: pl.LazyFrame) -> State:
    """Return `component.fit(events)`. Raise UsageError if a version cannot store the result."""
    state, subject = component.fit(events), f"fit() of the {component.kind} {component.name!r}"
    if not isinstance(state, dict):
        raise UsageError(f"{subject} must return a dict of Polars DataFrames, not {type(state).__name__}.")
    for name, table in state.items():
        if not (re.fullmatch(NAME_PATTERN, str(name)) and isinstance(table, pl.DataFrame)):
            raise UsageError(f"{subject} returned {name!r}. Keys must match {NAME_PATTERN}, and values be DataFrames.")
        if Column.USER_ID in table.columns:
            raise UsageError(
                f"{subject} returned user_id in {name!r}. A version must hold no user, since `morrow forget` cannot "
                "erase from it. Learn about items, and read each user's history in the function that bind() returns."
            )
    return state
