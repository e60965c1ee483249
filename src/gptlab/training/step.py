"""The training step. Every run takes this one, on every backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gptlab.data.batches import Batch
from gptlab.data.modules import MicroBatch
from gptlab.training.loss import Losses
from gptlab.training.muon import broadcast_over_runs


class Backend(Protocol):
    """Executes the forward and backward passes. The implementations are in `backends/`."""

    total_steps: int

    def begin_micro_batch(self, micro_batch: MicroBatch) -> None: ...

    def forward(self, batch: Batch) -> Losses: ...

    def backward(self, loss: Tensor) -> None: ...

    def score(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]: ...


class Runtime(Protocol):
    """What Lightning adds to a step: precision, gradient synchronisation and callbacks' hooks."""

    def use_precision(self) -> AbstractContextManager[Any]: ...

    def run_backward(self, loss: Tensor, synchronize: bool) -> None: ...

    def step_optimizer(self, closure: Callable[[], Tensor], clip: Callable[[], None]) -> None:
        """Call `closure`, then `clip` on the unscaled gradients, and then update the weights."""


@dataclass
class TrainState:
    """In a run group, the numbers are tensors on the device, with a value for each member."""

    parameters: list[Tensor]
    optimizer: torch.optim.Optimizer
    peak_learning_rates: list[Any]
    """One for each of the optimizer's parameter groups."""
    schedule: Callable[[Any], Any]
    """Maps a step to the fraction of the peak learning rate."""
    max_grad_norm: Any
    step: Any
    """The number of completed optimizer steps."""
    member_count: int | None = None
    """In a run group: the size of every parameter's leading run dimension."""


@dataclass
class StepMetrics:
    loss: Any = 0.0
    """The mean objective, with any added loss terms."""
    loss_sum: Any = 0.0
    """The cross-entropy in nats, summed over this rank's targets."""
    grad_norm: Tensor | None = None
    """Before clipping."""
    logged: dict[str, Tensor] = field(default_factory=dict)


def train_step(
    state: TrainState,
    batch: Sequence[MicroBatch],
    backend: Backend,
    runtime: Runtime,
    needs_grad_norm: bool,
) -> StepMetrics:
    """Take one optimizer step on `batch`, this rank's micro-batches, and advance `state`."""
    metrics = StepMetrics()

    def compute_gradients() -> Tensor:
        metrics.loss = metrics.loss_sum = 0.0
        for parameter in state.parameters:
            parameter.grad = None
        for micro_batch in batch:
            backend.begin_micro_batch(micro_batch)
            with runtime.use_precision():
                objective_sum, loss_sum, metrics.logged = backend.forward(micro_batch.batch)
            # DDP averages over the ranks, which gives the mean over all targets of the step.
            loss = objective_sum * (micro_batch.parts // len(batch) / micro_batch.step_tokens)
            runtime.run_backward(loss, synchronize=micro_batch is batch[-1])
            metrics.loss += loss.detach()
            metrics.loss_sum += loss_sum
        return metrics.loss

    def clip_gradients() -> None:
        if needs_grad_norm or state.max_grad_norm is not None:
            gradients = [p.grad for p in state.parameters if p.grad is not None]
            metrics.grad_norm = compute_grad_norm(gradients, state.member_count)
            if state.max_grad_norm is not None:
                scale = (state.max_grad_norm / (metrics.grad_norm + 1e-6)).clamp(max=1)
                torch._foreach_mul_(gradients, broadcast_over_runs(scale, gradients))

    set_learning_rates(state)
    runtime.step_optimizer(compute_gradients, clip_gradients)
    state.step += 1
    return metrics


def compute_grad_norm(gradients: list[Tensor], member_count: int | None) -> Tensor:
    if member_count is None:
        return nn.utils.get_total_norm(gradients)
    norms = [torch.linalg.vector_norm(gradient.flatten(1), dim=1) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms), dim=0)


def set_learning_rates(state: TrainState) -> None:
    """Set the learning rates of the step that `state` takes next."""
    factor = state.schedule(state.step)
    for group, peak in zip(state.optimizer.param_groups, state.peak_learning_rates, strict=True):
        group["lr"] = peak * factor
