"""The policy's training rows: every order, and a sample of the impressions that led to no order."""

from datetime import date, timedelta
from functools import partial

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import to_day_number
from ...events.log import EventLog
from ...workspace.executor import Executor
from ...workspace.file_tree import FileTree

MAX_SKIPPED_IMPRESSIONS = 4_000_000  # Per fit. Only the behaviour policy trains on them, and it needs far fewer.
_MAX_SKIPPED_PER_STEP = 24
_COLUMNS = (Column.DAY, Column.USER_ID, Column.ITEM_ID, Column.SHOWN, Column.ORDERED, Column.PROPENSITY)
_PAGE_COLUMNS = (Column.TIMESTAMP, Column.SESSION_ID)


def read_orders(log: EventLog, until: date) -> pl.DataFrame:
    """Return the order actions of `log` on all days before `until`, without reading the rest of their pages.

    `beta` therefore only indicates whether a propensity was logged. `add_impressions` corrects it on the training days.
    """
    columns = [name for name in _COLUMNS if name in log.get_columns()]
    orders = log.scan_interactions(None, until - timedelta(1)).filter(Column.ORDERED).select(columns)
    return _add_beta(orders).collect(engine="streaming")


def add_impressions(
    orders: pl.DataFrame, log: EventLog, first: date | None, until: date, seed: int, executor: Executor
) -> pl.DataFrame:
    """Return `orders` with the impressions of `log` from `first` (None for all days) to the day before `until`.

    Each day is read separately on `executor`, and gets an equal share of the sample, which is drawn with `seed`.
    """
    shown = log.scan_interactions(first, until - timedelta(1)).filter(Column.SHOWN).select(Column.DAY).unique()
    days = shown.collect(engine="streaming")[Column.DAY].sort()
    read_actions = partial(_read_day, log.files, seed, MAX_SKIPPED_IMPRESSIONS / max(len(days), 1))
    return pl.concat([orders.filter(~pl.col(Column.DAY).is_in(days.implode())), *executor.map(read_actions, days)])


def _read_day(log_files: FileTree, seed: int, max_skipped: float, day: date) -> pl.DataFrame:
    log = EventLog(log_files)
    rows = log.read(day, day, [name for name in (*_COLUMNS, *_PAGE_COLUMNS) if name in log.get_columns()])
    return sample_actions(rows, max_skipped, np.random.default_rng([seed, to_day_number(day)]))


def sample_actions(interactions: pl.DataFrame, max_skipped: float, rng: np.random.Generator) -> pl.DataFrame:
    """Return the orders in `interactions`, and on average at most `max_skipped` other impressions, sampled with `rng`.

    Without the columns `shown` and `ordered`, all rows are orders. `shown` becomes the number of impressions that a row
    represents, so the sample is unbiased.
    """
    defaults = {Column.SHOWN: False, Column.ORDERED: True}
    rows = interactions.lazy().with_columns(**{k: v for k, v in defaults.items() if k not in interactions.columns})
    table = _add_beta(rows.filter(pl.col(Column.SHOWN) | pl.col(Column.ORDERED))).collect()
    if table[Column.ORDERED].all():
        return table
    is_skipped = ~pl.col(Column.ORDERED)
    step_rate = (_MAX_SKIPPED_PER_STEP / is_skipped.sum().over(Column.USER_ID, Column.DAY)).clip(upper_bound=1)
    sampling_rate, ordered = table.select(step_rate).to_series().to_numpy(), table[Column.ORDERED].to_numpy()
    sampling_rate = np.where(ordered, 1, sampling_rate * min(max_skipped / sampling_rate[~ordered].sum(), 1))
    return table.with_columns(pl.col(Column.SHOWN) / sampling_rate.astype(np.float32)).filter(
        rng.random(len(table)) < sampling_rate
    )


def _add_beta(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Add `beta`: an impression's logged propensity divided by the number of impressions on its page, or null."""
    columns, beta = rows.collect_schema().names(), pl.lit(None)
    rows = rows.filter(pl.col(Column.USER_ID).is_not_null())
    if Column.PROPENSITY in columns:
        page_key: list[str] = [name for name in (Column.USER_ID, Column.DAY, Column.SESSION_ID) if name in columns]
        if Column.TIMESTAMP in columns:
            has_no_session = pl.col(Column.SESSION_ID).is_null() if Column.SESSION_ID in page_key else pl.lit(True)
            rows, page_key = (
                rows.with_columns(moment=pl.when(has_no_session).then(Column.TIMESTAMP)),
                [*page_key, "moment"],
            )
        usable = pl.col(Column.SHOWN) & (pl.col(Column.PROPENSITY) > 0)
        beta = pl.when(usable).then(pl.col(Column.PROPENSITY) / pl.col(Column.SHOWN).sum().over(page_key))
    return rows.select(
        Column.DAY,
        Column.USER_ID,
        Column.ITEM_ID,
        Column.ORDERED,
        pl.col(Column.SHOWN).cast(pl.Float32),
        beta=beta.cast(pl.Float32),
    )


def get_beta_source(rows: pl.DataFrame) -> str:
    """Return the source of the behaviour policy's probabilities in `rows`: "none", "logged" or "learned"."""
    beta = rows["beta"].filter(rows[Column.ORDERED] & (rows[Column.SHOWN] > 0))
    return "none" if beta.is_empty() else "logged" if np.isfinite(beta.to_numpy()).all() else "learned"
