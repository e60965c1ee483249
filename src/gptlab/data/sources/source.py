"""Reads a user's files as a running text or as a list of items."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

from gptlab.config.schema import DataConfig
from gptlab.data.sources.arrow_rows import read_arrow_records
from gptlab.data.sources.csv_rows import read_csv_values
from gptlab.data.sources.documents import concatenate_documents
from gptlab.data.sources.json_rows import JSON_SUFFIXES, read_json_records
from gptlab.data.sources.records import ColumnSelector
from gptlab.data.sources.selection import LEGACY_METADATA
from gptlab.data.sources.text_files import choose_encoding, read_chunks, read_lines
from gptlab.data.sources.unpacking import File
from gptlab.data.text import END, MAX_ITEM, normalise_text
from gptlab.errors import GptlabError

TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
SETTINGS_BYTES = 10**6  # beside plain files, a smaller .json is configuration, not data


class Source:
    """The files of one split, read with the settings of `config`. Errors call them `name`."""

    def __init__(self, name: str, files: list[File], config: DataConfig) -> None:
        self.name, self.config, self.files = name, config, list(map(choose_encoding, files))
        self.selector = ColumnSelector(config.column and normalise_text(config.column))

    def read_chunks(self) -> Iterator[str]:
        """Yield the normalised text, or the items with `END` after each."""
        tables = self._select_tables()
        if self.config.lines:
            for file in tables or self.files:
                lines = read_lines(file, MAX_ITEM)
                for values in batched(self._read_values(file), 256) if tables else lines:
                    if items := END.join(filter(None, map(str.strip, values))):
                        yield items + END
        else:
            rows = ([value] for file in tables for value in self._read_values(file))
            documents = rows if tables else map(read_chunks, self.files)
            yield from concatenate_documents(documents, self.config.end_of_text)
        self.selector.check_invalid_share()

    def get_notes(self) -> list[tuple[str, str]]:
        """Return a label and a line of text for what `read_chunks` skipped or decoded otherwise."""
        notes, selector = [], self.selector
        if count := selector.invalid_count + selector.empty_count:
            example = selector.first_problem and f", such as: {selector.first_problem}"
            notes.append(("skipped", f"{count:,} value{'s' * (count > 1)} without text{example}"))
        if count := sum(file.encoding != self.config.encoding for file in self.files):
            notes.append(("read", f"{count:,} of the files as UTF-8, not {self.config.encoding}"))
        return notes

    def _select_tables(self) -> list[File]:
        """Return the files to read as tables, or none if all files are read as plain text."""
        files = [f for f in self.files if not LEGACY_METADATA.fullmatch(f.path.name)] or self.files
        if self.config.column is not None:
            return files
        tables = [file for file in files if file.suffix in TABLE_SUFFIXES or file.is_columnar()]
        if len(tables) == len(files):
            return tables
        data = [file for file in tables if file.suffix != ".json" or file.size > SETTINGS_BYTES]
        is_mostly_tables = 2 * sum(file.size for file in data) > sum(file.size for file in files)
        if is_mostly_tables or (self.config.lines and tables):
            raise GptlabError(
                f"{self.name} mixes plain files with tables, such as {(data or tables)[0].path}: "
                "choose one kind with a glob such as '**/*.txt', and give tables a data.column."
            )
        return []

    def _read_values(self, file: File) -> Iterator[str]:
        is_columnar = file.is_columnar()
        prefix = f"{file.path}, {'row' if is_columnar else 'line'}"
        for number, record in self._read_records(file):
            for value in self.selector.extract_values(record, f"{prefix} {number},"):
                if is_columnar:  # the other formats are counted as they are decoded
                    file.budget.consume_characters(len(value))
                if self.config.lines and len(value) > MAX_ITEM:
                    raise GptlabError(
                        f"{prefix} {number}, has an item over the limit of {MAX_ITEM:,} "
                        "characters: use data=text or, for a list, data.column=NAME[]."
                    )
                yield value

    def _read_records(self, file: File) -> Iterator[tuple[int, Any]]:
        column = self.selector.column
        if file.is_columnar():
            return enumerate(read_arrow_records(file, column), 1)
        if file.suffix in JSON_SUFFIXES:
            return read_json_records(file, file.suffix == ".json" or not (column or "").isdecimal())
        if column is None:
            raise GptlabError(
                f"{file.path} is a table: select a column with data.column=NAME (0 for the first, "
                "if it has no header), or rename the file to .txt to read it as plain text."
            )
        return read_csv_values(file, column, self.config.quoting)
