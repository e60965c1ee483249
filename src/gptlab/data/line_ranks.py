"""Stores the hash and the length of every item on disk, so that memory use is bounded."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import numpy as np

RECORD = np.dtype([("rank", "<u8"), ("size", "<i4")])
"""`rank` is the first 8 bytes of an item's SHA-256. `size` includes its terminator."""

CHUNK_BYTES, CHUNK_RECORDS = 2**18, 2**20


def read_whole_items(path: Path) -> Iterator[tuple[bytes, np.ndarray]]:
    """Yield chunks of whole items, each with the byte offsets of its item boundaries."""
    with path.open("rb") as file:
        rest = b""
        while more := file.read(CHUNK_BYTES):
            items, end, rest = (rest + more).rpartition(b"\0")
            if chunk := items + end:
                yield chunk, np.append(0, np.flatnonzero(np.frombuffer(chunk, np.uint8) == 0) + 1)


def write_records(items: Path, path: Path) -> tuple[int, int]:
    """Write a `RECORD` for each item to `path`. Return the item count and the total size."""
    count = total = 0
    with path.open("wb") as file:
        for chunk, edges in read_whole_items(items):
            records = np.empty(len(edges) - 1, RECORD)
            digests = b"".join([sha256(item).digest() for item in chunk[:-1].split(b"\0")])
            records["rank"] = np.frombuffer(digests, ">u8")[::4]
            continuations = np.flatnonzero(np.frombuffer(chunk, np.int8) < -64)  # of a character
            records["size"] = np.diff(edges - continuations.searchsorted(edges))
            file.write(records.data)
            count, total = count + len(records), total + int(records["size"].sum())
    return count, total


class DistinctItems:
    """Iterates over partitions of the distinct items' ranks, repeats and sizes, in rank order."""

    def __init__(self, records: Path, count: int) -> None:
        parts = -(-count // CHUNK_RECORDS)
        self.files = [records.with_suffix(f".{part}") for part in range(parts)]
        lowest = np.array([2**64 * part // parts for part in range(parts)], np.uint64)
        with records.open("rb") as file:
            while len(block := np.fromfile(file, RECORD, CHUNK_RECORDS)):
                repeats = np.ones(len(block), np.uint64)
                rows = _merge_duplicates(block["rank"], repeats, block["size"])
                edges = [*rows[:, 0].searchsorted(lowest), len(rows)]
                for path, (start, end) in zip(self.files, pairwise(edges), strict=True):
                    with path.open("ab") as part:
                        rows[start:end].tofile(part)
        for path in self.files:
            _merge_duplicates(*_read_records(path)).tofile(path)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for ranks, repeats, sizes in map(_read_records, self.files):
            yield ranks, repeats.astype(np.int64), sizes.astype(np.int64)


def _read_records(path: Path) -> np.ndarray:
    return np.fromfile(path, np.uint64).reshape(-1, 3).T


def _merge_duplicates(ranks: np.ndarray, repeats: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return one sorted row of rank, total repeats and size for each distinct rank."""
    order = ranks.argsort()
    ranks = ranks[order]
    first = np.flatnonzero(np.append(True, ranks[1:] != ranks[:-1])[: len(ranks)])
    columns = ranks[first], np.add.reduceat(repeats[order], first), sizes[order[first]]
    return np.stack(columns, axis=1, dtype=np.uint64, casting="unsafe")
