"""Rows of counts as a table, JSON lines or CSV. Each row is flushed when it is written."""

from __future__ import annotations

import csv
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TextIO, TypeAlias

import numpy as np

from headtally.geometry.zones import Zone, compute_zone_counts, compute_zone_intervals
from headtally.results import Result

Format: TypeAlias = Literal["table", "jsonl", "csv"]
Row: TypeAlias = dict[str, Any]

REQUIRED_COLUMNS = ("source", "count", "error")
VIDEO_COLUMNS = ("frame", "time")
OPTIONAL_COLUMNS = ("low", "high", "points")
COLUMNS = (*REQUIRED_COLUMNS, "warning")
ZONE_COLUMN_PREFIXES = {
    "zones": "zone:",
    "density": "density:",
    "zone_low": "zone_low:",
    "zone_high": "zone_high:",
}
"""The per-zone fields of a row, and the prefix of their CSV columns."""
TABLE_HEADER = f"{'count':>9}  source\n"


def build_row(
    result: Result, zones: Sequence[Zone] = (), *, confidence: bool = False, points: bool = False
) -> Row:
    """With `zones`, the row has each zone's count, and its `density` in people per square metre.

    It has the intervals and points that `result` has. `confidence` and `points` add their fields
    to the row of a failed result too, as None.
    """
    row: Row = {"source": result.source, "count": _round_count(result.count), "error": result.error}
    if confidence or result.low is not None:
        row |= {"low": _round_count(result.low), "high": _round_count(result.high)}
    if zones:
        counts = [None] * len(zones) if result.count is None else compute_zone_counts(zones, result)
        pairs = list(zip(zones, counts, strict=True))
        row["zones"] = {zone.name: _round_count(count) for zone, count in pairs}
        if density := {z.name: _round_count(count, z.area_m2) for z, count in pairs if z.area_m2}:
            row["density"] = density
        if "low" in row:
            row |= _build_zone_intervals(result, zones)
    if result.points is not None:
        row["points"] = result.points.astype(np.float64).round(1).tolist()
    elif points:
        row["points"] = None
    return row | {"warning": result.warning}


def build_columns(
    zones: Sequence[Zone], timed: bool, *, confidence: bool = False, points: bool = False
) -> list[str]:
    """The CSV header. Set `timed` if the inputs may include a video."""
    names = _flatten(build_row(Result(None), zones, confidence=confidence))
    return [
        *REQUIRED_COLUMNS,
        *(VIDEO_COLUMNS if timed else ()),
        *(name for name in names if name not in COLUMNS),
        *(["points"] if points else []),
        "warning",
    ]


class RowWriter:
    def __init__(
        self,
        stream: TextIO,
        output_format: Format,
        columns: Sequence[str] = COLUMNS,
        header: bool = True,
    ) -> None:
        self._stream, self._format, self._columns = stream, output_format, columns
        self._csv = csv.writer(stream, lineterminator="\n")
        # Before Python 3.13, a carriage return is quoted only if it is part of `lineterminator`.
        self._quoting_csv = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
        if header and output_format == "csv":
            self._csv.writerow(columns)
        elif header and output_format == "table":
            stream.write(TABLE_HEADER)

    def write(self, row: Mapping[str, Any]) -> None:
        if self._format == "jsonl":
            self._stream.write(json.dumps(row) + "\n")
        elif self._format == "csv":
            values = _flatten(row)
            cells = [format_csv_cell(column, values.get(column)) for column in self._columns]
            (self._quoting_csv if "\r" in "".join(cells) else self._csv).writerow(cells)
        else:
            self._stream.write(format_table_line(row) + "\n")
        self._stream.flush()


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a file name cannot send commands to a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_csv_cell(column: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if column == "time" else f"{value:.2f}"
    if isinstance(value, list):
        return json.dumps(value, separators=(",", ":"))
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # otherwise a spreadsheet evaluates it as a formula
    return "" if value is None else str(value)


def format_table_line(row: Mapping[str, Any]) -> str:
    label = row["source"] if row.get("time") is None else f"{row['source']} at {row['time']:.2f} s"
    if row["count"] is None:
        return escape_control_characters(f"{'failed':>9}  {label}: {row['error']}")
    line = f"{row['count']:9.1f}  {label}"
    if row.get("low") is not None:
        line += f"  90% interval: {row['low']:.1f} to {row['high']:.1f}"
    for name, count in row.get("zones", {}).items():
        line += f"  {name}: {count:.1f}"
        if (low := row.get("zone_low", {}).get(name)) is not None:
            line += f" [{low:.1f} to {row['zone_high'][name]:.1f}]"
        if (density := row.get("density", {}).get(name)) is not None:
            line += f" ({density:.2f}/m2)"
    if row.get("warning"):
        line += f"  warning: {row['warning']}"
    return escape_control_characters(line)


def _build_zone_intervals(result: Result, zones: Sequence[Zone]) -> Row:
    unknown: Sequence[tuple[float | None, float | None]] = [(None, None)] * len(zones)
    intervals = compute_zone_intervals(zones, result) or unknown
    pairs = list(zip(zones, intervals, strict=True))
    return {
        "zone_low": {zone.name: _round_count(low) for zone, (low, _) in pairs},
        "zone_high": {zone.name: _round_count(high) for zone, (_, high) in pairs},
    }


def _round_count(count: float | None, divisor: float = 1) -> float | None:
    return None if count is None else round(count / divisor, 2)


def _flatten(row: Mapping[str, Any]) -> Row:
    values = {key: value for key, value in row.items() if key not in ZONE_COLUMN_PREFIXES}
    for key, prefix in ZONE_COLUMN_PREFIXES.items():
        values |= {prefix + name: value for name, value in row.get(key, {}).items()}
    return values
