"""Serialises model-labelled head points in the import formats of three labelling tools."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

CLASS_NAME = "head"

_KEYPOINT_WIDTH = 0.3  # the marker's size in Label Studio, in percent of the image's width


@dataclass(frozen=True)
class Prelabel:
    image: str
    """The image's POSIX path, relative to the pre-label directory."""
    size: Sequence[int]
    """The width and height of the upright image. All three tools apply EXIF orientation."""
    points: Sequence[Sequence[float]]


def format_cvat(prelabels: Iterable[Prelabel], provenance: str) -> Iterator[str]:
    """Yield the chunks of a "CVAT for images 1.1" file.

    CVAT matches an image by `name`, or else by `id`, so `prelabels` must be sorted by name, as the
    images of a task are by default.
    """
    yield (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        f"  <meta><task><name>{escape(provenance)}</name><mode>annotation</mode><labels>"
        f"<label><name>{CLASS_NAME}</name><type>points</type><attributes/></label>"
        "</labels></task></meta>\n"
    )
    for index, prelabel in enumerate(prelabels):
        width, height = prelabel.size
        name = quoteattr(prelabel.image)
        yield f'  <image id="{index}" name={name} width="{width}" height="{height}">\n'
        for x, y in prelabel.points:
            yield (
                f'    <points label="{CLASS_NAME}" source="auto" occluded="0" points="{x},{y}" '
                'z_order="0"/>\n'
            )
        yield "  </image>\n"
    yield "</annotations>\n"


def format_label_studio(
    prelabels: Iterable[Prelabel], provenance: str, directory_name: str
) -> Iterator[str]:
    """Yield the chunks of a list of tasks with predictions.

    The URLs are those of a local storage `directory_name` in Label Studio's document root.
    """
    yield "["
    for index, prelabel in enumerate(prelabels):
        width, height = prelabel.size
        results = [
            {
                "id": f"{CLASS_NAME}{point_index}",
                "type": "keypointlabels",
                "from_name": "points",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": {
                    "x": round(100 * x / width, 6),
                    "y": round(100 * y / height, 6),
                    "width": _KEYPOINT_WIDTH,
                    "keypointlabels": [CLASS_NAME],
                },
            }
            for point_index, (x, y) in enumerate(prelabel.points)
        ]
        path = quote(f"{directory_name}/{prelabel.image}", errors="surrogateescape")
        task = {
            "data": {"image": f"/data/local-files/?d={path}"},
            "predictions": [{"model_version": provenance, "result": results}],
        }
        yield ("," if index else "") + "\n" + json.dumps(task)
    yield "\n]\n"


def format_labelme(prelabel: Prelabel, provenance: str) -> str:
    """Return the JSON file that is stored next to the image."""
    shapes: list[dict[str, object]] = [
        {
            "label": CLASS_NAME,
            "points": [point],
            "group_id": None,
            "shape_type": "point",
            "flags": {},
        }
        for point in prelabel.points
    ]
    content: dict[str, object] = {
        "version": "5.0.0",
        "description": provenance,
        "flags": {},
        "shapes": shapes,
        "imagePath": PurePosixPath(prelabel.image).name,
        "imageData": None,
        "imageWidth": prelabel.size[0],
        "imageHeight": prelabel.size[1],
    }
    return json.dumps(content) + "\n"
