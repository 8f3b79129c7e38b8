"""The dataset types. Points are held in memory; images are decoded on demand."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headtally.errors import HeadtallyError

Points: TypeAlias = NDArray[np.float32]
"""N x 2, x then y, in pixels of the upright image. Pixel (0, 0) spans 0 to 1."""

EDGE_TOLERANCE = 0.02
"""Maximum distance of a valid point outside its image, as a fraction of the width or height."""


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    points: Points
    split: str = "train"
    """`train`, `val` or `test`; or `unused`, for an image that is excluded from training."""
    part: str = ""
    """The subset or scene that the image belongs to, if the layout has them."""
    duplicate_group: str = ""
    """Key shared by near-duplicates, which are always assigned to the same split."""
    region: Points | None = None
    """The labelled polygon in pixels, or None if the whole image is labelled."""
    total: float | None = None
    """The number of people, if the label is a plain total. `points` is then empty."""
    teacher: str = ""
    """The model that placed the points, if they are pre-labels that no one has reviewed."""

    @property
    def has_points(self) -> bool:
        """False if the label is a plain total."""
        return self.total is None

    @property
    def count(self) -> float:
        """The labelled number of people. Only a plain total may be fractional."""
        return len(self.points) if self.total is None else self.total


@dataclass(frozen=True)
class Dataset:
    root: Path
    layout: str
    samples: tuple[Sample, ...]
    problems: tuple[str, ...] = ()
    """User-facing messages that describe each label defect and how it was handled."""
    licence: str = "unknown"
    skipped: tuple[str, ...] = ()
    """The split of each label whose image could not be used."""
    has_own_validation: bool = False
    """True if the layout defines the validation split; False if it is held out from `train`."""
    teacher: str = ""
    """The name of the model that made the validation labels, if they are model-labelled."""

    @property
    def name(self) -> str:
        is_label_file = self.root.is_file() and not self.teacher
        return (self.root.parent if is_label_file else self.root).resolve().name

    @property
    def splits(self) -> list[str]:
        """The names of the non-empty splits."""
        present = {sample.split for sample in self.samples}
        return [name for name in ("train", "val", "test") if name in present]

    def split(self, name: str) -> tuple[Sample, ...]:
        """The samples of `train`, `val`, `test` or `all`. Never empty."""
        selected = tuple(sample for sample in self.samples if name in ("all", sample.split))
        if not selected:
            raise HeadtallyError(
                f"{self.root} has no {name} split; it has {', '.join([*self.splits, 'all'])}"
            )
        return selected


def clip_points(points: Points, width: int, height: int) -> tuple[Points, int, int]:
    """Clip points within `EDGE_TOLERANCE` of the image to its edge, and drop the others outside.

    Returns the remaining points, the clipped count and the dropped count.
    """
    size = np.array([width, height], np.float32)
    overshoot = (np.maximum(-points, points - size) / size).max(axis=1, initial=0)
    is_kept = overshoot <= EDGE_TOLERANCE
    clipped = np.clip(points[is_kept], 0, size - 0.01).astype(np.float32)
    return clipped, int((overshoot[is_kept] > 0).sum()), int((~is_kept).sum())
