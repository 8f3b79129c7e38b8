"""Blurs the heads that were counted."""

from __future__ import annotations

import cv2
import numpy as np

from headtally.media.images import Pixels, shrink_image
from headtally.output.heatmaps import MAX_SIDE, upsample_to_image
from headtally.results import Result

_MIN_BLUR_RADIUS = 40  # in pixels at the counted size
_BLUR_RADIUS_FRACTION = 0.04  # of the longer side
_BLOCKS_PER_RADIUS = 4
_MIN_BLURRED_COUNT = 0.1  # people in 5 x 5 cells


def blur_heads(image: Pixels, result: Result) -> Pixels:
    """Return `image`, at most `MAX_SIDE` on a side, blurred around everything that was counted.

    The model gives no head sizes, so one generous radius applies to all.
    """
    assert result.density is not None, "a failed result has no density map"
    assert result.points is not None
    canvas = shrink_image(image, MAX_SIDE)
    cell_size = result.size[0] / result.extent[0]  # in counted pixels
    radius = max(_MIN_BLUR_RADIUS / cell_size, _BLUR_RADIUS_FRACTION * max(result.extent))
    # A fraction of a person has no point, but is often a real head.
    is_head = cv2.boxFilter(result.density, -1, (5, 5), normalize=False) >= _MIN_BLURRED_COUNT
    is_head &= result.density >= _MIN_BLURRED_COUNT / 25
    x, y = (result.points * np.divide(result.extent, result.original_size)).astype(int).T
    is_head[y, x] = True
    distances = cv2.distanceTransform((~is_head).astype(np.uint8), cv2.DIST_L2, 5)
    weights = np.clip((1.25 * radius - distances) / (0.25 * radius), 0, 1).astype(np.float32)
    opacity = upsample_to_image(weights, result, canvas) * np.float32(1 / 255)
    # Downsampling discards the detail, whereas a convolution alone can be partly inverted.
    block_counts = np.ceil(np.divide(result.extent, radius / _BLOCKS_PER_RADIUS)).astype(int)
    blocks = cv2.resize(canvas, block_counts.tolist(), interpolation=cv2.INTER_AREA)
    blocks = cv2.GaussianBlur(blocks, (0, 0), 0.8)
    blurred = cv2.resize(blocks, canvas.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return np.asarray(cv2.blendLinear(canvas, blurred, 1 - opacity, opacity), np.uint8)
