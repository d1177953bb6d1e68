"""Order lines and baskets that are too large to be real."""

from datetime import datetime, time

import polars as pl
import pytest
from loop_dataset import generate_days, get_date
from morrow.events.ingestion.outliers import OUTLIER_BASKET_REASON, OUTLIER_VALUE_REASON

LAST_DAY = get_date(15)


def make_basket(line_count, value, user_id="u001", order_id="extra"):
    return pl.DataFrame({"item_id": [f"i{index:03}" for index in range(line_count)]}).with_columns(
        user_id=pl.lit(user_id, pl.String),
        timestamp=datetime.combine(LAST_DAY, time(12)),
        order_id=pl.lit(order_id, pl.String),
        value=pl.lit(value, pl.Float64),
    )


def validate_with_basket(harness, *baskets):
    harness.write_file("log.csv", pl.concat([generate_days(16), *baskets], how="diagonal"))
    return harness.validate_day((LAST_DAY - harness.get_day(0)).days)


@pytest.mark.parametrize(
    ("basket", "reason"),
    [(make_basket(1, 4006381333), OUTLIER_VALUE_REASON), (make_basket(2000, 5), OUTLIER_BASKET_REASON)],
    ids=["barcode", "basket"],
)
def test_outlier_is_counted_and_leaves_the_log_as_without_it(harness, other_harness, basket, reason):
    assert validate_with_basket(harness, basket).left_out == {reason: basket.height}
    validate_with_basket(other_harness)
    assert harness.read_files() == other_harness.read_files()


@pytest.mark.parametrize(
    "basket",
    [make_basket(1, 100_000), make_basket(150, 5), make_basket(400, 5, None, None)],
    ids=["wholesale line", "large basket", "guests without order ids"],
)
def test_large_real_order_is_kept(harness, basket):
    report = validate_with_basket(harness, basket)
    assert (report.left_out, report.rows) == ({}, generate_days(16).height + basket.height)
