"""The policy network in torch: the recurrent state, and a sampled softmax head."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...ranking.policy.inputs import REPEAT_CENTRES, REPEAT_INPUT_COUNT
from .batches import TrainingBatch

BETA_PREFIX = "beta_"  # The prefix of the behaviour policy's head, which has the same weight names as the policy's.
TABLES = ("vectors", "biases")  # The weights that have one row per embedded item.
_HIDDEN_UNITS = 32
_OUTPUT_GAIN = 4.0

Tensors = Mapping[str, Tensor]


def move_to_device(batch: TrainingBatch, device: torch.device) -> SimpleNamespace:
    """Return the fields of `batch` as tensors on `device`."""
    return SimpleNamespace(**{name: torch.from_numpy(array).to(device) for name, array in batch._asdict().items()})


def initialize_cell(dimensions: int) -> dict[str, NDArray]:
    """Return the initial weights of a cell whose state has size `dimensions`.

    The state starts as exponential moving averages of the baskets, with time scales from 2 to 30 steps (Tallec and
    Ollivier 2018).
    """
    gate_bias = np.log(np.geomspace(1, 30, dimensions))[np.argsort(np.arange(dimensions) * 0.618 % 1)]
    return {
        "input": np.hstack([np.zeros((dimensions, 2 * dimensions)), np.eye(dimensions)]),
        "input_bias": np.concatenate([gate_bias, -0.5 * gate_bias, np.zeros(dimensions)]),
        "recurrent": np.zeros((dimensions, 2 * dimensions)),
        "surprise": np.zeros(dimensions),
    }


def initialize_head(dimensions: int, trend: bool, rng: np.random.Generator) -> dict[str, NDArray]:
    """Return a head's initial weights, which score by popularity and the user's decayed counts: a strong baseline.

    `dimensions` is the state size, `trend` enables the popularity term, and `rng` initialises the hidden layer.
    """
    prior = {"orders_faded_slowly": 2.0, "user_visits": -1.0}
    return {
        "output": _OUTPUT_GAIN * np.eye(dimensions),
        "output_bias": np.zeros(dimensions),
        "trend": np.full(1, 0.8 * trend),
        "own_scale": np.full(1, 0.4),
        "own_bias": np.full(1, 5.0),
        "linear": np.array([prior.get(name, 0.0) for name in REPEAT_CENTRES]),
        "hidden": rng.normal(0, 0.5, (_HIDDEN_UNITS, REPEAT_INPUT_COUNT)),
        "hidden_bias": np.zeros(_HIDDEN_UNITS),
        "hidden_out": np.zeros(_HIDDEN_UNITS),
    }


class UnrolledStates(NamedTuple):
    """The state before each step, the mean input gate at each step, and each sequence's final state."""

    states: Tensor
    input_gate: Tensor
    carried_state: Tensor


def unroll_cell(
    weights: Tensors, batch: SimpleNamespace, carried_state: Tensor, initial_states: Tensor
) -> UnrolledStates:
    """Run the chaos-free cell (Chen et al. 2019, equation 5) with `weights` over `batch`.

    Each sequence starts from its row of `carried_state`, and a restart loads the user's row of `initial_states`. A step
    with no order leaves the state unchanged.
    """
    (sequence_count, step_count), dimensions = batch.restart.shape, carried_state.shape[1]
    baskets = _sum_embedding_bags(weights["vectors"], batch.basket_items, batch.basket_starts, batch.basket_weights)
    baskets = torch.addr(baskets, batch.surprise, weights["surprise"])
    inputs = torch.addmm(weights["input_bias"], baskets, weights["input"]).view(sequence_count, step_count, -1)
    gate_inputs, candidates = inputs.split([2 * dimensions, dimensions], dim=2)
    restarts, restart_states = (batch.restart >= 0)[..., None], initial_states[batch.restart]
    has_orders = (batch.basket_starts.diff() > 0).view(sequence_count, step_count, 1)
    state, states, input_gates = carried_state, [], []
    for t, (gate_input, candidate) in enumerate(zip(gate_inputs.unbind(1), candidates.tanh().unbind(1), strict=True)):
        state = torch.where(restarts[:, t], restart_states[:, t], state)
        states.append(state)
        forget_gate, input_gate = torch.addmm(gate_input, state, weights["recurrent"]).sigmoid().chunk(2, dim=1)
        input_gates.append(input_gate.detach())
        state = torch.where(has_orders[:, t], torch.addcmul(forget_gate * state.tanh(), input_gate, candidate), state)
    return UnrolledStates(
        torch.stack(states, 1).view(-1, dimensions), torch.stack(input_gates, 1).mean(2).view(-1), state.detach()
    )


