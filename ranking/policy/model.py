"""A trained policy: its files, and its scores for users on one day. This module does not import torch."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from ...events.columns import Column
from ...features.orders import Orders
from ...features.vocabulary import Vocabulary
from ...workspace.filesystem import find_paths
from ...workspace.kernels import compile_kernel
from .exact_search import ExactSearch, ItemSearch, RareSearch, SearchResult, UserItemPairs
from .inputs import compute_cumulative_counts, compute_log_popularity, compute_repeat_inputs, detect_surprises
from .network import NetworkWeights, compute_pair_dots, compute_queries, compute_repeat_term, compute_states

_CACHED_TOP_K = 200  # Items cached from the first search, so that shorter lists need no second search.
_MIN_ANN_ITEMS = 10_000  # With fewer allowed items, exact search is faster than the ANN index.


class PolicyMetadata(BaseModel):
    """A policy's metadata.

    `until` is the first day after the training data, and `born` is the `until` of the most recent cold start.
    """

    until: date
    born: date
    history: int
    surprise_days: int
    repeat: bool
    settings: dict[str, Any]


@dataclass(frozen=True)
class Policy:
    """A trained policy.

    `items` has item_id, topic, group (the topic or provider that defines a surprise, or -1) and row (the embedding
    index). Row 0 is shared by all items that are too rare for their own embedding, and its vector is zero.
    """

    metadata: PolicyMetadata
    items: pl.DataFrame
    weights: NetworkWeights
    index: NDArray[np.uint8] | None = None

    @classmethod
    def load(cls, directory: Path) -> Policy:
        """Read a policy from `directory`."""
        weights = {path.stem: np.load(path) for path in sorted(find_paths(directory, "*.npy"))}
        index = weights.pop("index", None)
        description = PolicyMetadata.model_validate_json((directory / "policy.json").read_bytes())
        return cls(description, pl.read_parquet(directory / "items.parquet", glob=False), weights, index)

    def save(self, directory: Path) -> None:
        """Write the policy to `directory`, which is created if needed."""
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "policy.json").write_text(self.metadata.model_dump_json(indent=2), encoding="utf-8")
        self.items.write_parquet(directory / "items.parquet")
        for name, values in {**self.weights, "index": self.index}.items():
            if values is not None:
                np.save(directory / f"{name}.npy", values)

    @cached_property
    def faiss_index(self) -> Any:
        """The deserialized Faiss index, or None if the policy has none."""
        import faiss

        return None if self.index is None else faiss.deserialize_index(self.index)

    def compute_base_logits(self, rows: NDArray, popularity: NDArray) -> NDArray[np.float32]:
        """Return the user-independent term of the logit, for users who never ordered the item.

        `rows` (embedding indices) and `popularity` (decayed buyer counts) have one value per item.
        """
        return self.weights["biases"][rows, 0] + self.weights["trend"] * compute_log_popularity(popularity)

    def bind_items(self, items: pl.Series, popularity: NDArray[np.float32], allowed: NDArray[np.bool_]) -> DayPolicy:
        """Bind the policy to the ids `items`, with each item's `popularity` and `allowed` flag.

        The result's item indices refer to `items`, and the index `len(items)` denotes an unknown item.
        """
        index = np.append(Vocabulary(self.items[Column.ITEM_ID]).encode(items), len(self.items))
        return DayPolicy(
            self,
            np.append(self.items["row"].to_numpy(), 0).astype(np.int32)[index],
            np.append(self.items["group"].to_numpy(), -1).astype(np.int32)[index],
            np.append(popularity, 0).astype(np.float32),
            np.append(allowed, False).astype(np.bool_),
        )


@dataclass(frozen=True)
class DayPolicy:
    """A policy bound to one day's items and their popularity. Its probabilities sum to 1 over the allowed items."""

    policy: Policy
    rows: NDArray[np.int32]
    groups: NDArray[np.int32]
    popularity: NDArray[np.float32]
    allowed: NDArray[np.bool_]

    @cached_property
    def base_logits(self) -> NDArray[np.float32]:
        return self.policy.compute_base_logits(self.rows, self.popularity)

    @cached_property
    def searches(self) -> tuple[ItemSearch, ItemSearch]:
        """The searches over the allowed items that have an embedding, and over those that have none."""
        vectors = self.policy.weights["vectors"]
        common, rare = (
            np.flatnonzero(self.allowed & mask).astype(np.int32) for mask in (self.rows > 0, self.rows == 0)
        )
        if self.policy.index is None or len(common) < _MIN_ANN_ITEMS:
            return ExactSearch(common, vectors[self.rows[common]], self.base_logits), RareSearch(rare, self.base_logits)
        from .ann_search import IndexSearch  # Faiss is slow to import, and most catalogues do not need it.

        return IndexSearch(self.policy.faiss_index, common, self.rows, vectors, self.base_logits), RareSearch(
            rare, self.base_logits
        )

    def score_users(self, orders: Orders, day: int) -> PolicyScores:
        """Return each user's distribution on `day` (day number since 1970). `orders` must contain only earlier days."""
        weights, description = self.policy.weights, self.policy.metadata
        is_surprising = detect_surprises(orders, self.groups, description.surprise_days)
        query = compute_queries(
            weights, compute_states(weights, orders, self.rows, is_surprising, orders.offsets[1:], description.history)
        )

        totals, is_last = compute_cumulative_counts(orders, len(self.rows))
        order_index = np.flatnonzero(is_last)
        history = UserItemPairs(np.searchsorted(order_index, orders.offsets), orders.item[order_index])
        user, row = history.user, self.rows[history.item]
        dots = compute_pair_dots(query, user, weights["vectors"], row)
        if not description.repeat:
            return PolicyScores(self, query, history, dots + self.base_logits[history.item])
        first, end, pair_day = orders.offsets[user], orders.offsets[user + 1], np.full(len(order_index), day, np.int32)
        inputs = compute_repeat_inputs(
            totals, orders.day, order_index, first, end, pair_day, self.popularity[history.item]
        )
        logits = weights["own_scale"] * dots + weights["biases"][row, 1] + compute_repeat_term(weights, inputs)
        return PolicyScores(self, query, history, logits)


