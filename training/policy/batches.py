"""Batches of steps, with the sampled items that approximate the softmax over the whole catalogue.

Users' trajectories are concatenated into parallel sequences and split into short segments (Hidasi et al. 2016), so no
step is padding. The state carries over between segments, and backpropagation is truncated there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ranking.policy.exact_search import draw_systematic_sample
from ...ranking.policy.inputs import compute_cumulative_counts, compute_log_popularity, compute_repeat_inputs
from ...workspace.kernels import compile_kernel
from .trajectories import Trajectories

BPTT_LENGTH = 8
HISTORY_SAMPLE_COUNT = 24
_BASKET_DAMPING = 0.5  # Down-weights the lines of large baskets, so that a few large buyers do not dominate.
_EXCLUDED_LOG_WEIGHT = np.float32(-1e4)


class TrainingBatch(NamedTuple):
    """One batch, with steps in sequence-major order.

    A pair is a step and an item: either an action, or a sample of the user's earlier items. Items are indices into
    `rows`, the embedding rows that the batch uses. A sample's `log_weight` is the log of the number of items that it
    represents; it is a large negative number for an item that is already among the step's pairs.
    """

    rows: NDArray
    restart: NDArray  # For each step, the user whose initial state it loads, or -1 to continue from the previous step.
    basket_starts: NDArray
    basket_items: NDArray
    basket_weights: NDArray
    surprise: NDArray
    pair_starts: NDArray
    pair_step: NDArray
    pair_item: NDArray
    pair_log_weight: NDArray
    pair_trend: NDArray
    by_item: NDArray  # Pair indices, sorted by item.
    by_item_starts: NDArray  # Each item's offset in `by_item`.
    owned: NDArray  # Indices of the pairs whose item is in the user's history.
    repeat_inputs: NDArray
    actions: NDArray  # Indices of the action pairs. Then their return, loss weight, impression count and beta.
    returns: NDArray
    share: NDArray
    shown: NDArray
    beta: NDArray
    negative_item: NDArray
    negative_log_weight: NDArray
    negative_trend: NDArray


@dataclass
class BatchSampler:
    """A generator of training batches from `data`.

    `rows` is each item's embedding index, `returns` is each action's return, and `surprising` has one flag per order
    line. `negatives` is the expected number of sampled items, and `repeat` enables the repeat term.
    """

    data: Trajectories
    rows: NDArray[np.int32]
    returns: NDArray[np.float32]
    surprising: NDArray[np.bool_]
    negatives: int
    repeat: bool
    rng: np.random.Generator

    def __post_init__(self) -> None:
        item_count = len(self.data.items)
        self.popularity = self.data.popularity  # Computed here, so that all training processes share one copy.
        self.totals = compute_cumulative_counts(self.data.orders, item_count).totals
        self.cumulative_surprises = np.append(0, np.cumsum(self.surprising))
        self.latest_line, self.latest_step = np.full(item_count, -1), np.full(item_count, -1)
        weight = (np.bincount(self.data.item, minlength=item_count) + 1.0) ** 0.75
        self.expected = np.ones(item_count) if item_count <= self.negatives else self.negatives * weight / weight.sum()
        self.cumulative = np.cumsum(self.expected)

    def iter_batches(self, steps: NDArray[np.int64], sequence_count: int, shard: slice) -> Iterator[TrainingBatch]:
        """Yield one epoch over the sorted step indices `steps`, with the users in random order.

        Each batch holds the slice `shard` of `sequence_count` parallel sequences.
        """
        user = self.data.steps.user[steps]
        steps = steps[np.argsort(self.rng.permutation(self.data.orders.user_count)[user], kind="stable")]
        batch_count = -(-len(steps) // (sequence_count * BPTT_LENGTH))
        steps = np.resize(steps, (sequence_count, batch_count * BPTT_LENGTH))
        user = self.data.steps.user[steps]
        is_continuation = (np.diff(steps, prepend=-2) == 1) & (np.diff(user, prepend=-1) == 0)
        restart = np.where(is_continuation, -1, user)
        for first in range(0, batch_count * BPTT_LENGTH, BPTT_LENGTH):
            yield self.build_batch(
                steps[:, first : first + BPTT_LENGTH], restart[:, first : first + BPTT_LENGTH], shard
            )

    def build_batch(self, steps: NDArray[np.int64], restart: NDArray, shard: slice) -> TrainingBatch:
        """Build a batch from the slice `shard` of `steps` and `restart`, which have shape (sequences, steps).

        Random numbers are drawn for all sequences, so the union of the shards equals the unsharded batch.
        """
        offset, history_offsets = self.rng.random(), self.rng.random(steps.shape)[shard].ravel()
        steps, restart = steps[shard].ravel(), restart[shard]
        data, orders = self.data, self.data.orders
        day, first = data.steps.day[steps], orders.offsets[data.steps.user[steps]]
        end, basket_end = data.steps.order_offsets[steps], data.steps.order_offsets[steps + 1]
        negatives, log_weight = draw_systematic_sample(self.expected, self.cumulative, offset)

        capacity = int(
            (data.steps.action_offsets[steps + 1] - data.steps.action_offsets[steps]).sum()
        ) + HISTORY_SAMPLE_COUNT * len(steps)
        pair_offsets, pairs = np.zeros(len(steps) + 1, np.int64), np.empty((3, capacity), np.int64)
        weight, negative_log_weight = np.ones(capacity, np.float32), np.empty((len(steps), len(negatives)), np.float32)
        _sample_pairs(
            steps, first if self.repeat else end, end, data.steps.action_offsets, data.item, orders.item, self.totals,
            HISTORY_SAMPLE_COUNT, history_offsets, negatives, log_weight, self.latest_line, self.latest_step,
            pair_offsets, pairs, weight, negative_log_weight,
        )  # fmt: skip
        item, line, action = pairs[:, : pair_offsets[-1]]
        step = np.repeat(np.arange(len(steps)), np.diff(pair_offsets))
        popularity = self.popularity.get_pair_counts(item.astype(np.int32), day[step])
        history_pairs, actions = np.flatnonzero(line >= 0), np.flatnonzero(action >= 0)
        history_step, action = step[history_pairs], action[actions]
        inputs = compute_repeat_inputs(
            self.totals,
            orders.day,
            line[history_pairs],
            first[history_step],
            end[history_step],
            day[history_step],
            popularity[history_pairs],
        )

        rows, row_index, by_item = _group_values(self.rows[np.append(item, negatives)])
        by_item = by_item[by_item < len(item)]
        days, day_index = np.unique(day, return_inverse=True)
        sizes, ordered = basket_end - end, data.ordered[action]
        damping = (np.maximum(sizes, 1) ** -_BASKET_DAMPING)[step[actions]]
        return TrainingBatch(
            rows=rows,
            restart=np.ascontiguousarray(restart),
            basket_starts=np.append(0, np.cumsum(sizes)),
            basket_items=row_index[actions[ordered]],
            basket_weights=np.repeat(np.maximum(sizes, 1) ** -0.5, sizes).astype(np.float32),
            surprise=(
                (self.cumulative_surprises[basket_end] - self.cumulative_surprises[end]) / np.maximum(sizes, 1)
            ).astype(np.float32),
            pair_starts=pair_offsets,
            pair_step=step,
            pair_item=row_index[: len(item)],
            pair_log_weight=np.log(weight[: len(item)]),
            pair_trend=compute_log_popularity(popularity),
            by_item=by_item,
            by_item_starts=np.append(0, np.cumsum(np.bincount(row_index[: len(item)], minlength=len(rows)))),
            owned=history_pairs,
            repeat_inputs=inputs,
            actions=actions,
            returns=self.returns[action],
            share=(damping / damping[ordered].mean() if ordered.any() else damping).astype(np.float32),
            shown=data.shown[action],
            beta=data.beta[action],
            negative_item=row_index[len(item) :],
            negative_log_weight=negative_log_weight,
            negative_trend=compute_log_popularity(self.popularity.get_count_table(negatives, days))[day_index],
        )


def _group_values(values: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the distinct `values`, each value's index among them, and the permutation that sorts `values`."""
    keys = np.sort(values.astype(np.int64) << 32 | np.arange(len(values)))
    order, is_first = keys & 0xFFFFFFFF, np.diff(keys >> 32, prepend=-1) != 0
    inverse = np.empty(len(values), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return keys[is_first] >> 32, inverse, order


@compile_kernel()
def _sample_pairs(
    steps: NDArray, first: NDArray, end: NDArray, actions: NDArray, action_item: NDArray, order_item: NDArray,
    totals: NDArray, sample_count: int, offsets: NDArray, negatives: NDArray, log_weight: NDArray,
    latest_line: NDArray, latest_step: NDArray, pair_offsets: NDArray, pairs: NDArray, weight: NDArray,
    negative_log_weight: NDArray,
) -> None:  # fmt: skip
    """Partition the catalogue for each step into its actions, the items of the history `first:end`, and the rest.

    `latest_line` and `latest_step` are never cleared: a value is valid only if it is in this history, or is this step.
    """
    pair_count = 0
    for s in range(len(steps)):
        step, history_start, history_end = steps[s], first[s], end[s]
        is_continuation = s > 0 and first[s - 1] == history_start and end[s - 1] <= history_end
        for line in range(end[s - 1] if is_continuation else history_start, history_end):
            latest_line[order_item[line]] = line
        for action in range(actions[step], actions[step + 1]):
            item = action_item[action]
            latest_step[item] = step
            line = latest_line[item] if history_start <= latest_line[item] < history_end else -1
            pairs[0, pair_count], pairs[1, pair_count], pairs[2, pair_count] = item, line, action
            pair_count += 1

        # Sample evenly spaced lines of the history, so an item's probability is proportional to its order count.
        stride = max((history_end - history_start) / sample_count, 1.0)
        for draw in range(min(history_end - history_start, sample_count)):
            item = order_item[min(history_start + int((draw + offsets[s]) * stride), history_end - 1)]
            if latest_step[item] != step:
                pairs[0, pair_count], pairs[1, pair_count], pairs[2, pair_count] = item, latest_line[item], -1
                weight[pair_count] = stride / totals[latest_line[item], 0]
                pair_count += 1
        pair_offsets[s + 1] = pair_count

        for j in range(len(negatives)):
            line = latest_line[negatives[j]]
            is_counted = (latest_step[negatives[j]] == step) | ((history_start <= line) & (line < history_end))
            negative_log_weight[s, j] = _EXCLUDED_LOG_WEIGHT if is_counted else log_weight[j]
