"""ONNX Runtime on the CPU: the backend of the base install.

It is imported when the first session is created. The import can abort the process on a Jetson
Orin, and counting with a TensorRT engine does not need it.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headtally.backends.base import read_model_graphs
from headtally.concurrency import get_cpu_count
from headtally.modelcard import Model

if TYPE_CHECKING:
    import onnxruntime as ort

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when it is imported


def list_precisions(model: Model) -> list[str]:
    # It has INT8 kernels only for layers whose outputs are quantised too, so INT8 is not reliably
    # faster: it saves a fifth with AVX2, and costs a sixth more with AVX-512 but no VNNI.
    return [each for each in ("fp32", "int8") if each in model.card.variants]


def open_backend(model: Model, precision: str) -> OnnxRuntimeBackend:
    return OnnxRuntimeBackend(read_model_graphs(model, precision), precision)


def import_onnxruntime() -> Any:
    """Import it with telemetry off."""
    import onnxruntime

    return onnxruntime


def create_cpu_session(graph: bytes, thread_count: int) -> ort.InferenceSession:
    return import_onnxruntime().InferenceSession(
        graph, create_session_options(thread_count), providers=["CPUExecutionProvider"]
    )


def create_session_options(thread_count: int) -> ort.SessionOptions:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would cache a pattern for every input size
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # 1 is FP32. By default, a matrix product whose weights are stored as INT8 rounds its input too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return options


class OnnxRuntimeBackend:
    name = "onnxruntime"
    batch_pixels = 0

    def __init__(self, graphs: Mapping[str, bytes], precision: str) -> None:
        self.precision, self.workers, self._graphs = precision, get_cpu_count(), graphs
        self._sessions: dict[tuple[str, bool], ort.InferenceSession] = {}
        self._lock = threading.Lock()

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        with self._lock:
            if (graph, single_threaded) not in self._sessions:
                thread_count = 1 if single_threaded else self.workers
                self._sessions[graph, single_threaded] = create_cpu_session(
                    self._graphs[graph], thread_count
                )
            session = self._sessions[graph, single_threaded]
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def fold_constants(graph: bytes) -> bytes:
    """Return `graph` with its constant subgraphs, `DequantizeLinear` included, as initialisers."""
    ort, options = import_onnxruntime(), create_session_options(1)
    # Higher levels add operators that only ONNX Runtime has.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(path := Path(directory, "folded.onnx"))
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()
