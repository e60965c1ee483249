"""Replacements for the operators that `vmap` batches slowly, or not as a lone run computes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gptlab.backends.attention import compute_attention

MAX_EXPLICIT_CONTEXT = 32  # a GPU's fused attention pads a shorter context to its tile size
MAX_ONE_HOT_ROWS = 256  # a GPU sorts the indices of an embedding's gradient; a matmul is quicker


class BatchedOperators(TorchFunctionMode):
    """Enter it inside `vmap`. `generators` has each member's generator for dropout."""

    def __init__(self, generators: Sequence[torch.Generator], member_index: Tensor) -> None:
        """`member_index` is any tensor that `vmap` maps over."""
        super().__init__()
        self.generators, self.member_index, self.draw_count = generators, member_index, 0
        self.rules: dict[Any, Callable[..., Tensor]] = {
            F.dropout: self._drop,
            torch.dropout: self._drop,
            F.embedding: _embed,
            F.linear: _apply_linear,
            F.rms_norm: _normalize_rms,
            F.scaled_dot_product_attention: self._attend,
        }

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.rules.get(function, function)(*args, **kwargs or {})

    def _drop(self, input: Tensor, p: float = 0.5, train: bool = True, **options: Any) -> Tensor:
        """Draw each member's mask from its own generator, exactly as a lone run does."""
        if not (p and train and options.get("training", True)):
            return input
        self.draw_count += 1

        def draw_masks(x: Tensor, _: Tensor) -> Tensor:
            ones = torch.ones_like(x[0])  # a lone run's mask has its input's memory layout
            if x.is_cuda:
                masks = [torch._fused_dropout(ones, 1 - p, each)[1] for each in self.generators]
            else:
                masks = [torch.bernoulli(ones, 1 - p, generator=each) for each in self.generators]
            return x * torch.stack(masks) * (1 / (1 - p))

        dropped = map_stacked(draw_masks, input, self.member_index)
        return input.copy_(dropped) if options.get("inplace") else dropped

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        has_plain_mask = attn_mask is None or attn_mask.dtype == torch.bool
        is_plain = has_plain_mask and not options and query.ndim == 4 and query.shape == key.shape
        if dropout_p and (query.is_cuda or not is_plain):
            raise RuntimeError("its attention draws dropout masks inside a fused kernel")
        if is_plain and (dropout_p or (query.is_cuda and query.size(-2) <= MAX_EXPLICIT_CONTEXT)):
            with self:
                return compute_attention(query, key, value, attn_mask, dropout_p, is_causal)

        def attend_folded(*stacked: Tensor) -> Tensor:
            q, k, v, *mask = (x.flatten(0, 1) for x in stacked)
            arguments = q, k, v, mask[0] if mask else None, 0.0, is_causal
            result = F.scaled_dot_product_attention(*arguments, **options)
            return result.unflatten(0, stacked[0].shape[:2])

        masks = [] if attn_mask is None else [attn_mask.expand(*query.shape[:-1], key.size(-2))]
        return map_stacked(attend_folded, query, key, value, *masks)


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under autocast, `vmap` would add a float32 bias after the matmul, and return float32."""
    output = input @ weight.mT if weight.ndim == 2 else F.linear(input, weight)
    return output if bias is None else output + bias.to(output.dtype)


def _embed(input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    is_plain = not any(args) and options.get("padding_idx") is None and not options.get("max_norm")
    if weight.is_cuda and is_plain and len(weight) <= MAX_ONE_HOT_ROWS:
        with torch.autocast("cuda", enabled=False):
            return torch.eye(len(weight), dtype=weight.dtype, device="cuda")[input] @ weight
    return F.embedding(input, weight, *args, **options)


def _normalize_rms(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    output = map_stacked(lambda x: F.rms_norm(x, list(normalized_shape), None, eps), input)
    return output if weight is None else output * weight


def map_stacked(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Inside `vmap`, call `function` on all members' tensors at once, each as (N, ...)."""
    return _Stacked.apply(function, *tensors)


class _Stacked(torch.autograd.Function):
    """Only its `vmap` rule matters. Autograd runs outside `vmap`, and records the rule's calls."""

    @staticmethod
    def forward(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return function(*(tensor[None] for tensor in tensors))[0]

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, dims: Any, function: Callable[..., Tensor], *tensors: Tensor) -> Any:
        stacked = (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, dims[1:], strict=True)
        )
        return function(*stacked), 0
