"""Decodes a file's bytes to normalised text."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from gptlab.data import text
from gptlab.data.sources.binary import BINARY_SUFFIXES, reject_binary_file
from gptlab.data.sources.unpacking import File
from gptlab.errors import GptlabError


def choose_encoding(file: File) -> File:
    """Return `file`, as UTF-8 if it is that: `data.encoding` would turn it into mojibake."""
    try:
        is_utf8 = codecs.lookup(file.encoding).name.startswith("utf-8")
    except LookupError:
        return file  # `decode_file` reports it
    if is_utf8 or file.is_legacy or file.is_columnar() or not _is_mostly_utf8(file):
        return file
    return replace(file, encoding="utf-8")


def read_chunks(file: File, allow_nul: bool = False) -> Iterator[str]:
    for chunk in text.realign_chunks(decode_file(file, allow_nul), _find_last_base_character):
        yield unicodedata.normalize("NFC", chunk)


def read_lines(file: File, limit: int, allow_nul: bool = False) -> Iterator[list[str]]:
    """Yield batches of normalised lines, and reject a line of over `limit` characters."""
    line_count = 0
    for lines in text.split_chunks(read_chunks(file, allow_nul), "\n", limit):
        if len(longest := max(lines, key=len)) > limit:
            raise GptlabError(
                f"{file.path}, line {line_count + lines.index(longest) + 1}, is over the limit of "
                f"{limit:,} characters: split it, or read the file as running text with data=text."
            )
        yield lines
        line_count += len(lines)


def decode_file(file: File, allow_nul: bool = False) -> Iterator[str]:
    """Yield chunks of the text, with universal newlines and without BOMs.

    `allow_nul` accepts isolated NULs, but not as many as UTF-16 has.
    """
    path, encoding, position = file.path, file.encoding, 0
    if file.suffix in BINARY_SUFFIXES:
        reject_binary_file(file)
    try:
        with file.open() as raw, io.TextIOWrapper(raw, encoding) as stream:
            try:
                while chunk := stream.read(text.CHUNK_SIZE):
                    if "\0" in chunk and not (allow_nul and chunk.count("\0") < len(chunk) / 10):
                        reject_binary_file(file)
                        position += chunk.index("\0")
                        raise GptlabError(
                            f"{path} has a NUL at character {position:,}: remove it or, if the "
                            "file is UTF-16, add data.encoding=utf-16-le or utf-16-be."
                        )
                    file.budget.consume_characters(len(chunk))
                    if not file.is_legacy:  # concatenated files keep their BOMs
                        yield chunk.replace("\ufeff", "")
                    else:
                        yield chunk if position else chunk.removeprefix("\ufeff")
                    position += len(chunk)
            except UnicodeDecodeError as error:
                reject_binary_file(file)
                offset = raw.tell() - len(error.object) + error.start
                advice = "Name its encoding, as in data.encoding=cp1252 or utf-16"
                if _is_mostly_utf8(file):
                    advice = "The rest is mostly UTF-8, so correct or remove the invalid bytes"
                raise GptlabError(
                    f"{path} is not {encoding}: byte {offset:,} is "
                    f"{error.object[error.start]:#04x}. {advice}."
                ) from None
    except UnicodeError as error:
        reject_binary_file(file)
        raise GptlabError(f"{path} is not {encoding}: {error}. Check data.encoding.") from None
    except LookupError:
        raise GptlabError(
            f"data.encoding={encoding} is not a text encoding: try utf-8, cp1252 or utf-16."
        ) from None


def _is_mostly_utf8(file: File) -> bool:
    """Return whether `file` has more valid multi-byte UTF-8 characters than invalid bytes."""
    decoder, budget = codecs.getincrementaldecoder("utf-8")("ignore"), file.copy_for_scan().budget
    valid_count = invalid_count = 0
    with file.open() as stream:
        while chunk := stream.read(2**20):
            budget.consume_characters(len(decoded := decoder.decode(chunk)))
            valid_count += len(decoded) - len(decoded.encode("ascii", "ignore"))
            invalid_count += len(chunk) - len(decoded.encode())
    return valid_count > invalid_count


def _find_last_base_character(text: str) -> int:
    """Return the last index that is not a combining mark or a trailing Hangul jamo."""
    for index in reversed(range(len(text))):
        if unicodedata.category(text[index])[0] != "M" and not "\u1160" <= text[index] <= "\u11ff":
            return index
    return 0
