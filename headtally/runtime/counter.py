"""`Counter`: sources in, results out. Every interface counts through it."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headtally.backends.base import Backend
from headtally.concurrency import flag_sole_item, map_ordered
from headtally.errors import HeadtallyError, InputError
from headtally.geometry.masks import Polygon, compute_unmasked_shares, parse_mask
from headtally.geometry.points import locate_points
from headtally.geometry.resampling import resample_density
from headtally.intervals import IntervalCalibration
from headtally.media.images import (
    MAX_PIXELS,
    DecodedImage,
    Pixels,
    Source,
    decode_image,
    resize_image,
)
from headtally.methods import get_method
from headtally.modelcard import ModelCard
from headtally.results import Density, Estimate, Result, join_warnings
from headtally.runtime.confidence import add_confidence, compute_spread, list_other_sizes
from headtally.runtime.estimator import Estimator
from headtally.runtime.patch_estimator import PatchEstimator
from headtally.runtime.tiled_estimator import TiledEstimator
from headtally.verifier.missed_crowds import MissedCrowdDetector
from headtally.verifier.verifier import Verifier

ESTIMATORS: dict[str, Callable[[ModelCard, Backend], Estimator]] = {
    "density": TiledEstimator,
    "patches": PatchEstimator,
}

_MAX_DECODED_BYTES = 200_000_000  # a worker runs the network once its decoded images exceed this
_MAX_QUEUED_BYTES = 32_000_000  # of the arrays in one batch that `count_many` reads ahead
_MIN_COST_SIDE = 32  # a shorter side saves no time, as deep layers still compute a row of cells
_PADDING_ALLOWANCE = 1 << 24  # pixels of padding that any image may need
_OUT_OF_MEMORY = "not enough memory to count this image; shrink it"


class ImageDecoder(Protocol):
    """Converts a source to upright H x W x 3 RGB pixels, or raises `InputError`. Thread-safe."""

    def __call__(self, source: Source, /) -> Pixels | DecodedImage: ...


@dataclass(frozen=True)
class CountOptions:
    """What to compute for an image besides its count, and what to leave out of it."""

    confidence: bool = False
    """Fill `low` and `high`, and warn of an unreliable count. It costs up to eight counts."""
    points: bool = False
    """Fill `points`."""
    masks: tuple[Polygon, ...] = ()
    """Polygons in which nothing is counted, in fractions of the image's width and height."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "masks", tuple(map(parse_mask, self.masks)))


@dataclass(frozen=True, eq=False)
class _PreparedImage:
    path: str | None
    original: Pixels
    scaled: Pixels
    warning: str | None
    is_frame: bool
    """It was passed as an array, as the frames of videos and cameras are."""
    options: CountOptions


