"""The reduced copies of a frame on which it is checked for faults and for change."""

from __future__ import annotations

import cv2
import numpy as np

from headtally.media.images import Pixels

GREY_SIZE = (160, 90)


class Thumbnails:
    def __init__(self, pixels: Pixels) -> None:
        self.half = halve_image(pixels)
        self.quarter = halve_image(self.half)
        """RGB means of 4 x 4 pixels."""
        source = self.quarter if self.quarter.shape[1] >= 2 * GREY_SIZE[0] else pixels
        grey = cv2.cvtColor(source, cv2.COLOR_RGB2GRAY)
        self.grey = np.float32(1) * cv2.resize(grey, GREY_SIZE, interpolation=cv2.INTER_AREA)
        """Grey levels as float32, at `GREY_SIZE`."""
        rows, columns = (np.linspace(0, side - 1, 48, dtype=int) for side in pixels.shape[:2])
        self.samples = pixels[rows[:, None], columns, 1].astype(np.float32)
        """The green level of 48 x 48 single pixels, which retain the sensor's noise."""


def halve_image(pixels: Pixels) -> Pixels:
    """Average 2 x 2 pixels. At exactly half the size, OpenCV's linear filter does so with SIMD."""
    height, width = pixels.shape[:2]
    size = (width + 1) // 2, (height + 1) // 2
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR), np.uint8)
