"""The density method: run an image whole or in tiles, by the tiling rule on the model card.

Besides `density`, the graph may have outputs of shape N x C x h x w on the density grid, or N x C.
They are merged like the density; an N x C value fills the cells of its tile.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.backends.base import Backend, find_accepted_input
from headtally.errors import HeadtallyError, InputError
from headtally.geometry.tiles import Span, ceil_div, compute_input_size, plan_tiles
from headtally.media.images import Pixels
from headtally.methods import DENSITY
from headtally.modelcard import ModelCard
from headtally.results import Estimate
from headtally.runtime.estimator import check_stride, create_task_pool

_TYPICAL_IMAGE_PIXELS = 1 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Tile:
    image: Pixels
    estimate: Estimate
    rows: Span
    columns: Span

    def crop_image(self) -> Pixels:
        top, left = self.rows.start, self.columns.start
        return self.image[top : top + self.rows.length, left : left + self.columns.length]


class TiledEstimator:
    def __init__(self, card: ModelCard, backend: Backend) -> None:
        self._card, self._backend, self._pool = card, backend, create_task_pool(backend)
        self._batch_pixels = 0 if card.size else backend.batch_pixels  # a fixed graph has batch 1
        self._lock, self._has_warned = threading.Lock(), False
        sizes = DENSITY.list_batch_sizes(self._batch_pixels // _TYPICAL_IMAGE_PIXELS)
        self.images_per_batch = sizes[-1]

    def get_input_size(self, width: int, height: int) -> tuple[int, int]:
        return compute_input_size(self._resolve_card(width, height), width, height)

    def estimate(self, images: Sequence[Pixels], single_threaded: bool) -> list[Estimate]:
        estimates = []
        # Only tiles of equal size share a batch: padding to a common size would change the count.
        tiles_by_size: dict[tuple[int, int], list[_Tile]] = defaultdict(list)
        for image in images:
            height, width = image.shape[:2]
            grid = [ceil_div(side, self._card.stride) for side in (height, width)]
            estimates.append(Estimate(np.empty(grid, np.float32)))
            card = self._resolve_card(width, height)
            for rows, columns in product(*plan_tiles(card, width, height)):
                tile = _Tile(image, estimates[-1], rows, columns)
                tiles_by_size[columns.length, rows.length].append(tile)
        tasks = [
            partial(self._run_batch, batch)
            for size, tiles in tiles_by_size.items()
            for batch in self._split_batches(tiles, *size)
        ]
        self._pool.run(tasks, single_threaded)
        return estimates

    def _resolve_card(self, width: int, height: int) -> ModelCard:
        """Return the card to tile by: one fixed to the backend's size, if that differs."""
        card = self._card
        if card.size and card.size != (width, height) and not card.tiling.pads:
            raise InputError(
                f"the image is {width}x{height} and this model is fixed to "
                f"{card.size[0]}x{card.size[1]}; export it with that --size, or with none"
            )
        requested = compute_input_size(card, width, height)
        accepted = find_accepted_input(self._backend, *requested)
        if accepted.size == requested:
            return card
        if not card.tiling.pads:
            raise InputError(
                f"{self._backend.name} does not accept {requested[0]}x{requested[1]}, and tiling "
                f"or padding would change this model's count: {accepted.description}"
            )
        if not self._has_warned:
            self._has_warned = True
            message = "%s does not accept %dx%d: tiled or padded to %dx%d"
            log.warning(message, self._backend.name, *requested, *accepted.size)
        return replace(card, size=accepted.size)

    def _split_batches(self, tiles: list[_Tile], width: int, height: int) -> Iterator[list[_Tile]]:
        accepted = find_accepted_input(self._backend, width, height)
        limit = min(self._batch_pixels // (width * height), accepted.max_batch_size)
        start = 0
        while start < len(tiles):
            size = DENSITY.list_batch_sizes(min(limit, len(tiles) - start))[-1]
            yield tiles[start : start + size]
            start += size

    def _run_batch(self, tiles: list[_Tile], single_threaded: bool) -> None:
        shape = tiles[0].rows.length, tiles[0].columns.length
        crops = [tile.crop_image() for tile in tiles]
        if len(crops) == 1 and crops[0].shape[:2] == shape:
            batch = np.ascontiguousarray(crops[0])[None]
        else:
            batch = np.zeros((len(crops), *shape, 3), np.uint8)
            for item, crop in zip(batch, crops, strict=True):
                item[: crop.shape[0], : crop.shape[1]] = crop
        (graph,) = DENSITY.graphs
        outputs = self._backend.run(graph, {"image": batch}, single_threaded=single_threaded)
        _, _, *grid = outputs[DENSITY.count_output].shape
        check_stride(self._card.stride, shape, grid)
        for name, values in outputs.items():
            for tile, value in zip(tiles, _broadcast_to_grid(name, values, grid), strict=True):
                merged = self._get_merged_map(tile.estimate, name, value)
                owned = value[:, self._get_owned(tile.rows), self._get_owned(tile.columns)]
                merged[..., tile.rows.cells, tile.columns.cells] = owned

    def _get_merged_map(self, estimate: Estimate, name: str, value: NDArray[Any]) -> NDArray[Any]:
        if name == DENSITY.count_output:
            return estimate.density
        with self._lock:  # the tiles of one image run on several threads
            if name not in estimate.maps:
                channels = () if len(value) == 1 else (len(value),)
                estimate.maps[name] = np.empty(channels + estimate.density.shape, value.dtype)
            return estimate.maps[name]

    def _get_owned(self, span: Span) -> slice:
        """Return the cells of a tile's output that lie outside its margins and padding."""
        offset = span.start // self._card.stride
        return slice(span.cells.start - offset, span.cells.stop - offset)


def _broadcast_to_grid(name: str, values: NDArray[Any], grid: list[int]) -> NDArray[Any]:
    if values.ndim == 2:
        return np.broadcast_to(values[:, :, None, None], (*values.shape, *grid))
    if list(values.shape[2:]) != grid:
        raise HeadtallyError(
            f"the output {name} has shape {values.shape}; expected N x C, or "
            f"N x C x {grid[0]} x {grid[1]} like the density"
        )
    return values
