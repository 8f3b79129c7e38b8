"""PyTorch on CUDA: channels last, FP16, and a CUDA graph for each recurring shape."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headtally.backends.base import Backend
from headtally.backends.cuda.driver import require_gpu
from headtally.backends.cuda.limits import GPU_BATCH_PIXELS, get_decode_thread_count
from headtally.backends.onnx_metadata import requires_fp32_layers
from headtally.errors import HeadtallyError
from headtally.modelcard import Model
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.models.serialization import load_network, require_network

_CALLS_BEFORE_CAPTURE = 3  # calls with one shape before it is captured
_MAX_CUDA_GRAPHS = 8  # each holds the memory of a whole forward pass
_MAX_TRACKED_SHAPES = 1024


def list_precisions(model: Model) -> list[str]:
    require_network(model)
    require_gpu()
    if not torch.cuda.is_available():
        raise HeadtallyError(
            f"PyTorch {torch.__version__} cannot use this GPU; install a build for its driver"
        )
    # Before Volta, FP16 is slower than FP32. Autocast cannot pin overflowing layers to FP32.
    use_fp16 = torch.cuda.get_device_capability() >= (7, 0) and not requires_fp32_layers(model)
    return ["fp16", "fp32"] if use_fp16 else ["fp32"]


def open_backend(model: Model, precision: str) -> Backend:
    return CudaBackend(load_network(model).cuda(), precision)


class CudaBackend(TorchBackend):
    """One call computes at a time, while the other threads decode."""

    name = "torch-cuda"

    def __init__(self, network: Network, precision: str) -> None:
        super().__init__(network.to(memory_format=torch.channels_last))
        self.precision, self.workers = precision, get_decode_thread_count()
        self.batch_pixels = GPU_BATCH_PIXELS
        self._lock = threading.Lock()
        self._call_counts: Counter[Any] = Counter()
        self._captured: dict[Any, tuple[Sequence[Tensor], Callable[[], None], list[Tensor]]] = {}

    def run(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        with self._lock:  # includes the copies: another thread's would corrupt a capture
            try:
                return super().run(*arguments, **options)
            except RuntimeError as error:
                raise HeadtallyError(f"{self.name} failed to run: {error}") from error

    def forward(self, graph: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        key = graph, *(each.shape for each in inputs)
        if key not in self._captured:
            if len(self._call_counts) >= _MAX_TRACKED_SHAPES:
                self._call_counts.clear()
            self._call_counts[key] += 1
            if (
                self._call_counts[key] < _CALLS_BEFORE_CAPTURE
                or len(self._captured) >= _MAX_CUDA_GRAPHS
            ):
                return self._run_eager(graph, inputs)
            static_inputs: Sequence[Tensor] = [each.clone() for each in inputs]
            self._captured[key] = (
                static_inputs,
                *capture_cuda_graph(lambda: self._run_eager(graph, static_inputs)),
            )
        static_inputs, replay, outputs = self._captured[key]
        for target, source in zip(static_inputs, inputs, strict=True):
            target.copy_(source)
        replay()
        return [each.clone() for each in outputs]  # the next replay overwrites them

    def _run_eager(self, graph: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        use_fp16 = self.precision == "fp16"
        # A CUDA graph cannot capture autocast's cache of weights.
        with torch.autocast(self._device.type, torch.float16, use_fp16, cache_enabled=False):
            return [each.float() for each in super().forward(graph, inputs)]


def capture_cuda_graph(
    compute: Callable[[], list[Tensor]],
) -> tuple[Callable[[], None], list[Tensor]]:
    """Return a function that replays `compute`, and the tensors that each replay fills."""
    compute()  # cuDNN and cuBLAS initialise once per thread, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = compute()
    return graph.replay, outputs
