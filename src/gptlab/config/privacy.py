"""Redaction of directory names from settings that are uploaded."""

import re
from typing import Any

from gptlab.config.identity import compute_digest

# From a slash that begins a word to the last slash before an arm's next `key=`.
_DIRECTORY_PATTERN = re.compile(r"(?<![\w.~/*?)\]-])(?:~[\w.-]*)?/(?:(?:(?! [\w.]+=).)*/)?")


def redact_paths(value: Any) -> Any:
    """Replace the directories of each absolute path in `value` with a short hash."""
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_paths(item) for item in value]
    if isinstance(value, str):
        return _DIRECTORY_PATTERN.sub(lambda match: f"<{compute_digest(match[0])[:4]}>", value)
    return value
