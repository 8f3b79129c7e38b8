"""Samples of real images, for validating a graph or an engine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from headtally.errors import HeadtallyError, InputError
from headtally.media.images import Pixels, read_image

T = TypeVar("T")

_MAX_SIDE = 1024  # bounds memory use


def sample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`."""
    sample_count = min(max_count, len(items))
    return [items[index * len(items) // sample_count] for index in range(sample_count)]


def read_sample(path: Path, size: tuple[int, int] | None) -> Pixels:
    """Read a centre crop: mirror-padded to `size` (width, height), or at most 1024 x 1024."""
    try:
        image = read_image(path)
    except InputError as error:
        raise HeadtallyError(f"{path}: {error}") from error
    width, height = size or (_MAX_SIDE, _MAX_SIDE)
    top, left = max(0, image.shape[0] - height) // 2, max(0, image.shape[1] - width) // 2
    crop = image[top : top + height, left : left + width]
    if size is None:
        return crop
    padding = ((0, height - crop.shape[0]), (0, width - crop.shape[1]), (0, 0))
    return np.pad(crop, padding, mode="symmetric")
