"""The VGG Image Annotator: JSON exports, projects and CSV of versions 1 and 2, projects of 3."""

from __future__ import annotations

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from headtally.data.class_names import is_person_name, is_region_name
from headtally.data.labels import Label, Shape, parse_points, read_text, report_parse_errors
from headtally.data.readers.tables import find_header
from headtally.data.shapes import build_label, create_box, create_ellipse, create_shape
from headtally.errors import HeadtallyError

_CLASS_ATTRIBUTES = ("class", "label", "category", "type", "object", "name")
_CSV_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
# Version 3 stores a shape as [code, *values]; these are the version 2 name and keys of each code.
_VERSION_3_SHAPES = {
    1: ("point", "cx", "cy"),
    2: ("rect", "x", "y", "width", "height"),
    3: ("circle", "cx", "cy", "r"),
    4: ("ellipse", "cx", "cy", "rx", "ry"),
}
_VERSION_3_POLYGONS = (7, 8)  # a polygon, and a box given by its four extreme points


def read_via_json(path: Path, content: Any) -> list[Label] | None:
    """Return None for JSON in another format."""
    if isinstance(content, dict):
        if {"file", "view", "metadata"} <= set(content):
            return _parse_version_3_project(path, content)
        content = list(content.get("_via_img_metadata", content).values())
    if not isinstance(content, list) or not any(
        isinstance(entry, dict) and {"filename", "regions"} <= set(entry) for entry in content
    ):
        return None
    labels = []
    for entry_number, entry in enumerate(content, 1):
        with report_parse_errors(f"{path}, entry {entry_number}"):
            regions = entry["regions"]  # an object in version 1, a list in version 2
            shapes = [
                _parse_shape(region["shape_attributes"], region.get("region_attributes") or {})
                for region in (regions.values() if isinstance(regions, dict) else regions)
            ]
            labels.append(build_label(entry["filename"], shapes))
    return labels


def read_via_csv(path: Path) -> list[Label] | None:
    """Read a row per shape, with JSON in its cells. Return None for a CSV in another format."""
    lines = io.StringIO(read_text(path), newline="")
    header = find_header(lines, lambda names: set(_CSV_COLUMNS) <= set(names))
    if header is None:
        return None
    shapes: dict[str, list[Shape]] = defaultdict(list)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for row in reader:
            with report_parse_errors(f"{path}, line {header.line_number + reader.line_num}"):
                if not "".join(row).strip() or "region_shape_attributes" in row:
                    continue
                if len(row) < len(header.names):
                    raise ValueError(f"{len(row)} values under {len(header.names)} column names")
                image, shape, attributes = (row[header.names.index(c)] for c in _CSV_COLUMNS)
                image_shapes = shapes[image.strip()]
                if values := _parse_json_cell(shape):
                    image_shapes.append(_parse_shape(values, _parse_json_cell(attributes or "{}")))
    except csv.Error as error:
        line_number = header.line_number + reader.line_num
        raise HeadtallyError(f"{path}, line {line_number}: {error}") from error
    return [build_label(image, image_shapes) for image, image_shapes in shapes.items()]


def _parse_json_cell(cell: str) -> Any:
    try:
        return json.loads(cell)
    except json.JSONDecodeError:
        raise ValueError(f"expected a JSON object as VIA writes it, not {cell[:40]!r}") from None


def _parse_version_3_project(path: Path, project: Any) -> list[Label]:
    shapes: dict[str, list[Shape]] = {str(file_id): [] for file_id in project["file"]}
    for key, entry in project["metadata"].items():
        with report_parse_errors(f"{path}, metadata {key}"):
            file_ids = project["view"][str(entry["vid"])]["fid_list"]
            if entry.get("z") or len(file_ids) != 1:
                raise ValueError("it labels a video or an image pair; label single images")
            if not entry["xy"]:  # an attribute of the whole image
                continue
            attributes = {}
            for attribute_id, value in entry["av"].items():
                attribute = project["attribute"][attribute_id]
                attributes[attribute["aname"]] = (attribute.get("options") or {}).get(value, value)
            shape = _parse_shape(_convert_version_3_shape(*entry["xy"]), attributes)
            shapes[str(file_ids[0])].append(shape)
    return [build_label(file["fname"], shapes[key]) for key, file in project["file"].items()]


def _convert_version_3_shape(code: int, *values: float) -> dict[str, Any]:
    if code in _VERSION_3_POLYGONS:
        return {"name": "polygon", "all_points_x": values[::2], "all_points_y": values[1::2]}
    name, *keys = _VERSION_3_SHAPES.get(code, (f"shape with code {code}",))
    return {"name": name, **dict(zip(keys, values, strict=False))}


def _parse_shape(values: Mapping[str, Any], attributes: Mapping[str, Any]) -> Shape:
    name = _find_class_name(attributes)
    match values["name"]:
        case "point":
            return create_shape("point", name, (values["cx"], values["cy"]))
        case "rect":
            return create_box(name, *(values[key] for key in ("x", "y", "width", "height")))
        case "circle":
            return create_ellipse(name, (values["cx"], values["cy"]), (values["r"], values["r"]))
        case "ellipse":
            return create_ellipse(name, (values["cx"], values["cy"]), (values["rx"], values["ry"]))
        case "polygon":
            vertices = list(zip(values["all_points_x"], values["all_points_y"], strict=True))
            return create_shape("polygon", name, parse_points(vertices))
    return create_shape(str(values["name"]), name)


def _find_class_name(attributes: Mapping[str, Any]) -> str:
    """VIA has no class field, so take the user-defined attribute that acts as one."""
    values = {key.lower(): _format_attribute(value) for key, value in attributes.items()}
    class_values = [values[key] for key in _CLASS_ATTRIBUTES if values.get(key)]
    candidates: Iterable[str] = class_values or values.values()
    known_names = [name for name in candidates if is_person_name(name) or is_region_name(name)]
    return next(iter(known_names or class_values), "")


def _format_attribute(value: Any) -> str:
    if isinstance(value, dict):  # checkboxes
        return " ".join(option for option, is_checked in value.items() if is_checked)
    return str(value or "")
