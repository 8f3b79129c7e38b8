"""The CUDA runtime, through `cuda-bindings`. Garbage collection frees each object's resources.

The device is the first that `CUDA_VISIBLE_DEVICES` leaves visible.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.backends.cuda.imports import NO_GPU_MESSAGE, import_required
from headtally.errors import HeadtallyError

cudart = import_required("cuda.bindings.runtime")


@dataclass(frozen=True)
class Device:
    name: str
    capability: str


def get_device() -> Device:
    """Call this before using TensorRT: without a driver, TensorRT crashes the process."""
    try:
        _check_status(cudart.cudaGetDeviceCount())
    except (HeadtallyError, RuntimeError) as error:  # cuda-bindings 12.8 raises RuntimeError
        raise HeadtallyError(NO_GPU_MESSAGE.format(error)) from error
    properties = _check_status(cudart.cudaGetDeviceProperties(0))
    return Device(properties.name.decode(), f"{properties.major}.{properties.minor}")


class DeviceMemory:
    """A device allocation."""

    def __init__(self, size: int) -> None:
        self.size, self.address = size, int(_check_status(cudart.cudaMalloc(size)))
        _register_finalizer(self, cudart.cudaFree, self.address)


class PinnedMemory:
    """A page-locked host allocation, which allows asynchronous copies."""

    def __init__(self, size: int) -> None:
        self.size, self.address = size, int(_check_status(cudart.cudaMallocHost(size)))
        _register_finalizer(self, cudart.cudaFreeHost, self.address)

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the leading bytes as an array, which must not outlive this object."""
        block = (ctypes.c_byte * self.size).from_address(self.address)
        return np.ndarray(shape, dtype, memoryview(block))


class Graph:
    """An instantiated CUDA graph."""

    def __init__(self, captured: Any) -> None:
        try:
            self.handle = _check_status(cudart.cudaGraphInstantiate(captured, 0))
        finally:
            cudart.cudaGraphDestroy(captured)
        _register_finalizer(self, cudart.cudaGraphExecDestroy, self.handle)


class Stream:
    """A queue of copies and kernels concurrent with other streams. Only `wait` blocks."""

    def __init__(self) -> None:
        self.handle = _check_status(cudart.cudaStreamCreateWithFlags(cudart.cudaStreamNonBlocking))
        _register_finalizer(self, cudart.cudaStreamDestroy, self.handle)

    def upload(self, source: PinnedMemory, target: DeviceMemory, size: int) -> None:
        kind = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        _check_status(
            cudart.cudaMemcpyAsync(target.address, source.address, size, kind, self.handle)
        )

    def download(self, source: DeviceMemory, target: PinnedMemory, size: int) -> None:
        kind = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        _check_status(
            cudart.cudaMemcpyAsync(target.address, source.address, size, kind, self.handle)
        )

    def capture(self, enqueue: Callable[[], bool]) -> Graph | None:
        """Capture the work of `enqueue` without running it. None if it cannot be captured."""
        # Relaxed: other threads, and the garbage collector in this one, may free memory meanwhile.
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
        _check_status(cudart.cudaStreamBeginCapture(self.handle, mode))
        try:
            enqueued = enqueue()
        finally:
            status, captured = cudart.cudaStreamEndCapture(self.handle)
        if status != cudart.cudaError_t.cudaSuccess:
            cudart.cudaGetLastError()  # clears the error
            return None
        graph = Graph(captured)
        return graph if enqueued else None

    def launch(self, graph: Graph) -> None:
        _check_status(cudart.cudaGraphLaunch(graph.handle, self.handle))

    def wait(self) -> None:
        _check_status(cudart.cudaStreamSynchronize(self.handle))


def _check_status(returned: tuple[Any, ...]) -> Any:
    """Raise on a failed status, which every call returns first. Return the result, if any."""
    status = returned[0]
    if status != cudart.cudaError_t.cudaSuccess:
        raise HeadtallyError(f"{status.name}: {cudart.cudaGetErrorString(status)[1].decode()}")
    return returned[-1]


def _register_finalizer(owner: object, free: Callable[[Any], Any], handle: Any) -> None:
    weakref.finalize(owner, free, handle).atexit = False  # a thread may still be using it at exit
