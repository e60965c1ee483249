"""Attention over a short context, as an explicit formula.

PyTorch's own kernel multiplies small blocks one by one, which is slow through oneDNN, and no
compiler can fuse it with the work around it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

SHORT_CONTEXT = 256
MAX_LOOP_MULTIPLICATIONS = 1024  # up to this, a loop is faster than a BLAS call

_KERNEL = F.scaled_dot_product_attention


@contextmanager
def use_explicit_attention(length: int, is_compiling: bool = False) -> Iterator[None]:
    """Replace `scaled_dot_product_attention`, if `length` is at most `SHORT_CONTEXT`."""
    if length > SHORT_CONTEXT:
        yield
        return
    replacement = partial(compute_attention, allows_batch_last=is_compiling)
    with sdpa_kernel(SDPBackend.MATH), patch.object(F, "scaled_dot_product_attention", replacement):
        yield


def compute_attention(*args: Any, allows_batch_last: bool = False, **kwargs: Any) -> Tensor:
    """Compute attention explicitly for the calls that `Heads` makes, and delegate any other."""
    if kwargs or len(args) not in (5, 6):
        return _KERNEL(*args, **kwargs)
    (q, k, v, mask, dropout), causal = args[:5], any(args[5:])
    if q.ndim != 4 or q.shape != k.shape or not (mask is None or mask.dtype == torch.bool):
        return _KERNEL(*args)
    length, width = q.shape[2:]
    bias = q.new_zeros(1, 1, length, length)
    if causal:
        bias = torch.full_like(bias, -torch.inf).triu(1)
    if mask is not None:
        bias = bias.where(mask, torch.finfo(q.dtype).min)
    form: Callable[..., Tensor] = _attend_by_matmul
    if allows_batch_last and length * length * width <= MAX_LOOP_MULTIPLICATIONS:
        form = _attend_batch_last
    averages = form(q * width**-0.5, k, v, bias, dropout)
    return averages if mask is None else averages * mask.any(-1, keepdim=True)


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    return F.dropout((q @ k.mT).add_(bias).softmax(3), dropout) @ v


def _attend_batch_last(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """Compute in the layout (H, T, D, B), so that vector instructions span the batch."""
    q, k, v = (_Contiguous.apply(x.permute(1, 2, 3, 0)) for x in (q, k, v))
    scores = (q[:, :, None] * k[:, None]).sum(3) + bias.permute(1, 2, 3, 0)
    weights = F.dropout(scores.softmax(2), dropout)
    return _Contiguous.apply((weights[:, :, :, None] * v[:, None]).sum(2)).permute(3, 0, 1, 2)


def expand_tiny_bmm(left: Tensor, right: Tensor) -> Tensor:
    """Decompose a tiny bmm into a product and a sum, which fuse with adjacent operators.

    With several threads, the compiler would open a parallel region for each short sum.
    """
    multiplications = left.size(1) * left.size(2) * right.size(2)
    if multiplications > MAX_LOOP_MULTIPLICATIONS or torch.get_num_threads() > 1:
        return NotImplemented
    return (left[..., None] * right[:, None]).sum(2)


class _Contiguous(torch.autograd.Function):
    """`contiguous()` in both passes. Inductor would drop a plain call and choose the layout."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        from torch._inductor.inductor_prims import force_stride_order

        return force_stride_order(x.contiguous(), x.contiguous().stride())

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return _Contiguous.forward(None, grad)