def _sum_embedding_bags(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)


class _PairDots(torch.autograd.Function):
    """The dot product of each pair's query and vector, without copying either for each pair.

    It is the derivative of a weighted embedding bag with respect to its weights, and its own derivatives are weighted
    embedding bags.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, vectors: Tensor, batch: SimpleNamespace) -> Tensor:
        ctx.save_for_backward(queries, vectors)
        ctx.batch = batch
        with torch.enable_grad():
            weights = torch.zeros_like(batch.pair_trend, requires_grad=True)
            bags = _sum_embedding_bags(vectors.detach(), batch.pair_item, batch.pair_starts, weights)
        return torch.autograd.grad(bags, weights, queries)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (queries, vectors), batch = ctx.saved_tensors, ctx.batch
        steps, by_item = batch.pair_step.index_select(0, batch.by_item), gradient.index_select(0, batch.by_item)
        return (
            _sum_embedding_bags(vectors.detach(), batch.pair_item, batch.pair_starts, gradient),
            _sum_embedding_bags(queries.detach(), steps, batch.by_item_starts, by_item),
            None,
        )


class SoftmaxResult(NamedTuple):
    """The log-probability of each action and, if requested, the entropy at each step."""

    log_p: Tensor
    entropy: Tensor | None


def compute_sampled_softmax(
    weights: Tensors, batch: SimpleNamespace, states: Tensor, *, entropy: bool = False
) -> SoftmaxResult:
    """Return the sampled softmax of the head `weights` for `batch` and its `states`, with the entropy if `entropy`.

    The normaliser counts each action once and weights each sample by the items that it represents, so it is unbiased.
    """
    vectors, (bias, history_bias) = weights["vectors"], weights["biases"].unbind(1)
    queries = torch.addmm(weights["output_bias"], states, weights["output"])
    dots = _PairDots.apply(queries, vectors, batch)
    pairs = dots + bias.index_select(0, batch.pair_item) + weights["trend"] * batch.pair_trend
    with torch.autocast("cuda", torch.bfloat16, enabled=states.is_cuda):
        negatives = queries @ vectors.index_select(0, batch.negative_item).T
        hidden = torch.addmm(weights["hidden_bias"][:, None], weights["hidden"], batch.repeat_inputs).relu_()
    repeat = weights["hidden_out"] @ hidden.float() + weights["linear"] @ batch.repeat_inputs + weights["own_bias"]
    history_logits = weights["own_scale"] * dots.index_select(0, batch.owned) + repeat
    pairs = pairs.index_copy(
        0, batch.owned, history_logits + history_bias.index_select(0, batch.pair_item[batch.owned])
    )
    negatives = torch.addcmul(
        negatives.float() + bias.index_select(0, batch.negative_item), weights["trend"], batch.negative_trend
    )

    weighted_pairs, weighted_negatives = pairs + batch.pair_log_weight, negatives + batch.negative_log_weight
    with torch.no_grad():
        max_logit = weighted_negatives.amax(1).scatter_reduce(0, batch.pair_step, weighted_pairs, "amax")
    pair_mass = (weighted_pairs - max_logit.index_select(0, batch.pair_step)).exp()
    negative_mass = (weighted_negatives - max_logit[:, None]).exp()
    mass = negative_mass.sum(1).index_add(0, batch.pair_step, pair_mass)
    log_mass = mass.log() + max_logit
    log_p = pairs.index_select(0, batch.actions) - log_mass.index_select(0, batch.pair_step[batch.actions])
    if not entropy:
        return SoftmaxResult(log_p, None)
    mean_logit = (negative_mass * negatives).sum(1).index_add(0, batch.pair_step, pair_mass * pairs) / mass
    return SoftmaxResult(log_p, log_mass - mean_logit)
