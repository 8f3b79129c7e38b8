"""The screen's logits for a tile. Where they are marginal, a second view must confirm them."""

from __future__ import annotations

import numpy as np

from headtally.media.images import Pixels
from headtally.results import Density
from headtally.verifier.grids import find_densest_window, resample_grid
from headtally.verifier.networks import Logits, VerifierNetworks, create_thumbnail

# Chosen on the validation splits of ShanghaiTech and of the negatives, also in grey.
SCREEN_THRESHOLD = 1.0
"""The screen doubts a cell whose logit is lower."""
_CONFIDENT_MEDIAN = 6.0  # nine in ten crowds exceed it, and need no second view
_MIN_WINDOW_MEDIAN = 2.5
_MIN_GREY_WINDOW_MEDIAN = 4.5  # one in a hundred crowds fails it
_MAX_GREY_CHROMA = 4  # levels of 255 between a pixel's channels, on average
_WINDOW_SIDE = 448  # pixels


def screen_tile(
    networks: VerifierNetworks, pixels: Pixels, thumbnail: Pixels, density: Density, stride: int
) -> Logits:
    """Return logits at the shape of `density`.

    Grey gravel and flowers can pass for a crowd in one thumbnail, but seldom in two different ones.
    """
    logits = resample_grid(networks.run_screen(thumbnail), density.shape)
    is_confident = not _is_median_below(logits, density, _CONFIDENT_MEDIAN)
    if is_confident or _is_median_below(logits, density, SCREEN_THRESHOLD):
        return logits
    cells = find_densest_window(density, _WINDOW_SIDE // stride)
    window = create_thumbnail(crop_cells(pixels, cells, stride))
    window_logits = resample_grid(networks.run_screen(window), density[cells].shape)
    is_grey = np.ptp(window[::4, ::4], axis=2).mean() <= _MAX_GREY_CHROMA
    threshold = _MIN_GREY_WINDOW_MEDIAN if is_grey else _MIN_WINDOW_MEDIAN
    if _is_median_below(window_logits, density[cells], threshold):
        return np.minimum(logits, np.float32(SCREEN_THRESHOLD - 1))
    return logits


def crop_cells(image: Pixels, cells: tuple[slice, slice], stride: int) -> Pixels:
    rows, columns = (slice(each.start * stride, each.stop * stride) for each in cells)
    return image[rows, columns]


def _is_median_below(logits: Logits, density: Density, threshold: float) -> bool:
    """The median is weighted by `density`."""
    return bool((density * (logits < threshold)).sum() > density.sum() / 2)