class PolicyScores:
    """The policy's distribution for each user of a batch.

    `query` has one vector per user. `history` lists the items that each user ordered, and `history_logits` holds their
    logits under `policy`.
    """

    def __init__(self, policy: DayPolicy, query: NDArray, history: UserItemPairs, history_logits: NDArray) -> None:
        self._policy, self._query, self._history, self._history_logits = policy, query, history, history_logits
        self._cached_result = self._search_items(_CACHED_TOP_K)
        allowed = policy.allowed[history.item]
        self._allowed_history = history.user[allowed], history.item[allowed], history_logits[allowed]
        history_mass = np.bincount(
            self._allowed_history[0], np.exp(self._allowed_history[2].astype(np.float64)), len(query)
        )
        mass = history_mass + np.exp(self._cached_result.log_mass)
        self._log_mass = np.log(np.where(mass > 0, mass, 1)).astype(np.float32)

    def _search_items(self, k: int) -> SearchResult:
        common, rare = (search(self._query, self._history, k) for search in self._policy.searches)
        return SearchResult(
            np.hstack([common.item, rare.item]),
            np.hstack([common.logit, rare.logit]),
            np.logaddexp(common.log_mass, rare.log_mass),
        )

    def get_top_items(self, k: int, exclude_ordered: bool = False) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return (user, item) indices of each user's `k` most probable allowed items, in descending probability.

        `exclude_ordered` omits the items in the user's history.
        """
        result = self._cached_result if k <= _CACHED_TOP_K else self._search_items(k)
        is_valid = np.isfinite(result.logit)
        user, item, logit = np.nonzero(is_valid)[0], result.item[is_valid], result.logit[is_valid]
        if not exclude_ordered:
            history_user, history_item, history_logit = self._allowed_history
            user, item, logit = (
                np.append(user, history_user),
                np.append(item, history_item),
                np.append(logit, history_logit),
            )
        order = _argsort_by_user_and_logit(user, logit)
        counts = np.bincount(user, minlength=len(self._query))
        order = order[np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts) < k]
        return user[order].astype(np.int32), item[order]

    def compute_log_pi(self, user: NDArray, item: NDArray) -> NDArray[np.float32]:
        """Return the log-probability of each pair of `user` and `item` indices.

        An item that is not allowed gets its logit minus the log-normaliser of the allowed items.
        """
        policy, user, item = self._policy, user.astype(np.int32), item.astype(np.int32)
        logits = (
            compute_pair_dots(self._query, user, policy.policy.weights["vectors"], policy.rows[item])
            + policy.base_logits[item]
        )
        order, scratch = np.argsort(user, kind="stable"), np.zeros(len(policy.rows), np.int32)
        _write_history_logits(
            order, user, item, self._history.offsets, self._history.item, self._history_logits, scratch, logits
        )
        return logits - self._log_mass[user]


def _argsort_by_user_and_logit(user: NDArray, logit: NDArray) -> NDArray[np.int64]:
    """Sort by `user`, descending `logit`, then index. One integer sort is much faster than a sort on two keys."""
    bits = logit.view(np.int32).astype(np.int64)
    ascending_key = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return np.argsort((user.astype(np.int64) << 33) - ascending_key, kind="stable")


@compile_kernel()
def _write_history_logits(
    order: NDArray, user: NDArray, item: NDArray, offsets: NDArray, history: NDArray, history_logits: NDArray,
    offset_by_item: NDArray, logits: NDArray,
) -> None:  # fmt: skip
    current_user = -1
    for pair in order:
        if user[pair] != current_user:
            current_user = user[pair]
            for offset in range(offsets[current_user], offsets[current_user + 1]):
                offset_by_item[history[offset]] = offset + 1
        if offset_by_item[item[pair]] > offsets[current_user]:
            logits[pair] = history_logits[offset_by_item[item[pair]] - 1]
