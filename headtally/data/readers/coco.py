"""COCO's JSON format, with keypoints, boxes or polygons."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from headtally.data.class_names import is_head_name, is_region_name
from headtally.data.labels import Label, Shape, find_split_word, report_parse_errors
from headtally.data.shapes import build_label, create_box, create_shape, create_skeleton


def read_coco(path: Path, content: Any) -> list[Label] | None:
    """Return None for JSON in another format."""
    if not (isinstance(content, dict) and {"images", "annotations"} <= set(content)):
        return None
    categories = {str(category["id"]): category for category in content.get("categories") or []}
    shapes: dict[str, list[Shape]] = {str(image["id"]): [] for image in content["images"]}
    if len(shapes) < len(content["images"]):
        raise ValueError("two entries of `images` have the same id")
    for number, annotation in enumerate(content["annotations"], 1):
        with report_parse_errors(f"{path}, annotation {number}"):
            image_id, category_id = str(annotation["image_id"]), annotation.get("category_id", "")
            if image_id not in shapes:
                raise ValueError(f"image_id {image_id} is not in `images`")
            category = categories.get(str(category_id), {"name": str(category_id)})
            shapes[image_id].append(_parse_annotation(annotation, category))
    split = find_split_word(path.stem)  # as in `instances_val2017`
    return [
        build_label(
            image["file_name"],
            shapes[str(image["id"])],
            (image.get("width"), image.get("height")),
            split,
        )
        for image in content["images"]
    ]


def _parse_annotation(annotation: Any, category: Any) -> Shape:
    name, polygons = str(category.get("name") or ""), annotation.get("segmentation")
    box = annotation.get("bbox")
    if annotation.get("iscrowd"):
        return create_shape("crowd area (iscrowd)", name)
    if annotation.get("keypoints"):
        skeleton = _parse_keypoints(name, annotation["keypoints"], category.get("keypoints"))
        has_keypoints = any(annotation["keypoints"])
        if has_keypoints or not (box and is_head_name(name)):
            return skeleton
    if isinstance(polygons, list) and polygons and (is_region_name(name) or not box):
        return create_shape("polygon", name, np.concatenate(polygons).reshape(-1, 2))
    if not box or len(box) != 4:
        raise ValueError("expected `keypoints`, or `bbox` as [x, y, width, height]")
    return create_box(name, *box)


def _parse_keypoints(name: str, values: Any, keypoint_names: Any) -> Shape:
    """`values` is x, y, visibility for each keypoint; a visibility of 0 means unlabelled."""
    triples = np.array(values, float).ravel()
    keypoint_names = keypoint_names or [""] * (len(triples) // 3)
    if len(triples) != 3 * len(keypoint_names):
        raise ValueError(
            f"`keypoints` has {len(triples)} values; expected x, y and visibility for each of the "
            f"category's {len(keypoint_names)} keypoints, in one annotation per person"
        )
    keypoints = [
        (str(key), (x, y) if visibility else None)
        for key, (x, y, visibility) in zip(keypoint_names, triples.reshape(-1, 3), strict=True)
    ]
    return create_skeleton(name, keypoints)
