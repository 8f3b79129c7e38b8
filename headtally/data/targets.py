"""Density targets in which every head adds exactly 1, regardless of its position."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import ndtr

from headtally.data.samples import Points

_TRUNCATION_RADIUS = 15 / 2 / 4  # in sigmas: HANet's Gaussian is 15 pixels wide at sigma 4


def build_density_target(
    points: Points, width: int, height: int, stride: int, sigma: float | NDArray[np.float32]
) -> NDArray[np.float32]:
    """Blur points that lie inside the image onto a ceil(H/stride) x ceil(W/stride) grid.

    Each Gaussian is integrated over the cells and normalised to sum to 1 inside the image.
    `sigma` is in pixels, either a scalar or one value per point.
    """
    sigmas = np.broadcast_to(np.asarray(sigma, np.float32), len(points))[:, None]
    columns = _compute_cell_weights(points[:, :1], sigmas, width, stride)
    rows = _compute_cell_weights(points[:, 1:], sigmas, height, stride)
    return rows.T @ columns


def compute_adaptive_sigmas(points: Points, default_sigma: float) -> NDArray[np.float32]:
    """Geometry-adaptive sigmas: 0.3 times the mean distance to the three nearest heads."""
    if len(points) < 4:
        return np.full(len(points), default_sigma, np.float32)
    distances, _ = KDTree(points).query(points, k=4)
    return np.asarray(np.clip(0.3 * distances[:, 1:].mean(axis=1), 0.5, 50), np.float32)


def _compute_cell_weights(
    centres: NDArray[np.float32], sigmas: NDArray[np.float32], length: int, stride: int
) -> NDArray[np.float32]:
    edges = np.minimum(np.arange(0, length + stride, stride, dtype=np.float32), length)
    mass = np.diff(
        ndtr(np.clip((edges - centres) / sigmas, -_TRUNCATION_RADIUS, _TRUNCATION_RADIUS)), axis=1
    )
    return np.asarray(mass / mass.sum(axis=1, keepdims=True), np.float32)
