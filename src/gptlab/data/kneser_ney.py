"""The n-gram baseline: interpolated modified Kneser-Ney (Chen and Goodman, 1998)."""

import numpy as np

from gptlab.data.tokens import Split

MAX_COUNTED_TOKENS = 3_000_000  # from the start of each split


def compute_kneser_ney_loss(train: Split, validation: Split, vocab_size: int, order: int) -> float:
    train, validation = (split.take_prefix(MAX_COUNTED_TOKENS) for split in (train, validation))
    return float(-np.log(compute_probabilities(train, validation, vocab_size, order)).mean())


def compute_probabilities(
    train: Split, validation: Split, vocab_size: int, order: int
) -> np.ndarray:
    """Return each validation target's probability, given up to `order` - 1 tokens before it."""
    tokens = np.concatenate([train.tokens, validation.tokens]).astype(np.int64)
    position = np.concatenate([_compute_positions(train), _compute_positions(validation)])
    counted = (np.arange(len(tokens)) < len(train.tokens)) & (position > 0)
    scored = np.flatnonzero(~counted & (position > 0))
    has_bos = train.offsets is not None  # their BOS is never predicted
    estimates = np.full(len(scored), 1 / (vocab_size - has_bos))

    # For each index: the id of the n-gram that ends there, and the id of its first n - 1 tokens.
    contexts, grams = np.zeros_like(tokens), tokens
    for n in range(1, order + 1):
        valid = counted & (position >= n - 1)
        earlier = np.where(position >= n, np.roll(tokens, n) + 1, 0)
        longer = np.unique(grams * (vocab_size + 1) + earlier, return_inverse=True)[1]
        # Below the top order, an n-gram counts once for each different token that it follows.
        first = np.zeros(len(tokens), bool)
        first[_find_unique_indices(longer, valid)] = True
        used = valid & (first | (position == n - 1)) if n < order else valid
        counts = np.bincount(grams[used], minlength=grams.max() + 1)
        discounts = _compute_discounts(counts)[np.minimum(counts, 3)]
        seen = _find_unique_indices(grams, valid)
        totals, discounted = (
            np.bincount(contexts[seen], each[grams[seen]], contexts.max() + 1)[contexts[scored]]
            for each in (counts, discounts)
        )
        mixed = ((counts - discounts)[grams[scored]] + discounted * estimates) / totals.clip(1)
        estimates = np.where((totals > 0) & (position[scored] >= n - 1), mixed, estimates)
        contexts, grams = np.roll(grams, 1), longer
    return estimates


def _compute_positions(split: Split) -> np.ndarray:
    indices = np.arange(len(split.tokens))
    if split.offsets is None:
        return indices
    return indices - np.repeat(split.offsets[:-1], np.diff(split.offsets))


def _find_unique_indices(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    indices = np.full(ids.max() + 1, -1)
    indices[ids[mask]] = np.flatnonzero(mask)
    return indices[indices >= 0]


def _compute_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for counts of 0, 1, 2 and 3 or more, from the counts of counts."""
    frequency = np.bincount(np.minimum(counts, 5), minlength=6)[1:5].clip(min=1)
    ratio, count = frequency[0] / (frequency[0] + 2 * frequency[1]), np.arange(1, 4)
    return np.append(
        0, (count - (count + 1) * ratio * frequency[1:] / frequency[:3]).clip(0.1, count)
    )
