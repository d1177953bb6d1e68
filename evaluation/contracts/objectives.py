"""The rules of an `Objective`."""

from datetime import timedelta

import polars as pl

from ...events.columns import Column
from ...ranking.scoring.objectives import ColumnObjective, Objective
from ...training.datasets.labels import compute_labels
from .data import ContractData
from .rules import check_rule, require_condition

_SINGLE_ROW_COUNT = 50
_LABELLED_DAYS = 7
# `compute_labels` drops the columns that it derives, so they are requested as labels.
_DERIVED_COLUMNS = (ColumnObjective("_basket", "log", "basket"), ColumnObjective("_retained", "logit", "retained"))


def check_objective(objective: Objective, data: ContractData) -> None:
    """Raise AssertionError if `objective` breaks a rule on `data`."""
    orders = _read_order_lines(data)

    def compute_label(rows: pl.DataFrame) -> pl.Series:
        return rows.with_columns(_label=objective.build_label())["_label"]

    with check_rule(objective, "label type"):
        expression = objective.build_label()
        require_condition(isinstance(expression, pl.Expr), f"build_label() returned {expression!r}, not an expression.")
    with check_rule(objective, "label inputs"):
        advice = "Pass a recommender that was fitted on a log with the label's columns."
        missing = sorted(set(expression.meta.root_names()) - set(orders.columns))
        require_condition(not missing, f"The log lacks {', '.join(missing)}. {advice}")
    with check_rule(objective, "label type"):
        label = compute_label(orders)
        require_condition(label.dtype == pl.Boolean or label.dtype.is_numeric(), f"The label is of type {label.dtype}.")
    with check_rule(objective, "label inputs"):
        require_condition(label.null_count() < len(label), f"The label is null on every order line. {advice}")
    with check_rule(objective, "label range"):
        values = label.drop_nulls().cast(pl.Float64)
        is_valid = values.is_in([0.0, 1.0]) if objective.link == "logit" else values.is_finite() & (values >= 0)
        expected = "0 or 1" if objective.link == "logit" else "finite and non-negative"
        invalid = values.filter(~is_valid)
        require_condition(
            invalid.is_empty(), f"{len(invalid):,} labels are not {expected}, such as {invalid.first()!r}."
        )
    with check_rule(objective, "row independence"):
        indices = range(0, len(orders), max(len(orders) // _SINGLE_ROW_COUNT, 1))
        require_condition(
            compute_label(orders.reverse()).reverse().equals(label)
            and all(compute_label(orders[index]).equals(label.slice(index, 1)) for index in indices),
            "The label of an order line depends on the other rows, which differ between training and evaluation.",
        )


def _read_order_lines(data: ContractData) -> pl.DataFrame:
    """Return the latest order lines of `data`, some of whose retention horizons have passed, with a label's inputs."""
    last_day, retention_days = data.last_day, data.version.retention_days
    first_day, is_order = last_day - timedelta(retention_days + _LABELLED_DAYS), pl.col(Column.ORDERED)
    rows = compute_labels(data.store.log, first_day, last_day, last_day, retention_days, is_order, _DERIVED_COLUMNS)
    rows = rows.with_columns(basket="_basket", retained=pl.col("_retained").cast(pl.Boolean))
    return rows.drop("_basket", "_retained", "conversion")
