"""Label Studio's JSON export. Its coordinates are percentages of the image size."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from headtally.data.labels import Label, Shape, parse_points, parse_teacher, report_parse_errors
from headtally.data.shapes import build_label, create_ellipse, create_shape
from headtally.errors import HeadtallyError

_GEOMETRY_KEYS = ("x", "y", "points", "rle", "vertices", "imageDataURL")
_SHAPE_TYPES = ("keypoint", "rectangle", "ellipse", "polygon", "brush", "bitmask", "vector")
_CLOUD_URI = re.compile(r"(?:s3|gs|azure-blob)://[^/]*/(.*)")


def read_label_studio(path: Path, content: Any) -> list[Label] | None:
    """Return None for JSON in another format. Skipped and unlabelled tasks give no label.

    An import file, such as that of `count --prelabels`, has no `annotations` key and gives its
    predictions. An export always has that key, so its unreviewed predictions are never read.
    """
    tasks = content if isinstance(content, list) else [content]
    if tasks and all(map(_is_import_task, tasks)):
        with report_parse_errors(path):
            return [_parse_prediction(task) for task in tasks if task["predictions"]]
    if not any(isinstance(task, dict) and {"data", "annotations"} <= set(task) for task in tasks):
        if any(isinstance(task, dict) and "annotation_id" in task for task in tasks):
            raise HeadtallyError(f"{path} is Label Studio's JSON-MIN; export JSON instead")
        return None
    labels = []
    for task_number, task in enumerate(tasks, 1):
        with report_parse_errors(f"{path}, task {task_number}"):
            if annotations := [a for a in task["annotations"] if not a.get("was_cancelled")]:
                labels.append(_parse_task(task, annotations))
    return labels


def _is_import_task(task: object) -> bool:
    keys = task.keys() if isinstance(task, dict) else set()
    return {"data", "predictions"} <= keys and "annotations" not in keys


def _parse_prediction(task: Any) -> Label:
    prediction = task["predictions"][-1]
    teacher = parse_teacher(prediction.get("model_version")) or "an unknown model"
    return replace(_parse_task(task, [prediction]), teacher=teacher)


def _parse_task(task: Any, annotations: Sequence[Any]) -> Label:
    annotation = max(
        annotations, key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or "")
    )
    results = [result for result in annotation["result"] if "value" in result]  # not relations
    shape_results = _select_shape_results(results)
    if len({(result.get("to_name"), result.get("item_index")) for result in shape_results}) > 1:
        raise ValueError("the task labels several images; import one image per task")
    sizes = [(r.get("original_width") or 0, r.get("original_height") or 0) for r in shape_results]
    # Imported annotations may have no size, and those made before the image loaded have 1 x 1.
    size = next((size for size in sizes if min(parse_points(size)[0]) > 1), None)
    scale = parse_points(size or (1, 1))[0] / 100
    results_by_id = defaultdict(list)
    for result in results:
        results_by_id[result.get("id")].append(result)
    results_by_id.pop(None, None)
    shapes = [
        _parse_shape(result, _find_class_name([result], results_by_id[result.get("id")]), scale)
        for result in shape_results
    ]
    label = build_label(_get_image_name(task), shapes, size or (None, None))
    warning = f"has {len(annotations)} annotations; the ground truth or else the newest is used"
    return replace(label, is_normalised=not size, warning=warning if len(annotations) > 1 else "")


def _select_shape_results(results: Sequence[Any]) -> list[Any]:
    """Return one result per shape.

    A shape's label and attributes may be further results that repeat its `id` and coordinates.
    """
    selected: dict[object, Any] = {}
    for index, result in enumerate(results):
        coordinates = [result["value"].get(key) for key in _GEOMETRY_KEYS]
        has_shape_type = result["type"].removesuffix("labels") in _SHAPE_TYPES
        has_id = result.get("id") is not None
        if has_shape_type or (has_id and any(value is not None for value in coordinates)):
            selected.setdefault((result["id"], repr(coordinates)) if has_id else index, result)
    return list(selected.values())


def _find_class_name(*result_groups: Sequence[Any]) -> str:
    """Return the first label in `result_groups`, or else the first choice."""
    for suffix in ("labels", "choices"):
        for results in result_groups:
            for result in results:
                for key, names in result["value"].items():
                    if key.endswith(suffix) and names:
                        return str(names if isinstance(names, str) else names[0])
    return ""


def _parse_shape(result: Any, name: str, scale: Any) -> Shape:
    value = result["value"]
    if "points" in value:
        return create_shape("polygon", name, parse_points(value["points"]) * scale)
    if "x" not in value and not result["type"].startswith("keypoint"):
        return create_shape(result["type"].removesuffix("labels"), name)
    origin = parse_points((value["x"], value["y"]))[0] * scale
    if "radiusX" in value:
        radii = parse_points((value["radiusX"], value["radiusY"]))[0] * scale
        return create_ellipse(name, origin, radii)
    if "height" in value and not result["type"].startswith("keypoint"):
        # A rectangle is rotated clockwise about (x, y), in pixel space.
        width, height = parse_points((value["width"], value["height"]))[0] * scale
        rotation = np.exp(1j * np.radians(float(value.get("rotation") or 0)))
        offsets = np.array([0, width, width + 1j * height, 1j * height]) * rotation
        return create_shape("box", name, origin + np.stack([offsets.real, offsets.imag], axis=1))
    return create_shape("point", name, origin, result.get("parentID"))


def _get_image_name(task: Any) -> str:
    urls = [value for value in task["data"].values() if isinstance(value, str)]
    if isinstance(task["data"].get("image"), str) and task["data"]["image"]:
        return _parse_image_url(task["data"]["image"])
    names = [name for name in map(_parse_image_url, urls) if re.search(r"\.[A-Za-z]{3,4}$", name)]
    return names[0] if names else f"upload/{task['file_upload']}"


def _parse_image_url(url: str) -> str:
    """Return the file path in the URL of an upload, local storage, cloud storage or web server."""
    if match := _CLOUD_URI.fullmatch(url):
        return match[1]  # an object key is not percent-encoded, and may contain `#` or `?`
    parts = urlsplit(url)
    query = {key: values[0] for key, values in parse_qs(parts.query).items()}
    if uri := query.get("fileuri"):  # `/tasks/N/presign/` and `/tasks/N/resolve/`
        return _parse_image_url(
            uri if "://" in uri else base64.urlsafe_b64decode(uri + "==").decode()
        )
    path = query.get("d") or query.get("filepath") or unquote(parts.path)
    return re.sub(r"^(?:.*/data/|/?)upload/\d+/", "upload/", path)  # drop the project ID
