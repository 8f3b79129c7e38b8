"""OpenVINO on the CPU: the fastest CPU backend."""

from __future__ import annotations

import io
import platform
import sys
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from headtally.backends.base import read_model_graphs
from headtally.concurrency import get_cpu_count
from headtally.files import get_cache_directory, write_file
from headtally.geometry.patches import FEATURE_NAMES
from headtally.modelcard import Model, compute_sha256

# `import openvino` sends a usage event from its model converter, unless that fails to import.
_CONVERTER = "openvino.tools.ovc"
_is_converter_blocked = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
try:
    import openvino as ov

    from headtally.backends.openvino_graphs import fix_batch, transpose_outputs, use_native_pools
finally:
    if _is_converter_blocked:
        del sys.modules[_CONVERTER]

_CORE = ov.Core()
# Per kernel type: about 45 input sizes of hanet-lite, at 2 MB each. It equals oneDNN's capacity for
# all streams together, so streams share their kernels. OpenVINO's default is 5,000 per stream.
_KERNEL_CACHE_CAPACITY = 1024
_THREAD_SETTINGS = ("NUM_STREAMS", "INFERENCE_NUM_THREADS")


def list_precisions(model: Model) -> list[str]:
    has_bf16 = "BF16" in _CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    fastest_first: tuple[str, ...] = ("int8", "bf16", "fp32") if has_bf16 else ("int8", "fp32")
    if platform.machine().lower() in ("aarch64", "arm64"):  # INT8 is simulated in floating point
        fastest_first = (*fastest_first[1:], "int8")
    return [each for each in fastest_first if _get_file_precision(each) in model.card.variants]


def open_backend(model: Model, precision: str) -> OpenVinoBackend:
    return OpenVinoBackend(read_model_graphs(model, _get_file_precision(precision)), precision)


@dataclass(frozen=True)
class _CompileOptions:
    """The parameters for which a graph is compiled."""

    graph: str
    streams: int
    batch_size: int
    """It has few values, and fixing it leaves a patch graph no dynamic shape to infer."""


class OpenVinoBackend:
    name = "openvino"
    batch_pixels = 0

    def __init__(self, graphs: Mapping[str, bytes], precision: str) -> None:
        self.precision, self.workers, self._graphs = precision, get_cpu_count(), graphs
        self._idle_requests: dict[_CompileOptions, SimpleQueue[ov.InferRequest]] = {}
        self._lock = threading.Lock()

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        batch_size = next(len(value) for name, value in inputs.items() if name not in FEATURE_NAMES)
        options = _CompileOptions(graph, self.workers if single_threaded else 1, batch_size)
        with self._lock:
            if options not in self._idle_requests:
                self._load_graphs(options)
            idle_requests = self._idle_requests[options]
        request = idle_requests.get()
        try:
            outputs = request.infer(dict(inputs), share_inputs=True)
            return {name: value for port, value in outputs.items() for name in port.names}
        finally:
            idle_requests.put(request)

    def _load_graphs(self, options: _CompileOptions) -> None:
        """Load `options.graph`, and on other cores the model's other graphs, which run next."""
        _initialise_bindings()
        others = [replace(options, graph=name) for name in self._graphs if name != options.graph]
        # The self-test's single-stream form takes 9 MB. It is loaded again if it is needed.
        self._idle_requests.pop(replace(options, streams=1), None)
        with ThreadPoolExecutor(thread_name_prefix="headtally-compile") as pool:
            loaded = pool.map(self._create_requests, others)
            self._idle_requests[options] = self._create_requests(options)
            self._idle_requests.update(zip(others, loaded, strict=True))

    def _create_requests(self, options: _CompileOptions) -> SimpleQueue[ov.InferRequest]:
        settings = {
            # By default it uses BF16 or FP16 if the CPU supports them.
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bf16" else "f32",
            # By default, a matrix product whose weights are stored as INT8 rounds its input too.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": options.streams,
            "INFERENCE_NUM_THREADS": self.workers,
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": _KERNEL_CACHE_CAPACITY,
        }
        compiled = _load_compiled_model(self._graphs[options.graph], options, settings)
        idle_requests: SimpleQueue[ov.InferRequest] = SimpleQueue()
        for _ in range(options.streams):
            idle_requests.put(compiled.create_infer_request())
        return idle_requests


def _load_compiled_model(
    graph: bytes, options: _CompileOptions, settings: dict[str, Any]
) -> ov.CompiledModel:
    """Load from the cache directory, or compile and store there if it is writable.

    OpenVINO's own cache is written in place, so a kill or a second process can corrupt it.
    """
    cpu = [_CORE.get_property("CPU", n) for n in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    # The numbers of streams and threads take effect on import, so one file serves them all.
    shared = {name: value for name, value in settings.items() if name not in _THREAD_SETTINGS}
    key = compute_sha256(
        repr((compute_sha256(graph), options.batch_size, shared, ov.get_version(), cpu)).encode()
    )
    with suppress(OSError, RuntimeError):
        digest, _, blob = _get_cache_path(key).read_bytes().partition(b"\n")
        if digest == compute_sha256(blob).encode():
            return _CORE.import_model(io.BytesIO(blob), "CPU", settings)
    model = _CORE.read_model(graph)
    use_native_pools(model)
    fix_batch(model, options.batch_size)
    transpose_outputs(model)
    compiled = _CORE.compile_model(model, "CPU", settings)
    with suppress(OSError, RuntimeError):
        blob = compiled.export_model().getvalue()
        write_file(_get_cache_path(key), b"\n".join((compute_sha256(blob).encode(), blob)))
    return compiled


def _get_cache_path(key: str) -> Path:
    return get_cache_directory() / "openvino" / f"{key}.blob"


@cache
def _initialise_bindings() -> None:
    """Run one inference first: two concurrent first calls deadlock in the bindings."""
    parameter = ov.opset13.parameter([-1], np.uint8)
    model = ov.Model([ov.opset13.convert(parameter, np.float32)], [parameter])
    request = _CORE.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}).create_infer_request()
    request.infer([np.zeros(1, np.uint8)], share_inputs=True)


def _get_file_precision(precision: str) -> str:
    """BF16 has no file: OpenVINO derives it from the FP32 graph."""
    return "fp32" if precision == "bf16" else precision
