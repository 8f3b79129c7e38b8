"""Moves a density map onto another grid over the same image."""

from __future__ import annotations

import numpy as np

from headtally.results import Density


def resample_density(
    density: Density, extent: tuple[float, float], target_extent: tuple[float, float]
) -> Density:
    """Share each cell by area, so the sum is kept. Extents are as in `Result.extent`."""
    values = density.astype(np.float64)
    for source_side, target_side in zip(extent[::-1], target_extent[::-1], strict=True):
        source_edges, target_edges = (
            np.minimum(np.arange(np.ceil(side) + 1) / side, 1)
            for side in (source_side, target_side)
        )
        positions = np.interp(target_edges, source_edges, np.arange(len(source_edges)))
        rows = np.minimum(positions.astype(int), len(values) - 1)
        prefix_sums = values.cumsum(axis=0)[rows] - values[rows] * (rows + 1 - positions)[:, None]
        values = np.diff(prefix_sums, axis=0).T
    return values.astype(np.float32)
