"""Parsing shared by the layouts that have one text file of numeric rows per image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from headtally.data.file_index import FileIndex
from headtally.data.labels import read_text, report_parse_errors
from headtally.errors import HeadtallyError


def read_rows(path: Path) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's location, for error messages, and its numbers."""
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].strip()
        fields = re.split(r",?[\s;]+", line) if re.search(r"[\s;]", line) else line.split(",")
        if not any(fields) or [field.lower() for field in fields] == ["x", "y"]:
            continue
        with report_parse_errors(location := f"{path}, line {line_number}"):
            numbers = [_parse_number(field) for field in fields]
        yield location, numbers


def count_columns(path: Path) -> int:
    """Return the length of the first row, or 0 if the file is empty or does not hold numbers."""
    with suppress(HeadtallyError):
        return next((len(numbers) for _, numbers in read_rows(path)), 0)
    return 0


def find_label_files(files: Sequence[Path], file_index: FileIndex) -> list[Path]:
    """Return the text files that are named after an image, or whose image may be missing."""
    text_files = [path for path in files if path.suffix.lower() == ".txt"]
    matched = {path for path in text_files if file_index.has_image_stem(path.stem)}
    directories = {path.parent for path in matched}
    return [
        path
        for path in text_files
        if path in matched
        or ((path.parent in directories or "labels" in path.parts[-3:]) and count_columns(path) > 1)
    ]


def locate_image(label_path: Path, file_index: FileIndex) -> Path | str:
    """Return the `Label.image` of a text file: in `images` instead of `labels`, or beside it."""
    name, parts = f"{label_path.stem}.jpg", list(label_path.parent.parts)
    if "labels" in parts:
        parts[len(parts) - 1 - parts[::-1].index("labels")] = "images"
    for directory in (Path(*parts), label_path.parent):
        if directory in file_index.image_directories:
            return directory / name
    return f"{label_path.parent.name}/{name}"


def _parse_number(field: str) -> float:
    try:
        return float(field)
    except ValueError:
        raise ValueError(f"{field[:40]!r} is not a number; write it like 1234.5") from None
