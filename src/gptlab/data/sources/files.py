"""Expands a file, a directory or a glob to a list of files."""

import glob
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from gptlab.errors import GptlabError
from gptlab.store.files import get_cache_directory
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import SweepDirectory

HIDDEN_ON_WINDOWS = ("Thumbs.db", "desktop.ini")
BRACES = re.compile(r"\{([^{}]*,[^{}]*)}")


def find_files(pattern: str, key: str) -> list[Path]:
    """Return the sorted, distinct files of `pattern`. `key` names the setting in errors."""
    path = Path(pattern)
    if path.is_file():
        return [path]
    visited = {get_cache_directory().resolve()}
    matches = [path] if path.exists() else _expand_glob(path)
    files = [file for match in sorted(matches) for file in _walk_files(match, visited)]
    if not files:
        problem = "has no files to read" if matches else "matches no file"
        raise GptlabError(f"{key}={pattern} {problem}: give a text file, a directory or a glob.")
    return sorted(files, key=get_sort_key)


def get_sort_key(path: Path, natural: bool = True) -> list[tuple[str, str]]:
    """Return a key that sorts by name. With `natural`, chapter2 precedes chapter10."""
    names = (unicodedata.normalize("NFC", part) for part in path.parts)
    return [(re.sub("[0-9]+", lambda m: m[0].zfill(30 * natural), name), name) for name in names]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in HIDDEN_ON_WINDOWS


def _expand_glob(pattern: Path) -> list[Path]:
    """Return the matches outside run directories. Existing directories are taken literally."""
    if match := BRACES.search(text := str(pattern)):
        options = (
            text[: match.start()] + each + text[match.end() :] for each in match[1].split(",")
        )
        return [path for option in options for path in _expand_glob(Path(option))]
    root = next(parent for parent in pattern.parents if parent.exists())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    paths = map(Path, names)
    return [root / p for p in paths if not any(_is_output(root / up) for up in p.parents[:-1])]


def _walk_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    resolved = path.resolve()
    if resolved in visited or path.name in HIDDEN_ON_WINDOWS:
        return
    visited.add(resolved)
    if path.is_file():
        yield path
    elif path.is_dir() and not _is_output(path):
        for entry in sorted(path.iterdir()):
            if not is_hidden(entry.name):
                yield from _walk_files(entry, visited)


def _is_output(directory: Path) -> bool:
    """Return whether `directory` is a run or a sweep, whose samples must not be trained on."""
    run = RunDirectory(directory)
    return (run.exists() and run.has_config()) or SweepDirectory(directory).exists()
