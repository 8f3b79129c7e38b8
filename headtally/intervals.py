"""The 90% interval of a count. docs/confidence.md says where each default comes from."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]

COVERAGE = 0.9

# A zone's margin is the image's times its share of the count to this power. It would be 1 if all
# regions erred alike, and 0.5 if they erred independently.
_ZONE_EXPONENT = 0.75


@dataclass(frozen=True)
class IntervalCalibration:
    """The error of a model's counts. The defaults are for scenes unlike its training data."""

    low_ratio: float = 0.62
    high_ratio: float = 1.5
    dispersion: float = 1.2
    """Each margin is at least this times sqrt(count + 1), which matters for small counts."""
    max_spread: float = 0.2
    """More disagreement between scales gives a warning; see `runtime.confidence`."""
    max_count: float | None = None
    """The highest count to which this calibration applies. The defaults apply above it."""

    def __post_init__(self) -> None:
        if not 0 <= self.low_ratio <= 1 <= self.high_ratio:
            raise ValueError("low_ratio must be from 0 to 1, and high_ratio at least 1")
        if self.dispersion < 0 or self.max_spread <= 0:
            raise ValueError("dispersion must be at least 0, and max_spread above 0")

    def compute_interval(self, count: float, image_count: float | None = None) -> Interval:
        """For the `count` of a zone, `image_count` is the count of the whole image."""
        count = max(0.0, count)
        total = count if image_count is None else max(count, image_count)
        effective_count = total * ((count + 1) / (total + 1)) ** _ZONE_EXPONENT
        min_margin = self.dispersion * math.sqrt(count + 1)
        return (
            max(0.0, count - max(min_margin, (1 - self.low_ratio) * effective_count)),
            count + max(min_margin, (self.high_ratio - 1) * effective_count),
        )

    def widen(self, factor: float = 1.0) -> IntervalCalibration:
        """Return a calibration at least as wide as the default, with `factor` on both ratios."""
        default = IntervalCalibration()
        return replace(
            self,
            low_ratio=min(self.low_ratio, default.low_ratio) / factor,
            high_ratio=max(self.high_ratio, default.high_ratio) * factor,
            dispersion=max(self.dispersion, default.dispersion),
        )
