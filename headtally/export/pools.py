"""Adaptive pools, rewritten while a module is traced into operators that every backend has.

Bin i of K over n cells spans floor(i*n/K) to ceil((i+1)*n/K). Bins differ in length and overlap,
so no single fixed pool gives them. They are the same for each row and column, though, so a pool
is done exactly one axis at a time. That also keeps windows far below TensorRT's 100,000 cells.
An area resize is an adaptive average pool.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_FIXED = {
    "avg": (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    "max": (F.max_pool1d, F.max_pool2d, F.max_pool3d),
}
_ADAPTIVE = {f"adaptive_{kind}_pool{n}d": (kind, n) for kind in _FIXED for n in (1, 2, 3)}
_WITH_INDICES = "_with_indices"
_MAX_CHECKED_LENGTH = 1 << 15


class ExactPools(TorchFunctionMode):
    """Inside this context every adaptive pool, module or call, runs in its exportable form."""

    def __init__(self, free_size: bool) -> None:
        super().__init__()
        self._is_dynamic = free_size

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "interpolate" and kwargs.get("mode") == "area":  # it forwards options by name
            size = self._compute_area_size(args[0], kwargs["size"], kwargs["scale_factor"])
            return self._pool("avg", args[0].dim() - 2, args[0], size)
        if (pool := _ADAPTIVE.get(name.removesuffix(_WITH_INDICES))) is None:
            return func(*args, **kwargs)
        arguments = dict(zip(("input", "output_size"), args, strict=False)) | kwargs
        cells, size = arguments["input"], arguments["output_size"]
        pooled = self._pool(*pool, cells, size)
        if name.endswith(_WITH_INDICES):
            return pooled, _compute_max_indices(pool[1], cells, size)
        return pooled

    def _compute_area_size(self, cells: Tensor, size: Any, scale_factor: Any) -> Any:
        if size is not None:
            return size
        lengths = cells.shape[2:]
        pairs = zip(lengths, _repeat_per_axis(scale_factor, len(lengths)), strict=True)
        if self._is_dynamic:
            return [_scale_traced_length(length, factor) for length, factor in pairs]
        return [math.floor(int(length) * factor) for length, factor in pairs]

    def _pool(self, kind: str, dimensions: int, cells: Tensor, size: Any) -> Tensor:
        if cells.dim() == dimensions + 1:  # ONNX's pools need a batch axis
            return self._pool(kind, dimensions, cells[None], size)[0]
        for axis, bins in enumerate(_repeat_per_axis(size, dimensions), start=2):
            if bins is None:
                continue
            if not self._is_dynamic:
                cells = _pool_with_fixed_kernels(kind, cells, axis, int(bins))
            elif kind == "avg":
                cells = _pool_with_matrix(cells, axis, bins)
            else:
                cells = _pool_with_slices(cells, axis, int(bins))
        return cells


def _repeat_per_axis(value: Any, dimensions: int) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * dimensions


def _scale_traced_length(length: Any, factor: float) -> Any:
    """Return floor(length * factor) as PyTorch rounds it. TensorRT has integers, but no doubles."""
    numerator, denominator = Fraction(factor).limit_denominator(1000).as_integer_ratio()
    lengths = range(_MAX_CHECKED_LENGTH)
    if all(n * numerator // denominator == math.floor(n * factor) for n in lengths):
        return length * numerator // denominator
    # The exporter would round a scalar to float32.
    return (length.double() * torch.tensor([factor], dtype=torch.float64)).floor().long()[0]


def _compute_max_indices(dimensions: int, cells: Tensor, size: Any) -> Tensor:
    """Return the flat index of each bin's first maximum. If it is unused, export removes it."""
    indices, step = torch.zeros_like(cells, dtype=torch.int64), 1
    # The last axis comes first, so that a tie resolves in row-major order, as in PyTorch.
    for offset, bins in enumerate(reversed(_repeat_per_axis(size, dimensions)), start=1):
        axis = cells.dim() - offset
        length = cells.shape[axis]
        indices = indices + step * torch.arange(length).view(-1, *[1] * (offset - 1))
        step = step * length
        if bins is None:
            continue
        maxima, selected = [], []
        for index in range(int(bins)):
            bounds = _compute_bin_bounds(index, length, int(bins))
            maximum, position = _slice(cells, axis, *bounds).max(axis, keepdim=True)
            maxima.append(maximum)
            selected.append(_slice(indices, axis, *bounds).gather(axis, position))
        cells, indices = torch.cat(maxima, axis), torch.cat(selected, axis)
    return indices


def _compute_bin_bounds(index: Any, length: Any, bins: Any) -> tuple[Any, Any]:
    return index * length // bins, ((index + 1) * length + bins - 1) // bins


@dataclass
class _Run:
    """Consecutive bins of equal length and step, which one fixed pool can compute."""

    start: int
    end: int
    kernel: int
    step: int | None = None


def _pool_with_fixed_kernels(kind: str, cells: Tensor, axis: int, bins: int) -> Tensor:
    length = int(cells.shape[axis])
    runs: list[_Run] = []
    for start, end in (_compute_bin_bounds(index, length, bins) for index in range(bins)):
        last = runs[-1] if runs else None
        if (
            last
            and end - start == last.kernel
            and 0 < end - last.end == (last.step or end - last.end)
        ):
            last.step, last.end = end - last.end, end
        else:
            runs.append(_Run(start, end, end - start))
    pooled = []
    for run in runs:
        kernel, stride = [1] * (cells.dim() - 2), [1] * (cells.dim() - 2)
        kernel[axis - 2], stride[axis - 2] = run.kernel, run.step or run.kernel
        covers_axis = run.end - run.start == length
        window = cells if covers_axis else _slice(cells, axis, run.start, run.end)
        pool: Any = _FIXED[kind][len(kernel) - 1]
        pooled.append(pool(window, kernel, stride))
    return torch.cat(pooled, axis) if len(pooled) > 1 else pooled[0]


def _pool_with_matrix(cells: Tensor, axis: int, bins: Any) -> Tensor:
    if isinstance(bins, int) and bins == 1:  # TensorRT fails on the matrix form of this one
        return cells.mean(axis, keepdim=True)
    length = cells.shape[axis]  # a traced value, so the graph builds the matrix for each input
    starts, ends = _compute_bin_bounds(torch.arange(bins)[:, None], length, bins)
    position = torch.arange(length)
    mask = ((position >= starts) & (position < ends)).to(cells.dtype)
    widths = ends - starts
    # OpenVINO's rewrite matches the division, and needs a constant number of bins.
    matrix: Tensor = mask / widths if isinstance(bins, int) else mask * (1 / widths.float())
    if axis == cells.dim() - 1:
        return cells @ matrix.T
    if axis == cells.dim() - 2:
        return matrix @ cells
    return (matrix @ cells.transpose(axis, -2)).transpose(axis, cells.dim() - 2)


def _pool_with_slices(cells: Tensor, axis: int, bins: int) -> Tensor:
    bounds = (_compute_bin_bounds(index, cells.shape[axis], bins) for index in range(bins))
    return torch.cat([_slice(cells, axis, *each).amax(axis, keepdim=True) for each in bounds], axis)


def _slice(cells: Tensor, axis: int, start: Any, end: Any) -> Tensor:
    return cells[(*[slice(None)] * axis, slice(start, end))]
