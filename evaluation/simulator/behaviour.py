"""The model of how consumers respond to a page, independent of the ranker that produced it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ...events.columns import Column
from ...workspace.kernels import compile_kernel
from .logging_policy import generate_logging_pages
from .market import Market

NEXT_ROW_PROBABILITY = 0.9  # The probability of continuing to the next row.
NEXT_SLOT_PROBABILITIES = (
    1.0,
    0.7,
    0.6,
    0.6,
    0.55,
    0.5,
    0.5,
)  # The probability of reaching each slot from the previous one.
# After MOHR's appendix C.4: with this many expensive restaurants among the first ten, the consumer searches instead.
DISTRUST_THRESHOLD = 6
DISTRUST_CHURN_PROBABILITY = 0.1
FAILURE_CHURN_PROBABILITY = 0.15
SESSION_COLUMNS = (
    Column.SESSION_ID,
    Column.USER_ID,
    Column.TIMESTAMP,
    Column.CITY,
    Column.DEVICE,
    Column.LANGUAGE,
    Column.LATITUDE,
    Column.LONGITUDE,
)
DELIVERY_COLUMNS = (Column.DELIVERY_FEE, Column.BUSY_FEE, Column.SERVICE_FEE, Column.DELIVERY_MINUTES)


class SimulatedDay(NamedTuple):
    """One day's event log, and the true probabilities and values for each of its rows."""

    events: pl.DataFrame
    truth: pl.DataFrame


def place(market: Market, visits: pl.DataFrame, pages: pl.DataFrame) -> pl.DataFrame:
    """Replace the ids in `pages` by `session`, an index into `visits`, and `item`, an index into the items of `market`.

    `pages` has `session_id`, `item_id`, `source`, `row` and `slot` (from 0). The result is sorted by position.
    """
    return (
        pages.join(visits.select(Column.SESSION_ID).with_row_index("session"), on=Column.SESSION_ID)
        .join(market.items.table.select(Column.ITEM_ID).with_row_index("item"), on=Column.ITEM_ID)
        .drop(Column.SESSION_ID, Column.ITEM_ID)
        .sort("session", Column.ROW, Column.SLOT)
    )


def browse(market: Market, visits: pl.DataFrame, pages: pl.DataFrame) -> pl.DataFrame:
    """Return `pages` with their true values and one sample of `viewed` and `ordered`. `market` is not modified.

    `visits` is the result of `market.visits()`, and `pages` that of `place`. The column `probability` is the order
    probability, including the effect of position. It is 0 on a distrusted page; the results of the search that replaces
    that page are appended, with `searched` set.
    """
    session = pages["session"].to_numpy()
    is_top_ten = np.arange(len(session)) - np.searchsorted(session, np.arange(len(visits)))[session] < 10
    expensive_counts = np.bincount(
        session[is_top_ten & market.items.is_expensive[pages["item"]]], minlength=len(visits)
    )
    is_distrusted = (expensive_counts >= DISTRUST_THRESHOLD) & market.settings.trust
    home_impressions = _simulate_browsing(market, visits, pages, ~is_distrusted, "home").with_columns(searched=False)
    if not is_distrusted.any():
        return home_impressions
    search_sessions = np.flatnonzero(is_distrusted)
    search_pages = generate_logging_pages(market, visits[search_sessions], random_share=0).select(
        "session", "item", Column.ROW, Column.SLOT
    )
    search_pages = search_pages.with_columns(session=search_sessions[search_pages["session"]]).cast(
        {"session": pages["session"].dtype}
    )
    search_impressions = _simulate_browsing(market, visits, search_pages, is_distrusted, "search").with_columns(
        searched=True
    )
    return pl.concat([home_impressions, search_impressions], how="diagonal_relaxed")


def _simulate_browsing(
    market: Market, visits: pl.DataFrame, pages: pl.DataFrame, is_examined: np.ndarray, stream_name: str
) -> pl.DataFrame:
    session, item, slot = (pages[name].to_numpy().astype(np.int64) for name in ("session", "item", Column.SLOT))
    truth = market.compute_true_values(
        visits["user"].to_numpy()[session], item, visits[Column.HOUR].to_numpy()[session]
    )
    examination_probability, viewed, ordered = _simulate_scrolling(
        session, slot, truth["conversion"], is_examined, market.create_rng(stream_name)
    )
    failure_churn = (1 - truth["service_quality"]) * FAILURE_CHURN_PROBABILITY
    return pages.with_columns(
        **truth,
        loyalty=(1 - truth["leaves"]) * (1 - failure_churn),
        reach=examination_probability,
        probability=examination_probability * truth["conversion"],
        viewed=viewed,
        ordered=ordered,
    )


