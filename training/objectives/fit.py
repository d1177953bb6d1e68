"""Fitting of all objective models on lagged inputs. They are returned with inputs that are up to date."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.capabilities import LogCapabilities
from ...features.context_encoder import REQUEST_COLUMNS
from ...features.offline.store import OfflineStore
from ...features.windows import WINDOWS
from ...ranking.components import validate_components
from ...ranking.query import Query
from ...ranking.scoring.models import VISIT_SIZE, ObjectiveFit, ObjectiveModels, ObjectivesSummary
from ...ranking.scoring.objectives import ColumnObjective, Objective, is_user_feature
from ...ranking.version import LearnedInputs
from ...workspace.errors import DataValidationError, UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.plugin_loader import Plugins
from ..datasets.anonymous import has_anonymous_orders
from ..datasets.coverage import MIN_OUTCOME_ROWS, compute_daily_counts
from ..datasets.examples import ExampleBatch
from ..datasets.sampling import TrainingContext, build_retention_examples, build_window_examples
from ..datasets.window import TrainingWindow, get_training_window
from ..policy_pair import PolicyPair
from ..settings import ModelSettings
from .beta_prior import fit_prior
from .boosting import fit_trees
from .inputs import fit_context_encoder, fit_learned_inputs, select_capabilities
from .lightgbm_dataset import TrainingTable

_VISIT_SIZE = ColumnObjective(VISIT_SIZE, "log", VISIT_SIZE, feature_filter=is_user_feature)
_CONVERSION = ColumnObjective("conversion", "logit", Column.ORDERED, tree_fraction=1.0)
_TUNING_REQUESTS = 256

type FittedTrees = dict[str, tuple[str, ObjectiveFit]]


@dataclass(frozen=True)
class FittedObjectives:
    """The `models`, the current `inputs` that they are served with, and `tuning` lists to solve the weights on."""

    models: ObjectiveModels
    inputs: LearnedInputs
    tuning: pl.DataFrame

    def save(self, directory: Path) -> None:
        """Write all but the policy to `directory`."""
        self.inputs.feature_artifacts.save(directory / "learned")
        self.inputs.plugins.save(directory)
        self.inputs.states.save(directory)
        self.models.save(directory)
        self.tuning.write_parquet(directory / "tuning.parquet")


def fit_objectives(
    log: EventLog,
    store: OfflineStore,
    policies: PolicyPair,
    settings: ModelSettings,
    plugins: Plugins,
    executor: Executor = THREAD_EXECUTOR,
) -> FittedObjectives:
    """Fit every objective that `log` has labels for, on the training window before the day of `store`.

    The features include `policies` and the components of `plugins`. `settings` gives the window, the hyperparameters
    and the seed. Large tables are boosted on the cluster of `executor`, if it has one.
    """
    validate_components(settings.ranking, plugins)
    day = from_day_number(store.global_snapshot.day)
    window = get_training_window(log, day, settings.objectives)
    counts = compute_daily_counts(log, window)
    available = replace(
        LogCapabilities.from_snapshot(store.global_snapshot), anonymous=has_anonymous_orders(log, window)
    )
    capabilities, disabled = select_capabilities(available, counts, settings.objectives)
    encoder, leaking_columns = fit_context_encoder(log, store, counts, capabilities)
    with threadpool_limits(1):
        days = (window.first, day)
        lagged, current = fit_learned_inputs(log, store, days, policies, plugins, settings, capabilities.position)
        store = store.apply_position_weights(lagged.feature_artifacts.curve if capabilities.position else None)
        context = TrainingContext(log, store, day, counts, capabilities, encoder, lagged, settings)
        retention_window, retention_batches = build_retention_examples(context, window.last)
        batches = build_window_examples(context)
    objectives = context.objectives
    main_objectives: list[Objective] = [_CONVERSION] if capabilities.impressions else [_VISIT_SIZE, _CONVERSION]
    main_objectives += [objective for name, objective in objectives.items() if name != "retention"]
    trees = _fit_table(main_objectives, batches, window, context, executor)
    del batches
    trees |= _fit_table([objectives["retention"]], retention_batches, retention_window, context, executor)

    unlabelled = {
        objective.name: f"needs {objective.requirement}, with at least {MIN_OUTCOME_ROWS} of each outcome"
        for objective in (*main_objectives, objectives["retention"])
        if objective.name not in trees
    }
    summary = ObjectivesSummary(
        day=day,
        impressions=capabilities.impressions,
        retention_days=settings.objectives.retention_days,
        inputs=capabilities,
        context=encoder,
        fits={name: fit for name, (_, fit) in trees.items()},
        prior=_fit_conversion_prior(store) if capabilities.impressions else None,
        off=disabled | leaking_columns | unlabelled,
    )
    models = ObjectiveModels(summary, {name: text for name, (text, _) in trees.items()})
    return FittedObjectives(models, current, _predict_tuning_lists(context, models))


def _fit_table(
    objectives: Sequence[Objective],
    batches: Sequence[ExampleBatch],
    window: TrainingWindow,
    context: TrainingContext,
    executor: Executor,
) -> FittedTrees:
    """Fit each of `objectives` that has enough labels in `batches`. Conversion and the visit size are required."""
    table = None
    trees: FittedTrees = {}
    if batches:
        _require_distinct_names(batches[0].matrix.names)
        table = TrainingTable(batches, context.context_encoder.categorical_features, context.settings.seed)
    for objective in objectives:
        if table and _has_enough_labels(objective, table.labels[objective.name].drop_nulls()):
            visit_size_model = trees.get(VISIT_SIZE) if objective is _CONVERSION else None
            trees[objective.name] = fit_trees(
                objective, table, window, context.settings.objectives, visit_size_model, executor
            )
        elif objective in (_CONVERSION, _VISIT_SIZE):
            raise DataValidationError(_describe_missing_examples(window, context))
    if table:
        table.batches = ()  # LightGBM's early stopping leaves a reference cycle, which would keep the matrices alive.
    return trees


def _describe_missing_examples(window: TrainingWindow, context: TrainingContext) -> str:
    """Return why conversion has too few examples in `window`, and what to do."""
    orders = context.log.scan_interactions(None, window.last).filter(Column.ORDERED)
    first_day = pl.col(Column.DAY).min().over(Column.ITEM_ID)
    is_example = pl.col(Column.DAY).is_between(*window) & pl.col(Column.USER_ID).is_not_null()
    line_count = int(context.counts["lines"].sum())
    repeat_count = orders.select((is_example & (pl.col(Column.DAY) > first_day)).sum()).collect().item()
    if repeat_count < MIN_OUTCOME_ROWS <= line_count:
        return (
            f"Items sell only once in this log: of {line_count:,} order lines between {window.first} and "
            f"{window.last}, {repeat_count} are of an item that sold on an earlier day. A longer log will not help.\n"
            "Nothing was changed. Map item_id to what repeats, such as a product or a model, or give an items table "
            "whose `date` says when each item was listed."
        )
    return (
        f"There is too little to learn from between {window.first} and {window.last}: at least "
        f"{MIN_OUTCOME_ROWS} orders by known users are needed, and as many items that they did not order.\n"
        "Nothing was changed. Run a later day, or add more of the log."
    )


def _require_distinct_names(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"Two features are named {repeated[0]!r}. Rename the one in your plug-in or table.")


def _has_enough_labels(objective: Objective, label: pl.Series) -> bool:
    is_valid = (label == 0) | (label == 1) if objective.link == "logit" else label.is_finite() & (label >= 0)
    if not is_valid.all():
        expected = "0 or 1" if objective.link == "logit" else "finite and non-negative"
        raise UsageError(f"The objective {objective.name!r} has {(~is_valid).sum():,} labels that are not {expected}.")
    if objective.link == "log":
        return (label > 0).sum() >= MIN_OUTCOME_ROWS
    return min((label == 0).sum(), (label == 1).sum()) >= MIN_OUTCOME_ROWS


def _fit_conversion_prior(store: OfflineStore) -> tuple[float, float]:
    aggregates = store.global_snapshot.daily_aggregates
    recent = aggregates.take(aggregates.day >= store.global_snapshot.day - max(WINDOWS))
    return fit_prior(*(np.bincount(recent.item, recent.get_measure(name)) for name in ("orders_item", "impressions")))


def _predict_tuning_lists(context: TrainingContext, models: ObjectiveModels) -> pl.DataFrame:
    """Return the predictions for all candidates of a sample of the last training day's users."""
    day: date = context.counts[Column.DAY][-1]
    view, rows = context.store.get_view_as_of(day), context.log.read(day, day).drop_nulls(Column.USER_ID)
    columns = [name for name in REQUEST_COLUMNS if name in rows.columns and context.capabilities.impressions]
    requests = rows.unique(Column.USER_ID, keep="first", maintain_order=True).select(Column.USER_ID, *columns)
    requests = requests.sample(min(len(requests), _TUNING_REQUESTS), seed=context.settings.seed)
    engine = context.create_engine(view)
    return pl.concat(
        pl.DataFrame(
            {
                "request": batch.request_index[batch.candidates.user].astype(np.int32),
                Column.ITEM_ID: engine.get_item_ids(batch),
            }
            | {name: values.astype(np.float32) for name, values in models.predict(matrix).items()}
        )
        for batch, matrix in engine.run(Query(requests), view)
    )
