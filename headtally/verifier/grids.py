"""The tiles that the verifier sees, and operations on their grids of cells."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T", bound=np.generic)

# The classifier sees a tile at about half its size, so a head that the counter resolves is still
# visible. Shrinking a large image whole would hide far people, and the verifier would remove them.
_TILE_SIDE = 900
_MIN_TILE_SIDE = 448
_MAX_ASPECT_RATIO = 1.4  # before rounding; tiles are stretched to squares


def split_into_tiles(shape: tuple[int, ...], stride: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of equal tiles that partition a density map of `shape`."""
    side = np.clip(_MAX_ASPECT_RATIO * min(shape) * stride, _MIN_TILE_SIDE, _TILE_SIDE) / stride
    edges = [np.linspace(0, n, 1 + max(1, round(n / side))).round().astype(int) for n in shape]
    for rows, columns in product(pairwise(edges[0]), pairwise(edges[1])):
        yield slice(*rows), slice(*columns)


def resample_grid(grid: NDArray[T], shape: tuple[int, ...]) -> NDArray[T]:
    """Nearest-neighbour resampling by cell centres."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(grid.shape, shape, strict=True)
    )
    return np.asarray(grid[rows[:, None], columns])


def dilate_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Set each cell whose 3 x 3 neighbourhood has a set cell."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mask, 1), (3, 3))
    return np.asarray(windows.any(axis=(2, 3)))


def find_densest_window(density: NDArray[np.float32], side: int) -> tuple[slice, slice]:
    """Return the rows and columns of the square, of at most `side` cells, with the largest sum."""
    side = min(side, *density.shape)
    table = np.pad(density, (1, 0)).cumsum(0, np.float64).cumsum(1)
    bands = table[side:] - table[:-side]
    sums = bands[:, side:] - bands[:, :-side]
    top, left = divmod(int(sums.argmax()), sums.shape[1])
    return slice(top, top + side), slice(left, left + side)
