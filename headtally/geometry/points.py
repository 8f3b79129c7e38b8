"""Converts a density map to one point for each counted person.

Each round removes one person's mass from the 3 x 3 window around every local maximum, and records
its centroid. Mass that is too diffuse for such a window, as that of a large head is, is found at
half the resolution, and so on. The candidates with the most concentrated mass become the points.
A round reads only the cells that can still be a maximum, so its cost follows the head count.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from headtally.errors import InputError
from headtally.results import Density, Result

MAX_POINTS = 1_000_000

# The first three were selected on ShanghaiTech's validation splits.
_MIN_WINDOW_MASS = 0.45  # under 0.5, so that there are at least `round(count)` candidates
_LEVEL_DISCOUNT = 0.5  # a candidate's score is multiplied by this for each halving
_KERNEL_SIGMA = 0.7  # in cells
_PRIORITY_JITTER = 0.05  # gives plateaus and ramps many local maxima, which bounds the rounds
_SPREAD_RADIUS = 0.3  # in cells, for the points of a cell that holds several people
_GOLDEN_ANGLE = 2.399963

_WINDOW_Y, _WINDOW_X = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
_WINDOW_XY = np.hstack([_WINDOW_X, _WINDOW_Y]).astype(np.float32)
_KERNEL = np.exp(-(_WINDOW_X**2 + _WINDOW_Y**2) / (2 * _KERNEL_SIGMA**2)).astype(np.float32)


def locate_points(result: Result) -> NDArray[np.float32]:
    """Return `round(result.count)` points, N x 2, as x and y in pixels of `result.original_size`.

    They are sorted from top to bottom. Pixel (0, 0) spans 0 to 1. Raises `InputError` if the
    count exceeds `MAX_POINTS`.
    """
    assert result.density is not None, "a failed result has no density map"
    assert result.count is not None
    if result.count > MAX_POINTS:
        raise InputError(f"the count {result.count:.0f} exceeds the limit of {MAX_POINTS} points")
    cells = _select_points(result.density, max(0, round(result.count)))
    size = np.array(result.original_size)
    # The last column and row of cells may extend beyond the image.
    points = np.clip(cells * (size / result.extent), 0, size - 0.1).astype(np.float32)
    return np.asarray(points[np.argsort(points[:, 1], kind="stable")], np.float32)


def _select_points(density: Density, point_count: int) -> NDArray[np.float64]:
    """Return the `point_count` best candidates as (x, y) in cells."""
    residual = _add_border(np.maximum(density, 0))
    finer_residuals: list[Density] = []
    positions, scores = [], []
    while True:
        peaks, offsets, level_scores = _extract_candidates(residual)
        y, x = np.divmod(peaks, residual.shape[1])
        if finer_residuals:
            for finer in reversed(finer_residuals):
                y, x = _select_largest_child(finer, y, x)
            offsets = _compute_centroids(finer_residuals[0][y + _WINDOW_Y, x + _WINDOW_X])
        positions.append(np.stack([x, y], axis=1) + offsets - 0.5)  # -1 for the border, +0.5
        scores.append(level_scores * _LEVEL_DISCOUNT ** len(finer_residuals))
        is_complete = finer_residuals and sum(map(len, scores)) >= point_count
        if is_complete or residual.shape == (3, 3):
            best = np.argsort(-np.concatenate(scores), kind="stable")[:point_count]
            return np.asarray(np.concatenate(positions)[best], np.float64)
        finer_residuals.append(residual)
        residual = _add_border(_halve_resolution(residual))


def _extract_candidates(
    residual: Density,
) -> tuple[NDArray[np.intp], NDArray[np.floating], NDArray[np.floating]]:
    """Subtract each candidate's mass from `residual`, which has a border of zeros.

    Returns each candidate's flat cell index, its offset from that cell's centre, and its score.
    """
    masses, window = residual.ravel(), _WINDOW_Y * residual.shape[1] + _WINDOW_X
    priorities = np.zeros(masses.size, np.float32)
    active = np.flatnonzero(masses >= _MIN_WINDOW_MASS / 9)
    jitters = np.zeros(masses.size, np.float32)
    jitters[active] = 1 + (active**2 * 2654435761 >> 8 & 0xFFFF) * (_PRIORITY_JITTER / 0xFFFF)
    rounds = [(active[:0], masses[:0], np.zeros((9, 0), np.float32))]
    while len(active := active[masses.take(active + window).sum(axis=0) >= _MIN_WINDOW_MASS]):
        priorities[active] = own = masses[active] * jitters[active]
        peaks = active[own >= priorities.take(active + window).max(axis=0)]
        priorities[active] = 0
        indices = peaks + window
        available = masses.take(indices)
        # Take mass by the kernel's weights first, then any that is left in the window, up to 1.
        taken = available * _KERNEL
        central_mass = taken.sum(axis=0)
        taken /= np.maximum(central_mass, 1)
        remainder = available - taken
        shortfall = np.maximum(1 - central_mass, 0)
        taken += remainder * np.minimum(shortfall / (remainder.sum(axis=0) + 1e-9), 1)
        np.subtract.at(masses, indices.ravel(), taken.ravel())
        masses[indices] = np.maximum(masses.take(indices), 0)  # windows may overlap
        rounds.append((peaks, central_mass, taken))
        active = active[masses[active] >= _MIN_WINDOW_MASS / 9]
    peaks, central_mass, taken = map(np.hstack, zip(*rounds, strict=True))
    angles = _GOLDEN_ANGLE * np.arange(len(rounds))
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    spreads = directions.repeat([len(round_peaks) for round_peaks, *_ in rounds], axis=0)
    spreads *= _SPREAD_RADIUS * np.clip(central_mass - 1, 0, 1)[:, None]
    scores = (taken.sum(axis=0) + np.minimum(central_mass, 1)) / 2
    return peaks, _compute_centroids(taken) + spreads, scores


def _compute_centroids(windows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Map 9 x N masses to N x 2 offsets from the centres of their windows."""
    return np.asarray((windows / np.maximum(windows.sum(axis=0), 1e-30)).T @ _WINDOW_XY)


def _add_border(cells: Density) -> Density:
    bordered = np.zeros((cells.shape[0] + 2, cells.shape[1] + 2), np.float32)
    bordered[1:-1, 1:-1] = cells
    return bordered


def _halve_resolution(bordered: Density) -> Density:
    """Sum blocks of 2 x 2 cells. The border completes the last block of an odd side."""
    rows = bordered[1:-1:2] + bordered[2::2]
    return rows[:, 1:-1:2] + rows[:, 2::2]


def _select_largest_child(
    finer: Density, y: NDArray[np.intp], x: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Map cells to the largest of the 2 x 2 cells of `finer` that were summed into each."""
    top, left = 2 * y - 1, 2 * x - 1
    child_y, child_x = np.mgrid[:2, :2].reshape(2, 4, 1)
    child = finer[top + child_y, left + child_x].argmax(axis=0)
    return top + child // 2, left + child % 2
