"""Which days each of a version's two policies is fitted on, and whether it starts from its parent."""

from datetime import date
from typing import Any

import polars as pl

from ...events.columns import Column
from ...events.log import EventLog
from ...ranking.policy.model import Policy
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ..datasets.coverage import compute_daily_counts, has_usable_impressions
from ..datasets.window import get_training_window
from ..policy_pair import PolicyPair
from ..settings import ModelSettings, PolicySettings
from .actions import add_impressions, get_beta_source, read_orders
from .fit import fit_policy, get_first_new_day
from .learner import choose_device
from .network import BETA_PREFIX
from .trajectories import Trajectories

_CORRECTIONS = {
    "none": "The log does not say what was shown before most orders, so every order has an importance weight of 1.",
    "logged": "Importance weights use the logged propensities.",
    "learned": "Importance weights use a learned behaviour policy wherever no propensity was logged.",
}
_WARM_START_SAFE_SETTINGS = ("cold_every_days", "index_from", "device", "processes")


def fit_version_policies(
    log: EventLog,
    day: date,
    settings: ModelSettings,
    parent: PolicyPair | None = None,
    executor: Executor = THREAD_EXECUTOR,
) -> PolicyPair:
    """Call `fit_policies` with `log`, `parent` and `executor`, for the training window that `settings` gives `day`."""
    window = get_training_window(log, day, settings.objectives)
    use_impressions = has_usable_impressions(compute_daily_counts(log, window), settings.objectives)
    return fit_policies(
        log, day, window.first, settings.policy, settings.seed, parent, executor, use_impressions=use_impressions
    )


def fit_policies(
    log: EventLog,
    day: date,
    lagged_until: date,
    settings: PolicySettings,
    seed: int,
    parent: PolicyPair | None = None,
    executor: Executor = THREAD_EXECUTOR,
    *,
    use_impressions: bool = True,
) -> PolicyPair:
    """Fit one policy on the days of `log` before `lagged_until`, and one on those before `day`.

    Each starts from its counterpart in `parent` if it can. `settings` and `seed` determine the training, and `executor`
    reads the impressions. Without `use_impressions`, the log is read as one of orders alone.
    """
    choose_device(settings)  # An invalid device raises before the log is read.
    all_orders = read_orders(log, day)
    if not use_impressions:
        all_orders = all_orders.with_columns(pl.col(Column.SHOWN) * 0, beta=pl.lit(None, pl.Float32))
    summary: dict[str, Any] = {"correction": _CORRECTIONS[get_beta_source(all_orders)]}
    policies = []
    for name, until in {"lagged": lagged_until, "current": day}.items():
        orders = all_orders.filter(pl.col(Column.DAY) < until)
        start = getattr(parent, name) if parent else None
        if reason := _find_cold_start_reason(start, orders, until, settings):
            start = None
        # Older impressions are not read again, so the items that were only ever shown come from the parent.
        first_day = get_first_new_day(start, until) if start else None
        embedded_items = start.items.filter(pl.col("row") > 0)[Column.ITEM_ID] if start else None
        actions = add_impressions(orders, log, first_day, until, seed, executor) if use_impressions else orders
        data = Trajectories.from_actions(actions, embedded_items)
        catalog = log.read_catalog(until)
        providers = (
            catalog.select(Column.ITEM_ID, Column.PROVIDER_ID) if Column.PROVIDER_ID in catalog.columns else None
        )
        fit = fit_policy(data, until, settings, seed, parent=start, providers=providers)
        policies.append(fit.policy)
        summary[name] = {"start": "scratch" if reason else "parent", "reason": reason} | fit.summary
    return PolicyPair(policies[0], policies[1], summary)


def _find_cold_start_reason(
    parent: Policy | None, orders: pl.DataFrame, until: date, settings: PolicySettings
) -> str | None:
    """Return why a fit on `orders` cannot start from `parent`, or None if it can."""
    if parent is None:
        return "there is no parent"
    previous = parent.metadata.settings
    changed = [
        name for name, value in settings if name not in _WARM_START_SAFE_SETTINGS and previous.get(name) != value
    ]
    if changed:
        return f"policy.{changed[0]} changed"
    if parent.metadata.until > until:
        return "the parent has seen later days"
    if (BETA_PREFIX + "vectors" in parent.weights) != (get_beta_source(orders) == "learned"):
        return "the source of the importance weights changed"
    if len(parent.weights["vectors"]) == 1 or 2 * len(parent.items) < orders[Column.ITEM_ID].n_unique():
        return "most items are new to the parent"
    if (until - parent.metadata.born).days >= settings.cold_every_days:
        return f"the last fit from scratch is {settings.cold_every_days} or more days old"
    return None
