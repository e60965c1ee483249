"""Which library multiplies float32 matrices on the CPU.

PyTorch's default is MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is over twice as
fast there, but each call costs 12 microseconds, which a small matmul does not win back. NumPy's
OpenBLAS has no such cost, but it needs memory that stays in place, as a trace's does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

MIN_ONEDNN_MULTIPLICATIONS = 2e6
MATMULS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}

_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def count_largest_matrix(model: nn.Module) -> int:
    """Return the element count of the largest matrix that a token is multiplied by."""
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding)]
    matrices = (w for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 2)
    return max((matrix.numel() for matrix in matrices), default=0)


def can_use_onednn(multiplications: float) -> bool:
    """Return whether oneDNN is quicker for a step whose largest matmul has `multiplications`."""
    has_avx512 = torch.cpu.get_capabilities().get("avx512_f", False)
    is_large = multiplications >= MIN_ONEDNN_MULTIPLICATIONS
    return _is_amd() and has_avx512 and is_large and _is_onednn_exact()


def can_use_openblas() -> bool:
    """Return whether a trace can use OpenBLAS, whose threads would compete with PyTorch's."""
    return _is_amd() and torch.get_num_threads() == 1


@contextmanager
def use_onednn() -> Iterator[None]:
    """Route float32 matmuls to oneDNN, which requires allowing it to round them to bfloat16.

    oneDNN rounds only on Intel's AMX, and `can_use_onednn` checks that it does not.
    """
    previous, _MATMUL.fp32_precision = _MATMUL.fp32_precision, "bf16"
    try:
        yield
    finally:
        _MATMUL.fp32_precision = previous


def bind_matmul(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], Any]:
    """Return a function that writes `left @ right` into `out`."""
    small = left.size(-2) * left.size(-1) * right.size(-1) < MIN_ONEDNN_MULTIPLICATIONS
    dense = all(min(x.stride()[-2:]) == 1 for x in (left, right, out))
    if small and dense and out.dtype == torch.float32 and can_use_openblas():
        _limit_openblas_threads()
        return partial(np.matmul, left.numpy(), right.numpy(), out.numpy())
    return partial(torch.mm if out.ndim == 2 else torch.bmm, left, right, out=out)


@cache
def _limit_openblas_threads() -> None:
    ThreadpoolController().select(internal_api="openblas").limit(limits=1)


def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_onednn_exact() -> bool:
    probe = torch.full((128, 128), 1 + 2**-23)
    with use_onednn():
        return torch.equal(probe @ torch.eye(128), probe)
