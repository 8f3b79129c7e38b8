"""Decides whether an ONNX graph that was exported at one size is correct at every size.

An exporter turns whatever the code computed from the input's size into constants. Such a graph may
still run at another size and give a wrong count, and there is no original to compare it with. So
the test is conservative: every node must be one whose meaning cannot depend on the size.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper

from headtally.export.graph_index import get_attribute

_ELEMENTWISE_OPS = {
    "Abs", "Add", "Cast", "Celu", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "Greater",
    "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "PRelu", "Pow", "Reciprocal", "Relu", "Selu",
    "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where",
}  # fmt: skip
_LOCAL_OPS = {
    "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "InstanceNormalization", "LRN",
    "SpaceToDepth",
}  # fmt: skip
_GLOBAL_POOL_OPS = {"GlobalAveragePool", "GlobalMaxPool"}
_WINDOW_POOL_OPS = {"AveragePool", "MaxPool"}
_MAX_POOL_KERNEL = 3  # a larger window is usually an adaptive pool with a constant kernel
_CHANNEL_AXES = (1, -3)


def find_size_dependence(model: onnx.ModelProto) -> str | None:
    """Describe the first node that may hold the size, in a graph with an N x 3 x H x W input."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    shapes = {
        each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    maps = {graph.input[0].name}  # the tensors whose size follows the input's
    for node in graph.node:
        if maps.isdisjoint(node.input) or _is_global_pool(node, constants):
            continue
        if not _is_size_independent(node, constants, shapes, maps):
            return f"the {node.op_type} node {node.name or node.output[0]!r}"
        maps.update(node.output)
    return None if graph.output[0].name in maps else "the output"


def find_constant_adaptive_pool(model: onnx.ModelProto) -> str | None:
    """Describe an adaptive pool that PyTorch's exporter wrote for the traced size."""
    for node in model.graph.node:
        origin = " ".join(each.value for each in node.metadata_props)  # includes the stack trace
        is_adaptive = re.search(r"(?i)adaptive_?(avg|max)_?pool", origin)
        # The trace omits helper functions. A kernel such as 8x12 follows the traced aspect ratio.
        is_oblong = len(set(get_attribute(node, "kernel_shape", ())) - {1}) > 1
        if (is_adaptive or is_oblong) and node.op_type in (*_WINDOW_POOL_OPS, "Gather"):
            return f"the adaptive pool {node.name!r}"
    return None


def _is_global_pool(node: NodeProto, constants: Mapping[str, NDArray[Any]]) -> bool:
    is_reduction = node.op_type in ("ReduceMean", "ReduceMax")
    return node.op_type in _GLOBAL_POOL_OPS or (
        is_reduction and {axis % 4 for axis in _get_axes(node, constants, 1)} == {2, 3}
    )


def _is_size_independent(
    node: NodeProto,
    constants: Mapping[str, NDArray[Any]],
    shapes: Mapping[str, list[int]],
    maps: set[str],
) -> bool:
    operands = [name for name in node.input if name and name not in maps]
    if node.op_type in _ELEMENTWISE_OPS:  # other operands must broadcast over height and width
        operand_shapes = (constants[n].shape if n in constants else shapes.get(n) for n in operands)
        return all(shape is not None and set(shape[-2:]) <= {1} for shape in operand_shapes)
    if node.op_type in _WINDOW_POOL_OPS:
        is_small = max(get_attribute(node, "kernel_shape")) <= _MAX_POOL_KERNEL
        return is_small or any(get_attribute(node, "pads", ()))  # an adaptive pool never pads
    if node.op_type == "Resize":  # by scale factors, without `sizes`
        return not any(node.input[3:]) and node.input[2] in constants
    if node.op_type == "Pad":  # one-sided padding is usually up to a multiple
        pads = constants.get(node.input[1])
        return pads is not None and np.array_equal(pads, np.roll(pads, len(pads) // 2))
    if node.op_type == "Concat":
        return get_attribute(node, "axis") in _CHANNEL_AXES and not operands
    if node.op_type in ("Softmax", "Split", "Gather"):
        return get_attribute(node, "axis") in _CHANNEL_AXES and _is_rank_4(node, shapes)
    if node.op_type == "Slice" or node.op_type.startswith("Reduce"):
        axes = _get_axes(node, constants, 3 if node.op_type == "Slice" else 1)
        return len(axes) == 1 and axes[0] in _CHANNEL_AXES and _is_rank_4(node, shapes)
    if node.op_type in ("Squeeze", "Unsqueeze"):
        return _get_axes(node, constants, 1) == [1]
    return node.op_type in _LOCAL_OPS


def _is_rank_4(node: NodeProto, shapes: Mapping[str, list[int]]) -> bool:
    return len(shapes.get(node.input[0], ())) == 4


def _get_axes(node: NodeProto, constants: Mapping[str, NDArray[Any]], index: int) -> list[int]:
    """Return the `axes`: an attribute in older opsets, and the input at `index` in newer ones."""
    name = node.input[index] if index < len(node.input) else ""
    return [int(axis) for axis in constants.get(name, get_attribute(node, "axes", ()))]
