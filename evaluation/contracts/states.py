"""The rules of `fit`, which retrievers and feature groups share."""

import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ...events.columns import Column
from ...training.component_states import fit_component
from ...workspace.components import ComponentStates, State, Trainable
from .data import UNKNOWN_ID, ContractData
from .rules import check_rule, require_condition

RELOAD_ADVICE = "The result changes once the state is saved and loaded. Return all that fit() learns; set no attribute."


class FittedComponent[C: Trainable](NamedTuple):
    """A copy of a component on which `fit` was called, and the `state` that it returned."""

    component: C
    state: State


def check_fit[C: Trainable](component: C, data: ContractData) -> FittedComponent[C]:
    """Fit a copy of `component` on the log of `data`, check its state, and return both."""
    with check_rule(component, "valid state"):
        fitted = _fit_copy(component, data.events)
        for name, table in fitted.state.items():
            for column in table:
                require_condition(
                    not _has_user_ids(column, data),
                    f"The column {column.name!r} of {name!r} holds user ids, which `morrow forget` could not erase.",
                )
    with check_rule(component, "deterministic fit"):
        state = _fit_copy(component, data.events).state
        require_condition(
            state.keys() == fitted.state.keys() and all(state[name].equals(fitted.state[name]) for name in state),
            "Two calls of fit() on the same events differ. Seed any randomness, and sort each table.",
        )
    return fitted


def fit_with_unknown_item[C: Trainable](component: C, data: ContractData) -> FittedComponent[C]:
    """Fit a copy of `component` on the log of `data` with its most popular item renamed.

    The state then has an item that the day lacks, and lacks one that the day has.
    """
    items, popular_items = data.day.snapshot.items, data.day.popular_items
    item_id = items.decode(popular_items[popular_items < len(items)])[0]
    return _fit_copy(component, data.events.with_columns(pl.col(Column.ITEM_ID).replace(item_id, UNKNOWN_ID)))


def reload_state(component: Trainable, state: State) -> State:
    """Return the `state` of `component` after it was saved and loaded, as by a version."""
    with tempfile.TemporaryDirectory() as directory:
        ComponentStates({(component.kind, component.name): state}).save(Path(directory))
        return ComponentStates.load(Path(directory)).get_state(component)


def _fit_copy[C: Trainable](component: C, events: pl.LazyFrame) -> FittedComponent[C]:
    component = copy.deepcopy(component)
    return FittedComponent(component, fit_component(component, events))


def _has_user_ids(column: pl.Series, data: ContractData) -> bool:
    """Return whether all strings in `column` are user ids. Item ids may be spelled like user ids, and do not count."""
    if column.dtype != pl.String:
        return False
    values = column.drop_nulls()
    return values.is_in(data.store.users.implode()).all() and not data.day.snapshot.items.contains(values).all()
