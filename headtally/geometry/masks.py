"""Exclusion masks: polygons whose part of the density map is not counted."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headtally.errors import HeadtallyError
from headtally.geometry.zones import Zone

Polygon: TypeAlias = tuple[tuple[float, float], ...]
"""Corners as (x, y), in fractions of the image's width and height from its top left."""

_SAMPLES_PER_SIDE = 8  # of a cell
_FRACTION_BITS = 4


def parse_mask(corners: ArrayLike) -> Polygon:
    """Convert any sequence of corners, and validate it as a zone's polygon is validated."""
    try:
        array = np.asarray(corners, np.float64)
        if array.shape[1:] != (2,) or not np.isfinite(array).all():
            raise ValueError("give a sequence of polygons, each a sequence of (x, y) corners")
        return Zone("mask", tuple(map(tuple, array.tolist()))).polygon
    except (TypeError, ValueError) as error:
        raise HeadtallyError(f"masks: {error}") from error


@lru_cache(maxsize=64)
def compute_unmasked_shares(
    masks: tuple[Polygon, ...], shape: tuple[int, ...], extent: tuple[float, float]
) -> NDArray[np.float32]:
    """Return the share of each density cell that is outside every mask. Masks may overlap."""
    if not masks:
        return np.broadcast_to(np.float32(1), shape)
    import cv2  # takes 0.1 s to import

    width, height = (max(1, round(side * _SAMPLES_PER_SIDE)) for side in extent)
    samples = np.ones((height, width), np.uint8)
    for mask in masks:  # one call with several polygons would leave their overlaps unfilled
        corners = (np.array(mask) * (width, height) - 0.5) * (1 << _FRACTION_BITS)
        cv2.fillPoly(samples, [corners.round().astype(np.int32)], (0,), shift=_FRACTION_BITS)
    padding = [
        (0, n * _SAMPLES_PER_SIDE - side) for n, side in zip(shape, samples.shape, strict=True)
    ]
    cells = np.pad(samples, padding, "edge").reshape(shape[0], _SAMPLES_PER_SIDE, shape[1], -1)
    shares = np.asarray(cells.mean(axis=(1, 3), dtype=np.float32))
    shares.flags.writeable = False
    return shares
