"""The cache directory: its entries, their locks, and eviction down to its size limit."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import Any

from gptlab.config.identity import compute_digest
from gptlab.errors import GptlabError
from gptlab.store.files import get_cache_directory

DEFAULT_LIMIT_GB = 20
COMPILER = "compiled"
"""The compiler's own cache. Its parts refer to each other, so it is one entry."""
OWNERSHIP_MARKER = ".made-by-gptlab"

# The cache directory may also hold the user's files, so entries are identified by name.
KINDS = {
    "prepared data": ("data", re.compile(r"[a-z-]+-[0-9a-f]{24}(\.partial)?")),
    "compiled steps": ("steps", re.compile(r"[0-9a-f]{64}(\.partial)?")),
    "finished runs": ("runs", re.compile(r"[0-9a-f]{64}(\.partial)?")),
    "compiler's cache": ("", re.compile(COMPILER)),
}
HALF_REMOVED = re.compile(r"gptlab-removed-[0-9a-f]{24}")

_held: set[Path] = set()


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    bytes: int
    last_used: float


def get_size_limit() -> float:
    """Return the cache's size limit in bytes."""
    setting = os.environ.get("GPTLAB_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 10**9
    raise GptlabError(f"GPTLAB_CACHE_GB={setting} is not valid: use a number of gigabytes, or inf.")


def hold_entry(directory: Path) -> None:
    """Mark an entry as used now, and as in use until this process ends. It need not exist yet."""
    _held.add(directory.resolve())
    with suppress(OSError):  # a cache that is read-only can still be read
        _lock_entry(directory, fcntl.LOCK_SH)
        os.utime(directory)


def hold_run_entry(key: Any) -> Path:
    """Hold and return the directory for `key` among the finished runs. It need not exist yet."""
    hold_entry(directory := get_cache_directory() / "runs" / compute_digest(key))
    return directory


def hold_compiler_cache() -> None:
    """Hold the compiler's cache. A directory with foreign files gets no marker, and is kept."""
    directory = get_cache_directory() / COMPILER
    hold_entry(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if not any(files for _, _, files in os.walk(directory)):
        (directory / OWNERSHIP_MARKER).touch()


def list_entries() -> list[Entry]:
    """Return the entries that gptlab created, the least recently used first."""
    entries = []
    for kind, (parent, pattern) in KINDS.items():
        for path in (get_cache_directory() / parent).glob("*/"):
            is_entry = pattern.fullmatch(path.name) or HALF_REMOVED.fullmatch(path.name)
            is_foreign = path.name == COMPILER and not (path / OWNERSHIP_MARKER).exists()
            if is_entry and not is_foreign and not path.is_symlink():
                with suppress(FileNotFoundError):  # another process has just removed it
                    entries.append(Entry(kind, path, _count_bytes(path), path.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def is_in_use(entry: Entry) -> bool:
    with _lock_exclusively(entry) as is_exclusive:
        return not is_exclusive


def trim_cache(size: float) -> int:
    """Evict unused entries until the rest fit in `size` bytes. Return the bytes freed."""
    present, freed = list_entries(), 0
    excess = sum(entry.bytes for entry in present) - size
    for entry in present:
        if size and freed >= excess:
            break
        with _lock_exclusively(entry) as is_exclusive, suppress(OSError):  # another user's
            if is_exclusive:  # rename first, so that a kill leaves no partial entry
                gone = entry.path.rename(entry.path.with_name(f"gptlab-removed-{token_hex(12)}"))
                shutil.rmtree(gone)
                freed += entry.bytes
                if entry.path.name != COMPILER:
                    entry.path.with_suffix(".lock").unlink(missing_ok=True)
    return freed


@contextmanager
def _lock_exclusively(entry: Entry) -> Iterator[bool]:
    """Yield whether the entry is unused. If so, no process can hold it until the context exits."""
    directory = entry.path.with_suffix("")
    is_exclusive = False
    if directory.resolve() not in _held:  # POSIX locks do not exclude their owner
        with suppress(OSError):
            _lock_entry(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_exclusive = True
    try:
        yield is_exclusive
    finally:
        if is_exclusive:
            _lock_entry(directory, fcntl.LOCK_UN)


def _lock_entry(directory: Path, mode: int) -> None:
    """Lock the entry's byte of the shared lock file. The OS releases it when a process exits."""
    offset = int.from_bytes(hashlib.sha256(directory.name.encode()).digest()[:7])
    fcntl.lockf(_open_lock_file(get_cache_directory()), mode, 1, offset)


@functools.cache
def _open_lock_file(cache: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    return os.open(cache / ".gptlab-in-use", os.O_RDWR | os.O_CREAT, 0o666)


def _count_bytes(directory: Path) -> int:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(directory) for name in names)
    return sum(os.lstat(path).st_size for path in paths)
