"""Concatenates documents into one running text, with an empty chunk after each document."""

import re
from collections.abc import Iterable, Iterator

from gptlab.data.text import END, realign_chunks

END_OF_TEXT_MARKER = "<|endoftext|>"  # separates the documents of one file in public corpora
Documents = Iterable[Iterable[str]]


def concatenate_documents(documents: Documents, end_of_text: bool) -> Iterator[str]:
    marked = map(_split_at_markers, documents)
    return _join_with_end_markers(marked) if end_of_text else _join_with_newlines(marked)


def _join_with_newlines(documents: Documents) -> Iterator[str]:
    """Start each document on a new line, and keep `END_OF_TEXT_MARKER` as text."""
    last = ""
    for document in documents:
        for index, chunk in enumerate(filter(None, document)):
            if last and index == 0:
                yield from [""] if last.endswith("\n") else ["\n", ""]
            yield (last := chunk)
    if last:
        yield ""


def _join_with_end_markers(documents: Documents) -> Iterator[str]:
    """Strip each document and append `END`. `END_OF_TEXT_MARKER` also ends a document."""
    for document in documents:
        started, spaces = False, ""
        for chunk in document:
            if chunk == END_OF_TEXT_MARKER:
                yield from [END, ""] * started
                started, spaces = False, ""
            elif words := chunk.rstrip():
                yield spaces + words if started else words.lstrip()
                started, spaces = True, chunk[len(words) :]
            else:
                spaces += chunk
        yield from [END, ""] * started


def _split_at_markers(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the same text, with each `END_OF_TEXT_MARKER` as a separate chunk."""
    for chunk in realign_chunks(chunks, _find_partial_marker):
        yield from re.split(f"({re.escape(END_OF_TEXT_MARKER)})", chunk)


def _find_partial_marker(text: str) -> int:
    index = text.rfind(END_OF_TEXT_MARKER[0], 1 - len(END_OF_TEXT_MARKER))
    return index if index >= 0 else len(text)
