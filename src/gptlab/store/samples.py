"""Encoding of items, which may contain line breaks, as one line each."""

import json
from contextlib import suppress


def to_line(item: str) -> str:
    """Return `item`, as a JSON string if it has a line break or would be decoded as one."""
    needs_quotes = "\n" in item or from_line(item) != item
    return json.dumps(item, ensure_ascii=False) if needs_quotes else item


def from_line(line: str) -> str:
    if line.startswith('"') and r"\n" in line:
        with suppress(ValueError):
            return json.loads(line)
    return line
