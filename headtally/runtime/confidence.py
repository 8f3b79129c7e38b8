"""Gives a count its interval, and a warning if the counts at other scales disagree with it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from headtally.geometry.resampling import resample_density
from headtally.intervals import IntervalCalibration
from headtally.results import Density, Result, Uncertainty, join_warnings

_SCALES = (0.5, 0.71, 1.41, 2.0)
_MAX_ENLARGED_PIXELS = 1 << 22  # bounds the extra time and memory; 1080p is enlarged by 1.41
_BLOCK_GRID = (4, 4)
_COUNT_OFFSET = 10.0  # added to a count that divides, so that a few people make no large ratio
_MIN_TREND = 1.25  # the ratio between the counts at the extreme scales that shows a head size
_MIN_SMALL_HEAD_COUNT = 30  # a few large heads also count higher when they are enlarged


def list_other_sizes(width: int, height: int) -> Iterator[tuple[float, tuple[int, int]]]:
    """Yield each other scale at which an image is counted, and its width and height there."""
    for scale in _SCALES:
        if scale < 1 or width * height * scale**2 <= _MAX_ENLARGED_PIXELS:
            yield scale, (max(1, round(width * scale)), max(1, round(height * scale)))


def compute_spread(result: Result, densities: Mapping[float, Density]) -> float:
    """Return the standard deviation between scales, summed over blocks, relative to the count.

    Blocks keep a gain in the near part of a scene from hiding a loss in the far part.
    """
    assert result.density is not None
    blocks = np.array(
        [
            resample_density(d, result.extent, _BLOCK_GRID)
            for d in (result.density, *densities.values())
        ]
    )
    return float(blocks.std(axis=0).sum() / (np.abs(blocks).mean(axis=0).sum() + _COUNT_OFFSET))


def select_calibration(
    calibration: IntervalCalibration, count: float, counter_scale: float = 1
) -> IntervalCalibration:
    """A camera's frames say little about the error in a much larger crowd, or at another scale."""
    is_extrapolated = calibration.max_count is not None and (
        count > calibration.max_count or counter_scale != 1
    )
    return calibration.widen() if is_extrapolated else calibration


def add_confidence(
    result: Result,
    densities: Mapping[float, Density],
    calibration: IntervalCalibration,
    counter_scale: float,
    is_crowd_missed: bool,
) -> Result:
    """`densities` are those of the other scales, on the grid of `result.density`."""
    assert result.count is not None
    spread, warning = compute_spread(result, densities), None
    if spread > calibration.max_spread:
        counts = {scale: float(density.sum()) for scale, density in densities.items()}
        warning = _describe_disagreement(counts | {1.0: result.count}, counter_scale)
    if is_crowd_missed:
        warning = (
            "the verifier sees people that were not counted, so the interval does not hold: "
            f"try --scale {min(16, 3 * counter_scale):.3g} if they are far, or fine-tune the model"
        )
    if warning:
        uncertainty = Uncertainty(
            calibration.widen(math.exp(spread)), spread, (*densities.values(),)
        )
    else:
        uncertainty = Uncertainty(
            select_calibration(calibration, result.count, counter_scale), spread
        )
    other_counts = [float(density.sum()) for density in uncertainty.conflicting_densities]
    low, high = uncertainty.compute_interval(result.count, result.count, other_counts)
    warning = join_warnings(result.warning, warning)
    return replace(result, low=low, high=high, uncertainty=uncertainty, warning=warning)


def _describe_disagreement(counts: Mapping[float, float], counter_scale: float) -> str:
    shrunk_count, enlarged_count = counts[min(counts)], counts[max(counts)]
    trend = (enlarged_count + _COUNT_OFFSET) / (shrunk_count + _COUNT_OFFSET)
    count_range = f"{min(counts.values()):.0f} to {max(counts.values()):.0f}"
    if trend > _MIN_TREND and enlarged_count >= _MIN_SMALL_HEAD_COUNT:
        return (
            f"heads may be too small (counts at other scales: {count_range}): "
            f"try --scale {min(16, 2 * counter_scale):.3g}, or an image with more detail"
        )
    if trend < 1 / _MIN_TREND:
        return (
            f"heads may be too large or blurred (counts at other scales: {count_range}): "
            f"try --scale {counter_scale / 2:.3g}"
        )
    return (
        f"the scales disagree on where people are (counts: {count_range}): "
        "check the heat map, or fine-tune the model on this scene"
    )
