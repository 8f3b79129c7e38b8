"""How often the intervals of counts hold their labels, and how wide they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from headtally.intervals import Interval


@dataclass(frozen=True)
class LabelledInterval:
    label: float
    count: float
    interval: Interval
    is_flagged: bool
    """Its image has a warning."""

    @property
    def is_covered(self) -> bool:
        return self.interval[0] <= self.label <= self.interval[1]


@dataclass(frozen=True)
class CoverageScores:
    coverage: float
    """The share of the intervals that hold their label."""
    unflagged_coverage: float | None
    """The same for images without a warning. None if all have one."""
    flagged: float
    """The share with a warning."""
    median_width: float
    """`high - low`, relative to the count or to 1 if the count is lower."""


def score_coverage(items: Sequence[LabelledInterval]) -> CoverageScores:
    unflagged = [item.is_covered for item in items if not item.is_flagged]
    return CoverageScores(
        fmean(item.is_covered for item in items),
        fmean(unflagged) if unflagged else None,
        fmean(item.is_flagged for item in items),
        median((item.interval[1] - item.interval[0]) / max(1, item.count) for item in items),
    )
