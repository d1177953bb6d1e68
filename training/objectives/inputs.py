"""What the objective models are trained on: the usable signals of the log, and two fits of the learned inputs."""

from dataclasses import replace
from datetime import date
from math import ceil

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...features.capabilities import LogCapabilities
from ...features.catalog import ItemCatalog
from ...features.context_encoder import ContextEncoder, find_leaking_columns
from ...features.offline.store import OfflineStore
from ...ranking.version import LearnedInputs
from ...workspace.executor import THREAD_EXECUTOR
from ...workspace.plugin_loader import Plugins
from ..component_states import fit_component_states
from ..datasets.coverage import MIN_OUTCOME_ROWS, count_covered_orders, has_usable_impressions
from ..embeddings import build_interaction_matrices, fit_feature_artifacts
from ..policy_pair import PolicyPair
from ..settings import ModelSettings, ObjectiveSettings

_MAX_CONTEXT_ROWS = 500_000


def select_capabilities(
    available: LogCapabilities, counts: pl.DataFrame, settings: ObjectiveSettings
) -> tuple[LogCapabilities, dict[str, str]]:
    """Return which of the `available` signals to train on, and the reason for each capability that is disabled.

    Impressions are used if, by the daily `counts`, they led to the share of orders that `settings` requires.
    """
    if has_usable_impressions(counts, settings):
        return available, {}
    disabled = {"exploration": "needs impressions: an `event` column, or `viewed` and `ordered`"}
    if counts["misses"].sum():
        disabled = {
            "exploration": "needs conversion on impressions",
            "conversion on impressions": (
                f"needs impressions that led to {settings.min_impression_coverage:.0%} of the training days' orders, "
                f"and to at least {MIN_OUTCOME_ROWS}; they led to {count_covered_orders(counts):,} of "
                f"{counts['lines'].sum():,}, so all orders are used, with retrieved candidates"
            ),
        }
    return replace(available, impressions=False, source=False, position=False), disabled


def fit_context_encoder(
    log: EventLog, store: OfflineStore, counts: pl.DataFrame, capabilities: LogCapabilities
) -> tuple[ContextEncoder, dict[str, str]]:
    """Return the encoder of the context columns, and the reason for each column that cannot be used.

    It is fitted on the items of `store` and, if `capabilities` has impressions, on a sample of those in `log` on the
    last seven days of the daily `counts`.
    """
    impressions, snapshot = pl.DataFrame(schema={Column.ITEM_ID: pl.String}), store.global_snapshot
    if capabilities.impressions:
        week = counts.filter(pl.col("misses") > 0).tail(7)
        fraction = 1 / ceil(week["misses"].sum() / _MAX_CONTEXT_ROWS)
        impressions = pl.concat(
            log.read(d, d).filter(Column.SHOWN).sample(fraction=fraction, seed=0) for d in week[Column.DAY]
        )
    user_values = log.read_custom_features(Column.USER_ID, max(counts[Column.DAY], default=date.min))
    item = snapshot.items.encode(impressions[Column.ITEM_ID])
    reason = "needs to be recorded on impressions that led to no order too"
    encoder = ContextEncoder.fit(impressions, ItemCatalog(snapshot), item, user_values)
    return encoder, dict.fromkeys(find_leaking_columns(impressions), reason)


def fit_learned_inputs(
    log: EventLog,
    store: OfflineStore,
    days: tuple[date, date],
    policies: PolicyPair,
    plugins: Plugins,
    settings: ModelSettings,
    has_positions: bool,
) -> list[LearnedInputs]:
    """Return the lagged and the current inputs, fitted on what `log` and `store` hold before each of the two `days`.

    They include `policies` and the states of `plugins`. `settings` gives the embedding size and the seed, and
    `has_positions` adds position weights.
    """
    matrices = dict(zip(days, build_interaction_matrices(store, days, settings.seed), strict=True))
    artifacts = THREAD_EXECUTOR.map(
        lambda day: fit_feature_artifacts(
            log,
            store.get_view_as_of(day).global_snapshot,
            matrices[day],
            settings.features,
            settings.seed,
            has_positions,
        ),
        days,
    )
    return [
        LearnedInputs(policy, day_artifacts, plugins, fit_component_states(plugins, log, day))
        for day, policy, day_artifacts in zip(days, (policies.lagged, policies.current), artifacts, strict=True)
    ]
