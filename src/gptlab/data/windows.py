"""Cuts tokens into the windows that a model reads."""

from typing import NamedTuple

import numpy as np

from gptlab.data.tokens import Split


class Windows(NamedTuple):
    """Window i reads `lengths[i]` tokens from `starts[i]`, and predicts the one after each.

    Its first `skips[i]` predictions are only there as context, and are not scored.
    """

    starts: np.ndarray
    lengths: np.ndarray
    skips: np.ndarray

    def select_windows(self, which: np.ndarray | slice) -> "Windows":
        return Windows(self.starts[which], self.lengths[which], self.skips[which])


def make_windows(
    starts: np.ndarray, lengths: np.ndarray, size: int, stride: int | None = None
) -> Windows:
    """Return windows of at most `size` that score each target of the given spans exactly once.

    They are consecutive by default. With a shorter `stride` they overlap, and each window after
    a span's first scores only the targets that the one before did not reach.
    """
    if lengths.max(initial=0) <= size:
        return Windows(starts, lengths, np.zeros_like(starts))
    stride = stride or size
    counts = 1 + -(-np.maximum(lengths - size, 0) // stride)
    span = np.repeat(np.arange(len(starts)), counts)
    offsets = (np.arange(len(span)) - (np.cumsum(counts) - counts)[span]) * stride
    skips = np.where(offsets > 0, size - stride, 0)
    return Windows(starts[span] + offsets, np.minimum(lengths[span] - offsets, size), skips)


def make_scoring_windows(split: Split, block_size: int, strided: bool = False) -> Windows:
    """Cover `split` with windows. `strided` gives each token half a window of context or more."""
    offsets = np.array([0, len(split.tokens)]) if split.offsets is None else split.offsets
    stride = max(1, block_size // 2) if strided else block_size
    return make_windows(np.asarray(offsets[:-1]), np.diff(offsets) - 1, block_size, stride)
