"""The check that a backend gives the eager step's losses and gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCES = {"64-true": 1e-9, "32-true": 1e-3, "bf16-mixed": 0.2}
"""By precision: the relative error that rounding can cause in a randomised model's gradient."""


def check_equivalence(actual: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float) -> None:
    """Raise unless two results of `compute_flat_step` agree in every tensor."""
    # A gradient that should be zero is all rounding, so a tiny one is scaled by the others.
    min_scale = torch.stack([tensor.double().norm() for tensor in eager[2:]]).median() / 20
    for tensor, expected in zip(actual, eager, strict=True):
        error, scale = (tensor - expected).double().norm(), expected.double().norm()
        if not error <= tolerance * scale.maximum(min_scale):
            raise RuntimeError("its losses or gradients differ from the eager step's")
