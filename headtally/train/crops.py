"""Training inputs cropped from labelled images. Each depends only on the seed and its index."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from headtally.data import Points, Sample
from headtally.data.negatives import generate_blank_frame, generate_empty_scene
from headtally.errors import HeadtallyError, InputError
from headtally.media.discovery import find_images
from headtally.media.images import Pixels, read_image, resize_image
from headtally.train.augment import augment_image
from headtally.train.recipe import Crops, Mix

CACHE_BYTES = 2 << 30
"""The size limit of the decoded-image cache. Other images are decoded at each use."""

Rectangle = tuple[int, int, int, int]
"""Left, top, width and height."""

_NO_POINTS = np.zeros((0, 2), np.float32)
_BACKGROUND_MIX = Mix(scale=(0.3, 1.3), stretch=1.3)


@dataclass(frozen=True)
class Crop:
    pixels: Pixels
    points: Points
    empty_regions: tuple[Rectangle, ...] = ()
    """The rectangles of the input whose crops contain no people."""


class CropSampler:
    def __init__(self, samples: Sequence[Sample], settings: Crops, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self.set_samples(samples)
        self._backgrounds = _list_backgrounds(settings.backgrounds) if settings.backgrounds else []
        weights = np.array([mix.share for mix in settings.mix])
        self._probabilities = weights / weights.sum()
        self._cache: dict[Path, Pixels] = {}
        self._cached_bytes = 0
        self._cache_lock = threading.Lock()

    def set_samples(self, samples: Sequence[Sample]) -> None:
        """Replace the samples. Decoded images stay cached."""
        self._pools = [_select_samples(samples, mix) for mix in self._settings.mix]

    def sample_batch(self, step: int, rank: int = 0, world_size: int = 1) -> list[Crop]:
        """Return process `rank`'s shard of the batch, which does not depend on `world_size`."""
        first_index = step * self._settings.batch
        local_batch_size = self._settings.batch // world_size
        decode = lru_cache(maxsize=1)(self._load_pixels)  # consecutive crops may share an image
        return [
            self._sample_input(first_index + rank * local_batch_size + n, decode)
            for n in range(local_batch_size)
        ]

    def _sample_input(self, index: int, decode: Callable[[Sample], Pixels]) -> Crop:
        rng, size = np.random.default_rng((self._seed, 0, index)), self._settings.size
        if self._settings.blank > 0 and rng.random() < self._settings.blank:
            return Crop(generate_blank_frame(rng, size, size), _NO_POINTS, ((0, 0, size, size),))
        sources = self._generate_sources(index // self._settings.per_image)
        # An image smaller than its rectangle leaves black, like the runtime's padding.
        canvas, points, empty_regions = np.zeros((size, size, 3), np.uint8), [], []
        for left, top, width, height in self._sample_layout(rng):
            crop = self._sample_crop(rng, decode, *next(sources), width, height)
            canvas[top:, left:][: crop.pixels.shape[0], : crop.pixels.shape[1]] = crop.pixels
            points.append(crop.points + np.array([left, top], np.float32))
            if not len(crop.points):
                empty_regions.append((left, top, width, height))
        return Crop(canvas, np.concatenate(points), tuple(empty_regions))

    def _generate_sources(self, index: int) -> Iterator[tuple[Sample, Mix]]:
        rng = np.random.default_rng((self._seed, 1, index))
        while True:
            mix_index = rng.choice(len(self._pools), p=self._probabilities)
            pool = self._pools[mix_index]
            yield pool[rng.integers(len(pool))], self._settings.mix[mix_index]

    def _sample_layout(self, rng: Generator) -> list[Rectangle]:
        size = self._settings.size
        if rng.random() >= self._settings.mosaic:
            return [(0, 0, size, size)]
        x, y = (rng.uniform(0.35, 0.65, 2) * size / 8).astype(int) * 8
        columns, rows = ((0, x), (x, size - x)), ((0, y), (y, size - y))
        return [(left, top, width, height) for left, width in columns for top, height in rows]

    def _sample_crop(
        self,
        rng: Generator,
        decode: Callable[[Sample], Pixels],
        sample: Sample,
        mix: Mix,
        width: int,
        height: int,
    ) -> Crop:
        generated = rng.random() < self._settings.empty
        if generated and self._backgrounds and rng.random() < 0.5:
            sample = self._backgrounds[rng.integers(len(self._backgrounds))]
            generated, mix = False, _BACKGROUND_MIX
        if generated:
            crop = Crop(generate_empty_scene(rng, width, height), _NO_POINTS)
        else:
            scale = np.exp(rng.uniform(*np.log(mix.scale)))
            sharp = scale > 0.6 and self._settings.sharp > 0 and rng.random() < self._settings.sharp
            if mix.stretch > 1:
                scale = scale * mix.stretch ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
            tilt = rng.uniform(-mix.tilt, mix.tilt) if sharp and mix.tilt else 0
            crop = cut_random_crop(
                Crop(decode(sample), sample.points), rng, scale, width, height, sharp, tilt
            )
        if rng.random() < self._settings.flip:
            crop = mirror_crop(crop)
        return Crop(augment_image(crop.pixels, rng, self._settings), crop.points)

    def _load_pixels(self, sample: Sample) -> Pixels:
        if (pixels := self._cache.get(sample.image)) is not None:
            return pixels
        try:
            pixels = read_image(sample.image)
        except InputError as error:
            raise HeadtallyError(f"{sample.image}: {error}") from error
        if sample.region is not None:  # people outside the region are unlabelled, so mask them
            mask = np.zeros_like(pixels)
            cv2.fillPoly(mask, [sample.region.round().astype(np.int32)], (1, 1, 1))
            pixels = pixels * mask
        with self._cache_lock:
            if (
                sample.image not in self._cache
                and self._cached_bytes + pixels.nbytes <= CACHE_BYTES
            ):
                self._cache[sample.image] = pixels
                self._cached_bytes += pixels.nbytes
        return pixels


def cut_random_crop(
    source: Crop,
    rng: Generator,
    scale: ArrayLike,
    width: int,
    height: int,
    sharp: bool = False,
    tilt: float = 0,
) -> Crop:
    """Crop a random window of `source`, at most `width` x `height` after `scale` (x, y)."""
    source_size, scale = np.array(source.pixels.shape[1::-1]), np.asarray(scale)
    window = np.clip(np.round(np.array([width, height]) / scale), 1, source_size).astype(int)
    size = np.clip(np.round(window * scale), 1, (width, height)).astype(int)
    # Sample beyond the edges, then clip: otherwise the borders are under-represented.
    overshoot = window // 4
    corner = np.clip(
        rng.integers(-overshoot, source_size - window + overshoot + 1), 0, source_size - window
    )
    if tilt:
        linear = cv2.getRotationMatrix2D((0, 0), tilt, 1)[:, :2] * (size / window)
        return _warp_crop(source, linear, size / 2 - linear @ (corner + window / 2), size)
    pixels = source.pixels[corner[1] :, corner[0] :][: window[1], : window[0]]
    points = source.points - corner
    points = points[((points >= 0) & (points < window)).all(axis=1)] * (size / window)
    if sharp:
        pixels = np.asarray(cv2.resize(pixels, size.tolist(), interpolation=cv2.INTER_CUBIC))
    else:
        pixels = resize_image(pixels, *size.tolist())
    return Crop(pixels, np.minimum(points, size - 0.01).astype(np.float32))


def _warp_crop(source: Crop, linear: NDArray[Any], shift: NDArray[Any], size: NDArray[Any]) -> Crop:
    """Apply an affine map in one resampling, since a second would blur. The border is black."""
    points = source.points @ linear.T + shift
    points = points[((points >= 0) & (points < size - 0.01)).all(axis=1)]
    # OpenCV measures from the centre of the first pixel, and labels from its corner.
    matrix = np.column_stack([linear, shift + linear.sum(axis=1) / 2 - 0.5])
    pixels = cv2.warpAffine(source.pixels, matrix, size.tolist(), flags=cv2.INTER_CUBIC)
    return Crop(np.asarray(pixels, np.uint8), points.astype(np.float32))


def mirror_crop(crop: Crop) -> Crop:
    points = crop.points.copy()
    points[:, 0] = np.maximum(crop.pixels.shape[1] - 0.01 - points[:, 0], 0)
    return Crop(np.asarray(cv2.flip(crop.pixels, 1), np.uint8), points)


def _list_backgrounds(directory: str) -> list[Sample]:
    paths = [Path(path) for path in find_images([Path(directory)]) if Path(path).is_file()]
    if not paths:
        raise HeadtallyError(f"backgrounds = {directory!r} is not a directory with images")
    return [Sample(path, _NO_POINTS) for path in paths]


def _select_samples(samples: Sequence[Sample], mix: Mix) -> list[Sample]:
    pool = [sample for sample in samples if mix.part in ("", sample.part)]
    if not pool:
        parts = ", ".join(sorted({repr(sample.part) for sample in samples}))
        raise HeadtallyError(f"crops.mix names the part {mix.part!r}, but the data has {parts}")
    return pool
