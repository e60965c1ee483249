"""Prints untrusted text to a terminal safely."""

import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters as hex escapes, so that no terminal runs them."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_line(text: str = "") -> None:
    """Print a line. If the reader has closed the pipe, discard all further output."""
    try:
        print(escape_control_characters(text), flush=True)
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
