"""Precision and recall of a PRM model's patch classifier."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.data import Points
from headtally.geometry.patches import CLASSES, PATCH_SIZE, classify_patch


@dataclass(frozen=True)
class ClassScores:
    patches: int
    """Number of patches whose true class is this one."""
    precision: float | None
    """None if no patch was predicted as this class."""
    recall: float | None
    """None if no patch has this true class."""


def compute_class_scores(
    images: Iterable[tuple[Points, NDArray[Any]]], cc_max: float
) -> dict[str, ClassScores]:
    """`images` yields each image's points, in network input pixels, and its `maps["classes"]`."""
    confusion = np.zeros((len(CLASSES), len(CLASSES)), int)
    for points, predicted in images:
        counts = np.zeros(predicted.shape, int)
        columns, rows = (
            np.minimum(points // PATCH_SIZE, np.subtract(predicted.shape[::-1], 1)).astype(int).T
        )
        np.add.at(counts, (rows, columns), 1)
        actual = np.array([classify_patch(count, cc_max) for count in counts.flat])
        np.add.at(confusion, (actual, predicted.ravel()), 1)
    return {
        name: ClassScores(
            int(actual), _compute_ratio(correct, predicted), _compute_ratio(correct, actual)
        )
        for name, correct, actual, predicted in zip(
            CLASSES, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True
        )
    }


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return float(numerator / denominator) if denominator else None
