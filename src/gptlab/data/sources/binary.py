"""Detects binary files and names their type."""

import codecs
import re
from contextlib import suppress

import filetype

from gptlab.data.sources.unpacking import File
from gptlab.errors import GptlabError

TOKEN_SUFFIXES = (".bin", ".ids", ".npy", ".tok", ".tokens")
BINARY_SUFFIXES = (*TOKEN_SUFFIXES, ".pdf")  # checked before reading, since they may decode
ARCHIVES = ("7z", "bz2", "gz", "lz4", "rar", "tar", "xz", "zip", "zst")
CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1a\x1c-\x1f]")


def is_binary(file: File) -> bool:
    """Return whether `file` is neither a table nor text in any encoding."""
    head = file.read_head()
    if file.is_columnar() or _can_be_text(head):
        return False
    with suppress(UnicodeError, LookupError):  # control characters alone do not make it binary
        text = codecs.getincrementaldecoder(file.encoding)().decode(head)
        return "\0" in text or file.suffix in BINARY_SUFFIXES
    return True


def reject_binary_file(file: File) -> None:
    """Raise unless `file` may be text in some encoding."""
    head = file.read_head()
    if _can_be_text(head):
        return
    kind = filetype.guess(head)
    if file.is_columnar():
        description, advice = "a table", "name its data.column"
    elif file.suffix in (".ckpt", ".pt", ".pth", ".safetensors"):
        description, advice = "tensors, such as token ids or weights", "give the text itself"
    elif kind and kind.extension in ARCHIVES:
        description, advice = f"a {kind.extension} archive", "unpack it and give the text inside"
    elif kind:
        description, advice = f"a {kind.extension} file", "give its text, as plain text or CSV"
    elif file.suffix in TOKEN_SUFFIXES:
        description, advice = "token ids", "give them to data=tokens"
    else:
        description, advice = "binary data", "give the text itself"
    raise GptlabError(f"{file.path} seems to be {description}, not text: {advice}.")


def _can_be_text(head: bytes) -> bool:
    if head.startswith(b"%PDF"):
        return False
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return True
    if len(CONTROL.findall(head.decode("latin-1"))) <= 1 + len(head) // 100:
        return True
    # Any bytes decode as UTF-16, but only text has spaces and no control characters.
    texts = (head.decode(wide, "replace") for wide in ("utf-16-le", "utf-16-be", "utf-32-le"))
    return any(
        not CONTROL.search(text) and text.count(" ") + text.count("\n") > len(text) / 100
        for text in texts
    )
