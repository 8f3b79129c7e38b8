"""P2PNet's layout: a text file of `x y` rows per image, and lists of `image label` path pairs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from headtally.data.file_index import FileIndex
from headtally.data.labels import (
    Label,
    check_pixel_coordinates,
    find_split_word,
    parse_points,
    read_text,
    report_parse_errors,
)
from headtally.data.readers.text_rows import locate_image, read_rows
from headtally.data.samples import Points
from headtally.errors import HeadtallyError

# Paths may contain spaces, so the image's suffix marks the boundary.
_LIST_ROW = re.compile(r'"?(.+?\.\w{3,4})"?[\s,;]+"?(.+\.txt)"?', re.IGNORECASE)


def is_list_file(path: Path) -> bool:
    """Return True for a `.list` file, or a text file named after a split, with a path pair."""
    suffix = path.suffix.lower()
    if suffix in (".list", ".lst"):
        return _has_path_pair(path)
    with suppress(HeadtallyError):  # an unrelated text file need not be UTF-8
        return suffix == ".txt" and bool(find_split_word(path.stem)) and _has_path_pair(path)
    return False


def read_list_file(path: Path, file_index: FileIndex) -> list[Label]:
    """Read every label file in one list. The list's name gives the split."""
    labels, split = [], find_split_word(path.stem)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        with report_parse_errors(f"{path}, line {line_number}"):
            if not (match := _LIST_ROW.fullmatch(line)):
                raise ValueError("expected an image's path, a space, and its .txt file's path")
            image_name, label_name = match.groups()
            directories = (path.parent, file_index.root)
            if not (label_path := _resolve_path(label_name, directories)):
                raise ValueError(f"the label file {label_name} is missing")
        image = _resolve_path(image_name, directories) or image_name
        labels.append(Label(image, _read_points(label_path), split))
    return labels


def read_point_files(paths: Sequence[Path], file_index: FileIndex) -> dict[Path, list[Label]]:
    """Read label files that no list names. Each labels the image with the same stem."""
    return {path: [Label(locate_image(path, file_index), _read_points(path))] for path in paths}


def _has_path_pair(path: Path) -> bool:
    return any(_LIST_ROW.fullmatch(line.strip()) for line in read_text(path).splitlines()[:10])


def _resolve_path(name: str, directories: Sequence[Path]) -> Path | None:
    """Find the longest suffix of `name` that exists: lists often hold another machine's paths."""
    parts = PurePosixPath(name.replace("\\", "/")).parts
    paths = (base.joinpath(*parts[start:]) for start in range(len(parts)) for base in directories)
    return next((path for path in paths if path.is_file()), None)


def _read_points(path: Path) -> Points:
    rows = []
    for location, numbers in read_rows(path):
        with report_parse_errors(location):
            if len(numbers) != 2:
                raise ValueError(f"expected two numbers, x then y, not {len(numbers)}")
            rows.append(parse_points(numbers)[0])
    points = parse_points(rows)
    check_pixel_coordinates(points, path)
    return points
