"""Collects the distinct characters of a text."""

import sys

import numpy as np


def to_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class Alphabet:
    def __init__(self) -> None:
        self._present = np.zeros(sys.maxunicode + 1, bool)
        self._known_ascii = b""

    def add_text(self, utf8: bytes) -> None:
        # Most text is mostly ASCII, which is far quicker to delete than to look up.
        if others := utf8.translate(None, self._known_ascii):
            self._present[to_code_points(others.decode())] = True
            self._known_ascii = bytes(self._present[:128].nonzero()[0].astype(np.uint8))

    def get_characters(self) -> str:
        """Return the sorted characters, without the NUL that terminates items."""
        return "".join(map(chr, np.flatnonzero(self._present))).removeprefix("\0")
