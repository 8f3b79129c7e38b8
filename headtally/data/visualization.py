"""Draws annotations on an image, for a visual check of the labels."""

from __future__ import annotations

import cv2
import numpy as np

from headtally.data.samples import Sample
from headtally.media.images import Pixels, shrink_image

_HEAD_COLOUR, _OUTLINE_COLOUR, _REGION_COLOUR = (255, 40, 40), (255, 255, 255), (0, 255, 120)


def draw_annotations(pixels: Pixels, sample: Sample, max_side: int) -> Pixels:
    """Return a copy, shrunk to `max_side`, with a dot on each head and the region's outline."""
    canvas = shrink_image(pixels, max_side).copy()
    scale = np.divide(canvas.shape[1::-1], pixels.shape[1::-1])
    radius = max(2, round(max(canvas.shape) / 400))
    if sample.region is not None:
        cv2.polylines(
            canvas, [(sample.region * scale).astype(np.int32)], True, _REGION_COLOUR, radius
        )
    for x, y in (sample.points * scale).astype(int).tolist():
        cv2.circle(canvas, (x, y), radius + 1, _OUTLINE_COLOUR, -1, cv2.LINE_AA)
        cv2.circle(canvas, (x, y), radius, _HEAD_COLOUR, -1, cv2.LINE_AA)
    return canvas
