"""Points in a plain CSV or JSON file, in pixels of the upright image.

A file that names no image labels the image of its own name. Each reader returns None for a file
in another format.
"""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from headtally.data.labels import Label, check_pixel_coordinates, parse_points, report_parse_errors
from headtally.data.readers import tables
from headtally.media.images import IMAGE_SUFFIXES

_FIELD_ALIASES = tables.COMMON_COLUMN_ALIASES | {
    field: (field,) for field in ("x", "y", "points", "region")
}


def read_csv(path: Path) -> list[Label] | None:
    """Read one row per head. An image without people has one row, with x and y empty."""
    lines = tables.read_lines(path)
    header = tables.find_header(lines, lambda names: {"x", "y"} <= set(names))
    if header is None:
        return None
    labels = _build_labels(path, _parse_rows(path, lines, header))
    if labels or "image" in tables.find_columns(header.names, _FIELD_ALIASES):
        return labels
    return [Label(_get_default_image_name(path), parse_points([]))]


def read_points_json(path: Path, content: Any) -> list[Label] | None:
    """`{"a.jpg": [[x, y], ...]}`, or entries with `image` and either `points` or `x` and `y`."""
    if isinstance(content, dict):
        if any(Path(key).suffix.lower() in IMAGE_SUFFIXES for key in content):
            content = [
                {"image": key} | (value if isinstance(value, dict) else {"points": value})
                for key, value in content.items()
            ]
        else:
            content = content.get("images", [content])
    if not isinstance(content, list):
        return None
    entries = [_extract_fields(entry) if isinstance(entry, dict) else {} for entry in content]
    if not any("points" in entry or {"x", "y"} <= set(entry) for entry in entries):
        return None
    locations = (
        f"entry {n} {entry.get('image', '')}".strip() for n, entry in enumerate(entries, 1)
    )
    return _build_labels(path, zip(locations, entries, strict=True))


def _get_default_image_name(path: Path) -> str:
    return path.stem if Path(path.stem).suffix.lower() in IMAGE_SUFFIXES else f"{path.stem}.jpg"


def _extract_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    values = list(entry.values())
    columns = tables.find_columns(entry, _FIELD_ALIASES)
    return {field: values[index] for field, index in columns.items()}


def _parse_rows(
    path: Path, lines: io.StringIO, header: tables.Header
) -> Iterator[tuple[str, dict[str, Any]]]:
    columns = tables.find_columns(header.names, _FIELD_ALIASES)
    comma_numbers = [] if header.delimiter == "," else re.findall(r"-?\d+,\d+", lines.getvalue())
    decimal_comma = not all(map(tables.AMBIGUOUS_NUMBER.fullmatch, comma_numbers))
    for location, cells in tables.read_rows(path, lines, header, columns):
        if cells[columns["x"]].lower() == "x":  # concatenated header
            continue
        with report_parse_errors(f"{path}, {location}"):
            if "image" not in columns and any(
                Path(cell).suffix.lower() in IMAGE_SUFFIXES for cell in cells
            ):
                raise ValueError("there is no column called image; rename the column of file names")
            entry: dict[str, Any] = {
                field: cells[index]
                for field, index in columns.items()
                if field not in ("points", "region")
            }
            entry |= {axis: _parse_number(entry[axis], decimal_comma) for axis in "xy"}
        yield location, entry


def _parse_number(cell: str, decimal_comma: bool) -> float | None:
    if tables.AMBIGUOUS_NUMBER.fullmatch(cell) and ("," in cell) != decimal_comma:
        raise ValueError(f"{cell} may be thousands or a fraction; write it like 1234.5")
    try:
        return float(cell.replace(",", ".")) if cell else None
    except ValueError:
        raise ValueError(f"{cell[:40]!r} is not a number") from None


def _build_labels(path: Path, entries: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Label]:
    points: dict[tuple[str, str, str], list[Any]] = defaultdict(list)
    regions = {}
    for location, entry in entries:
        with report_parse_errors(f"{path}, {location}"):
            split = tables.parse_split_cell(str(entry.get("split") or ""))
            if not (image := entry.get("image", _get_default_image_name(path))):
                raise ValueError("the image's name is missing; give it on every row")
            key = (str(image), split, str(entry.get("part") or ""))
            points[key] += _parse_entry_points(entry)
            if entry.get("region") is not None:
                regions[key] = parse_points(entry["region"])
    check_pixel_coordinates(parse_points([xy for pairs in points.values() for xy in pairs]), path)
    return [
        Label(key[0], parse_points(pairs), key[1], key[2], region=regions.get(key))
        for key, pairs in points.items()
    ]


def _parse_entry_points(entry: Mapping[str, Any]) -> list[Any]:
    if "points" in entry:
        if not isinstance(entry["points"], list):
            raise ValueError("expected a list of [x, y], one for each head")
        pairs = [(p["x"], p["y"]) if isinstance(p, dict) else p for p in entry["points"]]
        return list(parse_points(pairs).tolist())
    pair = (entry["x"], entry["y"])
    if pair == (None, None):
        return []
    if None in pair:
        raise ValueError("a head needs both x and y; leave both empty for an image without people")
    if not all(abs(float(value)) < 1e38 for value in pair):
        raise ValueError("a coordinate is not a finite number")
    return [(float(pair[0]), float(pair[1]))]
