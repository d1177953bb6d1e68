"""Anonymous baskets as training examples of a user with no history."""

from datetime import date

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...features.vocabulary import Vocabulary
from .examples import VISITOR_PREFIX, derive_day_seed, is_held_out_user
from .window import TrainingWindow

# Visitors without history all have the same candidates, so a small sample of them is enough.
_BASKETS_PER_KNOWN_BUYER = 0.2
_MIN_BASKETS_PER_DAY = 20
_IS_ANONYMOUS_ORDER = pl.col(Column.ORDERED) & pl.col(Column.USER_ID).is_null()


def has_anonymous_orders(log: EventLog, window: TrainingWindow) -> bool:
    """Return whether `log` has an order with no user on a day of `window`."""
    return (
        not log.scan_interactions(*window).filter(_IS_ANONYMOUS_ORDER).select(Column.DAY).head(1).collect().is_empty()
    )


def sample_anonymous_orders(log: EventLog, day: date, buyer_count: int, seed: int) -> pl.DataFrame:
    """Return the order lines of a sample of the anonymous baskets of `log` on `day`, each as a user of its own.

    The sample's size follows `buyer_count`, the number of known buyers in that day's examples. `seed` is the run's.
    """
    visitor = (VISITOR_PREFIX + pl.col(Column.ORDER_ID)).alias(Column.USER_ID)
    rows = (
        log.scan_interactions(day, day)
        .filter(_IS_ANONYMOUS_ORDER)
        .select(Column.DAY, visitor, Column.ITEM_ID)
        .collect()
    )
    visitors = Vocabulary.from_values(rows[Column.USER_ID])
    basket_count = max(round(_BASKETS_PER_KNOWN_BUYER * buyer_count), _MIN_BASKETS_PER_DAY)
    is_sampled = np.random.default_rng(derive_day_seed(seed, day, 2)).permutation(len(visitors)) < basket_count
    rows = rows.filter(is_sampled[visitors.encode(rows[Column.USER_ID])])
    return rows.with_columns(
        held_out=is_held_out_user(rows[Column.USER_ID], visitors.ids, derive_day_seed(seed, day, 3))
    )
