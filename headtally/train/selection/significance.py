"""The significance test behind every decision that training bases on a few images."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def is_significantly_greater(
    first: Sequence[float], second: Sequence[float], confidence: float = 0.95
) -> bool:
    """Apply a one-sided paired t-test to non-negative values, in people.

    Each difference is divided by its pair's sum (at least 1). Otherwise the densest image would
    dominate the variance, and hide a difference that all images show. One pair is not significant.
    """
    if len(first) < 2:
        return False
    differences = np.subtract(first, second) / np.maximum(np.add(first, second), 1)
    standard_error = differences.std(ddof=1) / math.sqrt(len(first))
    return bool(differences.mean() > stdtrit(len(first) - 1, confidence) * standard_error)
