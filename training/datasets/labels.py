"""The label of each objective."""

from collections.abc import Iterable
from datetime import date, timedelta

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...features.aggregates import BASKET_KEY, sum_basket_value
from ...features.retention import label_retention
from ...ranking.scoring.objectives import BUILTIN_OBJECTIVES, Objective
from ...workspace.errors import UsageError


def compute_labels(
    log: EventLog,
    first_day: date,
    last_day: date,
    known_until: date,
    retention_days: int,
    predicate: pl.Expr | bool = True,
    objectives: Iterable[Objective] = BUILTIN_OBJECTIVES,
) -> pl.DataFrame:
    """Return known users' interactions in `log` from `first_day` to `last_day`, with `conversion` and other labels.

    The label of each of `objectives` is null on rows with no order, and where the outcome is unknown. Retention is
    another order within the next `retention_days` days. It stays null until they have all passed by `known_until`,
    since labelling only the users who returned early would bias it. `predicate` filters the log as it is read, and
    must keep all of a user's orders or none. Quarantined days, whose orders are unknown, do not count as days.
    """
    day, ordered, horizon = pl.col(Column.DAY), pl.col(Column.ORDERED), timedelta(retention_days)
    rows = log.scan_interactions(first_day, last_day).filter(predicate).drop_nulls(Column.USER_ID).collect()
    orders = pl.DataFrame(schema={Column.USER_ID: pl.String, Column.DAY: pl.Date})
    quarantined_days = [d for d in log.get_quarantined_days() if first_day <= d <= known_until]
    if first_day + horizon <= known_until:
        events = log.scan_interactions(
            first_day, min(last_day + horizon + timedelta(len(quarantined_days)), known_until)
        )
        orders = events.filter(predicate, ordered).select(Column.USER_ID, Column.DAY).unique().collect()
    # The date in a calendar that omits the quarantined days.
    observed_day = day - pl.duration(days=pl.sum_horizontal(0, *(day > d for d in quarantined_days)))
    rows = rows.join(
        label_retention(orders.with_columns(observed_day), horizon),
        left_on=[Column.USER_ID, observed_day],
        right_on=[Column.USER_ID, Column.DAY],
        how="left",
        maintain_order="left",
    ).select(*rows.columns, "retained")
    is_labeled = observed_day + horizon <= known_until - timedelta(len(quarantined_days))
    rows = rows.with_columns(retained=pl.when(is_labeled).then("retained"))
    if Column.VALUE in rows.columns:
        rows = rows.with_columns(basket=sum_basket_value().over(BASKET_KEY))
    labels = {objective.name: pl.when(ordered).then(_cast_label(objective, rows.columns)) for objective in objectives}
    # A label that replaced a column of the log would be read as a feature.
    if conflicts := sorted(labels.keys() & {"conversion", "basket", *rows.columns}):
        raise UsageError(f"The objective {conflicts[0]!r} has the name of a column of the labelled log. Rename it.")
    return rows.with_columns(conversion=ordered.cast(pl.Int8), **labels).drop("retained", "basket", strict=False)


def _cast_label(objective: Objective, columns: list[str]) -> pl.Expr:
    label = objective.build_label()
    has_inputs = set(label.meta.root_names()) <= set(columns)
    # An integer type would truncate a fractional label to a valid one.
    return (label if has_inputs else pl.lit(None)).cast(pl.Float32 if objective.link == "logit" else pl.Float64)
