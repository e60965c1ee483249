"""Splits a list deterministically: a tenth of the training file moves to the validation file."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gptlab.data import splitting
from gptlab.data.line_ranks import RECORD, DistinctItems, read_whole_items, write_records
from gptlab.errors import GptlabError

Selector = Callable[[np.ndarray, int], np.ndarray]
"""Maps the ranks of consecutive items and the index of the first to a validation mask."""


def compute_median_repeats(histogram: Counter[int]) -> int:
    """Return the median repeat count, from the number of distinct lines with each count."""
    repeats = sorted(histogram)
    lines_up_to = np.cumsum([histogram[each] for each in repeats])
    return repeats[lines_up_to.searchsorted((histogram.total() + 1) // 2)]


def find_fillers(
    repeats: np.ndarray, sizes: np.ndarray, median: int, validation_size: float
) -> np.ndarray:
    """Return a mask of the lines with over 3 times the median repeats and 1% of the split."""
    return (repeats > 3 * median) & (repeats * sizes > validation_size / 100)


def split_items(train: Path, validation: Path, split: str, name: str) -> None:
    with TemporaryDirectory(dir=train.parent) as temp_directory:
        whole = train.rename(Path(temp_directory, "whole"))
        records = Path(temp_directory, "records")
        count, size = write_records(whole, records)
        distinct = DistinctItems(records, count)
        histogram: Counter[int] = Counter()
        for _, repeats, _ in distinct:
            values, counts = np.unique(repeats, return_counts=True)
            histogram.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        if histogram.total() < 2:
            raise GptlabError(f"{name} is too short: it needs at least 2 different lines, not 1.")
        if split == "tail":
            selector = _select_last_lines(records, count)
        else:
            selector = _select_lowest_hashes(distinct, histogram, size, limited=split == "spread")
        # The repeats of a single line may pass the cap.
        cap = splitting.MAX_VALIDATION_SIZE if split == "spread" else size
        _move_items(whole, records, selector, cap, train, validation)


def _move_items(
    whole: Path, records: Path, selector: Selector, cap: int, train: Path, validation: Path
) -> None:
    """Write the items to the two splits. Selected items past `cap`, but the first, are dropped."""
    item_index = chosen_size = 0
    with records.open("rb") as ranks, train.open("wb") as kept, validation.open("wb") as held_out:
        for chunk, edges in read_whole_items(whole):
            block, start = np.fromfile(ranks, RECORD, len(edges) - 1), 0
            for index in np.flatnonzero(selector(block["rank"], item_index)):
                kept.write(chunk[start : edges[index]])
                start, is_first = edges[index + 1], not chosen_size
                chosen_size += int(block["size"][index])
                if is_first or chosen_size <= cap:
                    held_out.write(chunk[edges[index] : start])
            kept.write(chunk[start:])
            item_index += len(block)


def _select_last_lines(records: Path, count: int) -> Selector:
    most = min(max(1, count // 10), splitting.MAX_VALIDATION_SIZE)
    sizes = np.fromfile(records, RECORD, offset=(count - most) * RECORD.itemsize)["size"]
    first = count - max(1, _count_fitting(sizes[::-1], splitting.MAX_VALIDATION_SIZE))
    return lambda ranks, item_index: item_index + np.arange(len(ranks)) >= first


def _select_lowest_hashes(
    distinct: DistinctItems, histogram: Counter[int], size: int, limited: bool
) -> Selector:
    """Select the tenth of the distinct lines with the lowest SHA-256, and their repeats.

    If `limited`, fillers are skipped and the selection stops at `MAX_VALIDATION_SIZE`.
    """
    remaining_count = max(1, histogram.total() // 10)
    capacity = splitting.MAX_VALIDATION_SIZE if limited else size
    median, budget = compute_median_repeats(histogram), min(size / 10, capacity)
    last, fillers = None, np.zeros(0, np.uint64)
    for ranks, repeats, sizes in distinct:
        skipped = find_fillers(repeats, sizes, median, budget) & limited
        fillers = np.append(fillers, ranks[skipped])
        ranks, totals = ranks[~skipped], (repeats * sizes)[~skipped]
        minimum = int(last is None and len(ranks) > 0)
        taken = max(_count_fitting(totals[:remaining_count], capacity), minimum)
        last = ranks[taken - 1] if taken else last
        remaining_count, capacity = remaining_count - taken, capacity - int(totals[:taken].sum())
        if taken < len(ranks):
            break
    return lambda ranks, _: (ranks <= last) & ~np.isin(ranks, fillers)


def _count_fitting(sizes: np.ndarray, capacity: int) -> int:
    """Return the length of the longest prefix of `sizes` whose sum is at most `capacity`."""
    return int(sizes.cumsum(dtype=np.int64).searchsorted(capacity, "right"))
