"""Reuse of a count while the camera shows the same scene."""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np

from headtally.geometry.masks import Polygon, compute_unmasked_shares
from headtally.live.cameras.thumbnails import Thumbnails, halve_image
from headtally.media.images import Pixels

MAX_REUSE_SECONDS = 20.0
"""Bounds how long a change that is below the noise can go uncounted."""

# In levels of a mean of 4 x 4 pixels. The tolerance grows with the mean difference, which
# measures the noise. H.264 and a sensor noise of 5 levels cause differences of up to 24.
_MIN_TOLERANCE, _MAX_TOLERANCE, _NOISE_FACTOR = 10.0, 28.0, 8.0
_FULL_CONTRAST = 40.0  # the standard deviation below which `_MIN_TOLERANCE` shrinks in proportion
_LEVEL_TOLERANCES = (1.0, 0.6, 0.35)  # for means of 4, 8 and 16 pixels: noise averages out


class ChangeDetector:
    """Compares each frame with the last one that was counted, so that slow changes accumulate."""

    def __init__(self, masks: tuple[Polygon, ...] = (), scale: float = 1.0) -> None:
        """Changes inside `masks` are ignored. With `scale` above 1, smaller changes are found."""
        self._masks, self._is_enlarged = masks, scale > 1
        self._reference: list[Pixels] = []
        self._reference_time = self._min_tolerance = 0.0

    def detect_change(self, thumbnails: Thumbnails, now: float) -> bool:
        """Return whether the frame must be counted. If so, it becomes the reference."""
        image, unmasked_share = thumbnails.half if self._is_enlarged else thumbnails.quarter, 1.0
        if self._masks:
            unmasked, unmasked_share = _find_unmasked_cells(self._masks, *image.shape[:2])
            image = image * unmasked
        levels = [image]
        while len(levels) < len(_LEVEL_TOLERANCES):
            levels.append(halve_image(levels[-1]))
        is_recent = now - self._reference_time < MAX_REUSE_SECONDS
        if is_recent and self._matches_reference(levels, unmasked_share):
            return False
        self._reference, self._reference_time = levels, now
        self._min_tolerance = _MIN_TOLERANCE * min(1, float(thumbnails.grey.std()) / _FULL_CONTRAST)
        return True

    def _matches_reference(self, levels: list[Pixels], unmasked_share: float) -> bool:
        if not self._reference or self._reference[0].shape != levels[0].shape:
            return False
        total_difference = cv2.norm(levels[0], self._reference[0], cv2.NORM_L1)
        noise = total_difference / max(1, levels[0].size * unmasked_share)
        tolerance = min(self._min_tolerance + _NOISE_FACTOR * noise, _MAX_TOLERANCE)
        return all(
            cv2.norm(level, reference, cv2.NORM_INF) <= factor * tolerance
            for level, reference, factor in zip(
                levels, self._reference, _LEVEL_TOLERANCES, strict=True
            )
        )


@lru_cache(256)
def _find_unmasked_cells(
    masks: tuple[Polygon, ...], height: int, width: int
) -> tuple[Pixels, float]:
    """Return an image that is 0 where `masks` cover a whole cell and 1 elsewhere, and its mean."""
    is_unmasked = compute_unmasked_shares(masks, (height, width), (width, height)) > 0.01
    return np.dstack([is_unmasked] * 3).astype(np.uint8), float(is_unmasked.mean())
