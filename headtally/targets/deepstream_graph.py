"""Wraps a density graph for nvinfer, which sends float planar frames of one size.

The wrapper tiles, pads and merges by the rule on the model card, as `TiledEstimator` does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from headtally.geometry.tiles import Span, ceil_div, plan_tiles
from headtally.methods import DENSITY
from headtally.modelcard import ModelCard

INPUT_NAME = "frame"

_PREFIX = "network/"


def wrap_graph(graph: bytes, card: ModelCard, width: int, height: int) -> onnx.ModelProto:
    """Return a graph from `frame` (float32, N x 3 x H x W, RGB, 0 to 255) to `density`.

    N is 1 if the model has a fixed size, and dynamic otherwise.
    """
    model = onnx.compose.add_prefix(onnx.load_from_string(graph), _PREFIX)
    rows, columns = plan_tiles(card, width, height)
    builder = _NodeBuilder()
    # The network starts with a cast from uint8, which accepts float32 too. TensorRT allows uint8
    # only for a graph's inputs and outputs.
    builder.rename(_split_frame(builder, rows, columns, width, height), f"{_PREFIX}image")
    builder.nodes += model.graph.node
    density = _merge_tiles(builder, _PREFIX + DENSITY.count_output, rows, columns, card.stride)
    builder.rename(density, DENSITY.count_output)
    batch: int | str = 1 if card.size else "batch"
    grid = [ceil_div(side, card.stride) for side in (height, width)]
    wrapped = helper.make_graph(
        builder.nodes,
        "deepstream",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, [batch, 3, height, width])],
        [helper.make_tensor_value_info(DENSITY.count_output, TensorProto.FLOAT, [batch, 1, *grid])],
        [*model.graph.initializer, *builder.constants],
    )
    return helper.make_model(
        wrapped,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


class _NodeBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | int | Sequence[int], **attributes: Any) -> str:
        """Return the name of the output. An input that is not a name becomes an int64 constant."""
        names = [each if isinstance(each, str) else self._add_constant(each) for each in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def crop(self, tensor: str, rows: slice, columns: slice) -> str:
        starts, ends = [rows.start, columns.start], [rows.stop, columns.stop]
        return self.add_node("Slice", tensor, starts, ends, [2, 3])

    def rename(self, tensor: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))

    def _add_constant(self, values: int | Sequence[int]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name


def _split_frame(
    builder: _NodeBuilder, rows: Sequence[Span], columns: Sequence[Span], width: int, height: int
) -> str:
    """Return (tiles x N) x H x W x 3, with the tiles in row-major order."""
    bottom = max(0, rows[-1].start + rows[-1].length - height)
    right = max(0, columns[-1].start + columns[-1].length - width)
    padded = builder.add_node("Pad", INPUT_NAME, [0, 0, 0, 0, 0, 0, bottom, right])
    tiles = [
        builder.crop(padded, *(slice(span.start, span.start + span.length) for span in spans))
        for spans in product(rows, columns)
    ]
    batch = builder.add_node("Concat", *tiles, axis=0)
    return builder.add_node("Transpose", batch, perm=[0, 2, 3, 1])


def _merge_tiles(
    builder: _NodeBuilder, density: str, rows: Sequence[Span], columns: Sequence[Span], stride: int
) -> str:
    grid = [ceil_div(spans[0].length, stride) for spans in (rows, columns)]
    by_tile = builder.add_node("Reshape", density, [len(rows) * len(columns), -1, 1, *grid])
    parts = [
        builder.crop(
            builder.add_node("Gather", by_tile, index, axis=0),
            *(_get_owned_cells(span, stride) for span in spans),
        )
        for index, spans in enumerate(product(rows, columns))
    ]
    bands = [
        builder.add_node("Concat", *parts[start : start + len(columns)], axis=3)
        for start in range(0, len(parts), len(columns))
    ]
    return builder.add_node("Concat", *bands, axis=2)


def _get_owned_cells(span: Span, stride: int) -> slice:
    offset = span.start // stride
    return slice(span.cells.start - offset, span.cells.stop - offset)
