"""The KV cache, which also holds recurrent states during generation."""

from typing import Any

from torch import Tensor, nn


class Cache:
    """Each layer's state after the first `length` tokens of a window.

    A model is given the whole window with its cache, and returns logits for the rest only:
    first for a prompt of any length, and from then on for one token at a time.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.states: dict[nn.Module, Any] = {}

    def extend(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's new keys and values, (B, H, T, D), and return all of them so far."""
        batch, heads, new, width = keys.shape
        if layer not in self.states:
            self.states[layer] = values.new_empty(2, batch, heads, self.capacity, width).unbind()
        all_keys, all_values = self.states[layer]
        all_keys.narrow(2, self.length, new).copy_(keys)
        all_values.narrow(2, self.length, new).copy_(values)
        return all_keys.narrow(2, 0, self.length + new), all_values.narrow(2, 0, self.length + new)
