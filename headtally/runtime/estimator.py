"""The interface of an estimator, and the helpers that estimators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from headtally.backends.base import Backend
from headtally.backends.registry import is_gpu_backend
from headtally.concurrency import TaskPool
from headtally.errors import HeadtallyError
from headtally.geometry.tiles import ceil_div
from headtally.media.images import Pixels
from headtally.results import Estimate


class Estimator(Protocol):
    """Computes density maps with the graphs of one counting method. Thread-safe."""

    images_per_batch: int
    """The number of images per `estimate` call that fills the backend's batches."""

    def get_input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the network's input for an image of this size.

        Raises `InputError` if the model cannot count such an image.
        """

    def estimate(self, images: Sequence[Pixels], single_threaded: bool) -> list[Estimate]: ...


def create_task_pool(backend: Backend) -> TaskPool:
    """A CPU runs the tiles or patches of one image on all cores; a GPU runs them in sequence."""
    return TaskPool(1 if is_gpu_backend(backend.name) else backend.workers)


def check_stride(stride: int, input_shape: Sequence[int], output_shape: Sequence[int]) -> None:
    """Raise unless the network reduced `input_shape` to `output_shape` (both H, W) by `stride`."""
    if [ceil_div(side, stride) for side in input_shape] != list(output_shape):
        raise HeadtallyError(
            f"model.json has stride {stride}, but the network reduces {input_shape[1]}x"
            f"{input_shape[0]} pixels to {output_shape[1]}x{output_shape[0]} cells; restore the "
            "original model.json, or export the model again"
        )
