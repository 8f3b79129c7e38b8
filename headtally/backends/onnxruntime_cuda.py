"""ONNX Runtime's CUDA provider: GPU inference without a compile step."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, TypeAlias

from headtally.backends.base import Backend, read_model_graphs
from headtally.backends.cuda.driver import require_gpu
from headtally.backends.cuda.imports import INSTALL_COMMAND
from headtally.backends.cuda.limits import GPU_BATCH_PIXELS, get_decode_thread_count
from headtally.backends.onnxruntime import create_session_options, import_onnxruntime
from headtally.backends.tensorrt.engine_files import PRECISIONS
from headtally.errors import HeadtallyError
from headtally.modelcard import Model

ort = import_onnxruntime()

Provider: TypeAlias = tuple[str, dict[str, Any]]

# By default it times every algorithm at each new size, and rounds FP32 to TF32.
CUDA: Provider = ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0})


def list_precisions(model: Model) -> list[str]:
    require_provider(CUDA[0])
    return [each for each in PRECISIONS if each in model.card.variants]


def open_backend(model: Model, precision: str) -> Backend:
    graphs = read_model_graphs(model, precision)
    sessions = {name: create_gpu_session(graph, [CUDA]) for name, graph in graphs.items()}
    return IoBindingBackend("onnxruntime-cuda", precision, sessions)


def require_provider(name: str) -> None:
    require_gpu()
    if name not in ort.get_available_providers():
        raise HeadtallyError(
            f"this ONNX Runtime has no {name}; in the checkout, run {INSTALL_COMMAND}"
        )


def create_gpu_session(graph: bytes, providers: Sequence[Provider]) -> Any:
    """Require the first of `providers`; by default ONNX Runtime falls back to the CPU."""
    with redirect_stdout(sys.stderr):  # its diagnostics would mix with the output rows
        ort.preload_dlls()
        session = ort.InferenceSession(graph, create_session_options(1), providers=list(providers))
    session.disable_fallback()
    if session.get_providers()[0] != providers[0][0]:
        raise HeadtallyError(
            f"ONNX Runtime could not start its {providers[0][0]}, for the reason above. It needs "
            "the CUDA and cuDNN that it was built for, and its TensorRT provider needs TensorRT 10"
        )
    return session


class IoBindingBackend:
    """Uses I/O binding, so that an output can stay on the device."""

    device = "cuda"

    def __init__(self, name: str, precision: str, sessions: Mapping[str, Any]) -> None:
        self.name, self.precision, self._sessions = name, precision, sessions
        self.workers = get_decode_thread_count()
        self.batch_pixels = GPU_BATCH_PIXELS

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        session = self._sessions[graph]
        binding, names = session.io_binding(), [each.name for each in session.get_outputs()]
        try:
            for name, value in inputs.items():
                on_device = isinstance(value, ort.OrtValue)
                (binding.bind_ortvalue_input if on_device else binding.bind_cpu_input)(name, value)
            for name in names:
                binding.bind_output(name, self.device if name in device_outputs else "cpu")
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise HeadtallyError(f"{self.name} failed to run: {error}") from error
        values = zip(names, binding.get_outputs(), strict=True)
        return {
            name: value if name in device_outputs else value.numpy().copy()
            for name, value in values
        }
