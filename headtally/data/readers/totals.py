"""A CSV of plain totals, `image,count`: one row per image, without head positions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from headtally.data.labels import Label, parse_points, report_parse_errors
from headtally.data.readers import tables
from headtally.errors import HeadtallyError

LAYOUT = "CSV of totals"
MAX_TOTAL = 1_000_000

_COUNT_ALIASES = (
    *("count", "counts", "headcount", "peoplecount", "personcount", "crowdcount", "truecount"),
    *("manualcount", "gtcount", "groundtruth", "gt", "people", "persons", "heads", "total"),
    *("numberofpeople", "numpeople"),
)
_COLUMN_ALIASES = tables.COMMON_COLUMN_ALIASES | {"count": _COUNT_ALIASES}
_SUMMARY_NAME = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def read_totals(path: Path) -> list[Label] | None:
    """Return None for a file in another format."""
    lines = tables.read_lines(path)
    if (header := tables.find_header(lines, _is_header)) is None:
        return None
    count_names = [name for name in _COUNT_ALIASES if name in header.names]
    if len(count_names) > 1 and "count" not in count_names:
        raise HeadtallyError(
            f"{path}, line {header.line_number}: the count may be in the column "
            f"{' or '.join(count_names)}; rename one of them to count"
        )
    columns = tables.find_columns(header.names, _COLUMN_ALIASES)
    rows = [
        (location, {field: cells[index] for field, index in columns.items()})
        for location, cells in tables.read_rows(path, lines, header, columns)
        if not _is_header([*map(tables.normalise_column_name, cells)])  # of a concatenated file
        and not _SUMMARY_NAME.fullmatch(cells[columns["image"]])
    ]
    decimal_separator = _infer_decimal_separator([row["count"] for _, row in rows])
    labels: dict[tuple[str, str], Label] = {}
    for location, row in rows:
        if not row["count"]:  # not counted yet, or a note
            continue
        with report_parse_errors(f"{path}, {location}"):
            total = _parse_total(row["count"], decimal_separator, header.delimiter)
            if not row["image"]:
                if total == sum(label.count for label in labels.values()):  # an unnamed sum
                    continue
                raise ValueError("the image's name is missing; give it on every row")
            split = tables.parse_split_cell(row.get("split", ""))
            label = Label(row["image"], parse_points([]), split, row.get("part", ""), total=total)
            if previous := labels.get(key := (row["image"], split)):
                if (previous.total, previous.part) != (total, label.part):
                    raise ValueError(
                        f"{row['image'][:80]} has an earlier row with another count or scene; "
                        "give each image one row"
                    )
                label = replace(label, warning="has several equal rows, which are not added up")
            labels[key] = label
    return list(labels.values())


def _is_header(names: Sequence[str]) -> bool:
    # The output of `headtally count` has a `frame` column for a video, but it holds no labels.
    is_model_output = {"source", "error"} <= set(names) and "image" not in names
    fields = tables.find_columns(names, _COLUMN_ALIASES)
    return "image" in fields and "count" in fields and not is_model_output


def _infer_decimal_separator(cells: Sequence[str]) -> str:
    """Return "." or ",", or "" if the unambiguous `cells` show neither or both."""
    separators = {
        match[1]
        for cell in cells
        if (match := re.fullmatch(r"[\d.,]*\d([.,])\d+", cell))
        and cell.count(match[1]) == 1
        and not tables.AMBIGUOUS_NUMBER.fullmatch(cell)
    }
    return separators.pop() if len(separators) == 1 else ""


def _parse_total(cell: str, decimal_separator: str, delimiter: str) -> float:
    if not decimal_separator:
        if not tables.AMBIGUOUS_NUMBER.fullmatch(cell):
            decimal_separator = "," if cell.count(",") == 1 and "." not in cell else "."
        elif delimiter == "," and "," in cell:  # a decimal-comma locale writes semicolons
            decimal_separator = "."
        else:
            raise ValueError(f"{cell} may be thousands or a fraction; write it like 1234 or 1.5")
    integer, separator, fraction = cell.partition(decimal_separator)
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\u2019\s]\d{3})+", integer):
        integer = re.sub(r"\D", "", integer)
    number = f"{integer}.{fraction}" if separator else integer
    if not _NUMBER.fullmatch(number) or float(number) > MAX_TOTAL:
        raise ValueError(f"the count must be a number from 0 to {MAX_TOTAL}, not {cell[:40]!r}")
    return float(number)
