"""An ONNX file as a network to import."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxscript.optimizer
from onnx import TensorProto, helper, numpy_helper

from headtally.backends.onnxruntime import create_cpu_session
from headtally.concurrency import get_cpu_count
from headtally.errors import HeadtallyError
from headtally.export.importing.size_analysis import (
    find_constant_adaptive_pool,
    find_size_dependence,
)
from headtally.export.importing.source import (
    Floats,
    Size,
    SourceError,
    check_map_shape,
    select_output,
)
from headtally.export.modules import OPSET, format_exception
from headtally.export.parity import run_without_logging

_QUANTISED_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv"}

log = logging.getLogger(__name__)


class OnnxSource:
    """A graph of a fixed size gets dynamic axes if none of its nodes can depend on that size."""

    def __init__(self, path: Path, density_output: str | None) -> None:
        self.name = path.stem
        self.fixed_size: Size | None = None
        model = _read_model(path)
        _keep_output(model.graph, density_output)
        _convert_input(model.graph, path)
        self._model = onnxscript.optimizer.optimize(model)
        _, _, height, width = _get_shape(self._model.graph.input[0])
        pool, shape = find_constant_adaptive_pool(self._model), ["batch", 3, "height", "width"]
        if isinstance(width, int) and isinstance(height, int):
            if dependence := pool or find_size_dependence(self._model):
                self.fixed_size, shape = (width, height), [1, 3, height, width]
                log.warning(
                    "%s is fixed to %dx%d, because %s may be wrong at other sizes. To count other "
                    "sizes, import the PyTorch class instead",
                    path, width, height, dependence,
                )  # fmt: skip
        elif pool:
            raise HeadtallyError(
                f"{path} has a dynamic size, but {pool} is correct only at the traced size; import "
                "the PyTorch class, or an ONNX file of a fixed size"
            )
        _make_batch_dynamic(self._model.graph)
        set_input_shape(self._model.graph, shape)

    def run(self, inputs: Floats) -> Floats:
        session = self._session
        try:
            (density,) = run_without_logging(session, (), {session.get_inputs()[0].name: inputs})
        except Exception as error:  # ONNX Runtime's errors share no base class
            size = "{3}x{2}".format(*inputs.shape)
            raise SourceError(f"{self.name} fails at {size}: {format_exception(error)}") from error
        check_map_shape(density.shape, len(inputs))
        return np.asarray(density.reshape(len(inputs), 1, *density.shape[-2:]), np.float32)

    def convert_to_onnx(self, example: Floats, dynamic: bool) -> onnx.ModelProto:
        model = copy.deepcopy(self._model)
        graph = model.graph
        (density,) = self._session.run(None, {graph.input[0].name: example})
        if axes := {2: [0, 1], 3: [1]}.get(density.ndim):
            name = graph.output[0].name
            graph.initializer.append(numpy_helper.from_array(np.array(axes), f"{name}/axes"))
            graph.node.append(helper.make_node("Unsqueeze", [name, f"{name}/axes"], [f"{name}/4d"]))
            graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(f"{name}/4d"))
        return model

    @cached_property
    def _session(self) -> Any:
        try:
            return create_cpu_session(self._model.SerializeToString(), get_cpu_count())
        except Exception as error:
            reason = format_exception(error)
            raise HeadtallyError(f"ONNX Runtime cannot load {self.name}: {reason}") from error


def set_input_shape(graph: onnx.GraphProto, shape: Sequence[Any]) -> None:
    """Set the shape of the only input, and drop the shapes that were inferred from the old one."""
    image = graph.input[0]
    image.CopyFrom(
        helper.make_tensor_value_info(image.name, image.type.tensor_type.elem_type, shape)
    )
    del graph.value_info[:]
    for output in graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.Clear()


def _read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")  # and the weights in a file next to it
        onnx.checker.check_model(model)
        opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        if opset < OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
            model.ir_version = max(
                model.ir_version, helper.find_min_ir_version_for(model.opset_import, True)
            )
    except Exception as error:  # protobuf's and ONNX's errors share no base class
        raise HeadtallyError(f"cannot read {path} as ONNX: {format_exception(error)}") from error
    is_half = any(each.data_type == TensorProto.FLOAT16 for each in model.graph.initializer)
    if is_half or any(node.op_type in _QUANTISED_OPS for node in model.graph.node):
        raise HeadtallyError(
            f"{path} is in FP16 or INT8; import the FP32 graph, from which export derives both"
        )
    if opset > OPSET:
        log.info("%s keeps its opset %d; TensorRT 8 (JetPack 5) needs %d", path, opset, OPSET)
    return model


def _keep_output(graph: onnx.GraphProto, selection: str | None) -> None:
    shapes = {each.name: _get_shape(each) for each in graph.output}
    if selection not in shapes:
        selection = {str(index): name for index, name in enumerate(shapes)}.get(
            selection or "", selection
        )
    name = select_output(shapes, selection)
    kept = copy.deepcopy(next(each for each in graph.output if each.name == name))
    del graph.output[:]
    graph.output.append(kept)


def _convert_input(graph: onnx.GraphProto, path: Path) -> None:
    """Make the input float N x 3 x H x W, if it is uint8 or has its channels last."""
    weights = {each.name for each in graph.initializer}  # old exporters list them as inputs
    inputs = [copy.deepcopy(each) for each in graph.input if each.name not in weights]
    shape = _get_shape(inputs[0]) if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        found = ", ".join(f"{each.name} {_get_shape(each)}" for each in inputs)
        raise HeadtallyError(f"{path} must have one input, N x 3 x H x W, and has {found}")
    name = inputs[0].name
    if shape[1] != 3:
        shape, name = [shape[axis] for axis in (0, 3, 1, 2)], f"{name}/channels_first"
        graph.node.insert(
            0, helper.make_node("Transpose", [name], [inputs[0].name], perm=[0, 2, 3, 1])
        )
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    set_input_shape(graph, shape)


def _make_batch_dynamic(graph: onnx.GraphProto) -> None:
    """Let each constant reshape that keeps a fixed batch size copy it from its input instead."""
    batch_size = _get_shape(graph.input[0])[0]
    constants = {each.name: each for each in graph.initializer}
    shapes = {each.name: _get_shape(each) for each in graph.value_info}
    for node in graph.node:
        if node.op_type != "Reshape" or node.input[1] not in constants:
            continue
        target = numpy_helper.to_array(constants[node.input[1]]).copy()
        if list(target[:1]) == shapes.get(node.input[0], [])[:1] == [batch_size]:
            target[0], node.input[1] = 0, f"{node.output[0]}/shape"
            graph.initializer.append(numpy_helper.from_array(target, node.input[1]))
            del node.attribute[:]  # `allowzero`


def _get_shape(tensor: onnx.ValueInfoProto) -> list[int | str]:
    dims = tensor.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in dims]
