"""A PyTorch network exported and run as each library's documentation recommends."""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.utils._pytree import tree_leaves

from headtally.methods import get_method
from headtally.models import Graph, Network

from .context import move_to_device
from .machine import DEVICE, INT8_SATURATES
from .networks import BenchmarkModel
from .plain_loop import Runner, build_plain_loop
from .timing import CountFunction

Feed = dict[str, Any]


def prepare_pytorch(
    network: Network, batched: bool = True, half: bool = False, compiled: bool = False
) -> tuple[CountFunction, str]:
    """Prepare PyTorch. `half` enables autocast: PyTorch has no stock INT8 convolution."""
    graphs = move_to_device(network).graphs()
    runners = {name: _create_torch_runner(graph, half, compiled) for name, graph in graphs.items()}
    half_precision = "bf16" if DEVICE.type == "cpu" else "fp16"
    return build_plain_loop(runners, batched), half_precision if half else "fp32"


class StockExports:
    """A network's stock exports, cached.

    `dynamic` exports accept any image size, or any number of patches. The others accept only the
    size of the `calibration` images, or one patch.
    """

    def __init__(
        self, benchmark_model: BenchmarkModel, calibration: Sequence[Path], directory: Path
    ) -> None:
        self.benchmark_model, self._calibration, self._directory = (
            benchmark_model,
            calibration,
            directory,
        )
        self._method = get_method(benchmark_model.network.method)
        self._graphs = copy.deepcopy(benchmark_model.network).graphs()
        self._get_feeds, self._get_onnx_path = cache(self._record_feeds), cache(self._export_onnx)
        self._get_openvino_model = cache(self._convert_to_openvino)
        directory.mkdir(exist_ok=True)

    def prepare_onnxruntime(
        self, dynamic: bool, int8: bool = False, use_headtally_graph: bool = False
    ) -> tuple[CountFunction, str]:
        """Prepare ONNX Runtime on PyTorch's export, or on headtally's FP32 graph."""

        def create_runner(name: str) -> Runner:
            providers = ["CUDAExecutionProvider", "CPUExecutionProvider"][DEVICE.type == "cpu" :]
            session = ort.InferenceSession(
                self._get_onnx_path(name, dynamic, int8, use_headtally_graph), providers=providers
            )
            if session.get_providers()[0] != providers[0]:
                raise RuntimeError("ONNX Runtime cannot use the GPU; install onnxruntime-gpu")
            ports = [each.name for each in session.get_inputs()]
            input_names = dict(zip(ports, self._graphs[name].inputs, strict=True))
            return self._name_outputs(
                name, lambda feed: session.run(None, {p: feed[n] for p, n in input_names.items()})
            )

        with _suppress_output():
            runners = {name: create_runner(name) for name in self._graphs}
        return build_plain_loop(runners, dynamic), "int8" if int8 else "fp32"

    def prepare_openvino(
        self, dynamic: bool, int8: bool = False, throughput: bool = False
    ) -> tuple[CountFunction, str]:
        """Prepare OpenVINO. `throughput` runs the number of requests that its hint suggests."""
        import openvino as ov

        runners, settings = {}, {"PERFORMANCE_HINT": "THROUGHPUT"} if throughput else {}
        for name, graph in self._graphs.items():
            with _suppress_output():
                model = self._get_openvino_model(name, int8).clone()
            if not dynamic:
                example = self._get_feeds(False)[name][0]
                model.reshape({i: list(example[n].shape) for i, n in enumerate(graph.inputs)})
            compiled = ov.Core().compile_model(model, "CPU", settings)
            threads = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") if throughput else 1
            idle_requests: SimpleQueue[Any] = SimpleQueue()
            for _ in range(threads):
                idle_requests.put(compiled.create_infer_request())
            runners[name] = self._name_outputs(name, partial(_infer, idle_requests, graph))
        inference_precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        precision = f"int8 and {inference_precision}" if int8 else inference_precision
        return build_plain_loop(runners, dynamic, threads), precision.replace("f32", "fp32")

    def _name_outputs(self, name: str, run: Callable[[Feed], Sequence[Any]]) -> Runner:
        return lambda feed: dict(zip(self._graphs[name].outputs, run(feed), strict=True))

    def _record_feeds(self, dynamic: bool) -> dict[str, list[Feed]]:
        """Record the inputs that the plain loop sends to each graph for the calibration images."""
        feeds: dict[str, list[Feed]] = {name: [] for name in self._graphs}

        def run(name: str, graph: Graph, feed: Feed) -> Feed:
            arrays = {n: torch.as_tensor(feed[n]).cpu().contiguous().numpy() for n in graph.inputs}
            feeds[name].append(arrays)
            if name == self._method.graphs[-1]:  # these outputs are unused
                return {graph.outputs[0]: np.zeros(1)}
            return _create_torch_runner(graph, False, False)(feed)

        graphs = move_to_device(self.benchmark_model.network).graphs()
        runners: dict[str, Runner] = {name: partial(run, name, g) for name, g in graphs.items()}
        list(build_plain_loop(runners, dynamic)(self._calibration))
        return feeds

    def _build_example_inputs(self, name: str, dynamic: bool) -> tuple[torch.Tensor, ...]:
        # `torch.export` would specialise on a batch of 1.
        batch_size = 2 if dynamic and not self._method.has_dynamic_size else 1
        arrays = self._get_feeds(dynamic)[name][0].values()
        return tuple(torch.cat([torch.from_numpy(array)] * batch_size) for array in arrays)

    def _build_dynamic_shapes(self, name: str, example: tuple[torch.Tensor, ...]) -> Any:
        """Build the shapes for `torch.export`. Whole images have a fixed batch of 1."""
        graph, shapes = self._graphs[name], torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor, each in zip(example, graph.inputs, strict=True):
            axes = [axis for axis in graph.free[each] if axis or not self._method.has_dynamic_size]
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        return shapes.dynamic_shapes(graph.module, example)  # type: ignore[no-untyped-call]

    def _export_onnx(self, name: str, dynamic: bool, int8: bool, use_headtally_graph: bool) -> Path:
        graph, path = (
            self._graphs[name],
            self._directory / f"{name}-{dynamic}-{int8}-{use_headtally_graph}.onnx",
        )
        if int8:
            from onnxruntime import quantization

            source = self._get_onnx_path(name, dynamic, False, use_headtally_graph)
            quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
            ports = [each.name for each in onnx.load(path).graph.input]
            feeds = (
                dict(zip(ports, f.values(), strict=True)) for f in self._get_feeds(dynamic)[name]
            )
            quantization.quantize_static(
                path,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                per_channel=True,
                reduce_range=INT8_SATURATES,
                activation_type=quantization.QuantType.QUInt8,
            )
            return path
        if use_headtally_graph:
            return self.benchmark_model.model.graph_path(name, "fp32")
        example = self._build_example_inputs(name, dynamic)
        torch.onnx.export(
            graph.module.eval(),
            example,
            path,
            input_names=[f"given_{each}" for each in graph.inputs],  # `view` is also a node name
            external_data=False,  # the quantiser cannot find external data
            dynamic_shapes=self._build_dynamic_shapes(name, example) if dynamic else None,
        )
        return path

    def _convert_to_openvino(self, name: str, int8: bool) -> Any:
        if int8:
            import nncf

            items = nncf.Dataset([list(feed.values()) for feed in self._get_feeds(True)[name]])
            fix = nncf.OverflowFix.ENABLE if INT8_SATURATES else None
            advanced = nncf.AdvancedQuantizationParameters(overflow_fix=fix)
            model = self._get_openvino_model(name, False).clone()
            return nncf.quantize(model, items, advanced_parameters=advanced)
        from openvino.tools.ovc import convert_model

        module, example = self._graphs[name].module.eval(), self._build_example_inputs(name, True)
        shapes = self._build_dynamic_shapes(name, example)
        return convert_model(torch.export.export(module, example, dynamic_shapes=shapes))


def _create_torch_runner(graph: Graph, half: bool, compiled: bool) -> Runner:
    module = torch.compile(graph.module) if compiled else graph.module

    def run(feed: Feed) -> Feed:
        with torch.inference_mode(), torch.autocast(DEVICE.type, enabled=half):
            outputs = module(*(torch.as_tensor(feed[n], device=DEVICE) for n in graph.inputs))
        return dict(zip(graph.outputs, tree_leaves(outputs), strict=True))

    return run


def _infer(idle_requests: SimpleQueue[Any], graph: Graph, feed: Feed) -> Any:
    """Run inference on the next idle request."""
    request = idle_requests.get()
    try:
        return request.infer([feed[name] for name in graph.inputs], share_inputs=True).to_tuple()
    finally:
        idle_requests.put(request)


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard the exporters' verbose output. The exception carries the cause of a failure."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
