"""Streams one column of a CSV file, selected by name or by index."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from gptlab.data.sources.records import MAX_ROW, format_names
from gptlab.data.sources.text_files import read_lines
from gptlab.data.sources.unpacking import File
from gptlab.errors import GptlabError

HEADER_SEARCH_LINES = 20  # a title or notes may precede the header
QUOTED_VALUE = re.compile(r'"(?:[^"]|"")*+"')


def read_csv_values(file: File, column: str, quoting: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and the value of `column` for each row."""
    csv.field_size_limit(MAX_ROW)
    path, header = file.path, None
    lines = _read_lines(file)
    top = list(islice(lines, HEADER_SEARCH_LINES))
    # A single-column .tsv has no tab to detect, and its commas are text.
    is_tsv = file.suffix == ".tsv" and (column == "0" or f"{column}\n" in top)
    delimiters = "\t" if is_tsv else ",;\t|"
    if column.isdecimal() and (layout := _detect_layout(path, top, int(column), delimiters)):
        start, index, (delimiter, width) = 0, int(column), layout
    else:
        start, delimiter, header = _find_header(path, top, column, delimiters)
        index, width = header.index(column), len(header)
    if quoting == "auto" and delimiter == "\t" and not file.is_legacy:
        quoting = _detect_quoting(file.copy_for_scan(), start, index, width)
    rows = csv.reader(
        chain(top[start:], lines),
        delimiter=delimiter,
        quotechar=None if quoting == "none" else '"',
        skipinitialspace=True,
        strict=True,
    )
    number = start + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and (width == 1 or cells[:width] != header):  # concatenation repeats it
                if len(cells) < width or any(cells[width:]):
                    raise GptlabError(
                        f"{path}, line {number}, does not fit the other rows (fields: "
                        f"{len(cells)}, not {width}): put values that contain {delimiter!r} in "
                        "double quotes, and remove lines that are not rows."
                    )
                yield number, cells[index]
            number = start + 1 + rows.line_num
    except csv.Error as error:
        raise GptlabError(
            f"{path}, line {number}, is not CSV ({error}): close each double quote and write "
            "one inside a quoted value twice, or add data.quoting=none if quotes are plain text."
        ) from None


def _read_lines(file: File) -> Iterator[str]:
    return (line + "\n" for batch in read_lines(file, MAX_ROW, allow_nul=True) for line in batch)


def _detect_quoting(file: File, start: int, index: int, width: int) -> str:
    """Return the `data.quoting` that fits all of a tab-separated file, or raise if both do."""
    first_quoted, has_literal_quote, has_doubled_quote, has_unquoted_value = 0, False, False, False
    field_counts = set()
    for number, line in enumerate(islice(_read_lines(file), start, None), start + 1):
        if line.isspace():
            continue
        cells = line.split("\t")
        if len(cells) < width or "".join(cells[width:]).strip():
            return "csv"  # a quoted value contains a line break or a tab
        field_counts.add(len(cells))
        if cells[index].lstrip().startswith('"'):
            first_quoted = first_quoted or number
        elif cells[index].strip():
            has_unquoted_value = True
        for cell in (cell.strip() for cell in cells if '"' in cell) if '"' in line else ():
            if QUOTED_VALUE.fullmatch(cell):
                has_doubled_quote |= '"' in cell[1:-1]
            else:
                has_literal_quote = True
    suggests_csv = has_doubled_quote or not has_unquoted_value
    # With one column or a varying field count, a line may still be part of a quoted value.
    lines_are_rows = width > 1 and len(field_counts) == 1
    if not first_quoted or (has_literal_quote and lines_are_rows and not suggests_csv):
        return "none"
    if suggests_csv and not has_literal_quote:
        return "csv"
    raise GptlabError(
        f"{file.path}, line {first_quoted}, has a value that starts with a double quote: add "
        "data.quoting=csv if quotes enclose values, or data.quoting=none if they are plain text."
    )


def _find_delimiter(top: list[str], delimiters: str) -> tuple[str, int, list[list[str]]]:
    """Return the delimiter that gives the most rows of one width, that width, and the rows."""
    layouts = []
    # On a tie the first wins, as the least likely to occur inside a value.
    for delimiter in sorted(delimiters, key="\t;|,".index):
        rows = [row for row in csv.reader(top, delimiter=delimiter, skipinitialspace=True) if row]
        widths = Counter(map(len, rows))
        count, width = max(((count, width) for width, count in widths.items()), default=(0, 0))
        if width > 1 or delimiter == delimiters[0]:
            layouts.append((count / len(rows) if width > 1 else 0, delimiter, width, rows))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _detect_layout(
    path: Path, top: list[str], index: int, delimiters: str
) -> tuple[str, int] | None:
    """Return a headerless file's delimiter and width, or None if `index` is a header name."""
    delimiter, width, rows = _find_delimiter(top, delimiters)
    if not rows:
        return ",", index + 1
    names = list(filter(None, rows[0]))
    is_pandas_header = names and names == list(map(str, range(len(names))))
    if is_pandas_header or index >= width:
        return None
    if width > 1 and len(names) == 1 and 1 not in map(_count_filled, rows[1:]):
        raise GptlabError(f"{path} seems to begin with a title, {names[0][:40]!r}: remove it.")
    return delimiter, width


def _find_header(
    path: Path, top: list[str], column: str, delimiters: str
) -> tuple[int, str, list[str]]:
    """Return the number, the delimiter and the names of the first line that has `column`."""
    rows = []
    for number, line in enumerate(top, 1):
        parses = [(number, each, _parse_line(line, each)) for each in delimiters]
        rows.append(max(parses, key=lambda parse: (column in parse[2], len(parse[2]))))
    if not (headers := [row for row in rows if column in row[2]]):
        _, width, parsed = _find_delimiter(top, delimiters)
        parsed = [row for row in parsed if len(row) == width]
        names = max(parsed, key=lambda row: _count_filled(row) > 1, default=[])  # not a title
        raise GptlabError(
            f"{path} has no header with data.column={column} in its first {HEADER_SEARCH_LINES} "
            f"lines: it has {format_names(names)}. If it has no header, count its columns from "
            "data.column=0."
        )
    number, delimiter, names = headers[0]
    if names.count(column) > 1:
        raise GptlabError(f"{path} has more than one column named {column!r}: rename the others.")
    # The match may be a title above a wider header, or a value in the row below the header.
    if (width := _count_filled(names)) == 1 and not column.isdecimal():
        others = [other for other, _, cells in headers if _count_filled(cells) > 1]
    else:
        others = [n for n, _, cells in rows if n == number - 1 and _count_filled(cells) == width]
    if others:
        raise GptlabError(
            f"{path} could have its header on line {number} or line {others[0]}: "
            "check data.column, and remove the lines above the header."
        )
    while not names[-1]:  # a trailing delimiter
        names.pop()
    return number, delimiter, names


def _parse_line(line: str, delimiter: str) -> list[str]:
    return [c.strip() for c in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
