"""Training examples of one day, built by the engine that serves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...events.dates import to_day_number
from ...features.matrix import FeatureMatrix
from ...features.store import Store
from ...features.vocabulary import Vocabulary
from ...ranking.day import RankingDay
from ...ranking.engine import CandidateBatch, QueryEngine
from ...ranking.query import Query
from ...ranking.scoring.models import VISIT_SIZE

VALIDATION_FRACTION = 0.1
VISITOR_PREFIX = "\0"  # Starts the user id of an anonymous basket, which no store has.
VISIT_SIZE_OFFSET = 0.3  # Added to the size of every visit, so that its logarithm exists.


@dataclass(frozen=True)
class ExampleBatch:
    """Features, and for the same rows the labels, `held_out`, and conversion's sampling `rate` and visit `size`."""

    matrix: FeatureMatrix
    labels: pl.DataFrame


@dataclass(frozen=True)
class SamplingRates:
    """The share of negatives, and of order lines for the side objectives, to keep."""

    negatives: float = 1.0
    order_lines: float = 1.0


def is_held_out_user(user_ids: pl.Series, all_user_ids: pl.Series, seed: list[int]) -> NDArray[np.bool_]:
    """Return whether each of `user_ids` is in the validation share of `all_user_ids` that `seed` draws.

    Whole users are held out, so that no basket is on both sides.
    """
    is_held_out = np.random.default_rng(seed).random(len(all_user_ids) + 1) < VALIDATION_FRACTION
    return is_held_out[Vocabulary(all_user_ids).encode(user_ids)]


def sample_impressions(rows: pl.DataFrame, rates: SamplingRates, rng: np.random.Generator) -> pl.DataFrame:
    """Return every order in `rows`, and the share `rates.negatives` of other impressions, drawn with `rng`."""
    shown, ordered = pl.col(Column.SHOWN), pl.col(Column.ORDERED)
    rows = rows.filter(ordered | (shown & pl.Series(rng.random(len(rows)) < rates.negatives)))
    return rows.with_columns(conversion=pl.when(shown).then("conversion"), rate=rates.negatives)


def iter_logged_examples(
    engine: QueryEngine[Any], store: Store, rows: pl.DataFrame, objectives: Sequence[str]
) -> Iterator[ExampleBatch]:
    """Yield the features that `engine` and `store` give the logged `rows`, with the labels of `objectives`."""
    labels = rows.select("conversion", *objectives, "held_out", "rate", size=1.0)
    for batch, matrix in engine.run(Query(rows, item_id=rows[Column.ITEM_ID]), store):
        yield ExampleBatch(matrix, labels[batch.request_index])


def iter_candidate_examples(
    engine: QueryEngine[RankingDay],
    store: Store,
    orders: pl.DataFrame,
    objectives: Sequence[str],
    rates: SamplingRates,
    rng: np.random.Generator,
) -> Iterator[ExampleBatch]:
    """Yield what `engine` and `store` retrieve for each buyer in one day's `orders`, labelled by what they ordered.

    This serves a log without impressions. Rows are sampled at `rates` with `rng`. An order that was not retrieved is no
    example of conversion, which never ranks it, but it is one of the other `objectives`.
    """
    orders = orders.unique([Column.USER_ID, Column.ITEM_ID], keep="first", maintain_order=True)
    buyers = Vocabulary.from_values(orders[Column.USER_ID])
    orders = orders.with_columns(
        user=buyers.encode(orders[Column.USER_ID]), item=engine.day.snapshot.items.encode(orders[Column.ITEM_ID])
    ).sort("user", maintain_order=True)
    sample = partial(_sample_candidates, engine.day, orders, objectives, rates, rng)
    for batch, matrix in engine.run(Query(buyers.ids.to_frame()), store, sample):
        assert batch.labels is not None
        yield ExampleBatch(matrix, batch.labels)


def _sample_candidates(
    day: RankingDay,
    orders: pl.DataFrame,
    objectives: Sequence[str],
    rates: SamplingRates,
    rng: np.random.Generator,
    batch: CandidateBatch,
) -> CandidateBatch:
    """Return `batch` with a sample of its candidates and of its users' `orders`, and their labels."""
    first_user, retrieved = int(batch.request_index[0]), batch.candidates
    start, stop = np.searchsorted(orders["user"].to_numpy(), [first_user, first_user + len(batch.users)])
    orders = orders[start:stop].with_columns(pl.col("user") - first_user)
    is_known_user = ~pl.col(Column.USER_ID).str.starts_with(VISITOR_PREFIX)
    is_drawn = pl.Series(rng.random(len(orders)) < rates.order_lines)
    lines = orders.select("user", "item", *objectives, is_sampled=is_known_user & is_drawn)
    # Likely negatives are more informative than unlikely ones, so more of them are kept.
    weight = np.exp(0.5 * batch.users.policy_scores.compute_log_pi(retrieved.user, retrieved.item).astype(np.float64))
    rate = np.minimum(rates.negatives * np.clip(weight * len(weight) / (weight.sum() or 1), 0.3, 5), 1)
    table = pl.DataFrame({"user": retrieved.user, "item": retrieved.item, "rate": rate})
    table = table.join(lines, on=["user", "item"], how="full", coalesce=True, maintain_order="left_right")
    is_sampled = pl.col("is_sampled")
    is_retrieved, is_ordered = pl.col("rate").is_not_null(), is_sampled.is_not_null()
    table = (
        table.with_columns(
            pl.when(is_sampled).then(pl.col(objectives)).name.keep(),
            conversion=pl.when(is_retrieved).then(is_ordered).cast(pl.Int8),
            size=(is_retrieved & is_ordered).sum().over("user") + VISIT_SIZE_OFFSET,
        )
        .filter(pl.when(is_ordered).then(is_retrieved | is_sampled).otherwise(pl.col("rate") > rng.random(len(table))))
        .sort("user", maintain_order=True)
        .with_columns(pl.when(pl.col("user").is_first_distinct()).then("size").alias(VISIT_SIZE))
    )
    user, item = table["user"].to_numpy(), table["item"].to_numpy()
    is_held_out = orders.unique("user", keep="first", maintain_order=True)["held_out"].gather(user)
    labels = table.select("conversion", *objectives, is_held_out, "rate", "size", VISIT_SIZE)
    return replace(batch, candidates=day.build_candidates(user, item, retrieved.context, user), labels=labels)


def derive_day_seed(seed: int, day: date, stream: int) -> list[int]:
    """Return the entropy of the random stream number `stream` on `day`, for the run's `seed`."""
    return [seed, to_day_number(day), stream]
