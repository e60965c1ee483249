"""Opens plain files, compressed files and the members of zip and tar archives."""

__lazy_modules__ = ["fsspec.compression", "fsspec.utils"]  # a cached corpus needs neither

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from gptlab.config.schema import DataConfig
from gptlab.data.sources.files import get_sort_key, is_hidden
from gptlab.errors import GptlabError

# A file may decompress to the larger of these limits: a multiple of its size, and characters.
MAX_EXPANSION_RATIO, ALWAYS_UNPACKED = 200, 100 * 10**6
PARQUET_START = b"PAR1\x15"
LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"
ZSTD_OPTIONS = {100: 31}  # ZSTD_d_windowLogMax: allow `zstd --long=31`, a window of up to 2 GiB
CORRUPTION_ERRORS = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError),
)


class DecompressionBudget:
    """The number of characters that a file on disk may still decompress to, over all members."""

    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        self.remaining = self.limit = max(ALWAYS_UNPACKED, MAX_EXPANSION_RATIO * size)

    def consume_characters(self, characters: int) -> None:
        self.remaining -= characters
        if self.remaining < 0:
            raise GptlabError(
                f"{self.path} unpacks to over {self.limit:,} characters, the limit for its size: "
                "if that is right, unpack it and give the plain file."
            )


@dataclass(frozen=True, eq=False)
class File:
    """A file or an archive member, such as books.zip/one.txt. `size` is before decompression."""

    path: Path
    size: int
    open_packed: Callable[[], AbstractContextManager[IO[bytes]]]
    budget: DecompressionBudget
    encoding: str
    is_legacy: bool

    @property
    def compression(self) -> str | None:
        name = infer_compression(self.path.name.lower().replace(".tgz", ".gz"))
        return None if name == "zip" else name  # a zip inside a zip is not opened

    @property
    def suffix(self) -> str:
        """The lower-case suffix of the decompressed file."""
        return (self.path.with_suffix("") if self.compression else self.path).suffix.lower()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _translate_read_errors(self.path), self.open_packed() as packed:
            # Parquet compresses its own pages, and is sometimes named after that.
            head = packed.read(len(LFS_POINTER_START))
            packed.seek(0)
            if head == LFS_POINTER_START and not self.is_legacy:
                raise GptlabError(f"{self.path} is a Git LFS pointer: run `git lfs pull` first.")
            if head.startswith(PARQUET_START):
                yield packed
            elif self.compression == "zstd":
                yield compr["zstd"](packed, options=ZSTD_OPTIONS)
            else:
                yield compr[self.compression](packed, mode="rb")

    def read_head(self) -> bytes:
        with self.open() as stream:
            return stream.read(4096)

    def is_columnar(self) -> bool:
        return self.suffix in (".parquet", ".arrow") or self.read_head().startswith(PARQUET_START)

    def copy_for_scan(self, **changes: Any) -> "File":
        """Return a copy for an additional pass, which leaves this file's budget unchanged."""
        return replace(self, budget=copy(self.budget), **changes)


def open_file(path: Path, config: DataConfig) -> File:
    """Return the file at `path`, after checking that it is readable and not a Git LFS pointer."""
    settings = DecompressionBudget(path), config.encoding, config.reader == "legacy"
    file = File(path, path.stat().st_size, lambda: path.open("rb"), *settings)
    file.read_head()
    return file


def expand_archives(paths: list[Path], config: DataConfig, spool: IO[bytes]) -> list[File]:
    """Return `paths` as sorted files, with each archive replaced by its visible members.

    Tar archives are decompressed to the temporary file `spool`, for random access.
    """
    open_zip = lru_cache(maxsize=1)(zipfile.ZipFile)  # a directory may have thousands

    def open_zip_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return open_zip(path).open(member)
        except RuntimeError:
            raise GptlabError(
                f"{path} is encrypted or uses an unsupported compression method: unpack it."
            ) from None

    def list_members(file: File) -> list[tuple[str, int, Any]]:
        if file.suffix == ".zip":
            members = (m for m in open_zip(file.path).infolist() if not m.is_dir())
            return [
                (m.filename, m.file_size, partial(open_zip_member, file.path, m)) for m in members
            ]
        start = spool.seek(0, os.SEEK_END)
        with file.open() as stream:
            while chunk := stream.read(2**20):
                file.copy_for_scan().budget.consume_characters(spool.tell() - start)
                spool.write(chunk)
        spool.seek(start)
        tar = tarfile.TarFile(fileobj=spool)
        return [(m.name, m.size, partial(tar.extractfile, m)) for m in tar if m.isfile()]

    files = []
    for file in (open_file(path, config) for path in paths):
        suffix = file.path.suffix.lower()
        if suffix not in (".zip", ".tgz") and file.suffix != ".tar":
            files.append(file)
            continue
        with _translate_read_errors(file.path):
            members = list_members(file)
        for name, size, opener in members:
            if not any(map(is_hidden, (path := Path(name.lstrip("/"))).parts)):
                files.append(replace(file, path=file.path / path, size=size, open_packed=opener))
    if not files:
        raise GptlabError(f"{paths[0]} is empty: it has no files to read.")
    return sorted(files, key=lambda file: get_sort_key(file.path, natural=not file.is_legacy))


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # ZstdError is matched by name, because Python 3.12 has no `compression.zstd` to import.
        if not isinstance(error, CORRUPTION_ERRORS) and type(error).__name__ != "ZstdError":
            raise
        if cause := getattr(error, "strerror", None):
            raise GptlabError(f"cannot read {path}: {cause}.") from None
        raise GptlabError(
            f"{path} is cut short, damaged or not what its name says ({error}): "
            "fetch it again, or correct its suffix."
        ) from None
