"""Builds cache entries once and atomically, despite concurrent or killed processes."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from gptlab.config.identity import compute_digest
from gptlab.errors import GptlabError, describe_error
from gptlab.store import disk_cache
from gptlab.store.files import get_cache_directory

ALWAYS_HASHED_BYTES = 32 * 2**20  # larger files are rehashed only when their timestamps change


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_content_digest(files: list[Path]) -> str:
    """Return a hash of the contents of `files`."""

    def hash_files() -> str:
        try:
            return compute_digest([compute_file_digest(path) for path in files])
        except OSError as error:
            raise GptlabError(f"cannot read {describe_error(error)}") from None

    stats = [path.stat() for path in files]
    if sum(stat.st_size for stat in stats) <= ALWAYS_HASHED_BYTES:
        return hash_files()
    timestamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return get_or_build_entry(
        "digest", [list(map(str, files)), timestamps], lambda _: hash_files()
    )[1]


def get_or_build_entry(stage: str, key: Any, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """Return the directory that `build` fills for `key`, and the JSON value that it returns."""
    name = f"{stage}-{compute_digest([_compute_code_digest(), key])[:24]}"
    directory = get_cache_directory() / "data" / name
    build_entry(directory, lambda new: (new / "entry.json").write_text(json.dumps(build(new))))
    return directory, json.loads((directory / "entry.json").read_bytes())


def build_entry(directory: Path, build: Callable[[Path], object]) -> bool:
    """Build a cache entry atomically, unless it exists. Return whether this call built it."""
    disk_cache.hold_entry(directory)
    is_built = False
    if not directory.exists():
        limit = disk_cache.get_size_limit()
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(directory.with_suffix(".lock")):
                if is_built := not directory.exists():  # another job may have built it meanwhile
                    _build_atomically(directory, build)
        except OSError as error:
            raise GptlabError(
                f"cannot write to the cache {directory.parent}: {error.strerror or error}. "
                "Free some space, as `gptlab cache --clear` does, or set GPTLAB_CACHE_DIR to "
                "another directory."
            ) from None
        disk_cache.trim_cache(limit)
    return is_built


def _build_atomically(directory: Path, build: Callable[[Path], Any]) -> None:
    partial = directory.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed job
    partial.mkdir()
    try:
        build(partial)
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        partial.rename(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@functools.cache
def _compute_code_digest() -> str:
    """Return a hash of this package's source, so that editing it invalidates every entry."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return compute_digest(list(map(compute_file_digest, paths)))
