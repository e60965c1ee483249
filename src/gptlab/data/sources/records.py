"""Selects `data.column` from a possibly nested JSON or Parquet record."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gptlab.data.text import normalise_text, validate_text
from gptlab.errors import GptlabError

MAX_ROW = 50_000_000  # characters; one row may hold a whole book
EACH = "[]"  # `names[]` gives one value per element; `names` joins the elements with newlines


@dataclass
class ColumnSelector:
    """Extracts the text of `column` from records, and counts the values that have none."""

    column: str | None
    location: str = ""  # of the current record
    text_count: int = 0
    empty_count: int = 0
    invalid_count: int = 0
    first_problem: str = ""

    def extract_values(self, record: Any, location: str) -> list[str]:
        """Return the non-blank values of `column`, or `record` itself if it is a string."""
        self.location = location
        is_value = isinstance(record, str | None)
        if self.column is None and not is_value:
            raise GptlabError(
                f"{location} is a table's row, with {_format_keys(record)}: select a column with "
                "data.column=NAME, or rename the file to .txt to read it as plain text."
            )
        values = self._select(record, "" if is_value else str(self.column))
        if self.invalid_count >= 10_000 and not self.text_count:  # do not read a large file in vain
            self.check_invalid_share()
        return [value for value in values if value.strip()]

    def check_invalid_share(self) -> None:
        if self.invalid_count >= max(1, self.text_count):
            total = self.invalid_count + self.text_count
            raise GptlabError(
                f"{self.first_problem}\n{self.invalid_count:,} of {total:,} values have no text."
            )

    def _select(self, value: Any, path: str) -> list[str]:
        """Return the values at `path`, the remaining suffix of `column`."""
        if value is None or value != value:  # NaN is pandas' empty value
            self.empty_count += 1
            return []
        if isinstance(value, dict) and path in value:
            return self._select(value[path], "")
        if path.startswith(EACH) and isinstance(value, dict | list):
            rest = path.removeprefix(EACH).removeprefix(".")
            return self._select_each(value.values() if isinstance(value, dict) else value, rest)
        if isinstance(value, list):
            index, _, rest = path.partition(".")
            if not path and {str, dict} == set(map(type, value)):  # spans of one formatted text
                spans = (span if isinstance(span, str) else span.get("text") for span in value)
                return ["".join(self._select_each(spans, ""))]
            if not index.isdecimal():
                lines = self._select_each(value, path)
                return lines if EACH in path else ["\n".join(lines)]
            if int(index) < len(value):
                return self._select(value[int(index)], rest)
        if isinstance(value, dict) and (step := split_column_path(list(value), path)):
            return self._select(value[step[0]], step[1])
        if isinstance(value, dict) and not path and value.keys() >= {"type", "text"}:
            return self._select(value["text"], "")  # a content part of a chat message
        try:
            text = self._convert_value(value, path)
        except GptlabError as error:
            self.invalid_count += 1
            self.first_problem = self.first_problem or str(error)
            return []
        self.text_count += bool(text)
        self.empty_count += not text
        return [text]

    def _select_each(self, elements: Iterable[Any], path: str) -> list[str]:
        return [text for element in elements for text in self._select(element, path)]

    def _convert_value(self, value: Any, path: str) -> str:
        column, location = self.column, self.location
        if path:
            raise GptlabError(
                f"{location} has no data.column={column}: it has {_format_keys(value)}."
            )
        if isinstance(value, dict):
            raise GptlabError(
                f"{location} has {_format_keys(value)} in {column!r}: choose one with "
                f"data.column={column}.NAME, or take each with data.column={column}{EACH}."
            )
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):
                value = value.decode()
        if isinstance(value, bool | bytes | tuple):
            raise GptlabError(f"{location} has no text in {column!r}: choose another data.column.")
        return validate_text(str(value), location)


def split_column_path(names: list[str], path: str) -> tuple[str, str] | None:
    """Return the longest of `names` that `path` starts with, and the rest of `path`."""
    for name in sorted(names, key=len, reverse=True):
        rest = path.removeprefix(spelling := normalise_text(name))
        if path == spelling or (rest != path and rest.startswith((".", EACH))):
            return name, rest.removeprefix(".")
    return None


def format_names(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "nothing"


def _format_keys(value: Any) -> str:
    keys = map(str, range(len(value))) if isinstance(value, list) else ()
    return format_names(list(value if isinstance(value, dict) else keys))
