from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data.batches import IGNORE_INDEX, make_packed_batch, make_padded_batch
from gptlab.data.sampler import WindowSampler, shuffle_indices
from gptlab.data.tokens import Split
from gptlab.data.windows import make_scoring_windows

lengths = st.lists(st.integers(1, 45), min_size=1, max_size=30)


def make_numbered_split(targets, lines=True):
    """A split in which each token is its own index."""
    offsets = np.cumsum([0, *(count + 1 for count in targets)])
    return Split(np.arange(offsets[-1]), offsets if lines else None, sum(targets), 0)


def list_targets(split):
    firsts = {0} if split.offsets is None else set(split.offsets.tolist())
    return [token for token in split.tokens.tolist() if token not in firsts]


@given(lengths, st.integers(1, 20), st.booleans())
def test_scoring_reads_every_target_once(targets, block_size, strided):
    split = make_numbered_split(targets)
    batch = make_padded_batch(
        torch.from_numpy(split.tokens), make_scoring_windows(split, block_size, strided)
    )
    scored = batch.targets != IGNORE_INDEX
    assert batch.inputs.size(1) <= block_size
    assert sorted(batch.targets[scored].tolist()) == list_targets(split)
    assert (batch.inputs[scored] + 1).equal(batch.targets[scored])


@given(st.integers(1, 200), st.integers(1, 20))
def test_strided_windows_give_half_a_window_of_context(length, block_size):
    split = make_numbered_split([length], lines=False)
    batch = make_padded_batch(
        torch.from_numpy(split.tokens), make_scoring_windows(split, block_size, True)
    )
    rows, columns = (batch.targets != IGNORE_INDEX).nonzero().T
    assert (columns + 1 >= batch.targets[rows, columns].clamp(max=(block_size + 1) // 2)).all()


@given(lengths, st.integers(1, 50))
def test_packing_keeps_each_window_whole_and_in_one_row(targets, block_size):
    split = make_numbered_split(targets)
    windows = make_scoring_windows(split, block_size)
    inputs, found, positions = make_packed_batch(torch.from_numpy(split.tokens), windows)
    scored = found != IGNORE_INDEX
    assert sorted(found[scored].tolist()) == list_targets(split)
    rows, columns = scored.nonzero().T
    firsts = inputs[rows, columns - positions[scored]]
    assert (columns >= positions[scored]).all()
    assert (firsts + positions[scored]).equal(inputs[scored])
    assert set(firsts.tolist()) == set(windows.starts.tolist())


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_a_shuffle_is_a_permutation(size, seed):
    found = shuffle_indices(np.arange(size), size, np.full(size, seed, dtype=np.uint64))
    assert sorted(found.tolist()) == list(range(size))


def test_a_shuffle_sends_neighbours_anywhere():
    found = shuffle_indices(np.arange(20_000), 20_000, np.full(20_000, 7, dtype=np.uint64))
    pairs = Counter(zip((found[:-1] // 2000).tolist(), (found[1:] // 2000).tolist(), strict=True))
    assert len(pairs) == 100
    assert 140 < min(pairs.values()) <= max(pairs.values()) < 260


@given(st.booleans(), st.integers(0, 10**6), st.sampled_from([1, 2, 3, 6]))
def test_a_step_is_the_same_whoever_asks_and_whenever(lines, step, parts):
    split = (
        make_numbered_split([3, 9, 1, 20, 5] * 9)
        if lines
        else make_numbered_split([500], lines=False)
    )
    whole, tokens = WindowSampler(split, 8, 6, seed=1).sample_step(step)
    used = WindowSampler(split, 8, 6, seed=1)
    used.sample_step(step + 5000)
    slices = [used.sample_step(step, part, parts) for part in range(parts)]
    assert (
        np.concatenate([windows.starts for windows, _ in slices]).tolist() == whole.starts.tolist()
    )
    assert {count for _, count in slices} == {tokens} == {whole.lengths.sum()}


def test_an_epoch_holds_each_line_once_and_seeds_differ():
    split = make_numbered_split([2] * 60)
    epochs = [
        np.concatenate(
            [order.sample_step(step)[0].starts for step in range(first, first + 10)]
        ).tolist()
        for order, first in [
            (WindowSampler(split, 8, 6, seed), first) for seed in (1, 2) for first in (0, 10)
        ]
    ]
    assert all(sorted(epoch) == split.offsets[:-1].tolist() for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


@given(st.integers(8, 60))
def test_a_texts_windows_stay_inside_it(length):
    order = WindowSampler(make_numbered_split([length], lines=False), 8, 64, seed=3)
    starts = np.concatenate([order.sample_step(step)[0].starts for step in range(20)])
    assert starts.min() == 0
    assert starts.max() + 8 == length
