"""The limits of the GPU backends: shapes, batch sizes and threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from headtally.concurrency import get_cpu_count

Shape: TypeAlias = tuple[int, ...]

MIN_IMAGE_SIDE = 32
GPU_BATCH_PIXELS = 2 * 2048**2
"""Eight 720p frames or four 1080p frames, which need twice the memory of the largest image."""


@dataclass(frozen=True)
class ShapeRange:
    """The minimum, optimal and maximum shape of one input."""

    min: Shape
    opt: Shape
    max: Shape

    def covers(self, shape: Shape) -> bool:
        axes = zip(self.min, shape, self.max, strict=False)
        return len(shape) == len(self.min) and all(low <= n <= high for low, n, high in axes)

    def find_nearest_size(self, width: int, height: int) -> tuple[int, int]:
        """For an N x H x W x 3 input, clamp `width` and `height` to this range."""
        return min(max(width, self.min[2]), self.max[2]), min(max(height, self.min[1]), self.max[1])

    @property
    def size_description(self) -> str:
        """For an N x H x W x 3 input, the range of sizes as text."""
        return " to ".join(dict.fromkeys(f"{s[2]}x{s[1]}" for s in (self.min, self.max)))


def get_decode_thread_count() -> int:
    """Return the number of threads that decode images for one GPU."""
    return min(max(get_cpu_count(), 2), 8)
