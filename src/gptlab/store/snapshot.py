"""Snapshots of the user's files, and an import hook that runs code from them.

A module keeps its original `__file__`, so tracebacks and paths relative to it still work.
"""

import builtins
import io
import linecache
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

from gptlab.errors import GptlabError
from gptlab.store.files import translate_write_errors

MAX_INPUT_BYTES = 2**20
"""Larger files that custom code reads are hashed, but not copied."""
PARENT = "__parent__"
"""Stands for `..` in a stored snapshot."""


def to_snapshot_name(path: str | os.PathLike[str]) -> str:
    """Return `path` relative to the working directory, with symlinked directories resolved."""
    return os.path.relpath(Path(path).parent.resolve() / Path(path).name)


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The content of each file, by `to_snapshot_name`."""
    commit: str | None = None
    """The git commit that the files are from, apart from uncommitted edits."""

    @classmethod
    def from_directory(cls, directory: Path) -> "Snapshot":
        paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
        names = (str(path.relative_to(directory)).replace(PARENT, "..") for path in paths)
        return cls({name: path.read_bytes() for name, path in zip(names, paths, strict=True)})

    def write_directory(self, directory: Path) -> None:
        """Replace `directory` with the files, so that a kill never leaves only some of them."""
        if not self.files or Snapshot.from_directory(directory).files == self.files:
            return
        partial = directory.with_name(f".{directory.name}.partial")
        with translate_write_errors(directory):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            for name, content in self.files.items():
                path = partial.joinpath(*(PARENT if p == ".." else p for p in Path(name).parts))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            removed = directory.with_name(f".{directory.name}.removed")
            shutil.rmtree(removed, ignore_errors=True)
            if directory.exists():
                directory.rename(removed)
            partial.rename(directory)
            shutil.rmtree(removed, ignore_errors=True)

    @contextmanager
    def serve_modules(self) -> Iterator["_SnapshotFinder"]:
        """Make the import system find the snapshot's modules in place of those on disk."""
        finder = _SnapshotFinder(self.files)
        sys.meta_path = [finder, *sys.meta_path]  # a new list, as another thread may be importing
        try:
            yield finder
        finally:
            sys.meta_path = [other for other in sys.meta_path if other is not finder]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `import` and `open` read the snapshot, even for modules imported earlier."""
        edited = {name: data for name, data in self.files.items() if not _has_content(name, data)}
        with self.serve_modules() as finder, ExitStack() as stack:
            imported = finder.unload_modules()
            stack.callback(sys.modules.update, imported)
            stack.callback(finder.unload_modules)
            if edited:
                stack.enter_context(_redirect_reads(edited))
            yield


def find_snapshot_spec(name: str, directories: Sequence[str] | None) -> ModuleSpec | None:
    """Return the spec of the module `name`, if a snapshot that is being served has it."""
    finders = (finder for finder in sys.meta_path if isinstance(finder, _SnapshotFinder))
    return next(filter(None, (finder.find_spec(name, directories) for finder in finders)), None)


class _SnapshotFinder:
    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        paths = [Path(name).absolute() for name in files if name.endswith(".py")]
        self.stems = {path.parent.name if path.stem == "__init__" else path.stem for path in paths}

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if (stem := name.rpartition(".")[2]) not in self.stems:
            return None
        for origin in self._list_origins(stem, path):
            if (content := self.files.get(to_snapshot_name(origin))) is not None:
                loader: Any = _SnapshotLoader(name, str(origin), content)
                return spec_from_file_location(name, origin, loader=loader)
        return None

    def unload_modules(self) -> dict[str, ModuleType]:
        """Remove and return the imported packages that have a module in the snapshot."""
        packages = {
            name.partition(".")[0]
            for name, module in list(sys.modules.items())
            if name.rpartition(".")[2] in self.stems
            and to_snapshot_name(getattr(module, "__file__", None) or ".") in self.files
        }
        packages.discard("gptlab")  # a revision of its own checkout has `gptlab.conf`
        names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    def _list_origins(self, stem: str, path: Sequence[str] | None) -> Iterator[Path]:
        """Yield the possible files of a module, up to the directory that has it on disk."""
        for directory in sys.path if path is None else path:
            yield Path(directory, stem, "__init__.py").absolute()
            yield Path(directory, f"{stem}.py").absolute()
            if getattr(PathFinder.find_spec(stem, [directory]), "loader", None):
                return
        for finder in sys.meta_path if path is None else ():  # an editable install's
            spec = None if isinstance(finder, _SnapshotFinder) else finder.find_spec(stem, None)
            yield from [Path(spec.origin)] if spec and spec.origin else ()


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self.content = content

    def get_data(self, path: str) -> bytes:
        return self.content if path == self.path else super().get_data(path)

    def get_code(self, _: str) -> CodeType:
        """Compile without a bytecode cache, and give the source to tracebacks and `inspect`."""
        lines = decode_source(self.content).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.content), None, lines, self.path
        return compile(self.content, self.path, "exec", dont_inherit=True)


@contextmanager
def _redirect_reads(files: dict[str, bytes]) -> Iterator[None]:
    """Make `open` read `files`, and raise if code reads one of them from disk in another way."""
    open_from_disk, contents = io.open, {os.path.realpath(name): files[name] for name in files}

    def open_from_snapshot(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        content = None if isinstance(file, int) else contents.get(os.path.realpath(file))
        if content is None or set(mode) & set("wax+"):
            return open_from_disk(file, mode, *args, **kwargs)
        sys.audit("open", file, "snapshot", os.O_RDONLY)  # for `record_external_inputs`
        with tempfile.TemporaryFile() as copy:  # numpy needs a file descriptor
            copy.write(content)
            copy.seek(0)
            return open_from_disk(os.dup(copy.fileno()), mode, *args, **kwargs)

    def reject_direct_read(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and contents and args[1] != "snapshot" and not isinstance(args[0], int):
            path, is_read = os.path.realpath(os.fsdecode(args[0])), not args[2] & os.O_ACCMODE
            if is_read and path in contents and not path.endswith(".py"):
                raise GptlabError(f"{path} differs from this job's snapshot: read it with open().")

    sys.addaudithook(reject_direct_read)
    try:
        with (
            patch.object(builtins, "open", open_from_snapshot),
            patch.object(io, "open", open_from_snapshot),
        ):
            yield
    finally:
        contents.clear()  # an audit hook cannot be removed


def _has_content(name: str, content: bytes) -> bool:
    return Path(name).is_file() and Path(name).read_bytes() == content
