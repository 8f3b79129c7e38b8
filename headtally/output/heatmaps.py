"""Draws a result over its image: the density map, the points, or a patch model's extra outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from headtally.geometry.patches import PATCH_SIZE
from headtally.geometry.zones import Zone
from headtally.media.images import Pixels, shrink_image
from headtally.output import drawing
from headtally.results import Density, Result

MAX_SIDE = 4096
"""A larger image is downscaled to this many pixels on its longer side."""

_MIN_WINDOW_CELLS = 3
_WINDOWS_PER_SIDE = 40
_SCALE_MAXIMA = (2, *(step * 10**power for power in range(6) for step in (4, 8, 12, 20)))
"""The legend's upper end is one of these, so that it rarely changes between a video's frames."""
_TURBO = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[None], cv2.COLORMAP_TURBO)[..., ::-1]
# Without its dark ends, which are hard to see over a photograph.
_COLOURS = np.ascontiguousarray(_TURBO[:, np.linspace(20, 240, 256).astype(int)], np.uint8)
_OPACITIES = np.interp(np.arange(256), (12, 90), (0, 0.62)).astype(np.float32)
_CLASS_NAMES = ("empty", "low", "medium", "high")
_CLASS_COLOURS = np.array([(90, 90, 90), (0, 114, 178), (240, 228, 66), (213, 94, 0)], np.uint8)


def draw_heatmap(image: Pixels, result: Result, zones: Sequence[Zone] = ()) -> Pixels:
    """Return `image` tinted from blue to red by `result.density`, with the count and a legend.

    The colour shows people per square window, on a square-root scale. The density is smoothed by
    a Gaussian of that window's area, so an isolated person peaks at about 1.
    """
    assert result.density is not None, "a failed result has no density map"
    background = shrink_image(image, MAX_SIDE)
    window_cells = max(_MIN_WINDOW_CELLS, round(max(result.extent) / _WINDOWS_PER_SIDE))
    sigma = window_cells / math.sqrt(2 * math.pi)
    smoothed = cv2.GaussianBlur(result.density, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)
    people = np.maximum(smoothed, 0) * window_cells**2
    peak = float(people.max())
    maximum = next((value for value in _SCALE_MAXIMA if value >= peak), peak)
    levels = upsample_to_image(np.sqrt(people / maximum), result, background)
    colours, opacity = (
        cv2.applyColorMap(levels, _COLOURS.reshape(256, 1, 3)),
        cv2.LUT(levels, _OPACITIES),
    )
    canvas = np.asarray(cv2.blendLinear(background, colours, 1 - opacity, opacity), np.uint8)
    drawing.draw_zones(canvas, result, zones)
    drawing.draw_count(canvas, result)
    window_size = round(window_cells * result.original_size[0] / result.extent[0])
    title = f"People per {window_size} x {window_size} pixels"
    drawing.draw_legend(canvas, title, _COLOURS, [f"{maximum * x:g}" for x in (0, 0.25, 1)])
    return canvas


def draw_point_map(image: Pixels, result: Result, zones: Sequence[Zone] = ()) -> Pixels:
    """Return `image` with a dot at each of `result.points`, and the count."""
    canvas = shrink_image(image, MAX_SIDE).copy()
    drawing.draw_points(canvas, result)
    drawing.draw_zones(canvas, result, zones)
    drawing.draw_count(canvas, result)
    return canvas


def draw_patch_maps(image: Pixels, result: Result) -> dict[str, Pixels]:
    """Draw a patch model's `classes` and `segmentation` maps. Empty for other models."""
    if "classes" not in result.maps:
        return {}
    canvas = shrink_image(image, MAX_SIDE).copy()
    patch_size = np.divide(canvas.shape[1::-1], result.size) * PATCH_SIZE
    for (row, column), class_index in np.ndenumerate(result.maps["classes"]):
        (left, top), (right, bottom) = np.rint([(column, row), (column + 1, row + 1)] * patch_size)
        patch = canvas[int(top) : int(bottom), int(left) : int(right)]
        if patch.size:
            patch[:] = patch * 0.6 + _CLASS_COLOURS[class_index] * 0.4
            patch[-1], patch[:, -1] = 255, 255
            drawing.draw_caption(patch, _CLASS_NAMES[class_index], font_size=11)
    segmentation = upsample_to_image(result.maps["segmentation"], result, canvas)
    return {"classes": canvas, "segmentation": np.repeat(segmentation[..., None], 3, axis=2)}


def upsample_to_image(cells: Density, result: Result, image: Pixels) -> NDArray[np.uint8]:
    """Convert `cells` in [0, 1] to grey levels that are aligned with the pixels of `image`."""
    height, width = image.shape[:2]
    padded_size = np.ceil(np.multiply(cells.shape[::-1], (width, height)) / result.extent)
    levels = cv2.resize((cells * 255).astype(np.uint8), padded_size.astype(int).tolist())
    return np.asarray(levels[:height, :width], np.uint8)
