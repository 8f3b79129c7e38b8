"""Measures a network's stride and size constraints by running it on blank inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from headtally.errors import HeadtallyError
from headtally.export.importing.source import Size, Source, SourceError
from headtally.geometry.tiles import ceil_div

_BASE_SIDES = (128, 256, 224, 512, 384, 448)
_MULTIPLES = (1, 2, 4, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256, 384, 448, 512)
_MIN_SIDE = 16
_MAX_EDGE_PIXELS = 64  # the most by which a map may cover more or less than the input


@dataclass(frozen=True)
class Geometry:
    """All lengths are in pixels."""

    stride: int
    multiple: int = 1
    """Inputs are padded to a multiple of this."""
    min_side: int = 1
    dropped_pixels: int = 0
    """The most by which a side of the input exceeds what the map's cells cover."""

    def compute_padded_side(self, side: int) -> int:
        return ceil_div(max(side, self.min_side), self.multiple) * self.multiple


def measure_geometry(source: Source, size: Size | None, multiple: int = 1) -> Geometry:
    """Measure for every size, or for `size` alone. `multiple` adds to the network's own."""
    probe = _Probe(source, multiple)
    if size is None:
        return probe.measure_dynamic()
    if source.fixed_size:
        return probe.measure_fixed(size, 1)
    first_error = None
    for candidate in _MULTIPLES:
        try:
            return probe.measure_fixed(size, math.lcm(candidate, multiple))
        except SourceError as error:
            first_error = first_error or error
    raise HeadtallyError(str(first_error))


class _Probe:
    def __init__(self, source: Source, multiple: int) -> None:
        self._source, self._multiple = source, multiple
        self._get_grid = cache(self._run_blank)

    def measure_fixed(self, size: Size, multiple: int) -> Geometry:
        padded = [ceil_div(side, multiple) * multiple for side in size]
        grid = self._get_grid(*padded)
        if isinstance(grid, SourceError):
            raise grid
        ratio = max(padded) / max(grid)
        for stride in (2 ** round(math.log2(ratio)), round(ratio)):
            edges = [side - cells * stride for side, cells in zip(padded, grid, strict=True)]
            limits = [min(_MAX_EDGE_PIXELS, side // 4) for side in padded]
            if stride >= 1 and all(abs(e) <= n for e, n in zip(edges, limits, strict=True)):
                dropped = [side - cells * stride for side, cells in zip(size, grid, strict=True)]
                return Geometry(stride, multiple, 1, max(0, *dropped))
        raise HeadtallyError(
            "{} turns {}x{} pixels into {}x{} cells, which is no density map of a whole-number "
            "stride".format(self._source.name, *padded, *grid)
        )

    def measure_dynamic(self) -> Geometry:
        base = next((side for side in _BASE_SIDES if self._accepts(side, side)), None)
        if base is None:
            raise HeadtallyError(
                f"{self._get_grid(_BASE_SIDES[0], _BASE_SIDES[0])}. If it accepts one size only, "
                "pass that as --size"
            )
        single, double = self._get_grid(base, base), self._get_grid(2 * base, base)
        assert not isinstance(single, SourceError)
        if isinstance(double, SourceError):
            raise HeadtallyError(f"{double}. If it accepts one size only, pass that as --size")
        added_cells = double[0] - single[0]
        stride = base // added_cells if added_cells > 0 and base % added_cells == 0 else 0
        if not stride or single[0] != single[1] or double[1] != single[1]:
            raise HeadtallyError(
                "{} returns {}x{} cells for {base}x{base} pixels and {}x{} for twice the width, "
                "which is no density map of a whole-number stride. If it resizes its input, pass "
                "one --size".format(self._source.name, *single, *double, base=base)
            )
        own_multiple = next(
            (
                each
                for each in _MULTIPLES
                if base % each == 0 and all(self._accepts(*s) for s in _list_sizes(base, each))
            ),
            base,
        )
        multiple = math.lcm(own_multiple, self._multiple)
        dropped = 0
        for size in _list_sizes(ceil_div(base, multiple) * multiple, multiple):
            if not isinstance(grid := self._get_grid(*size), SourceError):
                dropped = max(dropped, *(n - stride * c for n, c in zip(size, grid, strict=True)))
        min_side = base
        while (half := min_side // 2) >= max(_MIN_SIDE, multiple) and self._accepts(half, half):
            min_side = half
        return Geometry(stride, multiple, min_side, dropped)

    def _accepts(self, width: int, height: int) -> bool:
        return not isinstance(self._get_grid(width, height), SourceError)

    def _run_blank(self, width: int, height: int) -> Size | SourceError:
        try:
            density = self._source.run(np.zeros((1, 3, height, width), np.float32))
        except SourceError as error:
            return error
        if not density.size:
            return SourceError(f"{self._source.name} returns an empty map at {width}x{height}")
        return density.shape[3], density.shape[2]


def _list_sizes(base: int, step: int) -> list[Size]:
    """Return sizes just above and below multiples of `base`, where pools round the most."""
    above, below = base + step, (base if step < base // 2 else 2 * base) - step
    return [(above, below), (below, above), (base + 3 * step, above)]
