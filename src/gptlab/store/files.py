"""Atomic writes, format versions and directory locks."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import IO, Any

import filelock
import platformdirs

from gptlab.errors import GptlabError

FORMAT = 2
"""The version of run directories, sweep directories and checkpoints."""

LOCK = ".gptlab.lock"


def get_cache_directory() -> Path:
    path = os.environ.get("GPTLAB_CACHE_DIR") or platformdirs.user_cache_path("gptlab")
    return Path(path).expanduser().absolute()


def make_output_path(name: str) -> Path:
    """Return a unique, timestamped path under outputs/."""
    safe_name = re.sub(r"[^\w.-]", "_", name)
    return Path.cwd() / "outputs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{safe_name}-{token_hex(2)}"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Name the file and the remedy if the disk is full or read-only."""
    try:
        yield
    except OSError as error:
        raise GptlabError(
            f"cannot write {path}: {error.strerror or error}. "
            "Free some space or use a writable directory, and run the command again."
        ) from None


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once it is completely written."""
    partial = path.with_name(f".{path.name}.partial")
    with translate_write_errors(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with open_atomically(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that gptlab wrote, in a supported format."""
    record = None
    with suppress(ValueError):
        record = json.loads(path.read_bytes())
    return check_format(record, path)


def check_format(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise GptlabError(f"{path} is damaged, or gptlab did not write it.")
    if record["format"] > FORMAT:
        raise GptlabError(f"{path} has format {record['format']}: upgrade gptlab to open it.")
    return record


def reject_foreign_directory(directory: Path, marker: str, kind: str) -> None:
    """Raise GptlabError if `directory` is not empty and lacks the file `marker`."""
    if not directory.exists() or (directory / marker).exists():
        return
    leftovers = (LOCK, f".{marker}.partial")  # of a kill before the marker was written
    if not directory.is_dir() or any(entry.name not in leftovers for entry in directory.iterdir()):
        problem = f"{directory} is not empty and is not a gptlab {kind}"
        raise GptlabError(f"{problem}: choose a new directory.")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it exclusively. The OS releases the lock of a dead process."""
    lock = filelock.FileLock(directory / LOCK, timeout=1)
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            problem = f"{directory} is in use by another gptlab process"
            raise GptlabError(f"{problem}: wait for it, or choose another out.") from None
    try:
        yield
    finally:
        lock.release()