class Counter:
    """Created by `headtally.load`. Any number of threads may share one counter."""

    def __init__(
        self,
        card: ModelCard,
        backend: Backend,
        scale: float = 1.0,
        *,
        decoder: ImageDecoder = decode_image,
        verifier: Verifier | None = None,
        missed_crowds: MissedCrowdDetector | None = None,
        options: CountOptions | None = None,
    ) -> None:
        _check_scale(scale)
        self.card, self.backend, self.scale, self.decoder = card, backend, scale, decoder
        self.method, self.verifier = get_method(card.method), verifier
        self._missed_crowds = missed_crowds
        self.options = options or CountOptions()
        """They apply to every call that passes none."""
        self.estimator = ESTIMATORS[card.method](card, backend)

    def with_scale(self, scale: float) -> Counter:
        """Return a counter with another `scale`, which shares this one's backend and verifier."""
        _check_scale(scale)
        counter = copy.copy(self)
        counter.scale = scale
        return counter

    def count(self, source: Source, options: CountOptions | None = None) -> Result:
        """Count a path, a file's bytes or an RGB uint8 array on every core. Raises `InputError`."""
        (result,) = self.count_batch([source], single_threaded=False, options=[options])
        if result.error is not None:
            raise InputError(f"{result.source}: {result.error}" if result.source else result.error)
        return result

    def count_many(
        self,
        sources: Iterable[Source],
        options: CountOptions | None = None,
        *,
        keep_images: bool = False,
    ) -> Iterator[Result]:
        """Count lazily and in order, several at a time. A failure is a result with an `error`."""
        if isinstance(sources, str | bytes | os.PathLike):
            raise HeadtallyError("count_many takes a list of images; for one image, use count")

        def count_batch(flagged_batch: tuple[list[Source], bool]) -> list[Result]:
            batch, is_sole = flagged_batch  # a sole batch gets every core
            return self.count_batch(
                batch,
                single_threaded=not is_sole,
                keep_images=keep_images,
                options=[options] * len(batch),
            )

        batches = flag_sole_item(_group_sources(sources, self.estimator.images_per_batch))
        with closing(map_ordered(count_batch, batches, self.backend.workers)) as batch_results:
            for results in batch_results:
                yield from results

    def count_batch(
        self,
        sources: Sequence[Source],
        *,
        single_threaded: bool = True,
        keep_images: bool = False,
        options: Sequence[CountOptions | None] | None = None,
    ) -> list[Result]:
        """Count in the calling thread, as each worker thread of `count_many` does.

        `options` has one entry for each source.
        """
        results: dict[int, Result] = {}
        pending: dict[int, _PreparedImage] = {}
        for index, source in enumerate(sources):
            path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
            try:
                pending[index] = self._decode(
                    path, source, (options[index] if options else None) or self.options
                )
            except InputError as error:
                results[index] = Result(path, error=str(error))
            except MemoryError:
                results[index] = Result(path, error=_OUT_OF_MEMORY)
            byte_count = sum(image.scaled.size + image.original.size for image in pending.values())
            if pending and (byte_count > _MAX_DECODED_BYTES or index == len(sources) - 1):
                counted = self._count_decoded(list(pending.values()), single_threaded, keep_images)
                results.update(zip(pending, counted, strict=True))
                pending = {}
        return [results[index] for index in range(len(sources))]

    def check_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size at which an image is counted, after `scale`, or raise `InputError`."""
        width, height = (max(1, round(side * self.scale)) for side in (width, height))
        self._check_padding(width, height)
        return width, height

    def _check_padding(self, width: int, height: int) -> None:
        input_width, input_height = self.estimator.get_input_size(width, height)
        padded = max(width, input_width, _MIN_COST_SIDE) * max(height, input_height, _MIN_COST_SIDE)
        limit = 2 * width * height + max(_PADDING_ALLOWANCE, input_width * input_height)
        if padded > min(limit, MAX_PIXELS):
            problem = "too thin" if padded > limit else "too large"
            raise InputError(
                f"{width}x{height} is {problem}: with padding, the network would process "
                f"{padded // 10**6} megapixels; crop or shrink it"
            )

    def _decode(self, path: str | None, source: Source, options: CountOptions) -> _PreparedImage:
        decoded = self.decoder(source)
        if not isinstance(decoded, DecodedImage):
            decoded = DecodedImage(decoded)
        original = decoded.pixels
        size = self.check_size(original.shape[1], original.shape[0])
        scaled = original if self.scale == 1 else resize_image(original, *size)
        is_frame = isinstance(source, np.ndarray)
        return _PreparedImage(path, original, scaled, decoded.warning, is_frame, options)

    def _count_decoded(
        self, images: Sequence[_PreparedImage], single_threaded: bool, keep_images: bool
    ) -> list[Result]:
        try:
            estimates = self.estimator.estimate([image.scaled for image in images], single_threaded)
        except MemoryError:
            if len(images) == 1:
                return [Result(images[0].path, error=_OUT_OF_MEMORY)]
        else:
            pairs = zip(images, estimates, strict=True)
            return [self._try_build_result(*pair, single_threaded, keep_images) for pair in pairs]
        # Retry one at a time, so that only the image that does not fit in memory fails.
        return [self._count_decoded([image], single_threaded, keep_images)[0] for image in images]

    def _try_build_result(
        self, image: _PreparedImage, estimate: Estimate, single_threaded: bool, keep_image: bool
    ) -> Result:
        try:
            return self._build_result(image, estimate, single_threaded, keep_image)
        except InputError as error:
            return Result(image.path, error=str(error))
        except MemoryError:
            return Result(image.path, error=_OUT_OF_MEMORY)

    def _build_result(
        self, image: _PreparedImage, estimate: Estimate, single_threaded: bool, keep_image: bool
    ) -> Result:
        density, warning, extent = estimate.density, None, self._get_extent(image.scaled)
        self._check_finite(density)
        if image.options.masks:
            density = density * compute_unmasked_shares(image.options.masks, density.shape, extent)
        unverified = density
        if self.verifier:
            density, warning = self.verifier.verify_density(
                image.scaled, density, is_frame=image.is_frame
            )
        height, width = image.scaled.shape[:2]
        result = Result(
            image.path,
            float(density.sum(dtype=np.float64)),
            density=density,
            size=(width, height),
            extent=extent,
            maps=estimate.maps,
            image=image.original if keep_image else None,
            warning=join_warnings(image.warning, warning),
            original_size=(image.original.shape[1], image.original.shape[0]),
        )
        if image.options.confidence:
            result = self._add_confidence(image, result, density != unverified, single_threaded)
        return replace(result, points=locate_points(result)) if image.options.points else result

    def _add_confidence(
        self,
        image: _PreparedImage,
        result: Result,
        is_removed: NDArray[np.bool_],
        single_threaded: bool,
    ) -> Result:
        """`is_removed` marks the cells whose count the verifier removed."""
        assert result.count is not None
        calibration = self.card.intervals or IntervalCalibration()
        shares = compute_unmasked_shares(image.options.masks, is_removed.shape, result.extent)
        densities = {
            scale: density * shares * ~is_removed
            for scale, density in self._estimate_other_scales(image, single_threaded)
        }
        if self.verifier and compute_spread(result, densities) > calibration.max_spread:
            # A texture may look like a crowd at another scale only.
            highest = np.maximum.reduce(list(densities.values()))
            kept, _ = self.verifier.verify_density(image.scaled, highest, is_frame=image.is_frame)
            densities = {scale: each * (kept == highest) for scale, each in densities.items()}
        is_crowd_missed = self._missed_crowds is not None and self._missed_crowds.is_crowd_missed(
            image.scaled, result.count, shares == 1, is_frame=image.is_frame
        )
        return add_confidence(result, densities, calibration, self.scale, is_crowd_missed)

    def _estimate_other_scales(
        self, image: _PreparedImage, single_threaded: bool
    ) -> Iterator[tuple[float, Density]]:
        """Yield each scale that the model accepts, and its density on the grid of the image."""
        extent = self._get_extent(image.scaled)
        for scale, size in list_other_sizes(image.scaled.shape[1], image.scaled.shape[0]):
            try:
                self._check_padding(*size)
            except InputError:  # the model has a fixed size, or the image is too thin
                continue
            pixels = resize_image(image.original, *size)
            (estimate,) = self.estimator.estimate([pixels], single_threaded)
            self._check_finite(estimate.density)
            yield scale, resample_density(estimate.density, self._get_extent(pixels), extent)

    def _check_finite(self, density: Density) -> None:
        if not math.isfinite(density.sum(dtype=np.float64)):
            precision = self.backend.precision
            raise InputError(f"the network overflowed in {precision}; use --precision fp32")

    def _get_extent(self, pixels: Pixels) -> tuple[float, float]:
        return pixels.shape[1] / self.card.stride, pixels.shape[0] / self.card.stride


def _check_scale(scale: float) -> None:
    if not 0 < scale <= 16:
        raise HeadtallyError(f"the scale must be above 0 and at most 16, not {scale}")


def _group_sources(sources: Iterable[Source], max_count: int) -> Iterator[list[Source]]:
    """Yield batches of up to `max_count` sources. If `sources` raises, no source is dropped."""
    batch: list[Source] = []
    byte_count = 0
    try:
        for source in sources:
            size = 0
            if isinstance(source, np.ndarray):
                # A camera library may overwrite its buffer while the frame is queued.
                source, size = source.copy(), source.nbytes
            batch.append(source)
            byte_count += size
            if len(batch) == max_count or byte_count + size > _MAX_QUEUED_BYTES:
                yield batch
                batch, byte_count = [], 0
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
