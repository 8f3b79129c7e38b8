"""The result types of counting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headtally.intervals import Interval, IntervalCalibration
from headtally.media.images import Pixels

Density: TypeAlias = NDArray[np.float32]
"""People per cell, ceil(H/stride) x ceil(W/stride), cell (0, 0) at the top left."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimator's output for one image."""

    density: Density
    maps: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The network's other outputs, by name."""


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """What the interval of any region of an image is computed from."""

    calibration: IntervalCalibration
    spread: float
    """The disagreement between scales; see `runtime.confidence.compute_spread`."""
    conflicting_densities: tuple[Density, ...] = ()
    """If the count is unreliable, the other scales' maps, on the grid of `Result.density`."""

    def compute_interval(
        self, count: float, image_count: float, other_counts: Sequence[float]
    ) -> Interval:
        """`count` is a region's, and `other_counts` are its counts in `conflicting_densities`."""
        low, high = self.calibration.compute_interval(count, image_count)
        default_ratio = IntervalCalibration().high_ratio
        return min(low, count), max([high, *(default_ratio * other for other in other_counts)])


@dataclass(frozen=True, eq=False)
class Result:
    """The count of one image. On failure, `count` is None and `error` holds the reason."""

    source: str | None
    """The image's path, or None for bytes and arrays."""
    count: float | None = None
    error: str | None = None
    density: Density | None = field(default=None, repr=False)
    size: tuple[int, int] = field(default=(0, 0), repr=False)
    """The width and height in pixels at which the image was counted."""
    extent: tuple[float, float] = field(default=(0, 0), repr=False)
    """The image's width and height in density cells. The last column and row may be partial."""
    maps: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    """The network's other outputs, by name. A density model's have the shape of `density`, with
    a leading channel axis if they have several channels."""
    image: Pixels | None = field(default=None, repr=False)
    """The decoded image, if `keep_images` was set."""
    warning: str | None = None
    """Why the count needs a second look, or what was removed from it."""
    low: float | None = None
    high: float | None = None
    """The 90% interval of `count`, if `confidence` was set."""
    points: NDArray[np.float32] | None = field(default=None, repr=False)
    """N x 2, x then y in pixels of the upright image: one for each person, if `points` was set."""
    original_size: tuple[int, int] = field(default=(0, 0), repr=False)
    """The width and height in pixels of the upright image, before `scale`."""
    uncertainty: Uncertainty | None = field(default=None, repr=False)


def join_warnings(*warnings: str | None) -> str | None:
    return "; ".join(filter(None, warnings)) or None
