"""The self-test: count a synthetic scene, and compare with the block counts stored at export.

It detects an engine built from other weights, hardware that computes a precision incorrectly, and
a model card that does not match its graphs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headtally.backends.base import (
    Backend,
    Component,
    UnusableEngineError,
    find_accepted_input,
    read_model_graphs,
)
from headtally.backends.onnxruntime import OnnxRuntimeBackend
from headtally.backends.registry import is_gpu_backend
from headtally.errors import HeadtallyError
from headtally.geometry.tiles import compute_input_size
from headtally.media.synthetic import draw_crowd
from headtally.methods import get_method
from headtally.modelcard import Model, ModelCard
from headtally.runtime.counter import Counter

GPU_TOLERANCE = 0.02
"""Relative to the scene's count. Rounding each layer of hanet-lite to FP16 gives a tenth of it."""
INT8_TOLERANCE = 0.03

_SCENE_SIZE = (256, 256)
_BLOCKS_PER_SIDE = 4


class SelfTestError(HeadtallyError):
    """The backend's block counts differ from the expected ones by more than the tolerance."""


def verify_backend(model: Model, backend: Backend) -> None:
    """Run the self-test on `backend`, or on each of its `components` if it has any."""
    if components := getattr(backend, "components", ()):
        for component in components:
            _verify_component(model, component)
    elif backend.precision == "int8" or is_gpu_backend(backend.name):
        tolerance = INT8_TOLERANCE if backend.precision == "int8" else GPU_TOLERANCE
        if (error := _measure_error(model, backend)) > tolerance:
            raise SelfTestError(
                f"{backend.name} in {backend.precision} is {error:.1%} off the model's stored "
                "self-test result on this machine; try --precision fp32, or another --backend"
            )
    elif model.card.size is None:  # at a fixed size, one inference can take many seconds
        compute_block_counts(model.card, backend)  # checks the stride


def compute_block_counts(card: ModelCard, backend: Backend) -> tuple[float, ...]:
    """Return the count in each of the 4 x 4 blocks of the synthetic scene.

    It runs as one image does, so a process that counts one image loads no other compiled graph.
    """
    scene, estimator = draw_crowd(*_get_scene_size(card)), Counter(card, backend).estimator
    # On a backend that batches, the scene follows another image, which must not affect it.
    images = [255 - scene, scene] if estimator.images_per_batch > 1 else [scene]
    density = estimator.estimate(images, single_threaded=False)[-1].density
    return tuple(
        float(f"{block.sum():.6g}")
        for band in np.array_split(density, _BLOCKS_PER_SIDE)
        for block in np.array_split(band, _BLOCKS_PER_SIDE, axis=1)
    )


def compute_relative_error(actual: Sequence[float], expected: Sequence[float]) -> float:
    """Return the sum of absolute differences, divided by the expected magnitudes (at least 1)."""
    error = np.abs(np.subtract(actual, expected)).sum() / max(np.abs(expected).sum(), 1)
    return float(error) if np.isfinite(error) else np.inf


def get_expected_block_counts(model: Model, precision: str) -> Sequence[float]:
    return model.card.variants.get(precision, model.card.variants["fp32"]).answer


def _verify_component(model: Model, component: Component) -> None:
    try:
        error = _measure_error(model, component.backend, component.is_verified)
    except UnusableEngineError as cause:
        raise HeadtallyError(component.format_error(str(cause))) from cause
    except (LookupError, ValueError) as cause:  # its outputs have other names or shapes
        raise HeadtallyError(component.format_error("was built from another network")) from cause
    if error > GPU_TOLERANCE:
        raise HeadtallyError(
            component.format_error(
                f"is {error:.1%} off the model's stored self-test result, so it was built from "
                "other weights, or overflows"
            )
        )


def _measure_error(model: Model, backend: Backend, is_verified: bool = False) -> float:
    card, expected = model.card, get_expected_block_counts(model, backend.precision)
    if get_method(card.method).has_dynamic_size:
        requested = compute_input_size(card, *_get_scene_size(card))
        accepted = find_accepted_input(backend, *requested).size
        if accepted != requested:  # the card has no result for this size
            if is_verified:
                return 0
            card = replace(card, size=accepted, tiling=replace(card.tiling, pads=False))
            reference = OnnxRuntimeBackend(read_model_graphs(model, "fp32"), "fp32")
            expected = compute_block_counts(card, reference)
    return compute_relative_error(compute_block_counts(card, backend), expected)


def _get_scene_size(card: ModelCard) -> tuple[int, int]:
    return card.size if card.size and not card.tiling.pads else _SCENE_SIZE
