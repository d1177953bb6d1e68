"""The examples of a window of days. They are sampled day by day, then built one partition of the users at a time.

Memory therefore holds one day's events, the sample and one partition's histories, however long the log is.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from math import ceil

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...features.aggregates import BASKET_KEY
from ...features.capabilities import LogCapabilities
from ...features.context_encoder import ContextEncoder
from ...features.groups.base import build_day_context
from ...features.offline.store import OfflineStore
from ...features.vocabulary import Vocabulary
from ...ranking.day import RankingDay
from ...ranking.engine import QueryEngine
from ...ranking.feature_groups import UNLEARNED_FEATURE_GROUPS
from ...ranking.retrieval.retrievers import create_builtin_retrievers
from ...ranking.scoring.objectives import BUILTIN_OBJECTIVES, Objective
from ...ranking.version import LearnedInputs
from ...workspace.executor import THREAD_EXECUTOR
from ..settings import ModelSettings
from .anonymous import sample_anonymous_orders
from .examples import (
    ExampleBatch,
    SamplingRates,
    derive_day_seed,
    is_held_out_user,
    iter_candidate_examples,
    iter_logged_examples,
    sample_impressions,
)
from .labels import compute_labels
from .window import TrainingWindow

_MAX_ORDER_LINES = 40_000
_MAX_RETENTION_LINES_READ = 1_000_000


@dataclass(frozen=True)
class TrainingContext:
    """What the examples for `day` are built from. `inputs` are the lagged ones, and `counts` are per training day."""

    log: EventLog
    store: OfflineStore
    day: date
    counts: pl.DataFrame
    capabilities: LogCapabilities
    context_encoder: ContextEncoder
    inputs: LearnedInputs
    settings: ModelSettings

    @property
    def objectives(self) -> dict[str, Objective]:
        """The built-in and plug-in side objectives by name."""
        return self.inputs.plugins.extend(BUILTIN_OBJECTIVES)

    def create_engine(self, view: OfflineStore) -> QueryEngine[RankingDay]:
        """Return the engine for the day of `view`, a view of the store."""
        return self.inputs.create_engine(
            view.global_snapshot, self.capabilities, self.context_encoder, self.settings.ranking.candidates
        )


def build_window_examples(context: TrainingContext) -> list[ExampleBatch]:
    """Return the examples of the training days of `context`.

    Orders fill at most a third of `objectives.max_rows`, by sampling users, and negatives fill the rest.
    """
    counts, settings, objectives = context.counts, context.settings, context.objectives
    has_impressions, max_rows = context.capabilities.impressions, settings.objectives.max_rows
    line_count = max(int(counts["lines"].sum()), 1)
    user_rate = min(1.0, max_rows / 3 / line_count)
    retrievers = context.inputs.plugins.extend(create_builtin_retrievers(settings.ranking.candidates)).values()
    list_length = min(sum(r.max_candidates for r in retrievers), len(context.store.global_snapshot.items))
    negative_count = counts["misses"].sum() if has_impressions else counts["buyers"].sum() * list_length
    rates = SamplingRates(
        negatives=min(1.0, (max_rows - user_rate * line_count) / max(user_rate * float(negative_count), 1)),
        order_lines=min(1.0, _MAX_ORDER_LINES / (user_rate * line_count)),
    )
    generators = {day: np.random.default_rng(derive_day_seed(settings.seed, day, 0)) for day in counts[Column.DAY]}

    def sample_rows(day: date) -> pl.DataFrame:
        retention_days, rng = settings.objectives.retention_days, generators[day]
        rows = compute_labels(context.log, day, day, day, retention_days, objectives=objectives.values())
        users = Vocabulary.from_values(rows[Column.USER_ID])
        is_held_out = is_held_out_user(rows[Column.USER_ID], users.ids, derive_day_seed(settings.seed, day, 1))
        is_sampled = (rng.random(len(users)) < user_rate)[users.encode(rows[Column.USER_ID])]
        rows = rows.with_columns(held_out=is_held_out).filter(is_sampled)
        rows = sample_impressions(rows, rates, rng) if has_impressions else _sort_order_lines(rows)
        if context.capabilities.anonymous and not has_impressions:
            anonymous_rows = sample_anonymous_orders(context.log, day, rows[Column.USER_ID].n_unique(), settings.seed)
            rows = pl.concat([rows, anonymous_rows], how="diagonal")
        # A filtered string column still holds the whole day's characters.
        return pl.DataFrame(rows.to_arrow())

    def build_examples(view: OfflineStore, rows: pl.DataFrame) -> Iterable[ExampleBatch]:
        engine = context.create_engine(view)
        if has_impressions:
            return iter_logged_examples(engine, view, rows, list(objectives))
        return iter_candidate_examples(engine, view, rows, list(objectives), rates, generators[rows[Column.DAY][0]])

    rows_by_day = dict(zip(generators, THREAD_EXECUTOR.map(sample_rows, generators), strict=True))
    return _build_by_partition(context.store, rows_by_day, build_examples)


def build_retention_examples(context: TrainingContext, last_day: date) -> tuple[TrainingWindow, list[ExampleBatch]]:
    """Return the days and the examples of the orders in `context` whose retention horizon has passed by `last_day`.

    They precede the lagged fits, so they get no learned or plug-in feature.
    """
    settings, seed = context.settings.objectives, context.settings.seed
    horizon = timedelta(settings.retention_days)
    window = TrainingWindow(context.day - horizon - timedelta(settings.training_days), last_day - horizon)
    step = max(ceil(context.counts["lines"].sum() / _MAX_RETENTION_LINES_READ), 1)
    is_sampled = pl.col(Column.ORDERED) & (pl.col(Column.USER_ID).hash(seed) % step == 0)
    rows = compute_labels(context.log, *window, last_day, settings.retention_days, is_sampled).drop_nulls("retention")
    # The label belongs to the visit, so one line of each visit is enough.
    rows = _sort_order_lines(rows).sample(fraction=1, shuffle=True, seed=seed)
    rows = rows.unique([Column.DAY, Column.USER_ID], keep="first", maintain_order=True).head(_MAX_ORDER_LINES)
    rows = rows.with_columns(held_out=is_held_out_user(rows[Column.USER_ID], context.store.users, [seed]), rate=1.0)
    rows_by_day = {
        day_rows[Column.DAY][0]: day_rows for day_rows in rows.sort(Column.DAY, Column.USER_ID).partition_by(Column.DAY)
    }

    def build_examples(view: OfflineStore, rows: pl.DataFrame) -> Iterable[ExampleBatch]:
        day = build_day_context(view.global_snapshot, context.capabilities, context.context_encoder)
        return iter_logged_examples(QueryEngine(day, UNLEARNED_FEATURE_GROUPS), view, rows, ["retention"])

    return window, _build_by_partition(context.store, rows_by_day, build_examples)


def _sort_order_lines(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the order lines of `rows` in an order that impressions do not affect, so that samples are not either."""
    return rows.filter(Column.ORDERED).sort(*BASKET_KEY, Column.ITEM_ID, maintain_order=True)


def _build_by_partition(
    store: OfflineStore,
    rows_by_day: Mapping[date, pl.DataFrame],
    build_examples: Callable[[OfflineStore, pl.DataFrame], Iterable[ExampleBatch]],
) -> list[ExampleBatch]:
    if not rows_by_day:
        return []

    def build_day(rows: pl.DataFrame) -> list[ExampleBatch]:
        return list(build_examples(store.get_view_as_of(rows[Column.DAY][0]), rows))

    batches: list[ExampleBatch] = []
    all_users = pl.concat(rows[Column.USER_ID] for rows in rows_by_day.values()).unique().sort()
    for users in store.iter_user_partitions(all_users):
        is_in_partition = pl.col(Column.USER_ID).is_in(users.implode())
        tables = (subset for rows in rows_by_day.values() if len(subset := rows.filter(is_in_partition)))
        for day_batches in THREAD_EXECUTOR.map(build_day, tables):
            batches += day_batches
    return batches
