"""metrics.csv: one row for each logged step."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from gptlab.store.files import translate_write_errors, write_text


class Row(NamedTuple):
    step: int
    tokens: int
    seconds: float
    train_loss: float
    val_loss: float | None
    lr: float
    grad_norm: float
    logged: Mapping[str, float] = MappingProxyType({})
    """Additional columns, logged by callbacks and the module."""

    def to_dict(self) -> dict[str, Any]:
        """Return the non-empty cells by column."""
        cells = dict(self.logged) | dict(zip(COLUMNS, self, strict=False))
        return {name: value for name, value in cells.items() if value is not None}

    def get_metric(self, column: str) -> float | None:
        return getattr(self, column) if column in COLUMNS else self.logged.get(column)

    @classmethod
    def from_line(cls, header: list[str], line: str) -> "Row":
        pairs = zip(header, line.split(","), strict=False)
        cells: dict[str, Any] = {name: float(cell) for name, cell in pairs if cell}
        step, tokens, *rest = (cells.pop(name, None) for name in COLUMNS)
        metrics: list[Any] = [int(step), int(tokens), *rest, cells]
        return cls(*metrics)


COLUMNS = Row._fields[:-1]


class MetricsFile:
    """Rows are appended while others read, so an unterminated last line is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def read_rows(self) -> list[Row]:
        header, lines = self._read_whole_lines()
        return [Row.from_line(header, line) for line in lines]

    def read_last_row(self) -> Row | None:
        """Return the last row, in constant time."""
        header, lines = self._read_whole_lines(only_last=True)
        return Row.from_line(header, lines[-1]) if lines else None

    def read_columns(self) -> list[str]:
        return self._read_whole_lines(only_last=True)[0]

    def truncate_to_step(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to write again."""
        self.write_rows([row for row in self.read_rows() if row.step <= step])

    def write_rows(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*COLUMNS, *(n for row in rows for n in row.logged)]))
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(self._columns)
        write_text(self.path, header.getvalue() + self._format_lines(rows))

    def append_row(self, *rows: Row) -> None:
        self._columns = self._columns or self.read_columns()
        if not self._columns or any(row.logged.keys() - self._columns for row in rows):
            return self.write_rows([*self.read_rows(), *rows])
        with translate_write_errors(self.path), self.path.open("ab") as file:
            file.write(self._format_lines(rows).encode())

    def sync_file(self) -> None:
        """Flush the rows to disk, so that no checkpoint is ahead of them after a power loss."""
        with translate_write_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _format_lines(self, rows: Iterable[Row]) -> str:
        cells = (row.to_dict() for row in rows)
        return "".join(",".join(str(row.get(c, "")) for c in self._columns) + "\n" for row in cells)

    def _read_whole_lines(self, only_last: bool = False) -> tuple[list[str], list[str]]:
        """Return the column names and the complete data lines."""
        if not self.path.exists():
            return [], []
        with self.path.open("rb") as file:
            header = next(csv.reader([file.readline().decode()]), [])
            last_two = os.fstat(file.fileno()).st_size - 64 * len(header)
            if only_last and last_two > file.tell():
                file.seek(last_two)
                file.readline()  # a partial line
            return header, file.read().decode().split("\n")[:-1]
