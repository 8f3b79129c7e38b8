"""Converts an FP32 graph to FP16, with explicit casts and with FP32 inputs and outputs.

These stay in FP32: layers whose values come near FP16's limit, whatever follows the last layer with
weights (densities are too small for FP16), sums over an axis, and arithmetic on shapes.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from headtally.backends.onnx_metadata import FP32_LAYERS_KEY, NEAR_FP16_LIMIT_KEY
from headtally.export.activations import Feed, measure_peaks

HEADROOM = 8
"""The factor by which an FP16 value may exceed its calibration peak before it overflows."""

_LIMIT = float(np.finfo(np.float16).max) / HEADROOM
_FP32, _FP16 = TensorProto.FLOAT, TensorProto.FLOAT16
_WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_REDUCTION_OPS = {"ReduceMean", "ReduceSum", "GlobalAveragePool"}
_SHAPE_OPS = {"Shape", "Size"}  # these read no values

log = logging.getLogger(__name__)


def convert_to_fp16(model: onnx.ModelProto, feeds: Sequence[Feed]) -> onnx.ModelProto:
    """Return the FP16 graph. Value ranges are measured on `feeds` and on extreme images."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    floats, data_dependent = _find_tensors(graph, _FP32), _find_data_nodes(graph)
    measured = [name for node in data_dependent for name in node.output if name in floats]
    measured += [each.name for each in graph.input if each.name in floats]
    peaks = measure_peaks(model, measured, [*feeds, *_generate_extreme_feeds(feeds[0])])
    for each in graph.initializer:
        if each.name in floats:
            peaks[each.name] = float(np.abs(numpy_helper.to_array(each)).max(initial=0))

    fp16_nodes, fp32_layers, near_limit, upstream = set[str](), list[str](), 0, set[str]()
    for node in reversed(data_dependent):
        if in_body := node.op_type in _WEIGHTED_OPS or not upstream.isdisjoint(node.output):
            upstream.update(node.input)
        if floats.isdisjoint(node.output):
            continue
        fits = all(peaks.get(name, 0) <= _LIMIT for name in (*node.input, *node.output))
        near_limit += not fits
        if fits and in_body and node.op_type not in _REDUCTION_OPS:
            fp16_nodes.add(node.output[0])
        elif node.op_type != "Cast":
            node.name = f"fp32_{len(fp32_layers)}"  # short, as `trtexec` is given each one
            fp32_layers.append(node.name)
    if near_limit:
        log.warning("%d layers come near FP16's limit, and stay in FP32", near_limit)
    _apply_precisions(graph, floats, fp16_nodes)
    helper.set_model_props(
        model, {FP32_LAYERS_KEY: ",".join(fp32_layers), NEAR_FP16_LIMIT_KEY: str(near_limit)}
    )
    model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    onnx.checker.check_model(model)
    return model


def simulate_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an FP32 graph that rounds every value that `model` holds in FP16, overflow included.

    On a CPU, ONNX Runtime silently computes an FP16 graph in FP32. This graph shows the effect of
    FP16, except for the sums inside a layer, which a GPU may keep in FP16 too.
    """
    model = copy.deepcopy(model)
    graph, fp16_tensors = model.graph, _find_tensors(model.graph, _FP16)
    for each in graph.initializer:
        if each.name in fp16_tensors:
            each.CopyFrom(_convert_tensor(each, each.name, np.float32))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in fp16_tensors:
                _set_cast(node, _FP32)
                node.output[index] = f"{name}/exact"
                nodes.append(_make_cast(f"{name}/exact", f"{name}/rounded", _FP16))
                nodes.append(_make_cast(f"{name}/rounded", name, _FP32))
    _set_nodes(graph, nodes)
    return model


def _apply_precisions(graph: onnx.GraphProto, floats: set[str], fp16_nodes: set[str]) -> None:
    """Run `fp16_nodes`, named by first output, in FP16. `name/half` is `name` in FP16."""
    weights = {each.name: each for each in graph.initializer}
    present: set[tuple[str, int]] = {(e.name, _FP32) for e in (*graph.input, *graph.initializer)}
    nodes: list[NodeProto] = []

    def get_name(name: str, data_type: int) -> str:
        return f"{name}/half" if data_type == _FP16 else name

    def get_or_cast(name: str, data_type: int) -> str:
        if (name, data_type) not in present:
            present.add((name, data_type))
            if name in weights:
                graph.initializer.append(
                    _convert_tensor(weights[name], get_name(name, data_type), np.float16)
                )
            else:
                other = _FP32 if data_type == _FP16 else _FP16
                nodes.append(
                    _make_cast(get_name(name, other), get_name(name, data_type), data_type)
                )
        return get_name(name, data_type)

    for node in graph.node:
        data_type = _FP16 if node.output[0] in fp16_nodes else _FP32
        for index, name in enumerate(node.input):
            if name in floats and node.op_type in _SHAPE_OPS:
                node.input[index] = get_or_cast(name, _FP32 if (name, _FP32) in present else _FP16)
            elif name in floats:  # a Resize's scales must be FP32
                node.input[index] = get_or_cast(
                    name, _FP32 if node.op_type == "Resize" and index else data_type
                )
        for index, name in enumerate(node.output):
            if name in floats:
                present.add((name, data_type))
                node.output[index] = get_name(name, data_type)
                _set_cast(node, data_type)
        nodes.append(node)
    for output in graph.output:
        if output.name in floats:
            get_or_cast(output.name, _FP32)
    _set_nodes(graph, nodes)


def _find_data_nodes(graph: onnx.GraphProto) -> list[NodeProto]:
    """Return the nodes that depend on the inputs' values, and not on their shapes alone."""
    data_dependent, nodes = {each.name for each in graph.input}, []
    for node in graph.node:
        if node.op_type not in _SHAPE_OPS and not data_dependent.isdisjoint(node.input):
            data_dependent.update(node.output)
            nodes.append(node)
    return nodes


def _generate_extreme_feeds(feed: Feed) -> Iterator[Feed]:
    """Yield `feed` with its images replaced by pure white, then by maximal noise."""
    images = {name: value for name, value in feed.items() if value.dtype == np.uint8}
    rng = np.random.default_rng(0)
    for lowest in (1, 0):
        yield {**feed} | {
            name: rng.integers(lowest, 2, value.shape, np.uint8) * np.uint8(255)
            for name, value in images.items()
        }


def _find_tensors(graph: onnx.GraphProto, data_type: int) -> set[str]:
    described = (*graph.input, *graph.output, *graph.value_info)
    names = {each.name for each in described if each.type.tensor_type.elem_type == data_type}
    return names | {each.name for each in graph.initializer if each.data_type == data_type}


def _set_nodes(graph: onnx.GraphProto, nodes: list[NodeProto]) -> None:
    """Replace the nodes, and drop the weights and types that they no longer use."""
    used = {name for node in nodes for name in node.input} | {each.name for each in graph.output}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    nodes = copy.deepcopy(nodes)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)


def _convert_tensor(tensor: TensorProto, name: str, data_type: type[np.floating]) -> TensorProto:
    return numpy_helper.from_array(numpy_helper.to_array(tensor).astype(data_type), name)


def _make_cast(source: str, target: str, data_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], f"{source}/to_{data_type}", to=data_type)


def _set_cast(node: NodeProto, data_type: int) -> None:
    for attribute in node.attribute:
        if (node.op_type, attribute.name) == ("Cast", "to"):
            attribute.i = data_type
