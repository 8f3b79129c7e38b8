"""The patch method: PRM's two graphs, run on full batches of patches from many images.

`classify` takes `image`, N patches. It returns `classes` (N x 4 scores), `segmentation`
(N x 1 x cells x cells) and `features_<i>`, which stay on the device. `count` takes those features
and, for each of M views, its `image`, its patch's `index` in N and its `view` number. It returns
`counts`, whose sum over each of the M items is that view's count. Ablations omit some tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.backends.base import Backend
from headtally.errors import HeadtallyError
from headtally.geometry.patches import (
    FEATURE_NAMES,
    MEDIUM,
    PATCH_SIZE,
    VIEWS,
    copy_patch,
    get_view_indices,
    list_patch_origins,
)
from headtally.geometry.tiles import ceil_div
from headtally.media.images import Pixels
from headtally.methods import PATCHES
from headtally.modelcard import ModelCard
from headtally.results import Estimate
from headtally.runtime.estimator import check_stride, create_task_pool

_CPU_BATCH_SIZE = 4  # a larger batch is no faster on a CPU, and needs more memory
# One image of up to this many patches runs unbatched on a CPU. Its patches then divide evenly
# among the cores, and a new process loads each graph for one batch size instead of two.
_MAX_UNBATCHED_PATCHES = 64
_PATCHES_PER_IMAGE = 4  # an underestimate, so that the last, partial batch is little of the work


@dataclass(frozen=True, eq=False)
class _Patch:
    image: Pixels
    estimate: Estimate
    top: int
    left: int


class PatchEstimator:
    def __init__(self, card: ModelCard, backend: Backend) -> None:
        if any(view.side % card.stride for view in VIEWS):
            raise HeadtallyError(
                f"model.json has stride {card.stride}, which does not divide {PATCH_SIZE // 2} "
                "pixels; restore the original model.json, or export the model again"
            )
        self._stride, self._backend, self._pool = card.stride, backend, create_task_pool(backend)
        self._is_aligned = bool(card.settings.get("align"))
        limit = backend.batch_pixels // PATCH_SIZE**2 or _CPU_BATCH_SIZE
        self._batch_sizes = PATCHES.list_batch_sizes(limit)
        self.images_per_batch = max(1, self._batch_sizes[-1] // _PATCHES_PER_IMAGE)

    def get_input_size(self, width: int, height: int) -> tuple[int, int]:
        return PATCH_SIZE, PATCH_SIZE

    def estimate(self, images: Sequence[Pixels], single_threaded: bool) -> list[Estimate]:
        estimates = [self._allocate_estimate(image) for image in images]
        patches = [
            _Patch(image, estimate, *origin)
            for image, estimate in zip(images, estimates, strict=True)
            for origin in list_patch_origins(image)
        ]
        is_unbatched = (
            not (single_threaded or self._backend.batch_pixels)
            and self._backend.workers > 1
            and len(patches) <= _MAX_UNBATCHED_PATCHES
        )
        batch_sizes = [1] if is_unbatched else self._batch_sizes
        tasks = [
            partial(self._run_batch, patches[items], batch_size, batch_sizes)
            for items, batch_size in _split_batches(len(patches), batch_sizes)
        ]
        self._pool.run(tasks, single_threaded or is_unbatched)
        return estimates

    def _allocate_estimate(self, image: Pixels) -> Estimate:
        grid = [ceil_div(side, self._stride) for side in image.shape[:2]]
        maps: dict[str, NDArray[Any]] = {
            "classes": np.zeros([ceil_div(side, PATCH_SIZE) for side in image.shape[:2]], np.uint8),
            "segmentation": np.ones(grid, np.float32),
        }
        return Estimate(np.zeros(grid, np.float32), maps)

    def _run_batch(
        self,
        patches: Sequence[_Patch],
        batch_size: int,
        view_batch_sizes: Sequence[int],
        single_threaded: bool,
    ) -> None:
        classify_graph, count_graph = PATCHES.graphs
        run = partial(self._backend.run, single_threaded=single_threaded)
        images = np.zeros((batch_size, PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
        sizes = [copy_patch(p.image, p.top, p.left, images[i]) for i, p in enumerate(patches)]
        classified = run(classify_graph, {"image": images}, device_outputs=FEATURE_NAMES)
        views: list[tuple[int, int]] = []
        for index, patch in enumerate(patches):
            patch_class = self._store_classification(patch, classified, index)
            views += [(index, view) for view in get_view_indices(patch_class, *sizes[index])]
        for items, view_count in _split_batches(len(views), view_batch_sizes):
            inputs = self._build_view_inputs(views[items], view_count, images, classified)
            counts = run(count_graph, inputs)[PATCHES.count_output]
            totals = counts.reshape(view_count, -1).sum(axis=1, dtype=np.float64)
            for (index, view), total in zip(views[items], totals, strict=False):
                self._distribute_count(patches[index], view, total)

    def _store_classification(self, patch: _Patch, classified: dict[str, Any], index: int) -> int:
        """Store a patch's segmentation and class in its estimate, and return the class."""
        maps, patch_class = patch.estimate.maps, MEDIUM
        cells = self._get_cells(patch, 0, 0, PATCH_SIZE)
        if "segmentation" in classified:
            segmentation, target = classified["segmentation"][index, 0], maps["segmentation"][cells]
            check_stride(self._stride, (PATCH_SIZE, PATCH_SIZE), segmentation.shape)
            target[:] = segmentation[: target.shape[0], : target.shape[1]]
        if "classes" in classified:
            scores = classified["classes"][index]
            patch_class = int(scores.argmax())
            if not np.isfinite(scores).all():  # argmax would classify the patch as empty
                patch.estimate.density[cells] = np.nan
        maps["classes"][patch.top // PATCH_SIZE, patch.left // PATCH_SIZE] = patch_class
        return patch_class

    def _build_view_inputs(
        self,
        views: Sequence[tuple[int, int]],
        batch_size: int,
        images: Pixels,
        classified: dict[str, Any],
    ) -> dict[str, Any]:
        indices = np.zeros((2, batch_size), np.int32)
        indices[:, : len(views)] = np.transpose(views)
        inputs = {name: classified[name] for name in FEATURE_NAMES if name in classified}
        inputs["index"] = indices[0]
        if self._is_aligned:
            inputs["view"] = indices[1]
        if "classes" in classified:
            inputs["image"] = np.zeros((batch_size, PATCH_SIZE, PATCH_SIZE, 3), np.uint8)
            for (index, view), out in zip(views, inputs["image"], strict=False):
                VIEWS[view].render_pixels(images[index], out)
        return inputs

    def _distribute_count(self, patch: _Patch, view: int, total: float) -> None:
        """Add `total` to the view's density cells, in proportion to the segmentation."""
        cells = self._get_cells(patch, VIEWS[view].top, VIEWS[view].left, VIEWS[view].side)
        weights = patch.estimate.maps["segmentation"][cells] + np.float32(1e-6)
        patch.estimate.density[cells] += weights * (total / weights.sum(dtype=np.float64))

    def _get_cells(self, patch: _Patch, top: int, left: int, side: int) -> tuple[slice, slice]:
        row, column = (patch.top + top) // self._stride, (patch.left + left) // self._stride
        return slice(row, row + side // self._stride), slice(column, column + side // self._stride)


def _split_batches(item_count: int, batch_sizes: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Yield each batch's items and its size. A batch is padded only if over half full."""
    start = 0
    while start < item_count:
        size = max(size for size in batch_sizes if size < 2 * (item_count - start))
        yield slice(start, start + size), size
        start += size
