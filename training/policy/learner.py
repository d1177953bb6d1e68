"""The policy's weights on their device, and one gradient step, which updates only its batch's embedding rows."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ranking.policy.network import NetworkWeights
from ...workspace.errors import UsageError
from ..settings import PolicySettings
from .batches import TrainingBatch
from .distributed import ProcessGroup
from .network import BETA_PREFIX, TABLES, compute_sampled_softmax, move_to_device, unroll_cell
from .reinforce import compute_correction, compute_reinforce_loss

SQUARES_SUFFIX = "_squares"  # Names a table's per-row sums of squared gradients, saved for the next warm start.
_TABLE_RATE_MULTIPLIER = {"vectors": 5.0, "biases": 10.0}  # Multiples of the learning rate.
_ADAGRAD_EPSILON = {"vectors": 1e-7, "biases": 1e-5}
# Without weight decay the embeddings overfit their buyers, and new items displace a user's repeat purchases.
_WEIGHT_DECAY = 1.5
_ACCUMULATOR_DECAY = 0.9  # Applied at each update of a row, so that a popular item can still change.
_ADAM_BETA1, _ADAM_BETA2 = 0.9, 0.99


def choose_device(settings: PolicySettings) -> torch.device:
    """Return the training device for `settings.device`. Raise UsageError if there are too few GPUs for `settings`."""
    gpu_count = torch.cuda.device_count() if settings.device != "cpu" and torch.cuda.is_available() else 0
    if settings.device == "cuda" and not gpu_count:
        raise UsageError("policy.device is cuda, but torch finds no CUDA device. Set it to auto or cpu in params.yaml.")
    if 0 < gpu_count < settings.processes:
        raise UsageError(
            f"policy.processes is {settings.processes} and each process needs a GPU, "
            f"but torch finds only {gpu_count}.\n"
            f"Set it to {gpu_count}, or policy.device to cpu, in params.yaml."
        )
    return torch.device("cuda" if gpu_count else "cpu")


class Learner:
    """The optimiser: Adam for the dense weights, and row-wise Adagrad, whose state is small, for the item tables.

    torch.optim has no row-wise Adagrad, and importing it takes longer than a daily update.
    """

    def __init__(
        self,
        weights: NetworkWeights,
        initial_states: NDArray,
        beta_source: str,
        settings: PolicySettings,
        process_group: ProcessGroup,
    ) -> None:
        """Move `weights` and each user's `initial_states` to the device that `settings` selects.

        `beta_source` is "none", "logged" or "learned". Gradients are averaged over `process_group`. On the CPU,
        training overwrites `weights`.
        """
        self.settings, self.beta_source, self.process_group, self.device = (
            settings,
            beta_source,
            process_group,
            choose_device(settings),
        )
        self.weights = {name: torch.from_numpy(values).to(self.device) for name, values in weights.items()}
        self.initial_states = torch.from_numpy(initial_states).to(self.device)
        self.tables = [name for name in weights if name.removeprefix(BETA_PREFIX) in TABLES]
        frozen = set(self.tables) | {name + SQUARES_SUFFIX for name in self.tables}
        frozen |= set() if settings.trend else {"trend", BETA_PREFIX + "trend"}
        frozen |= set() if settings.actionable else {"surprise"}
        self.dense = [name for name in sorted(weights) if name not in frozen]
        self.sizes = [weights[name].size for name in self.dense]
        self.flat_weights = torch.cat([self.weights[name].ravel() for name in self.dense])
        for name, segment in zip(self.dense, self.flat_weights.split(self.sizes), strict=True):
            self.weights[name] = segment.view(weights[name].shape)
        self.first_moment, self.second_moment, self.update_count = (
            torch.zeros_like(self.flat_weights),
            torch.zeros_like(self.flat_weights),
            0,
        )
        self.carried_state = torch.zeros(0)

    def train_batch(self, numpy_batch: TrainingBatch, learning_rate: float) -> tuple[Tensor, Tensor]:
        """Update the weights on `numpy_batch` with `learning_rate`.

        Return the mean log-probability of the batch's orders, and the mean input gate at each step.
        """
        batch, settings = move_to_device(numpy_batch, self.device), self.settings
        leaves = {name: self.weights[name].index_select(0, batch.rows).requires_grad_() for name in self.tables}
        leaves |= {name: self.weights[name].detach().requires_grad_() for name in self.dense}
        weights = self.weights | leaves
        if len(self.carried_state) != len(batch.restart):
            self.carried_state = self.initial_states.new_zeros(len(batch.restart), self.initial_states.shape[1])
        states, input_gate, self.carried_state = unroll_cell(weights, batch, self.carried_state, self.initial_states)

        log_pi, entropy = compute_sampled_softmax(weights, batch, states, entropy=settings.entropy > 0)
        loss, beta = torch.zeros((), device=self.device), batch.beta
        if self.beta_source == "learned":
            head = {
                name.removeprefix(BETA_PREFIX): values
                for name, values in weights.items()
                if name.startswith(BETA_PREFIX)
            }
            log_beta = compute_sampled_softmax(head, batch, states.detach()).log_p
            loss = loss - (batch.shown * log_beta).sum() / batch.shown.sum().clamp(min=1)
            beta = torch.where(beta.isnan() & (batch.shown > 0), log_beta.detach().exp(), beta)
        weight = 1.0 if self.beta_source == "none" else compute_correction(log_pi, beta, settings.top_k, settings.cap)
        loss = loss + compute_reinforce_loss(log_pi, batch.returns, weight * batch.share)
        if entropy is not None:
            loss = loss - settings.entropy * entropy.mean()

        gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
        with torch.no_grad():
            rows, gradients = self.process_group.average_gradients(batch.rows, gradients, self.tables)
            self._apply_adam(gradients, learning_rate)
            for name in self.tables:
                self._apply_adagrad(name, rows, gradients[name], learning_rate)
            return -compute_reinforce_loss(log_pi, (batch.returns > 0).float(), 1.0), input_gate

    def _apply_adam(self, gradients: Mapping[str, Tensor], learning_rate: float) -> None:
        """Apply one Adam update (Kingma and Ba 2015) to the dense weights."""
        gradient = torch.cat([gradients[name].ravel() for name in self.dense])
        self.update_count += 1
        self.first_moment.lerp_(gradient, 1 - _ADAM_BETA1)
        self.second_moment.lerp_(gradient.square(), 1 - _ADAM_BETA2)
        denominator = (self.second_moment / (1 - _ADAM_BETA2**self.update_count)).sqrt_().add_(1e-8)
        self.flat_weights.addcdiv_(
            self.first_moment, denominator, value=-learning_rate / (1 - _ADAM_BETA1**self.update_count)
        )

    def _apply_adagrad(self, name: str, rows: Tensor, gradient: Tensor, learning_rate: float) -> None:
        """Apply Adagrad (Duchi et al. 2011) to `rows` of table `name`. The epsilon limits a rare item's step size."""
        kind, accumulator = name.removeprefix(BETA_PREFIX), self.weights[name + SQUARES_SUFFIX]
        squares = torch.linalg.vector_norm(gradient, dim=1).square_().div_(gradient.shape[1])
        squares.add_(accumulator.index_select(0, rows), alpha=_ACCUMULATOR_DECAY)
        accumulator.index_copy_(0, rows, squares)
        scale = (squares + _ADAGRAD_EPSILON[kind]).rsqrt_()[:, None]
        values = self.weights[name].index_select(0, rows).mul_(1 - learning_rate * _WEIGHT_DECAY)
        self.weights[name].index_copy_(
            0, rows, values.addcmul_(gradient, scale, value=-learning_rate * _TABLE_RATE_MULTIPLIER[kind])
        )
        if kind == "vectors":
            self.weights[name][0] = 0

    def export_weights(self) -> dict[str, NDArray[np.float32]]:
        """Return the weights as NumPy arrays."""
        return {name: values.cpu().numpy() for name, values in self.weights.items()}
