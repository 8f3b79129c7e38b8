"""Wraps a source in the runtime's contract: uint8 N x H x W x 3 to N x 1 x ceil(H/s) x ceil(W/s).

The wrapper's sum is always the network's own, over the divisor: cells that the network omits are
zero, and cells beyond the image are added to the last row or column.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from headtally.export.importing.geometry import Geometry
from headtally.export.importing.onnx_source import set_input_shape
from headtally.export.importing.preprocessing import Preprocessing
from headtally.export.importing.source import Floats, Size, Source
from headtally.geometry.tiles import ceil_div
from headtally.media.images import Pixels
from headtally.methods import DENSITY

_END = np.iinfo(np.int32).max  # of a slice; TensorRT 8 has 32-bit integers


@dataclass(frozen=True)
class Adapter:
    source: Source
    preprocessing: Preprocessing
    geometry: Geometry
    divisor: float

    def build_graph(self, example: Pixels, size: Size | None) -> onnx.ModelProto:
        """Return the wrapped network. `example` is a batch of one image, to trace it on."""
        network = self.source.convert_to_onnx(self._preprocess(example), dynamic=size is None)
        set_input_shape(network.graph, ["batch", 3, "padded_height", "padded_width"])
        model = onnx.compose.add_prefix(network, "network/")
        graph, builder = model.graph, _GraphBuilder()
        sides = builder.add("Shape", "image")
        sides = builder.add("Gather", sides, [1, 2])
        builder.add("Identity", self._add_preprocessing(builder, sides), name=graph.input[0].name)
        builder.nodes.extend(graph.node)
        density = self._add_postprocessing(builder, graph.output[0].name, sides)
        builder.add("Identity", density, name=DENSITY.count_output)
        axes: list[int | str] = [*DENSITY.image_axes.values()]
        grid: list[int | str] = ["rows", "columns"]
        if size:
            axes = [1, size[1], size[0]]
            grid = [ceil_div(side, self.geometry.stride) for side in size[::-1]]
        wrapped = helper.make_graph(
            builder.nodes,
            "imported",
            [helper.make_tensor_value_info("image", TensorProto.UINT8, [*axes, 3])],
            [
                helper.make_tensor_value_info(
                    DENSITY.count_output, TensorProto.FLOAT, [axes[0], 1, *grid]
                )
            ],
            [*graph.initializer, *builder.constants],
        )
        graph.CopyFrom(wrapped)
        return onnxscript.optimizer.optimize(model)

    def create_reference(self) -> nn.Module:
        """Return a module that computes the same from the original network, in NumPy."""
        return _Reference(self)

    def compute_density(self, images: Pixels) -> Floats:
        density = self.source.run(self._preprocess(images)) / np.float32(self.divisor)
        grid = [ceil_div(side, self.geometry.stride) for side in images.shape[1:3]]
        rows, columns = (
            np.minimum(np.arange(length), cell_count - 1)
            for length, cell_count in zip(density.shape[2:], grid, strict=True)
        )
        fitted = np.zeros((len(images), 1, *grid), np.float32)
        index: Any = (..., rows[:, None], columns)
        np.add.at(fitted, index, density)
        return fitted

    def _preprocess(self, images: Pixels) -> Floats:
        padding = [(0, self.geometry.compute_padded_side(n) - n) for n in images.shape[1:3]]
        pixels = np.pad(images, [(0, 0), *padding, (0, 0)])
        pixels = pixels[..., ::-1] if self.preprocessing.bgr else pixels
        inputs = (pixels - np.array(self.preprocessing.mean)) / self.preprocessing.std
        return np.ascontiguousarray(inputs.transpose(0, 3, 1, 2), np.float32)

    def _add_preprocessing(self, builder: _GraphBuilder, sides: str) -> str:
        add, geometry = builder.add, self.geometry
        # TensorRT accepts uint8 only when the cast comes before the transpose.
        pixels = add("Transpose", add("Cast", "image", to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
        padded = builder.add_ceil_div(add("Max", sides, [geometry.min_side]), geometry.multiple)
        padding = add("Sub", add("Mul", padded, [geometry.multiple]), sides)
        pixels = add("Pad", pixels, add("Concat", [0] * 6, padding, axis=0))
        if self.preprocessing.bgr:
            pixels = add("Gather", pixels, [2, 1, 0], axis=1)
        mean, std = (
            np.array(each, np.float32).reshape(1, 3, 1, 1)
            for each in (self.preprocessing.mean, self.preprocessing.std)
        )
        return add("Mul", add("Sub", pixels, mean), 1 / std)

    def _add_postprocessing(self, builder: _GraphBuilder, density: str, sides: str) -> str:
        add, stride = builder.add, self.geometry.stride
        zero_cells = ceil_div(self.geometry.dropped_pixels, stride) + 1
        density = add("Div", density, np.float32(self.divisor))
        density = add("Pad", density, [0] * 6 + [zero_cells] * 2)
        last_cells = add("Sub", builder.add_ceil_div(sides, stride), [1])
        for axis in (2, 3):
            last = add("Gather", last_cells, [axis - 2])
            edge = add("ReduceSum", add("Slice", density, last, [_END], [axis]), [axis])
            density = add("Concat", add("Slice", density, [0], last, [axis]), edge, axis=axis)
        return density


class _Reference(nn.Module):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self._adapter = adapter

    def forward(self, images: Tensor) -> Tensor:
        # One at a time, so that a network that mixes the images of a batch fails the check.
        densities = [self._adapter.compute_density(image[None]) for image in images.numpy()]
        return torch.from_numpy(np.concatenate(densities))


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Append a node and return its output. An input is a tensor's name, or a constant."""
        names = [each if isinstance(each, str) else self._add_constant(each) for each in inputs]
        name = name or f"adapter/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def add_ceil_div(self, value: str, divisor: int) -> str:
        return self.add("Div", self.add("Add", value, [divisor - 1]), [divisor])

    def _add_constant(self, value: Any) -> str:
        name = f"adapter/constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
