"""TensorRT optimization profiles, from a graph's dynamic axes and the card's tiling rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from headtally.backends.cuda.limits import GPU_BATCH_PIXELS, MIN_IMAGE_SIDE, Shape, ShapeRange
from headtally.backends.onnx_metadata import FP32_LAYERS_KEY, open_inspection_session
from headtally.errors import HeadtallyError
from headtally.geometry.tiles import compute_input_size
from headtally.methods import get_method
from headtally.modelcard import ModelCard

Bound: TypeAlias = Literal["min", "opt", "max"]

BOUNDS: tuple[Bound, ...] = ("min", "opt", "max")

_TYPICAL_SIZE = (1280, 720)


@dataclass(frozen=True)
class Profile:
    shapes: Mapping[str, ShapeRange]
    """The shape range of each input that has a dynamic axis."""
    fp32_layers: tuple[str, ...]
    """The layers that must stay in FP32."""

    def format_shapes(self, bound: Bound) -> str:
        """Use the format of `trtexec` and ONNX Runtime: `image:1x256x256x3,index:1`."""
        shapes = {name: getattr(each, bound) for name, each in self.shapes.items()}
        return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def build_profile(graph: bytes, card: ModelCard, size: tuple[int, int] | None = None) -> Profile:
    """Cover every shape that the runtime sends to `graph`, or only those for images of `size`."""
    session = open_inspection_session(graph)
    axes, shapes = _compute_axis_ranges(card, size), {}
    for tensor in session.get_inputs():
        if all(isinstance(length, int) for length in tensor.shape):
            continue
        if any(not isinstance(length, int) for length in tensor.shape[len(axes) :]):
            raise HeadtallyError(f"{tensor.name} has unsupported dynamic axes: {tensor.shape}")
        ranges = [(n, n, n) if isinstance(n, int) else axes[i] for i, n in enumerate(tensor.shape)]
        shapes[tensor.name] = ShapeRange(*zip(*ranges, strict=True))
    fp32_layers = session.get_modelmeta().custom_metadata_map.get(FP32_LAYERS_KEY, "")
    return Profile(shapes, tuple(filter(None, fp32_layers.split(","))))


def _compute_axis_ranges(card: ModelCard, size: tuple[int, int] | None) -> list[Shape]:
    """Return (min, opt, max) for the batch axis, then for the height and width if dynamic."""
    method = get_method(card.method)
    if not method.has_dynamic_size:
        return [(method.batch_sizes[0], *method.batch_sizes[-2:])]
    width, height = compute_input_size(card, *(size or _TYPICAL_SIZE))
    if size:
        max_batch_size = method.list_batch_sizes(GPU_BATCH_PIXELS // (width * height))[-1]
        # Tuned for batch size 1, which sets the latency of a single camera.
        return [(1, 1, max_batch_size), (height,) * 3, (width,) * 3]
    min_side = compute_input_size(card, MIN_IMAGE_SIDE, MIN_IMAGE_SIDE)[0]
    max_side = compute_input_size(card, card.tiling.whole, card.tiling.whole)[0]
    # No batching: a context allocates memory for its largest shape for its whole lifetime.
    return [(1, 1, 1), (min_side, height, max_side), (min_side, width, max_side)]
