"""Checks that decode a dataset's images: damaged files and duplicates across splits."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from scipy.spatial import KDTree

from headtally.data.samples import Dataset, Sample
from headtally.data.visualization import draw_annotations
from headtally.errors import InputError
from headtally.files import write_file
from headtally.media.images import Pixels, read_image

_MAX_VISUALIZATION_SIDE = 4096
_THUMBNAIL_SIDE = 32
# In standard deviations of brightness, at the pixel where two thumbnails differ most. The six
# photographs in both of ShanghaiTech's splits are within 0.73, and no other pair is within 1.5.
_DUPLICATE_THRESHOLD = 1.0
_NEIGHBOUR_COUNT = 4


@dataclass(frozen=True)
class SplitStatistics:
    """Image and head counts of one split of one part. The field names are `inspect`'s output."""

    split: str
    part: str
    images: int
    heads: int
    fewest: int
    most: int
    empty: int


@dataclass(frozen=True, eq=False)
class InspectedSample:
    sample: Sample
    thumbnail: NDArray[np.float32] | None = None
    error: str | None = None


def compute_split_statistics(dataset: Dataset) -> list[SplitStatistics]:
    """Group by split, and also by part if there are at most 8 parts."""
    group_by_part = len({sample.part for sample in dataset.samples}) <= 8
    counts: dict[tuple[str, str], list[int]] = {}
    for sample in dataset.samples:
        counts.setdefault((sample.split, sample.part * group_by_part), []).append(
            round(sample.count)
        )
    split_order = [*dataset.splits, "unused"]
    return [
        SplitStatistics(
            *key,
            len(head_counts),
            sum(head_counts),
            min(head_counts),
            max(head_counts),
            head_counts.count(0),
        )
        for key, head_counts in sorted(
            counts.items(), key=lambda item: (item[0][1], split_order.index(item[0][0]))
        )
    ]


def build_visualization_paths(samples: Sequence[Sample], directory: Path) -> dict[Sample, Path]:
    """`<split>/<part>/<name>.points.jpg`; colliding names get a numeric suffix."""
    name_counts: Counter[str] = Counter()
    paths = {}
    for sample in samples:
        part = "".join(c if c.isalnum() or c in "-_" else "_" for c in sample.part[:100])
        name = Path(sample.split, part, sample.image.stem[:200])
        name_counts[key := str(name).casefold()] += 1
        paths[sample] = (
            directory / f"{name}{f'.{name_counts[key]}' * (name_counts[key] > 1)}.points.jpg"
        )
    return paths


def inspect_sample(sample: Sample, visualization_path: Path | None = None) -> InspectedSample:
    """Decode one image. If `visualization_path` is set, save the annotated image there."""
    try:
        pixels = read_image(sample.image)
    except InputError as error:
        return InspectedSample(sample, error=f"{sample.image}: {error}")
    if visualization_path:
        write_file(
            visualization_path,
            simplejpeg.encode_jpeg(draw_annotations(pixels, sample, _MAX_VISUALIZATION_SIDE), 90),
        )
    return InspectedSample(sample, _compute_thumbnail(pixels))


def find_duplicates(inspected_samples: Sequence[InspectedSample]) -> Iterator[str]:
    """Yield a message for each image that is in two splits, even if resized or re-encoded."""
    thumbnails = {s.sample: s.thumbnail for s in inspected_samples if s.thumbnail is not None}
    splits = [[s for s in thumbnails if s.split == name] for name in ("train", "val", "test")]
    for reference_samples, query_samples in itertools.combinations(filter(None, splits), 2):
        tree = KDTree([_compute_descriptor(thumbnails[sample]) for sample in reference_samples])
        neighbour_count = min(_NEIGHBOUR_COUNT, len(reference_samples))
        for sample in query_samples:
            _, nearest = tree.query(
                _compute_descriptor(thumbnails[sample]), range(1, neighbour_count + 1)
            )
            for other in (reference_samples[index] for index in nearest):
                if np.abs(thumbnails[sample] - thumbnails[other]).max() < _DUPLICATE_THRESHOLD:
                    yield (
                        f"{sample.image} ({sample.split}) looks like a duplicate of {other.image} "
                        f"({other.split}), which biases the {sample.split} score; remove one"
                    )
                    break


def _compute_thumbnail(pixels: Pixels) -> NDArray[np.float32]:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    resized = cv2.resize(grey, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    return np.asarray((resized - resized.mean()) / max(resized.std(), 1), np.float32)


def _compute_descriptor(thumbnail: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(cv2.resize(thumbnail, (4, 4), interpolation=cv2.INTER_AREA).ravel())
