"""Which windows a step trains on: a pure function of the data, the seed and the step."""

import numpy as np

from gptlab.data.tokens import Split
from gptlab.data.windows import Windows, make_windows
from gptlab.seeds import derive_seed

SEQUENCES_PER_DRAW = 8192  # shuffling is vectorised over this many sequences, whole steps at a time


def shuffle_indices(index: np.ndarray, size: int, seeds: np.ndarray) -> np.ndarray:
    """Return each index's image under a permutation of range(size), chosen by its seed.

    No table is built, so a huge corpus costs nothing. Each round is one-to-one on numbers of
    `bits` bits; a result that lands beyond `size` goes through again.
    """
    bits = max(2, (size - 1).bit_length())
    result, pending = index.astype(np.uint64), np.arange(len(index))
    while len(pending):
        x, key = result[pending], seeds[pending]
        for _ in range(6):
            key = key * 6364136223846793005 + 1442695040888963407
            x = (x * (key >> 24 | 1) + (key >> 8)) & (2**bits - 1)
            x ^= x >> bits // 2
        result[pending] = x
        pending = pending[x >= size]
    return result.astype(np.int64)


def split_long_lines(offsets: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the target count of each sequence of a list.

    That is a whole line if it fits two windows. Of a longer line, each window is a sequence, so
    that the size of a step does not depend on the lines' length.
    """
    starts, lengths = np.asarray(offsets[:-1]), np.diff(offsets) - 1
    long = lengths > 2 * block_size
    if not long.any():
        return starts, lengths
    windows = make_windows(starts[long], lengths[long], block_size)
    return np.append(starts[~long], windows.starts), np.append(lengths[~long], windows.lengths)


class WindowSampler:
    """Epoch after epoch, every sequence once in a new order.

    A sequence is one of `split_long_lines`, or a window of a running text. The text's windows are
    shifted in each epoch, so that their edges fall on other tokens.
    """

    def __init__(self, split: Split, block_size: int, batch_size: int, seed: int) -> None:
        self.block_size, self.batch_size, self.seed = block_size, batch_size, seed
        self.pieces = None if split.offsets is None else split_long_lines(split.offsets, block_size)
        if self.pieces is None:
            self.size = max(1, split.n_targets // block_size - 1)
            self.slack = split.n_targets - self.size * block_size
        else:
            self.size = len(self.pieces[0])
        self.steps_per_draw = max(1, SEQUENCES_PER_DRAW // batch_size)
        self.drawn: tuple[int, np.ndarray, np.ndarray] | None = None

    def sample_step(self, step: int, part: int = 0, parts: int = 1) -> tuple[Windows, int]:
        """Return one of `parts` equal slices of a step's batch, and the batch's target count."""
        group, row = divmod(step, self.steps_per_draw)
        if self.drawn is None or self.drawn[0] != group:
            self.drawn = (group, *self.draw_sequences(group, self.seed))
        starts, lengths = self.drawn[1][row], self.drawn[2][row]
        share = self.batch_size // parts
        part_slice = slice(part * share, (part + 1) * share)
        return make_windows(starts[part_slice], lengths[part_slice], self.block_size), int(
            lengths.sum()
        )

    def draw_sequences(self, group: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and lengths, each (steps, batch_size), of one group of steps."""
        count = self.steps_per_draw * self.batch_size
        epochs, index = np.divmod(np.arange(group * count, (group + 1) * count), self.size)
        seeds = [derive_seed(seed, "data", e) for e in range(epochs[0], epochs[-1] + 1)]
        epoch_seeds = np.array(seeds, dtype=np.uint64)[epochs - epochs[0]]
        chosen = shuffle_indices(index, self.size, epoch_seeds)
        if self.pieces is None:
            starts = chosen * self.block_size + epoch_seeds.astype(np.int64) % (self.slack + 1)
            lengths = np.full(count, self.block_size)
        else:
            starts, lengths = (column[chosen] for column in self.pieces)
        return starts.reshape(-1, self.batch_size), lengths.reshape(-1, self.batch_size)
