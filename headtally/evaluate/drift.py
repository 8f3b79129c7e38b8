"""Measures the count error that reduced precision causes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headtally.modelcard import Drift


def measure_drift(
    counts: Sequence[float], reference: Sequence[float], data: str, backend: str
) -> Drift:
    """Compare counts with the FP32 `reference` on the same images."""
    relative_errors = np.abs(np.subtract(counts, reference)) / max(float(np.mean(reference)), 1e-6)
    return Drift(
        round(float(relative_errors.mean()), 5),
        round(float(relative_errors.max()), 5),
        len(relative_errors),
        data,
        backend,
    )
