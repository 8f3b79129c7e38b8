"""PRM's rules (Sajid and Wang, arXiv 2112.09664), for training and for every backend.

An image is split into patches. A patch's class determines the views in which it is counted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headtally.media.images import Pixels, resize_image

BATCH_SIZES = (1, 4, 16, 64)
"""The only batch sizes of both graphs, so that backends see few shapes."""
FEATURE_NAMES = tuple(f"features_{index}" for index in range(12))


PATCH_SIZE = 256
CLASSES = ("NCP", "LCP", "MCP", "HCP")
"""No crowd, and low, medium or high crowd density."""
EMPTY, LOW, MEDIUM, HIGH = range(4)


@dataclass(frozen=True)
class View:
    """A square of a patch, resized by `zoom` and placed at the top left of a black patch."""

    left: int
    top: int
    side: int
    zoom: float

    def render_pixels(self, patch: Pixels, out: Pixels) -> None:
        """Draw this view of `patch` on `out`, a black patch."""
        square, side = patch[self.top :, self.left :][: self.side, : self.side], self.output_side
        out[:side, :side] = square if self.zoom == 1 else resize_image(square, side, side)

    def transform_points(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the patch's points (N x 2, x then y) inside this view, in view coordinates."""
        shifted = points - np.array([self.left, self.top], np.float32)
        return shifted[((shifted >= 0) & (shifted < self.side)).all(axis=1)] * np.float32(self.zoom)

    @property
    def output_side(self) -> int:
        return round(self.side * self.zoom)


_HALF = PATCH_SIZE // 2
VIEWS = (
    View(0, 0, PATCH_SIZE, 0.5),
    View(0, 0, PATCH_SIZE, 1),
    *(View(left, top, _HALF, 2) for top in (0, _HALF) for left in (0, _HALF)),
)
_VIEWS_BY_CLASS = {EMPTY: (), LOW: (0,), MEDIUM: (1,), HIGH: (2, 3, 4, 5)}


def classify_patch(count: float, cc_max: float) -> int:
    """Return the ground-truth class. `cc_max` is the maximum head count of any training patch."""
    return int(count > 0) + int(20 * count > cc_max) + int(5 * count > cc_max)


def get_view_indices(
    patch_class: int, width: int = PATCH_SIZE, height: int = PATCH_SIZE
) -> list[int]:
    """Return indices into `VIEWS`. The image fills `width` x `height` of the patch."""
    return [
        v for v in _VIEWS_BY_CLASS[patch_class] if VIEWS[v].left < width and VIEWS[v].top < height
    ]


def list_patch_origins(image: Pixels) -> list[tuple[int, int]]:
    """Return each patch's (top, left), row by row. The last may extend beyond the image."""
    height, width = image.shape[:2]
    return [
        (top, left) for top in range(0, height, PATCH_SIZE) for left in range(0, width, PATCH_SIZE)
    ]


def copy_patch(image: Pixels, top: int, left: int, out: Pixels) -> tuple[int, int]:
    """Copy a patch into `out`, which is black. Returns the width and height that were filled."""
    window = image[top : top + PATCH_SIZE, left : left + PATCH_SIZE]
    out[: window.shape[0], : window.shape[1]] = window
    return window.shape[1], window.shape[0]
