"""Tile geometry for density models, from the tiling rule on the model card."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from headtally.modelcard import ModelCard


@dataclass(frozen=True)
class Span:
    """The extent of a tile along one axis."""

    start: int
    """The index of the tile's first pixel in the image."""
    length: int
    """The length of the network's input in pixels. Pixels beyond the image are black."""
    cells: slice
    """The cells of the image's density map that this tile provides."""


def plan_tiles(card: ModelCard, width: int, height: int) -> tuple[list[Span], list[Span]]:
    """Return the tile rows and columns. Each density cell belongs to exactly one tile."""
    fixed_width, fixed_height = card.size or (None, None)
    tiling = card.tiling
    max_length = tiling.whole if max(width, height) <= tiling.whole else tiling.tile
    return (
        _split_axis(card, height, max_length, fixed_height),
        _split_axis(card, width, max_length, fixed_width),
    )


def compute_input_size(card: ModelCard, width: int, height: int) -> tuple[int, int]:
    """Return the width and height of the network's input for each tile of an image."""
    rows, columns = plan_tiles(card, width, height)
    return columns[0].length, rows[0].length


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _split_axis(card: ModelCard, length: int, max_length: int, fixed: int | None) -> list[Span]:
    stride, multiple = card.stride, card.tiling.multiple
    cell_count = ceil_div(length, stride)
    if length <= (fixed or max_length):
        return [Span(0, fixed or ceil_div(length, multiple) * multiple, slice(0, cell_count))]
    max_cells = max(1, (fixed or max_length) // stride)
    margin = min(card.tiling.margin // stride, max_cells // 4)
    tile_count = ceil_div(cell_count - 2 * margin, max_cells - 2 * margin)
    step = ceil_div(cell_count - 2 * margin, tile_count)
    tile_length = fixed or ceil_div((step + 2 * margin) * stride, multiple) * multiple
    boundaries = [0, *range(margin + step, cell_count - margin, step), cell_count]
    # The last tile is shifted back into the image instead of being padded.
    max_start = cell_count - max(1, tile_length // stride)
    return [
        Span(max(0, min(first - margin, max_start)) * stride, tile_length, slice(first, end))
        for first, end in pairwise(boundaries)
    ]
