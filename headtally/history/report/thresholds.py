"""The time for which a series was past a threshold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headtally.history.queries import Intervals
from headtally.history.reader import Reader, StoredCamera
from headtally.history.records import SCALE, Threshold
from headtally.history.summaries import Summaries


@dataclass(frozen=True)
class ThresholdTime:
    threshold: Threshold
    duration: float
    """Milliseconds past the threshold."""
    counted_duration: int
    is_exact: bool
    """False if the raw rows of part of the range expired before the threshold was set."""


def measure_threshold_time(
    reader: Reader,
    camera: StoredCamera,
    threshold: Threshold,
    values: Summaries,
    intervals: Intervals,
) -> ThresholdTime:
    """`values` is the threshold's series over `intervals`."""
    key, edges = threshold.series_key, intervals.edges
    # The writer measured each row against the thresholds that were set at the time.
    measured = reader.read_series(camera, key, edges, threshold.condition)
    indices = np.searchsorted(values.start, measured.start)
    is_complete = measured.row_count == values.row_count[indices]
    duration = float(measured.total[is_complete].sum())
    is_unmeasured = np.ones(len(values.start), bool)
    is_unmeasured[indices[is_complete]] = False

    passes_minimum, passes_peak = map(threshold.is_passed_by, (values.minimum, values.peak))
    duration += values.duration[is_unmeasured & passes_minimum & passes_peak].sum()
    is_exact = True
    for start in values.start[is_unmeasured & (passes_minimum != passes_peak)].tolist():
        end = int(edges[np.searchsorted(edges, start) + 1])
        finest = reader.read_finest(camera, key, start, end)
        fractions = _estimate_fractions(threshold, finest)
        duration += float(fractions @ finest.duration)
        has_crossing = threshold.is_passed_by(finest.minimum) != threshold.is_passed_by(finest.peak)
        is_exact &= not has_crossing.any()
    return ThresholdTime(threshold, float(duration), int(values.duration.sum()), is_exact)


def _estimate_fractions(threshold: Threshold, summaries: Summaries) -> NDArray[np.float64]:
    """Return the fraction of each entry that is past the threshold: 0 or 1 unless it crosses it.

    Otherwise values are taken as uniform on each side of the mean, weighted to preserve the mean.
    """
    passes_peak = threshold.is_passed_by(summaries.peak)
    fractions = passes_peak.astype(np.float64)
    has_crossing = passes_peak != threshold.is_passed_by(summaries.minimum)
    minimum, peak = summaries.minimum[has_crossing] / SCALE, summaries.peak[has_crossing] / SCALE
    mean, level = summaries.mean[has_crossing], threshold.level
    upper_weight = (mean - minimum) / (peak - minimum)
    above = np.where(
        level >= mean,
        upper_weight * (peak - level) / (peak - mean),
        1 - (1 - upper_weight) * (level - minimum) / (mean - minimum),
    )
    fractions[has_crossing] = above if threshold.above is not None else 1 - above
    return fractions
