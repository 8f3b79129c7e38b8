"""The counting methods. `ModelCard.method` names one, and its `MethodSpec` describes its graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from headtally.errors import HeadtallyError
from headtally.geometry.patches import BATCH_SIZES


@dataclass(frozen=True)
class MethodSpec:
    graphs: tuple[str, ...]
    """Graph names, in execution order."""
    count_output: str
    """The output of the last graph whose sum is the count."""
    image_axes: Mapping[int, str]
    """The dynamic axes of the N x H x W x 3 `image` input, with their names."""
    batch_sizes: tuple[int, ...]
    """The only batch sizes that the runtime sends, ascending, so that backends see few shapes."""

    @property
    def has_dynamic_size(self) -> bool:
        """Whether the input size follows the image, so that `--size` and tiling apply."""
        return "width" in self.image_axes.values()

    def list_batch_sizes(self, limit: int) -> list[int]:
        """Return the batch sizes up to `limit`. The result always contains 1."""
        return [size for size in self.batch_sizes if size <= max(limit, 1)]


DENSITY = MethodSpec(("density",), "density", {0: "batch", 1: "height", 2: "width"}, (1, 2, 4, 8))
PATCHES = MethodSpec(("classify", "count"), "counts", {0: "batch"}, BATCH_SIZES)
METHODS = {"density": DENSITY, "patches": PATCHES}


def get_method(name: str) -> MethodSpec:
    if name not in METHODS:
        raise HeadtallyError(f"this headtally cannot run a {name!r} model; upgrade it")
    return METHODS[name]