@compile_kernel()
def _simulate_scrolling(
    session: np.ndarray, slot: np.ndarray, conversion: np.ndarray, is_examined: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the cascade model on each page: order and stop, move to the next slot, or move to the next row.

    Return each impression's exact examination probability, and one sample of `viewed` and `ordered`.
    """
    examination_probability = np.empty(len(session))
    viewed, ordered = np.zeros(len(session), np.bool_), np.zeros(len(session), np.bool_)
    page_probability, slot_probability, is_on_page, is_in_row = 0.0, 0.0, False, False
    for index in range(len(session)):
        if index == 0 or session[index] != session[index - 1]:
            is_on_page = is_in_row = is_examined[session[index]]
            page_probability = slot_probability = 1.0 * is_on_page
        elif slot[index] == 0:
            page_probability = slot_probability = page_probability * NEXT_ROW_PROBABILITY
            is_on_page = is_in_row = is_on_page and rng.random() < NEXT_ROW_PROBABILITY
        else:
            next_slot_probability = NEXT_SLOT_PROBABILITIES[min(slot[index], len(NEXT_SLOT_PROBABILITIES) - 1)]
            slot_probability *= next_slot_probability
            is_in_row = is_in_row and rng.random() < next_slot_probability
        examination_probability[index], viewed[index] = slot_probability, is_in_row
        if is_in_row and rng.random() < conversion[index]:
            ordered[index], is_on_page, is_in_row = True, False, False
        page_probability -= slot_probability * conversion[index]
        slot_probability *= 1 - conversion[index]
    return examination_probability, viewed, ordered


def answer(market: Market, visits: pl.DataFrame, pages: pl.DataFrame) -> SimulatedDay:
    """Simulate the response of `visits` to `pages`, the result of `place`, and advance `market` by one day."""
    impressions, rng = browse(market, visits, pages), market.create_rng("orders")
    search_sessions = impressions.filter("searched")["session"].unique().sort().to_numpy()
    if len(search_sessions):
        # Only the ordered item of a search is logged.
        searched = pl.col("searched")
        impressions = impressions.filter(~searched | pl.col(Column.ORDERED)).with_columns(
            pl.when(~searched).then(pl.col(Column.ROW, Column.SLOT)),
            source=pl.when(searched).then(pl.lit("search")).otherwise(pl.col(Column.SOURCE).cast(pl.String)),
        )
    order_rows = np.flatnonzero(impressions[Column.ORDERED].to_numpy())
    orders, user = impressions[order_rows], visits["user"].to_numpy()
    buyer = user[orders["session"]]
    value = (orders["basket_value"].to_numpy() * rng.lognormal(-(0.2**2) / 2, 0.2, len(order_rows))).round(2)
    fulfilled = rng.random(len(order_rows)) < orders["service_quality"].to_numpy()
    has_churned = rng.random(len(order_rows)) < orders["leaves"].to_numpy()
    has_churned |= ~fulfilled & (rng.random(len(order_rows)) < FAILURE_CHURN_PROBABILITY)
    distrust_churners = user[search_sessions[rng.random(len(search_sessions)) < DISTRUST_CHURN_PROBABILITY]]

    # Null on rows with no order, so that gathering by it aligns a column of `orders` with the impressions.
    order_index = pl.repeat(None, len(impressions), dtype=pl.UInt32, eager=True).scatter(
        order_rows, np.arange(len(order_rows))
    )
    events = (
        visits.select(SESSION_COLUMNS)[impressions["session"]]
        .with_columns(
            event_id=pl.int_range(len(impressions)) + market.day_index * 10**9,
            item_id=market.items.table[Column.ITEM_ID].gather(impressions["item"]),
            order_id=("o-" + visits[Column.SESSION_ID].gather(orders["session"])).gather(order_index),
            value=pl.Series(value).gather(order_index),
            fulfilled=pl.Series(fulfilled).gather(order_index),
        )
        .hstack(
            impressions.select(
                *(name for name in pages.columns if name not in ("session", "item")), Column.VIEWED, Column.ORDERED
            )
        )
        .hstack(impressions.select(DELIVERY_COLUMNS))
        .cast({Column.SOURCE: pl.String})
    )
    truth = events.select(Column.EVENT_ID, Column.SESSION_ID, Column.ITEM_ID).hstack(
        impressions.select("probability", "reach", "conversion", "basket_value", "service_quality", "loyalty")
    )
    market.end_day(buyer, orders["item"].to_numpy(), np.concatenate([buyer[has_churned], distrust_churners]))
    return SimulatedDay(events, truth)
