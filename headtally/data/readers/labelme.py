"""LabelMe's JSON format: one file per image."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from headtally.data.labels import Label, Shape, parse_points, parse_teacher
from headtally.data.shapes import build_label, create_ellipse, create_shape

_PRELABEL_VERSION = "5.0.0"  # LabelMe keeps the description, but writes its own version
_GEOMETRIES = {"points": "point", "rectangle": "box", "oriented_rectangle": "box", "mask": "box"}


def read_labelme(path: Path, content: Any) -> list[Label] | None:
    """Return None for JSON in another format."""
    if not (isinstance(content, dict) and "shapes" in content):
        return None
    size = (content.get("imageWidth"), content.get("imageHeight"))
    shapes = map(_parse_shape, content["shapes"])
    label = build_label(content.get("imagePath") or path.stem, shapes, size)
    is_saved_by_labelme = content.get("version") != _PRELABEL_VERSION
    teacher = "" if is_saved_by_labelme else parse_teacher(content.get("description"))
    return [replace(label, teacher=teacher)]


def _parse_shape(shape: Any) -> Shape:
    shape_type, name = shape.get("shape_type") or "polygon", shape.get("label")
    if shape_type == "circle":
        centre, edge_point = parse_points(shape["points"])
        return create_ellipse(name, centre, [np.linalg.norm(edge_point - centre)] * 2)
    geometry = _GEOMETRIES.get(shape_type, shape_type)
    return create_shape(geometry, name, shape["points"], shape.get("group_id"))
