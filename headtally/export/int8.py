"""Converts an FP32 graph to INT8, with quantise-dequantise pairs around its convolutions.

Inputs are unsigned and weights have 7 bits. A CPU without VNNI adds pairs of products in 16 bits,
which 8-bit weights would saturate; with 7 bits, one graph is correct on every CPU.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from headtally.export.activations import Feed, collect_activations
from headtally.export.graph_index import GraphIndex, get_attribute
from headtally.export.rounding import QuantisedWeights, WindowStatistics
from headtally.methods import METHODS

_MAX_POOLED_AREA = 36  # cells; a convolution on a pooled map gains nothing from INT8
_MAX_WEIGHT = 64
_MAX_DEPTHWISE_WEIGHT = 127  # these are not added in pairs
_EQUALISATION_STRENGTH = 0.5
"""The exponent that equalises the input channels' ranges. The weights absorb the inverse."""


@dataclass
class _Range:
    """Calibration statistics of one N x C x H x W tensor."""

    peak: Any = 1e-6
    """Each channel's largest magnitude."""
    signed: bool = False
    area: int = 0

    def add(self, features: NDArray[np.float32]) -> None:
        low, high = features.min(axis=(0, 2, 3)), features.max(axis=(0, 2, 3))
        self.peak = np.maximum(self.peak, np.maximum(high, -low))
        self.signed |= bool(low.min() < 0)
        self.area = max(self.area, features[0, 0].size)

    @property
    def zero_point(self) -> int:
        return 128 * self.signed

    def compute_gain(self) -> NDArray[np.float32]:
        """Return the per-channel factor that scales the tensor to the integer range."""
        # The floor leaves headroom for a channel that was nearly zero during calibration.
        factor = np.maximum(self.peak, np.median(self.peak) / 2) ** -_EQUALISATION_STRENGTH
        return np.asarray(factor * (127 if self.signed else 255) / (self.peak * factor).max(), "f4")


def quantise_to_int8(
    model: onnx.ModelProto, feeds: Sequence[Feed], max_fp32_area: int = _MAX_POOLED_AREA
) -> onnx.ModelProto:
    """Calibrate on `feeds`, real inputs. Maps of up to `max_fp32_area` cells stay in FP32."""
    graph = model.graph
    weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    convolutions = [
        node
        for node in graph.node
        if node.op_type == "Conv"
        and weights.keys() >= set(node.input[1:])
        and weights[node.input[1]].ndim == 4
    ]
    ranges, windows = _calibrate(model, convolutions, weights, feeds)
    large = {n.output[0]: n for n in convolutions if ranges[n.input[0]].area > max_fp32_area}
    index, pixels = GraphIndex(graph, large.values()), _find_pixel_tensors(model)
    sources = {name for node in large.values() for name in index.find_sources(node.input[0])}
    writer = _GraphWriter({name: ranges[name] for name in sources - pixels})
    for original in graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if node.output[0] in pixels:
            # Already integers. OpenVINO keeps them so only if quantised before the transpose.
            node.input[0] = writer.as_float(writer.as_uint8(node.input[0], 0), [0])
        elif node.output[0] in large:
            weight, bias, *_ = (*(weights[name] for name in node.input[1:]), np.float32(0))
            parts = [ranges[name] for name in index.find_sources(node.input[0])]
            gain = np.concatenate([part.compute_gain() for part in parts])
            zero_points = [part.zero_point for part in parts for _ in part.peak]
            if node.input[0] in pixels:
                gain = np.ones_like(gain)
            max_weight = _MAX_WEIGHT if weight.shape[1] > 1 else _MAX_DEPTHWISE_WEIGHT
            rounded = windows[node.output[0]].quantise_weights(weight, gain, max_weight)
            if weight.shape[1:] == (len(zero_points), 1, 1) and not any(
                get_attribute(node, "pads", ())
            ):
                # With no padding to fill, the bias can undo the zero points, and that is faster.
                offset = rounded.values[:, :, 0, 0] @ np.array(zero_points, np.float32)
                bias, zero_points = bias - rounded.scale * offset, [0]
            if node.input[0] not in pixels:
                node.input[0] = writer.as_float(writer.quantise(node.input[0]), zero_points)
            node.input[1:] = writer.add_weights(rounded, bias, index.find_exclusive_output(node))
        else:  # a Shape also reads the quantised tensor, so the FP32 one can be dropped
            consumed = node.input if node.op_type == "Shape" else index.get_passthrough_inputs(node)
            node.input[: len(consumed)] = [writer.quantise(name) for name in consumed]
        writer.nodes.append(node)
    quantised = writer.finish(model)
    _match_totals(quantised, model, feeds)
    return quantised


def _calibrate(
    model: onnx.ModelProto,
    convolutions: Sequence[onnx.NodeProto],
    weights: dict[str, NDArray[Any]],
    feeds: Sequence[Feed],
) -> tuple[dict[str, _Range], dict[str, WindowStatistics]]:
    """Return ranges by convolution input and source, and window statistics by output."""
    index, inputs = GraphIndex(model.graph, convolutions), [node.input[0] for node in convolutions]
    ranges = {name: _Range() for each in inputs for name in (each, *index.find_sources(each))}
    windows, rng = {}, np.random.default_rng(0)
    for node in convolutions:
        dilations = get_attribute(node, "dilations", (1, 1))
        windows[node.output[0]] = WindowStatistics(weights[node.input[1]].shape, dilations)
    for values in collect_activations(model, list(ranges), feeds):
        for name, features in values.items():
            ranges[name].add(features)
        for node in convolutions:
            windows[node.output[0]].add(values[node.input[0]], rng)
    return ranges, windows


