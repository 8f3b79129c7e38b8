"""Training on plain totals, by expectation maximisation over the unknown head positions.

The network's own density map, scaled to the labelled total, gives the positions. Training on them
improves the map, and the positions are then estimated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.geometry.points import locate_points
from headtally.modelcard import ModelCard
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.runtime.counter import Counter

_DENSITY_FLOOR = 1e-12  # people per cell, so that an all-zero map can be scaled


def estimate_points(network: Network, card: ModelCard, samples: Sequence[Sample]) -> list[Sample]:
    """Return each sample with `round(total)` points in place of its total."""
    results = Counter(card, TorchBackend(network)).count_many(s.image for s in samples)
    estimated = []
    for sample, result in zip(samples, results, strict=True):
        if result.density is None:
            raise HeadtallyError(f"{sample.image}: {result.error}")
        density = np.maximum(result.density, _DENSITY_FLOOR)
        density *= sample.count / density.sum(dtype=np.float64)
        points = locate_points(replace(result, density=density, count=sample.count))
        estimated.append(replace(sample, points=points, total=None))
    return estimated
