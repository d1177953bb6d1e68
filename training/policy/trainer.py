"""The training loop. Every process of the group runs it on its own shard of the parallel sequences."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...ranking.policy.network import NetworkWeights
from ..settings import PolicySettings
from .batches import BPTT_LENGTH, BatchSampler, TrainingBatch
from .distributed import ProcessGroup
from .learner import Learner

_MIN_SEQUENCES, _BASE_SEQUENCES, _MAX_SEQUENCES = 16, 64, 1024
_COLD_UPDATES, _WARM_UPDATES = 240, 12
_WARM_RATE_MULTIPLIER = 0.3

BatchCallback = Callable[[TrainingBatch, NDArray[np.float32]], None]


class TrainingResult(NamedTuple):
    """Training results. `log_likelihood` is an order's mean log-probability over the last tenth of the updates."""

    weights: dict[str, NDArray[np.float32]]
    update_count: int
    log_likelihood: float


def train_network(
    weights: NetworkWeights,
    initial_states: NDArray,
    sampler: BatchSampler,
    steps: NDArray,
    settings: PolicySettings,
    process_group: ProcessGroup,
    *,
    is_cold_start: bool,
    on_batch: BatchCallback | None,
) -> TrainingResult:
    """Train `weights` with `settings` on the step indices `steps` of `sampler`, as one rank of `process_group`.

    `initial_states` holds each user's state before their first step, and `is_cold_start` selects the schedule.
    `on_batch` is called with each batch and its input gates. Reductions run on one thread, so the result is independent
    of the core count; a second thread prefetches batches.
    """
    torch.set_num_threads(1)
    learner = Learner(weights, initial_states, sampler.data.beta_source, settings, process_group)
    sequence_count, update_count = _compute_schedule(len(steps), settings.epochs if is_cold_start else None)
    # The ranks' gradients have equal weight, so their shards must have equal size.
    sequence_count += -sequence_count % process_group.size
    peak_rate, likelihoods = settings.learning_rate * (1 if is_cold_start else _WARM_RATE_MULTIPLIER), []

    def iter_batches() -> Iterator[TrainingBatch]:
        while True:
            yield from sampler.iter_batches(steps, sequence_count, slice(process_group.rank, None, process_group.size))

    batches = iter_batches()
    with ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(next, batches)
        for update in range(update_count):
            batch = next_batch.result()
            if update + 1 < update_count:
                next_batch = pool.submit(next, batches)
            learning_rate = peak_rate * min((update + 1) / 5, 1, 2 * (1 - update / update_count))
            likelihood, input_gate = learner.train_batch(batch, learning_rate)
            likelihoods.append(likelihood)
            if on_batch:
                on_batch(batch, input_gate.cpu().numpy())
    likelihood = process_group.average_tensor(torch.stack(likelihoods[-max(update_count // 10, 1) :]).mean())
    return TrainingResult(learner.export_weights(), update_count, round(float(likelihood), 4))


def _compute_schedule(step_count: int, epochs: float | None) -> tuple[int, int]:
    """Return the sequences per batch and the update count, for a cold start of `epochs` or, if None, a warm start.

    A short log gets small batches and up to three times the passes. A still shorter one gets a fixed update count.
    """
    passes, target_updates = (1.0, _WARM_UPDATES) if epochs is None else (epochs, _COLD_UPDATES)
    max_sequences = min(_BASE_SEQUENCES * max(step_count // 250_000, 1), _MAX_SEQUENCES)
    sequence_count = int(np.clip(passes * step_count // (target_updates * BPTT_LENGTH), _MIN_SEQUENCES, max_sequences))
    update_count = math.ceil(passes * step_count / (sequence_count * BPTT_LENGTH))
    return sequence_count, max(update_count, min(3 * update_count, target_updates), target_updates // 3)
