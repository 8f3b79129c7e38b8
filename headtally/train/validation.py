"""Validation of a network during training, through the runtime that will count with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from headtally.data import Sample
from headtally.evaluate.metrics import Scores, predict_counts, score_parts, score_predictions
from headtally.media.images import read_image_size
from headtally.modelcard import ModelCard
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.results import Density, Result
from headtally.runtime.counter import Counter

BLOCK_SIZE = 128
"""The approximate side of a block, in pixels."""

_MAX_PART_COUNT = 4  # with more, each part has too few images for its own score


@dataclass(frozen=True)
class ImageErrors:
    """The errors on one validation image, in people."""

    part: str
    """A key of `Validation.parts`."""
    total: float
    """The absolute error of the image's count."""
    blocks: tuple[float, ...]
    """The absolute error of each block's count."""


@dataclass(frozen=True)
class Validation:
    parts: dict[str, Scores]
    images: tuple[ImageErrors, ...]
    """In the order of the samples."""
    has_points: bool = True
    """False for plain totals, whose block error is the MAE."""

    @property
    def error(self) -> float:
        """The mean over parts of MAE / mean count, so that the densest part does not dominate."""
        return float(np.mean([s.mae / max(s.mean_count, 1) for s in self.parts.values()]))

    @property
    def relative_block_error(self) -> float:
        """Like `error`, for the block error."""
        errors = [self.get_block_error(p) / max(s.mean_count, 1) for p, s in self.parts.items()]
        return float(np.mean(errors))

    def get_block_error(self, part: str) -> float:
        """Return the sum of an image's absolute block errors, averaged over the images of `part`.

        Unlike in the MAE, a miss in one block does not cancel a false positive in another.
        """
        return float(np.mean([sum(image.blocks) for image in self.images if image.part == part]))

    def __str__(self) -> str:
        return ", ".join(
            f"{part} {scores.mae:.2f} (bias {scores.bias:+.2f}".lstrip()
            + (f", block error {self.get_block_error(part):.2f})" if self.has_points else ")")
            for part, scores in self.parts.items()
        )


class _DensityRecorder(Counter):
    """Keeps the density map of the result that `count_many` yielded last."""

    density: Density

    def count_many(self, *arguments: Any, **keywords: Any) -> Iterator[Result]:
        for result in super().count_many(*arguments, **keywords):
            if result.density is not None:
                self.density = result.density
            yield result


def validate_network(network: Network, card: ModelCard, samples: Sequence[Sample]) -> Validation:
    counter = _DensityRecorder(card, TorchBackend(network))
    is_by_part = len({sample.part for sample in samples}) <= _MAX_PART_COUNT
    predictions, images = [], []
    for prediction in predict_counts(counter, samples):
        part = prediction.sample.part if is_by_part else ""
        blocks = compute_block_errors(counter.density, card.stride, prediction.sample)
        predictions.append(prediction)
        images.append(ImageErrors(part, abs(prediction.error), blocks))
    parts = score_parts(predictions) if is_by_part else {"": score_predictions(predictions)}
    return Validation(parts, tuple(images), samples[0].has_points)


def compute_block_errors(density: Density, stride: int, sample: Sample) -> tuple[float, ...]:
    """Return the absolute count error of each block of an even grid, in row-major order.

    An image that is labelled with a plain total is one block.
    """
    if not sample.has_points:
        return (abs(float(density.sum(dtype=np.float64)) - sample.count),)
    errors = density.astype(np.float64)
    if sample.region is not None:
        mask = np.zeros(density.shape, np.uint8)
        cv2.fillPoly(mask, [(sample.region / stride - 0.5).round().astype(np.int32)], (1,))
        errors *= mask
    cells = np.minimum(sample.points[:, ::-1] // stride, np.subtract(density.shape, 1))
    np.subtract.at(errors, tuple(cells.astype(int).T), 1)
    for axis, length in enumerate(density.shape):
        block_count = min(length, max(1, round(length * stride / BLOCK_SIZE)))
        errors = np.add.reduceat(errors, np.arange(block_count) * length // block_count, axis)
    return tuple(np.abs(errors).ravel().tolist())


def count_false_positives(network: Network, card: ModelCard, reference_sample: Sample) -> float:
    """Return the highest count on a black, a white and a night-noise frame."""
    width, height = read_image_size(reference_sample.image)
    shape = (min(height, 1080), min(width, 1920), 3)
    night_noise = np.random.default_rng(0).normal(12, 6, shape).clip(0, 255)
    frames = [
        frame.astype(np.uint8) for frame in (np.zeros(shape), np.full(shape, 255), night_noise)
    ]
    counter = Counter(card, TorchBackend(network))
    return max(counter.count(frame).count or 0 for frame in frames)
