"""Fit one policy, with a cold start or a warm start from a parent."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ...events.dates import to_day_number
from ...ranking.policy.inputs import detect_surprises
from ...ranking.policy.model import Policy, PolicyMetadata
from ...ranking.policy.network import compute_queries, compute_states, quantize_vectors
from ...workspace.errors import UsageError
from ..settings import PolicySettings
from .batches import BatchSampler
from .distributed import run_distributed
from .initialization import initialize_from_parent, initialize_from_scratch
from .learner import choose_device
from .reinforce import compute_returns
from .trainer import BatchCallback, train_network
from .trajectories import Trajectories

_RECENT_DAYS = 2
_INDEX_TUNING_USERS = 256


@dataclass(frozen=True)
class PolicyFit:
    """A fitted policy and its training summary."""

    policy: Policy
    summary: dict[str, Any]


def fit_policy(
    data: Trajectories,
    until: date,
    settings: PolicySettings,
    seed: int,
    *,
    parent: Policy | None = None,
    providers: pl.DataFrame | None = None,
    on_batch: BatchCallback | None = None,
) -> PolicyFit:
    """Fit a policy with `settings` and `seed` on `data`, which must contain only days before `until`.

    `parent` is the policy to warm-start from. `providers` has item_id and provider_id. `on_batch` is called with each
    batch and its input gates, and requires `settings.processes` to be 1.
    """
    if settings.surprise == "provider" and providers is None:
        raise UsageError(
            "policy.surprise is provider, but the items table has no provider_id.\n"
            "Add that column, or set policy.surprise to topic in params.yaml."
        )
    with threadpool_limits(1, "blas"):
        if parent is None:
            items, weights = initialize_from_scratch(data, providers, settings, seed)
        else:
            items, weights = initialize_from_parent(data, providers, settings, parent)

    rows, steps = items["row"].to_numpy(), _select_training_steps(data, settings, parent, until)
    is_surprising = detect_surprises(data.orders, items["group"].to_numpy(), settings.surprise_days)
    updates, likelihood = 0, None
    if len(data.orders.item) and len(steps):
        ends = data.orders.offsets[:-1].copy()
        user, first = np.unique(data.steps.user[steps], return_index=True)
        ends[user] = data.steps.order_offsets[steps[first]]
        initial_states = compute_states(weights, data.orders, rows, is_surprising, ends, settings.history)
        rng = np.random.default_rng([seed, to_day_number(until)])
        action_returns = compute_returns(data, is_surprising, settings.discount, settings.boost)
        sampler = BatchSampler(data, rows, action_returns, is_surprising, settings.negatives, settings.repeat, rng)
        run_training = partial(
            train_network,
            weights,
            initial_states,
            sampler,
            steps,
            settings,
            is_cold_start=parent is None,
            on_batch=on_batch,
        )
        weights, updates, likelihood = run_distributed(run_training, settings.processes, choose_device(settings))

    for first_row in range(0, len(weights["vectors"]), 2**16):
        block = weights["vectors"][first_row : first_row + 2**16]
        block[:] = quantize_vectors(block)
    description = PolicyMetadata(
        until=until,
        born=until if parent is None else parent.metadata.born,
        history=settings.history,
        surprise_days=settings.surprise_days,
        repeat=settings.repeat,
        settings=settings.model_dump(exclude={"processes"}),
    )
    summary = {
        "until": str(until),
        "born": str(description.born),
        "correction": data.beta_source,
        "items": len(items),
        "embeddings": len(weights["vectors"]) - 1,
        "topics": items["topic"].drop_nulls().n_unique(),
        "steps": len(steps),
        "updates": updates,
        "surprising_share": round(float(is_surprising.sum() / max(len(is_surprising), 1)), 4),
        "log_likelihood": likelihood,
    }
    policy = Policy(description, items, weights)
    if len(weights["vectors"]) > settings.index_from:
        policy, summary["index"] = _add_ann_index(policy, data, is_surprising, seed)
    return PolicyFit(policy, summary)


def _add_ann_index(
    policy: Policy, data: Trajectories, is_surprising: NDArray, seed: int
) -> tuple[Policy, dict[str, Any]]:
    """Return `policy` with an ANN index tuned on a sample of its users, and the tuning statistics."""
    from ...ranking.policy.ann_search import build_index  # Faiss is slow to import, and most catalogues do not need it.

    rows = policy.items["row"].to_numpy()
    popularity = data.popularity.get_day_counts(to_day_number(policy.metadata.until))
    base_logits = np.empty(len(policy.weights["vectors"]), np.float32)
    base_logits[rows] = policy.compute_base_logits(rows, popularity)
    base_logits[0] = base_logits[1:].min()

    orders = data.orders
    users = np.random.default_rng(seed).permutation(orders.user_count)[:_INDEX_TUNING_USERS]
    ends = orders.offsets[:-1].copy()
    ends[users] = orders.offsets[users + 1]
    state = compute_states(policy.weights, orders, rows, is_surprising, ends, policy.metadata.history)[users]
    index, probe_count, recall = build_index(
        policy.weights["vectors"], base_logits, compute_queries(policy.weights, state), seed
    )
    return replace(policy, index=index), {"used": index is not None, "probes": probe_count, "recall": round(recall, 4)}


def get_first_new_day(parent: Policy, until: date) -> date:
    """Return the first day that a warm start from `parent` trains on, when the data ends the day before `until`."""
    return min(parent.metadata.until, until - timedelta(_RECENT_DAYS))


def _select_training_steps(data: Trajectories, settings: PolicySettings, parent: Policy | None, until: date) -> NDArray:
    """Return the steps of each user's last `settings.history` days with orders; with a `parent`, only its new days."""
    steps = data.steps
    visits = np.cumsum(np.diff(steps.order_offsets) > 0)
    later_visits: NDArray = visits[np.searchsorted(steps.user, steps.user, side="right") - 1] - visits
    is_selected = later_visits < settings.history
    if parent is not None:
        is_selected &= steps.day >= to_day_number(get_first_new_day(parent, until))
    return np.flatnonzero(is_selected)
