"""The base of backends that compute the loss and the gradients in one call, on fixed buffers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from gptlab.backends.eager import EagerBackend
from gptlab.data.batches import IGNORE_INDEX, Batch
from gptlab.training.loss import Losses

Forward = Callable[[Any, Batch], Losses]


class ReplayBackend(EagerBackend):
    copies_gradients = False
    """For a custom optimizer, which may keep a gradient that the next replay overwrites."""

    def __init__(
        self,
        eager: EagerBackend,
        use_precision: Callable[[], AbstractContextManager[Any]],
        logged_names: Sequence[str],
    ) -> None:
        super().__init__(**vars(eager))
        self.use_precision, self.logged_names = use_precision, logged_names
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]

    def replay(self, batch: Batch) -> Sequence[Tensor]:
        """Return the result of `compute_flat_step`, which the next call may overwrite."""
        raise NotImplementedError

    def compute_losses(self, model: Any, batch: Batch) -> Losses:
        with self.use_precision():
            return self.loss_function(model, batch)

    def run_eagerly(self, batch: Batch) -> list[Tensor]:
        return compute_flat_step(self.compute_losses, self.model, self.parameters, batch)

    def forward(self, batch: Batch) -> Losses:
        objective_sum, loss_sum, *rest = self.replay(batch)
        self.gradients = rest[len(self.logged_names) :]
        return Losses(objective_sum, loss_sum, dict(zip(self.logged_names, rest, strict=False)))

    def backward(self, loss: Tensor) -> None:
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient.clone() if self.copies_gradients else gradient


def compute_flat_step(
    forward: Forward, model: Any, parameters: Sequence[Tensor], batch: Batch
) -> list[Tensor]:
    """Return the objective sum, the loss sum, the logged values and the gradients, as one list."""
    objective_sum, loss_sum, logged = forward(model, batch)
    gradients = torch.autograd.grad(
        objective_sum / (batch.targets != IGNORE_INDEX).sum(), parameters
    )
    # The fused optimizer assumes that a gradient has its parameter's memory layout.
    return [objective_sum.detach(), loss_sum, *logged.values(), *map(Tensor.contiguous, gradients)]


def make_functional_step(
    forward: Forward, model: nn.Module
) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
    """Return `compute_flat_step` as a function of (*model tensors, *batch), and those tensors."""
    state = dict(model.named_parameters()) | dict(model.named_buffers())

    def run_step(*tensors: Tensor) -> list[Tensor]:
        call = partial(call_with_state, model, dict(zip(state, tensors, strict=False)))
        parameters = [tensor for tensor in tensors if tensor.requires_grad]
        return compute_flat_step(forward, call, parameters, Batch(*tensors[len(state) :]))

    return run_step, list(state.values())


def trace_step(step: Callable[..., Any], tensors: Sequence[Tensor], rewrites: Any = None) -> Any:
    """Return the FX graph of `step`. A tensor that is not among `tensors` becomes a constant."""
    return make_fx(step, rewrites, "fake", _allow_non_fake_inputs=True)(*tensors)


def call_with_state(model: nn.Module, state: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    return torch.func.functional_call(model, state, args, kwargs)


def copy_padded(destination: Batch, source: Batch) -> None:
    """Copy `source` into a batch that is at least as large. The padding is not scored."""
    row_count, width = source.inputs.shape
    for fixed, tensor, padding in zip(destination, source, (0, IGNORE_INDEX, 0), strict=True):
        if fixed is not None and tensor is not None:
            if fixed.shape != tensor.shape:
                fixed.fill_(padding)
            fixed[:row_count, :width] = tensor
