"""Reads the rows that `count` or `watch` wrote, as JSON lines or CSV."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TextIO

from headtally.errors import HeadtallyError
from headtally.output.rows import REQUIRED_COLUMNS, ZONE_COLUMN_PREFIXES, Row

_MAX_LINE_LENGTH = 1 << 25  # a row may list every head's position
_DELIMITERS = ",;\t"


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path, self._line_number = path, 0
        self.is_truncated = False
        """Whether a last row that was cut short, as by a kill, was ignored."""

    def __iter__(self) -> Iterator[Row]:
        self._line_number = 0
        with self.path.open(encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            lines = self._read_lines(file)
            first_line = next((line for line in lines if line.strip()), "")
            parse = self._parse_json if first_line.lstrip().startswith("{") else self._parse_csv
            yield from parse(chain([first_line], lines))

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Convert an error about the current row's content to one that gives its line."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, csv.Error) as e:
            reason = f"the field {e} is missing" if isinstance(e, KeyError) else str(e)[:200]
            raise HeadtallyError(f"{self.path}, line {self._line_number}: {reason}") from e

    def _read_lines(self, file: TextIO) -> Iterator[str]:
        while line := file.readline(_MAX_LINE_LENGTH):
            self._line_number += 1
            if len(line) == _MAX_LINE_LENGTH:
                raise ValueError(f"the line is over the limit of {_MAX_LINE_LENGTH:,} characters")
            self._is_terminated = line.endswith(("\n", "\r"))
            yield line

    def _parse_json(self, lines: Iterator[str]) -> Iterator[Row]:
        for line in filter(str.strip, lines):
            try:
                row = json.loads(line)
            except ValueError:
                if self._is_terminated:
                    raise ValueError("not a complete JSON object") from None
                self.is_truncated = True
                return
            yield row

    def _parse_csv(self, lines: Iterator[str]) -> Iterator[Row]:
        header = next(lines)
        for delimiter in _DELIMITERS:  # a spreadsheet may have saved the file again
            names = next(csv.reader([header], delimiter=delimiter), [])
            columns = [name.lstrip() if ":" in name else name.strip().lower() for name in names]
            if {*REQUIRED_COLUMNS} <= {*columns}:
                break
        else:
            raise HeadtallyError(
                f"{self.path} is not a cameras.toml, a history database, or rows in JSON lines or "
                f"in CSV with the columns {', '.join(REQUIRED_COLUMNS)}; "
                "write rows with count --output rows.csv"
            )
        csv.field_size_limit(_MAX_LINE_LENGTH)
        for cells in csv.reader(lines, delimiter=delimiter):
            if not "".join(cells).strip():
                continue
            if len(cells) < len(columns) and not self._is_terminated:
                self.is_truncated = True
                return
            if len(cells) != len(columns):
                raise ValueError(f"the row has {len(cells)} cells, and the header {len(columns)}")
            yield _convert_cells(dict(zip(columns, cells, strict=True)))


def _convert_cells(cells: dict[str, str]) -> Row:
    def parse_number(column: str) -> float | None:
        text = cells.get(column, "").strip()
        try:
            return float(text) if text else None
        except ValueError:
            raise ValueError(f"{column} must be a number such as 12.5, not {text!r}") from None

    source = cells["source"]
    if source.startswith(("'=", "'+", "'-", "'@")):  # see `format_csv_cell`
        source = source[1:]
    row: Row = {"source": source} | {c: cells.get(c, "").strip() for c in ("error", "warning")}
    row |= {column: parse_number(column) for column in ("count", "time")}
    for table in ("zones", "density"):
        prefix = ZONE_COLUMN_PREFIXES[table]
        row[table] = {c[len(prefix) :]: parse_number(c) for c in cells if c.startswith(prefix)}
    return row
