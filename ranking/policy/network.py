"""The policy network's forward pass without torch. A user's results are independent of the rest of the batch."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ...features.orders import Orders
from ...workspace.kernels import compile_kernel

NetworkWeights = Mapping[str, NDArray[np.float32]]
_ONE, _HALF = np.float32(1), np.float32(0.5)


def compute_states(
    weights: NetworkWeights, orders: Orders, rows: NDArray, is_surprising: NDArray, ends: NDArray, max_steps: int
) -> NDArray[np.float32]:
    """Return each user's RNN state under `weights`, with shape (users, dimensions).

    The state reads the last `max_steps` baskets of `orders` before the user's offset in `ends`. `rows` gives each
    item's embedding index, and `is_surprising` has one flag per order line.
    """
    dimensions = weights["vectors"].shape[1]
    result = np.zeros((orders.user_count, dimensions), np.float32)
    cell = np.vstack([weights["input"], np.pad(weights["recurrent"], ((0, 0), (0, dimensions)))])
    _unroll_cell(
        orders.offsets, ends, orders.day, rows[orders.item], is_surprising, max_steps,
        weights["vectors"], weights["surprise"], cell, weights["input_bias"], result,
        np.empty(5 * dimensions, np.float32),
    )  # fmt: skip
    return result


@compile_kernel(fastmath=True, error_model="numpy", inline="always")
def _approximate_tanh(x: np.float32) -> np.float32:
    """Evaluate Lambert's continued fraction, accurate to 1e-4. Unlike the C library's tanh, it vectorizes."""
    x = min(max(x, np.float32(-4.97)), np.float32(4.97))
    y = x * x
    numerator = x * (np.float32(135135) + y * (np.float32(17325) + y * (np.float32(378) + y)))
    return numerator / (np.float32(135135) + y * (np.float32(62370) + y * (np.float32(3150) + y * np.float32(28))))


@compile_kernel(fastmath=True, error_model="numpy")
def _unroll_cell(
    offsets: NDArray, ends: NDArray, day: NDArray, row: NDArray, is_surprising: NDArray, max_steps: int,
    vectors: NDArray, surprise: NDArray, cell: NDArray, bias: NDArray, result: NDArray, scratch: NDArray,
) -> None:  # fmt: skip
    """Run the chaos-free cell of Chen et al. 2019, equation 5, with one basket per step."""
    size = len(surprise)
    cell_input, gates = scratch[: 2 * size], scratch[2 * size :]
    basket, state = cell_input[:size], cell_input[size:]
    forget_gate, input_gate, candidate = gates[:size], gates[size : 2 * size], gates[2 * size :]
    for user in range(len(ends)):
        line, step_count = ends[user], 0
        while line > offsets[user] and step_count < max_steps:
            line -= 1
            step_count += line == offsets[user] or day[line - 1] != day[line]
        for k in range(size):
            state[k] = 0
        while line < ends[user]:
            first, surprise_count = line, 0
            for k in range(size):
                basket[k] = 0
            while line < ends[user] and day[line] == day[first]:
                embedding = row[line]
                for k in range(size):
                    basket[k] += vectors[embedding, k]
                surprise_count += is_surprising[line]
                line += 1
            scale, surprise_rate = np.float32((line - first) ** -0.5), np.float32(surprise_count / (line - first))
            for k in range(size):
                basket[k] = basket[k] * scale + surprise_rate * surprise[k]
            for j in range(3 * size):
                gates[j] = bias[j]
            for k in range(0, 2 * size, 4):
                a, b, c, d = cell_input[k], cell_input[k + 1], cell_input[k + 2], cell_input[k + 3]
                for j in range(3 * size if k < size else 2 * size):
                    gates[j] += a * cell[k, j] + b * cell[k + 1, j] + c * cell[k + 2, j] + d * cell[k + 3, j]
            for k in range(size):
                retained = (_ONE + _approximate_tanh(_HALF * forget_gate[k])) * _approximate_tanh(state[k])
                state[k] = _HALF * (
                    retained + (_ONE + _approximate_tanh(_HALF * input_gate[k])) * _approximate_tanh(candidate[k])
                )
        for k in range(size):
            result[user, k] = state[k]


def quantize_vectors(vectors: NDArray) -> NDArray[np.float32]:
    """Round each row of `vectors` to integer multiples of a power of two, with a norm of at most about 2^11 steps.

    The dot product of two such rows fits in float32's 24-bit significand. It is therefore exact, and the same for any
    BLAS routine and summation order.
    """
    _, exponent = np.frexp(np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)))
    step = np.ldexp(np.float32(1), np.maximum(exponent, -20) - 11)
    return (np.rint(vectors / step) * step).astype(np.float32, copy=False)


def compute_queries(weights: NetworkWeights, state: NDArray) -> NDArray[np.float32]:
    """Project each row of `state` with `weights` to a query, whose dot product with an item embedding is a logit."""
    return quantize_vectors(quantize_vectors(state) @ quantize_vectors(weights["output"].T).T + weights["output_bias"])


@compile_kernel(fastmath=True)
def compute_pair_dots(left: NDArray, left_rows: NDArray, right: NDArray, right_rows: NDArray) -> NDArray[np.float32]:
    """Return the dot product of `left[left_rows[i]]` and `right[right_rows[i]]` for each i."""
    dots = np.empty(len(left_rows), np.float32)
    for pair in range(len(dots)):
        total, i, j = np.float32(0), left_rows[pair], right_rows[pair]
        for k in range(left.shape[1]):
            total += left[i, k] * right[j, k]
        dots[pair] = total
    return dots


def compute_repeat_term(weights: NetworkWeights, inputs: NDArray) -> NDArray[np.float32]:
    """Return the repeat network's output under `weights` for each column of `inputs` (see `compute_repeat_inputs`)."""
    term = np.zeros(inputs.shape[1], np.float32)
    _run_repeat_network(
        inputs, weights["hidden"], weights["hidden_bias"], weights["hidden_out"], weights["linear"], term
    )
    return term + weights["own_bias"]


@compile_kernel()
def _run_repeat_network(
    inputs: NDArray, hidden: NDArray, bias: NDArray, out: NDArray, linear: NDArray, term: NDArray
) -> None:
    activation = np.empty(512, np.float32)
    for first in range(0, len(term), len(activation)):
        block = term[first : first + len(activation)]
        for h in range(len(bias) + 1):
            is_linear = h == len(bias)
            initial = np.float32(0) if is_linear else bias[h]
            for pair in range(len(block)):
                activation[pair] = initial
            for f in range(len(linear)):
                weight, values = linear[f] if is_linear else hidden[h, f], inputs[f, first : first + len(activation)]
                for pair in range(len(block)):
                    activation[pair] += weight * values[pair]
            lower_bound, scale = (np.float32(-np.inf), _ONE) if is_linear else (np.float32(0), out[h])
            for pair in range(len(block)):
                block[pair] += scale * max(activation[pair], lower_bound)
