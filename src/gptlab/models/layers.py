"""A GPT's small layers, and the norms, activations and parts that it can choose from."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlab.config.schema import GPTConfig
from gptlab.config.targets import instantiate_target
from gptlab.errors import GptlabError

NORM_EPS = 1e-5


def rms_norm(x: Tensor) -> Tensor:
    """Scale each vector to a root mean square of 1."""
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


class RMSNorm(nn.Module):
    def __init__(self, width: int, gain: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x) if self.weight is None else rms_norm(x) * self.weight


class ReLUSquared(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


class SwiGLU(nn.Module):
    """One half of the channels gates the other, so the output is half as wide."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


def make_norm(config: GPTConfig) -> nn.Module:
    match config.norm:
        case "rmsnorm":
            return RMSNorm(config.n_embd, config.norm_gain)
        case "layernorm":
            return nn.LayerNorm(config.n_embd, NORM_EPS, config.norm_gain, config.bias)
        case "none":
            return nn.Identity()
        case custom:
            return instantiate_target(custom, config.n_embd)


def make_activation(config: GPTConfig) -> nn.Module:
    match config.activation:
        case "relu2":
            return ReLUSquared()
        case "gelu":
            return nn.GELU()
        case "gelu_tanh":
            return nn.GELU("tanh")
        case "relu":
            return nn.ReLU()
        case "swiglu":
            return SwiGLU()
        case custom:
            return instantiate_target(custom)


def make_part(slot: Any, builtin: type[nn.Module], config: GPTConfig, layer: int) -> nn.Module:
    """Build the part that `slot` selects for `layer`. A tuple repeats over the layers."""
    choice = slot[layer % len(slot)] if isinstance(slot, tuple) else slot
    if choice == "builtin":
        return builtin(config, layer)
    part = instantiate_target(choice, config, layer)
    if not isinstance(part, nn.Module):
        raise GptlabError(f"{choice['_target_']} must be a torch.nn.Module.")
    signature = inspect.getfullargspec(part.forward)
    if len(signature.args) == 2 and not signature.varargs:  # forward(self, x)
        part.register_forward_pre_hook(_drop_context)
    return part


def _drop_context(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[:1]
