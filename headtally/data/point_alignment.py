"""Transforms a label's points to the coordinates of the displayed image."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from headtally.data.labels import Label
from headtally.data.samples import Points, Sample, clip_points
from headtally.errors import InputError
from headtally.media.images import read_image_size


def convert_to_pixels(label: Label, image: Path) -> Label:
    """Scale normalised coordinates by the displayed image's size. Raises `InputError`."""
    if not label.is_normalised:
        return label
    size = np.array(read_image_size(image), np.float32)
    shapes = tuple(replace(shape, vertices=shape.vertices * size) for shape in label.shapes)
    region = None if label.region is None else label.region * size
    return replace(label, shapes=shapes, region=region, is_normalised=False)


def align_points(label: Label, image: Path, split: str) -> tuple[Sample, list[str]]:
    """Return the sample and its warnings. Raises `InputError` if `label` does not match `image`."""
    width, height = read_image_size(image)
    warnings = [label.warning] if label.warning else []
    shapes = [label.points] if label.region is None else [label.points, label.region]
    labelled_size = label.size or (width, height)
    if _has_swapped_axes(label, width, height) and (orientation := _read_orientation(image)) >= 5:
        labelled_size = label.size[::-1] if label.size else labelled_size
        shapes = [_apply_orientation(shape, orientation, *labelled_size) for shape in shapes]
        warnings.append("was labelled without its EXIF rotation; the points were rotated with it")
    if labelled_size != (width, height):
        description = "was labelled at {:g}x{:g} and is {}x{}".format(*labelled_size, width, height)
        if not _has_same_aspect_ratio(labelled_size, (width, height)):
            raise InputError(f"{description}: it was cropped or rotated, or is another image")
        shapes = [
            shape * np.divide((width, height), labelled_size).astype(np.float32) for shape in shapes
        ]
        warnings.append(f"{description}; the points were scaled with it")
    points, clipped_count, dropped_count = clip_points(shapes[0], width, height)
    if clipped_count or dropped_count:
        warnings.append(
            f"points outside the image: {clipped_count} moved onto its edge, "
            f"{dropped_count} dropped"
        )
    region = None if label.region is None else shapes[1]
    if region is not None:
        if len(region) < 3:
            raise InputError("its region needs at least 3 vertices")
        if _has_reversed_lobe(region):
            raise InputError("its region crosses itself; list the vertices in order along the edge")
        is_inside = [cv2.pointPolygonTest(region, point, False) >= 0 for point in points.tolist()]
        points = points[np.array(is_inside, bool)]
    sample = Sample(
        image, points, split, label.part, label.duplicate_group, region, label.total, label.teacher
    )
    return sample, warnings


def _has_reversed_lobe(region: Points) -> bool:
    """Return True if self-intersection changes the signed area, which scoring uses, by over 2%.

    Drawn polygons often cross themselves by a few pixels where they close, which is harmless.
    """
    vertices = (region - region.min(axis=0)) / np.maximum(np.ptp(region, axis=0), 1) * 1023
    grid_vertices = vertices.round().astype(np.int32)
    mask = np.zeros((1024, 1024), np.uint8)
    cv2.fillPoly(mask, [grid_vertices], (1,))
    filled_area = cv2.countNonZero(mask)
    tolerance = 0.02 * filled_area + cv2.arcLength(grid_vertices, True) + 1  # edge pixels too
    return bool(abs(filled_area - cv2.contourArea(grid_vertices)) > tolerance)


def _has_swapped_axes(label: Label, width: int, height: int) -> bool:
    """Return True if `label` fits the image only with width and height swapped."""
    if label.size:
        return width != height and _has_same_aspect_ratio(label.size, (height, width))
    return (
        clip_points(label.points, height, width)[2]
        == 0
        < clip_points(label.points, width, height)[2]
    )


def _has_same_aspect_ratio(size: tuple[float, float], other_size: tuple[float, float]) -> bool:
    return min(size) > 0 and math.isclose(
        size[0] / size[1], other_size[0] / other_size[1], rel_tol=0.01
    )


def _read_orientation(image: Path) -> int:
    with Image.open(image) as opened:
        value = opened.getexif().get(ExifTags.Base.Orientation)
    return value if value in (5, 6, 7, 8) else 1


def _apply_orientation(points: Points, orientation: int, width: float, height: float) -> Points:
    """Map stored pixels to the upright `width` x `height`, for EXIF orientations 5 to 8."""
    y, x = points.T
    upright = (width - x if orientation in (6, 7) else x, height - y if orientation > 6 else y)
    return np.stack(upright, axis=1).astype(np.float32)
