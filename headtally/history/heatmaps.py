"""Density maps summed over time, on a fixed grid that is independent of the frame's size."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headtally.results import Result

GRID_SHAPE = (36, 64)


@dataclass(frozen=True, eq=False)
class Heatmap:
    cells: NDArray[np.float64]
    """People per cell of `GRID_SHAPE`, summed over `row_count` rows."""
    row_count: int
    aspect: float
    """The frame's width divided by its height."""

    @classmethod
    def from_result(cls, result: Result) -> Heatmap:
        assert result.density is not None, "a failed result has no density map"
        width, height = result.extent
        columns = _resample_rows(result.density.T, width, GRID_SHAPE[1])
        return cls(_resample_rows(columns.T, height, GRID_SHAPE[0]), 1, width / height)

    @classmethod
    def decode(cls, cells: bytes, row_count: int, aspect: float) -> Heatmap:
        values = np.frombuffer(zlib.decompress(cells), "<f4").reshape(GRID_SHAPE)
        return cls(values.astype(np.float64), row_count, aspect)

    def encode_cells(self) -> bytes:
        return zlib.compress(self.cells.astype("<f4").tobytes())

    def __add__(self, later: Heatmap) -> Heatmap:
        return Heatmap(self.cells + later.cells, self.row_count + later.row_count, later.aspect)


def _resample_rows(
    density: NDArray[np.floating], extent: float, row_count: int
) -> NDArray[np.float64]:
    """Share each row by area, which preserves the sum. The last row ends at `extent`."""
    sums = np.zeros((len(density) + 1, density.shape[1]))
    np.cumsum(density, axis=0, dtype=np.float64, out=sums[1:])
    borders = np.minimum(np.arange(len(sums)), extent)
    positions = np.interp(np.linspace(0, extent, row_count + 1), borders, np.arange(len(sums)))
    indices = np.minimum(positions.astype(int), len(density) - 1)
    partial_sums = (positions - indices)[:, None] * density[indices]
    return np.asarray(np.diff(sums[indices] + partial_sums, axis=0), np.float64)
