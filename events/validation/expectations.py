"""Data checks on one day's rows, run with Great Expectations."""

from collections.abc import Callable
from datetime import date
from typing import Any

import great_expectations as gx
import great_expectations.expectations as gxe
import polars as pl
from great_expectations.data_context.types.base import ProgressBarsConfig

from ..columns import Column
from ..ingestion.statistics import VALID_RANGES, find_top_item, is_near_duplicate
from .checks import MIN_VALID_FRACTION, Bound
from .report import DataCheckResult

EXPECTATIONS_BY_STATISTIC: dict[str, Callable[..., Any]] = {
    "sum": gxe.ExpectColumnSumToBeBetween,
    "mean": gxe.ExpectColumnMeanToBeBetween,
    "median": gxe.ExpectColumnMedianToBeBetween,
}


def check_rows(
    day: date, rows: pl.DataFrame, expected_columns: list[str], bounds: list[Bound]
) -> list[DataCheckResult]:
    """Check that the `rows` of `day` have `expected_columns` and valid values, and that they satisfy `bounds`.

    A bound on a missing or all-null column fails.
    """
    expectations: dict[str, tuple[Any, Callable[[dict[str, Any]], str]]] = {}
    missing = ", ".join(name for name in expected_columns if name not in rows.columns)
    expectations["schema"] = (
        gxe.ExpectTableColumnsToMatchSet(column_set=[*expected_columns, Column.ITEM_ID], exact_match=False),
        lambda result: f"no values in {missing}, unlike previous days" if missing else "all its usual columns",
    )
    for column in (Column.ITEM_ID, Column.TIMESTAMP):
        expectations[f"nulls in {column}"] = (
            gxe.ExpectColumnValuesToNotBeNull(column=column),
            lambda result, column=column: f"{result['unexpected_count']:,} rows with no {column}",  # type: ignore[misc]
        )
    for column, (low, high) in VALID_RANGES.items():
        if column in rows.columns:
            expectations[f"range of {column}"] = (
                gxe.ExpectColumnValuesToBeBetween(
                    column=column, min_value=low, max_value=high, mostly=MIN_VALID_FRACTION
                ),
                lambda result, column=column: _format_range_error(column, result),  # type: ignore[misc]
            )
    frame = _convert_to_pandas(rows)
    # Great Expectations gives no observed value for such a column, or a sum of 0.
    undefined_bounds = [bound for bound in bounds if bound.column not in frame or frame[bound.column].isna().all()]
    for bound in (bound for bound in bounds if bound not in undefined_bounds):
        expectations[bound.name] = (
            EXPECTATIONS_BY_STATISTIC[bound.statistic](column=bound.column, min_value=bound.low, max_value=bound.high),
            lambda result, bound=bound: bound.message_template.format(result["observed_value"]),  # type: ignore[misc]
        )
    suite = gx.ExpectationSuite(Column.DAY)
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    for name, (expectation, _) in expectations.items():
        expectation.meta = {"name": name}
        suite.add_expectation(expectation)
    definition = (
        context.data_sources.add_pandas("log")
        .add_dataframe_asset(Column.DAY)
        .add_batch_definition_whole_dataframe("all")
    )
    suite_result = definition.get_batch({"dataframe": frame}).validate(suite)
    results = {result.expectation_config.meta["name"]: result for result in suite_result.results}  # type: ignore[union-attr]
    return [
        DataCheckResult(
            name=name, passed=bool(results[name].success), message=f"{day} has {format_message(results[name].result)}."
        )
        for name, (_, format_message) in expectations.items()
    ] + [
        DataCheckResult(name=bound.name, passed=False, message=f"{day} has no values in {bound.column}.")
        for bound in undefined_bounds
    ]


def _format_range_error(column: str, result: dict[str, Any]) -> str:
    examples = result["partial_unexpected_list"][:3]
    suffix = f", such as {', '.join(f'{value:g}' for value in examples)}" if examples else ""
    return f"{result['unexpected_count']:,} rows with an out-of-range {column}{suffix}"


def _convert_to_pandas(rows: pl.DataFrame) -> Any:
    """Convert `rows` to pandas, with the derived columns that the bounds refer to.

    Non-numeric values become 1 or null. Only their nullness is checked, and Great Expectations hashes every value.
    """
    has_value = pl.col(Column.VALUE).is_not_null() if Column.VALUE in rows.columns else pl.lit(False)
    rows = rows.with_columns(
        known_orders=pl.col(Column.ORDERED) & pl.col(Column.USER_ID).is_not_null(),
        valued_orders=has_value,
        duplicate=is_near_duplicate(rows.columns),
        is_top_item=pl.col(Column.ORDERED) & (pl.col(Column.ITEM_ID) == find_top_item(rows)[0]),
    )
    flags = (Column.ORDERED, Column.SHOWN, "known_orders", "valued_orders", "duplicate", "is_top_item")
    rows = rows.with_columns(pl.col(flags).cast(pl.Int64))
    non_numeric = ~pl.selectors.numeric()
    return rows.with_columns(
        pl.when(non_numeric.as_expr().is_not_null()).then(pl.lit(1, pl.Float32)).name.keep()
    ).to_pandas()
