"""Finds the passages that a text shares with another, in linear time.

Every passage contains a whole aligned block of `BLOCK_LENGTH` characters. So only aligned blocks
are looked up, and rolling hashes are computed only around the blocks that match.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from gptlab.data.alphabet import to_code_points

PASSAGE_LENGTH = 100  # characters; shorter repeats, such as set phrases, are ordinary language
BLOCK_LENGTH = PASSAGE_LENGTH // 2
BASE = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2⁶⁴
POWERS = np.array([pow(BASE, n, 2**64) for n in range(BLOCK_LENGTH, 0, -1)], np.uint64)


class PassageIndex:
    """The hashes of all passages of a text. With `lines`, no passage spans two items."""

    def __init__(self, chunks: Iterable[str], lines: bool = True) -> None:
        blocks, passages, tail = [], [], ""
        for chunk in chunks:
            codes, tail = to_code_points(tail + chunk), (tail + chunk)[1 - PASSAGE_LENGTH :]
            blocks.append(_compute_rolling_hashes(codes, BLOCK_LENGTH))
            hashes = _compute_rolling_hashes(codes, PASSAGE_LENGTH)
            passages.append(hashes[_sum_windows(codes == 0) == 0] if lines else hashes)
        self.blocks, self.passages = _HashSet(blocks), _HashSet(passages)

    def __bool__(self) -> bool:
        return bool(len(self.passages.sorted))

    def find_covered(self, codes: np.ndarray) -> np.ndarray:
        """Return a mask of the code points that lie in an indexed passage."""
        covered = np.zeros(len(codes), bool)
        grid = codes[: len(codes) // BLOCK_LENGTH * BLOCK_LENGTH].reshape(-1, BLOCK_LENGTH)
        found = self.blocks.has_hashes(grid @ POWERS)
        if found.any():
            adjacent = _sum_windows(np.pad(found, (1, 2)), 3) > 0
            near = np.flatnonzero(adjacent.repeat(BLOCK_LENGTH)[: len(codes)])
            starts = self.passages.has_hashes(_compute_rolling_hashes(codes[near], PASSAGE_LENGTH))
            ends = near[PASSAGE_LENGTH - 1 :]
            starts &= ends - near[: len(starts)] == PASSAGE_LENGTH - 1  # spans no gap in `near`
            if starts.any():
                covered[near] = _sum_windows(np.pad(starts, PASSAGE_LENGTH - 1)) > 0
        return covered

    def intersect_text(self, chunks: Iterable[str]) -> None:
        """Keep only the passages that also occur in the text of `chunks`."""
        indexed, tail = self.passages.sorted, ""
        is_shared = np.zeros(len(indexed), bool)
        for chunk in chunks:
            codes, tail = to_code_points(tail + chunk), (tail + chunk)[1 - PASSAGE_LENGTH :]
            hashes = _compute_rolling_hashes(codes[self.find_covered(codes)], PASSAGE_LENGTH)
            is_shared[indexed.searchsorted(hashes[self.passages.has_hashes(hashes)])] = True
        self.passages = _HashSet([indexed[is_shared]])

    def remove_passages(self, chunks: Iterable[str]) -> Iterator[str]:
        """Yield the text of `chunks` without the indexed passages."""
        tail, tail_covered = to_code_points(""), np.zeros(0, bool)
        for chunk in chunks:
            codes = np.concatenate([tail, to_code_points(chunk)])
            covered = self.find_covered(codes)
            covered[: len(tail)] |= tail_covered
            final_count = max(0, len(codes) - PASSAGE_LENGTH + 1)  # the rest may begin a passage
            yield _decode_uncovered(codes[:final_count], covered[:final_count])
            tail, tail_covered = codes[final_count:], covered[final_count:]
        yield _decode_uncovered(tail, tail_covered)


class _HashSet:
    """Sorted hashes, with a bitmap of their top bits that rejects most lookups without a search."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        self.sorted = np.concatenate(parts)
        self.sorted.sort()
        bits = len(self.sorted).bit_length() + 3
        self.shift, self.table = 64 - bits, np.zeros(2**bits, bool)
        self.table[self.sorted >> self.shift] = True

    def has_hashes(self, hashes: np.ndarray) -> np.ndarray:
        found = self.table[hashes >> self.shift]
        candidates = hashes[found]
        found[found] = (
            self.sorted.take(self.sorted.searchsorted(candidates), mode="clip") == candidates
        )
        return found


def _compute_rolling_hashes(codes: np.ndarray, width: int) -> np.ndarray:
    """Return the hash of every window of `width` characters, from the hashes of its halves."""
    if width == 1:
        return codes * np.uint64(BASE)
    step = 1 if width % 2 else width // 2
    left = _compute_rolling_hashes(codes, width - step)
    right = (_compute_rolling_hashes(codes, 1) if width % 2 else left)[width - step :]
    return left[: len(right)] * np.uint64(pow(BASE, step, 2**64)) + right


def _sum_windows(flags: np.ndarray, width: int = PASSAGE_LENGTH) -> np.ndarray:
    totals = np.pad(flags.cumsum(dtype=np.int32), (1, 0))
    return totals[width:] - totals[:-width]


def _decode_uncovered(codes: np.ndarray, covered: np.ndarray) -> str:
    return (codes[~covered] if covered.any() else codes).tobytes().decode("utf-32-le")
