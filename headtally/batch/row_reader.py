"""Reads a file of rows back, and rejects any content that `RowWriter` did not write."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from headtally.output.rows import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    REQUIRED_COLUMNS,
    TABLE_HEADER,
    VIDEO_COLUMNS,
    ZONE_COLUMN_PREFIXES,
    Format,
)

_FILE_PREFIXES: dict[Format, str] = {
    "csv": ",".join(REQUIRED_COLUMNS),
    "jsonl": '{"source": ',
    "table": TABLE_HEADER,
}
_KNOWN_COLUMNS = {*COLUMNS, *VIDEO_COLUMNS, *OPTIONAL_COLUMNS}
_TABLE_LINE = re.compile(r" *(failed|-?\d+\.\d)  (.+)")
_MAX_LINE_BYTES = 32 << 20  # holds `MAX_POINTS` points
_PROBE_BYTES = 1 << 20


@dataclass(frozen=True)
class StoredRow:
    source: str
    """As it is spelled in the file: see `format_csv_cell`."""
    count: float | None
    frame: int | None = None


class RowReader:
    """Iterates over the complete rows, and ignores a last row that a kill truncated.

    Raises `ValueError` for other content, with its position in `line_number`.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._at_end = file, 0, False
        self.line_number = 0
        self.byte_count = 0
        """The length of the header and the complete rows that were read."""
        self.format: Format | None = None
        """None if the file is empty."""
        self.columns: Sequence[str] = ()
        """The CSV header."""
        self.fields: Collection[str] = ()
        """The keys of the last JSON row."""

    def __iter__(self) -> Iterator[StoredRow]:
        self.format = self._detect_format()
        if self.format is None:
            return
        parsers = {"csv": self._parse_csv, "jsonl": self._parse_jsonl, "table": self._parse_table}
        try:
            for row in parsers[self.format](self._read_lines()):
                self.byte_count = self._position
                yield row
        except (KeyError, TypeError, RecursionError, csv.Error) as error:
            raise ValueError("not a row") from error

    def _detect_format(self) -> Format | None:
        # A power failure can leave zeros at the end of a file.
        start = self._file.read(_PROBE_BYTES).rstrip(b"\0").decode("utf-8-sig", "replace")
        is_exhausted = not self._file.read(1)
        self._file.seek(0)
        if not start and is_exhausted:
            return None
        for output_format, prefix in _FILE_PREFIXES.items():
            if start and prefix.startswith(start[: len(prefix)]):
                return output_format
        raise ValueError("unknown format")

    def _read_lines(self) -> Iterator[str]:
        while line := self._file.readline(_MAX_LINE_BYTES):
            if not line.endswith(b"\n"):
                if self._file.read(1):
                    raise ValueError("line too long")
                self._check_truncated_line(line.rstrip(b"\0").decode("utf-8-sig", "replace"))
                break
            self._position, self.line_number = self._position + len(line), self.line_number + 1
            yield line.decode("utf-8-sig" if self.line_number == 1 else "utf-8", "surrogateescape")
        self._at_end = True

    def _check_truncated_line(self, line: str) -> None:
        """Reject the last line of another program's file, which may just lack its newline."""
        prefix = _FILE_PREFIXES["jsonl"]
        if self.format == "csv" and not self.line_number:
            known = (*_KNOWN_COLUMNS, *ZONE_COLUMN_PREFIXES.values())
            fixed_part = re.split(r',"?zone:', line)[0]  # a zone's name may contain commas
            for cell in fixed_part.split(","):
                if not any(name.startswith(cell.lstrip('"')) for name in known):
                    raise ValueError("not the start of a header")
        elif self.format == "jsonl":
            if not prefix.startswith(line[: len(prefix)]):
                raise ValueError("not the start of a row")
            try:
                values = json.loads(line)
            except ValueError:
                return
            self._parse_json_row(values)

    def _parse_csv(self, lines: Iterator[str]) -> Iterator[StoredRow]:
        csv.field_size_limit(_MAX_LINE_BYTES)
        for cells in csv.reader(lines):
            if self._at_end:  # truncated inside a quoted cell that contains a line break
                return
            if self.columns:
                values = dict(zip(self.columns, cells, strict=True))
                count, frame = values["count"], values.get("frame")
                yield StoredRow(
                    values["source"], float(count) if count else None, int(frame) if frame else None
                )
                continue
            prefixes = tuple(ZONE_COLUMN_PREFIXES.values())
            _check_fields([name for name in cells if not name.startswith(prefixes)])
            self.columns, self.byte_count = cells, self._position

    def _parse_jsonl(self, lines: Iterator[str]) -> Iterator[StoredRow]:
        return (self._parse_json_row(json.loads(line)) for line in lines)

    def _parse_json_row(self, values: object) -> StoredRow:
        if not isinstance(values, dict):
            raise ValueError("not an object")
        _check_fields([name for name in values if name not in ZONE_COLUMN_PREFIXES])
        self.fields = values.keys()
        count, frame = values["count"], values.get("frame")
        return StoredRow(
            str(values["source"]),
            None if count is None else float(count),
            None if frame is None else int(frame),
        )

    def _parse_table(self, lines: Iterator[str]) -> Iterator[StoredRow]:
        next(lines, None)  # the header
        for line in lines:
            if not (match := _TABLE_LINE.match(line)):
                raise ValueError("not a table line")
            yield StoredRow(match[2], None if match[1] == "failed" else float(match[1]))


def _check_fields(names: Sequence[str]) -> None:
    if not {*REQUIRED_COLUMNS} <= {*names} <= _KNOWN_COLUMNS:
        raise ValueError("unexpected fields")
