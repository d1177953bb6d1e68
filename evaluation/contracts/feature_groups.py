"""The rules of a `FeatureGroup`."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ...events.columns import Column
from ...features.groups.base import Candidates, DayContext, FeatureFunction, FeatureGroup, Indices
from ...features.matrix import FeatureMatrix, build_feature_matrix, concat_columns
from ...ranking.feature_groups import BUILTIN_FEATURE_GROUPS
from ...workspace.components import State
from .data import UNKNOWN_ID, ContractData
from .rules import check_rule, require_condition
from .states import RELOAD_ADVICE, check_fit, fit_with_unknown_item, reload_state

_ITEM_COUNT = 20


def check_feature_group(group: FeatureGroup[Any, Any], data: ContractData) -> None:
    """Raise AssertionError if `group` breaks a rule on `data`."""
    day, user_ids, (fitted, state) = data.day, data.user_ids, check_fit(group, data)
    unknown_item = np.int32(len(day.snapshot.items))
    items = np.sort(day.popular_items[day.popular_items != unknown_item][:_ITEM_COUNT])

    with check_rule(group, "one row per candidate"):
        function = fitted.bind(day, state)
        expected = _compute_features(function, data, user_ids, items)
    with check_rule(group, "distinct column names"):
        _require_distinct_names(group, expected, data, items)

    def check_case(
        rule: str, case_function: FeatureFunction[Any], ids: list[str], item: Indices, *, has_context: bool = False
    ) -> FeatureMatrix:
        with check_rule(group, rule):
            matrix = _compute_features(case_function, data, ids, item, has_context=has_context)
        with check_rule(group, "stable column names"):
            require_condition(matrix.names == expected.names, f"The names or their order change in the case {rule!r}.")
        return matrix

    def check_values(rule: str, matrix: FeatureMatrix, rows: slice, message: str) -> None:
        is_equal = np.isclose(matrix.values, expected.values[rows], rtol=1e-5, atol=1e-6, equal_nan=True).all(axis=0)
        names = [name for name, is_column_equal in zip(matrix.names, is_equal, strict=True) if not is_column_equal]
        with check_rule(group, rule):
            require_condition(not names, f"{message} See {', '.join(names[:5])}.")

    def check_binding(
        rule: str, component: FeatureGroup[Any, Any], day: DayContext, state: State, message: str
    ) -> None:
        with check_rule(group, rule):
            new_function = component.bind(day, state)
        check_values(rule, check_case(rule, new_function, user_ids, items), slice(None), message)

    repeated = check_case("determinism", function, user_ids, items)
    check_values("determinism", repeated, slice(None), "Two equal calls differ.")
    check_binding("determinism", fitted, day, state, "Two equal calls of bind() differ.")
    check_case("request context", function, user_ids, items, has_context=True)
    check_case("no users", function, [], items)
    check_case("no candidates", function, user_ids, items[:0])
    for ids in ([UNKNOWN_ID], [""], [user_ids[0], UNKNOWN_ID, "", user_ids[1]]):
        check_case("unknown user", function, ids, items)
    with check_rule(group, "unknown item"):
        other = fit_with_unknown_item(group, data)
        other_function = other.component.bind(day, other.state)
    for case_function in (function, other_function):
        check_case("unknown item", case_function, user_ids, np.append(items, unknown_item))

    rule = "batch independence"
    for index, user_id in enumerate(user_ids):
        rows, alone = slice(index * len(items), (index + 1) * len(items)), check_case(rule, function, [user_id], items)
        check_values(rule, alone, rows, f"user_id={user_id!r} gets other values alone than in a batch.")
    alone = check_case(rule, function, user_ids, items[-1:])
    rows = slice(len(items) - 1, None, len(items))
    check_values(rule, alone, rows, "An item gets other values alone than among other candidates.")
    candidates = _build_candidates(data, user_ids, items)
    scoped_day = replace(day, scope=(candidates.item, candidates.source))
    check_binding(rule, fitted, scoped_day, state, "The values depend on day.scope, which only training sets.")

    with check_rule(group, "saved state"):
        reloaded_state = reload_state(group, state)
    check_binding("saved state", group, day, reloaded_state, RELOAD_ADVICE)


def _build_candidates(
    data: ContractData, user_ids: list[str], items: Indices, *, has_context: bool = False
) -> Candidates:
    """Return every pair of `user_ids` and `items`. With `has_context`, the context is each user's latest event."""
    user = np.repeat(np.arange(len(user_ids), dtype=np.int32), len(items))
    context = pl.Series(Column.USER_ID, user_ids, pl.String).to_frame()
    if has_context:
        events = data.events.filter(pl.col(Column.USER_ID).is_in(user_ids)).unique(Column.USER_ID, keep="last")
        context = context.join(events.collect(), on=Column.USER_ID, how="left", maintain_order="left")
    return data.day.build_candidates(user, np.tile(items, len(user_ids)), context, user)


def _compute_features(
    function: FeatureFunction[Any],
    data: ContractData,
    user_ids: list[str],
    items: Indices,
    *,
    has_context: bool = False,
) -> FeatureMatrix:
    """Return the validated output of `function` for every pair of `user_ids` and `items`."""
    candidates = _build_candidates(data, user_ids, items, has_context=has_context)
    matrices, row_count = list(function(data.create_user_batch(user_ids), candidates)), len(candidates.item)
    for matrix in matrices:
        require_condition(isinstance(matrix, FeatureMatrix), f"It yielded {type(matrix).__name__}, not FeatureMatrix.")
        shape = (row_count, len(matrix.names))
        require_condition(matrix.values.shape == shape, f"A matrix has the shape {matrix.values.shape}, not {shape}.")
    return concat_columns([build_feature_matrix({}, row_count), *matrices])


def _require_distinct_names(
    group: FeatureGroup[Any, Any], matrix: FeatureMatrix, data: ContractData, items: Indices
) -> None:
    require_condition(all(isinstance(name, str) and name for name in matrix.names), "A name is empty or not a string.")
    counts = Counter(matrix.names)
    for other in BUILTIN_FEATURE_GROUPS:
        if other.name != group.name:
            counts.update(_compute_features(other.bind(data.day, {}), data, data.user_ids[:1], items[:1]).names)
    repeated = [name for name in dict.fromkeys(matrix.names) if counts[name] > 1]
    require_condition(not repeated, f"It repeats its own or a built-in feature's name: {', '.join(repeated[:5])}.")
