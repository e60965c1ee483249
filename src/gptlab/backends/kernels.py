"""RMSNorm and ReLU² with their gradients written out, for eager training.

Autograd would take twice as many passes over memory, which is a sixth of a small model's step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from gptlab.models.layers import NORM_EPS, ReLUSquared, RMSNorm


def use_custom_gradients(model: nn.Module) -> None:
    """Give a model's layers these kernels. Their weights, and their results in scoring, stay."""
    for layer in model.modules():
        if type(layer) is RMSNorm:
            layer.__class__ = _RMSNorm
        elif type(layer) is ReLUSquared:
            layer.__class__ = _ReLUSquared


class _RMSNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and x.is_cpu):  # a GPU has a fused kernel
            return super().forward(x)
        y = RootMeanSquare.apply(x, NORM_EPS)
        return y if self.weight is None else y * self.weight


class _ReLUSquared(ReLUSquared):
    def forward(self, x: Tensor) -> Tensor:
        return PositiveSquare.apply(x) if x.requires_grad else super().forward(x)


class RootMeanSquare(Function):
    """x / sqrt(mean(x²) + eps), over the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / x.size(-1)).rsqrt_()
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along = (grad * y).sum(-1, keepdim=True)  # moving along y changes nothing: take it out
        return torch.addcmul(grad, y, along, value=-1 / y.size(-1)).mul_(scale), None


class PositiveSquare(Function):
    """max(x, 0)²"""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(grad.new_zeros(()), grad, positive, value=2)