def _match_totals(
    quantised: onnx.ModelProto, model: onnx.ModelProto, feeds: Sequence[Feed]
) -> None:
    """If the graph has a count output, shift that output's last bias until totals match FP32."""
    count_outputs = {method.count_output for method in METHODS.values()}
    name = next((each.name for each in model.graph.output if each.name in count_outputs), None)
    if name is None or (bias := _find_last_bias(quantised.graph, name)) is None:
        return
    start = numpy_helper.to_array(bias)

    def compute_totals(graph: onnx.ModelProto) -> NDArray[np.float64]:
        return np.array(
            [v[name].sum(dtype=np.float64) for v in collect_activations(graph, [name], feeds)]
        )

    def measure_excess(shift: float) -> float:
        bias.CopyFrom(numpy_helper.from_array(start + np.float32(shift), bias.name))
        return float((compute_totals(quantised) - expected).sum())

    expected, step = compute_totals(model), 0.01
    before = measure_excess(0)
    slope = (measure_excess(step) - before) / step
    shift = np.clip(-before / slope, -0.1, 0.1) if slope > 0 else 0
    bias.CopyFrom(numpy_helper.from_array(start + np.float32(shift), bias.name))


def _find_last_bias(graph: onnx.GraphProto, output: str) -> onnx.TensorProto | None:
    """Return the bias of the last weighted layer that `output` depends on, if it is a scalar."""
    upstream = {output}
    for node in reversed(graph.node):
        if upstream.isdisjoint(node.output) or node.op_type == "Shape":
            continue
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            biases = (each for each in graph.initializer if each.name in node.input[2:])
            return next((each for each in biases if list(each.dims) == [1]), None)
        upstream.update(node.input)
    return None


def _find_pixel_tensors(model: onnx.ModelProto) -> set[str]:
    """Return the tensors that are a uint8 input, cast and transposed."""
    uint8 = {
        i.name for i in model.graph.input if i.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    }
    nodes = model.graph.node
    casts = {n.output[0] for n in nodes if n.op_type == "Cast" and n.input[0] in uint8}
    return {n.output[0] for n in nodes if n.op_type == "Transpose" and n.input[0] in casts}


class _GraphWriter:
    """Builds the quantised graph. Each method appends nodes and returns their output names."""

    def __init__(self, ranges: Mapping[str, _Range]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._ranges = ranges
        self._scaled: set[str] = set()
        self._quantised: dict[str, str] = {}
        self._constants: list[onnx.TensorProto] = []

    def quantise(self, name: str) -> str:
        """Apply the gain and convert to uint8, if `name` is a tensor to quantise."""
        if name in self._ranges and name not in self._quantised:
            statistics, scaled = self._ranges[name], name
            if name not in self._scaled:
                scaled = self._add_node(
                    "Mul",
                    [name, self._add_constant(statistics.compute_gain().reshape(1, -1, 1, 1))],
                )
            self._quantised[name] = self.as_uint8(scaled, statistics.zero_point)
        return self._quantised.get(name, name)

    def as_uint8(self, name: str, zero_point: int) -> str:
        return self._add_node(
            "QuantizeLinear", [name, *self._add_scale_and_zero_point([zero_point])]
        )

    def as_float(self, name: str, zero_points: Sequence[int]) -> str:
        return self._add_node(
            "DequantizeLinear", [name, *self._add_scale_and_zero_point(zero_points)]
        )

    def add_weights(self, rounded: QuantisedWeights, bias: Any, result: str | None) -> list[str]:
        """Add a convolution's weight and bias. They absorb the gain of a quantised `result`."""
        gain: Any = np.float32(1)
        if result is not None and result in self._ranges:
            gain = self._ranges[result].compute_gain()
            self._scaled.add(result)
        parts = (rounded.values, rounded.scale * gain, np.zeros(len(rounded.scale), np.int8))
        weight = self._add_node(
            "DequantizeLinear", [self._add_constant(part) for part in parts], axis=0
        )
        return [weight, self._add_constant((bias + rounded.shift) * gain)]

    def finish(self, source: onnx.ModelProto) -> onnx.ModelProto:
        used, graph = {name for node in self.nodes for name in node.input}, source.graph
        constants = [each for each in (*graph.initializer, *self._constants) if each.name in used]
        quantised = helper.make_graph(self.nodes, graph.name, graph.input, graph.output, constants)
        model = helper.make_model(
            quantised, opset_imports=source.opset_import, ir_version=source.ir_version
        )
        onnx.checker.check_model(model)
        return model

    def _add_scale_and_zero_point(self, zero_points: Sequence[int]) -> list[str]:
        """Add a scale of 1 and a zero point, per channel only if the zero points differ."""
        zero_point = np.asarray(
            zero_points if len(set(zero_points)) > 1 else zero_points[0], np.uint8
        )
        return [
            self._add_constant(np.ones_like(zero_point, np.float32)),
            self._add_constant(zero_point),
        ]

    def _add_constant(self, value: Any) -> str:
        self._constants.append(
            numpy_helper.from_array(np.asarray(value), f"int8_{len(self._constants)}")
        )
        return self._constants[-1].name

    def _add_node(self, op_type: str, inputs: list[str], **attributes: Any) -> str:
        name = f"int8_{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name
