"""Parsing shared by the layouts that are CSV files: the header, the columns and the rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from headtally.data.labels import parse_split_name, read_text
from headtally.errors import HeadtallyError

COMMON_COLUMN_ALIASES = {
    "image": (
        *("image", "filename", "imagename", "imagepath", "imagefile", "file", "path", "picture"),
        *("img", "photo", "imageid", "frame", "name"),
    ),
    "split": ("split", "subset"),
    "part": ("part", "scene", "camera"),
}
"""Accepted column names for each field, in priority order."""
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be a thousand or a fraction

_MAX_PREAMBLE_LINES = 50


class Header(NamedTuple):
    names: list[str]
    """In lower case, without punctuation or units."""
    delimiter: str
    line_number: int


def read_lines(path: Path) -> io.StringIO:
    text = read_text(path)
    if "\0" in text:
        raise HeadtallyError(f"{path} is not UTF-8 text; save it as UTF-8")
    return io.StringIO(text, newline="")


def find_header(lines: io.StringIO, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Find the first line whose column names satisfy `is_header`, and leave `lines` after it."""
    for delimiter in ",;\t|":
        lines.seek(0)
        for line_number, line in enumerate(islice(lines, _MAX_PREAMBLE_LINES), 1):
            names = [normalise_column_name(name) for name in line.split(delimiter)]
            if is_header(names):
                return Header(names, delimiter, line_number)
    return None


def normalise_column_name(name: str) -> str:
    return re.sub(r"\((px|pixels?)\)|[\W_]", "", name.lower())


def find_columns(names: Iterable[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the column index of each field of `aliases` that has a column."""
    keys = [normalise_column_name(name) for name in names]
    matches = {
        field: [keys.index(alias) for alias in field_aliases if alias in keys]
        for field, field_aliases in aliases.items()
    }
    return {field: indices[0] for field, indices in matches.items() if indices}


def read_rows(
    path: Path, lines: io.StringIO, header: Header, columns: Mapping[str, int]
) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each non-empty row, padded to the header's length."""
    names, delimiter, header_line = header
    for field, index in columns.items():
        if names.count(names[index]) > 1:
            raise HeadtallyError(f"{path}, line {header_line}: two columns are called {field}")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
            location = f"line {header_line + reader.line_num}"
            if any(cells[len(names) :]):
                raise HeadtallyError(
                    f"{path}, {location}: {len(cells)} values under {len(names)} column names"
                )
            if any(cells):
                yield location, cells
    except csv.Error as error:
        raise HeadtallyError(f"{path}, line {header_line + reader.line_num}: {error}") from error


def parse_split_cell(cell: str) -> str:
    """Return the split that `cell` names, or "" if it is empty. Raises `ValueError`."""
    if cell and not parse_split_name(cell):
        raise ValueError(f"the split must be train, val or test, not {cell[:40]!r}")
    return parse_split_name(cell)
