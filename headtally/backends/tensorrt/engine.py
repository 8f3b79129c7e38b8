"""A TensorRT engine on the device, using the API common to versions 8.5 to 11."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from queue import LifoQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.backends.base import UnusableEngineError
from headtally.backends.cuda import bindings
from headtally.backends.cuda.imports import import_required
from headtally.backends.cuda.limits import Shape, ShapeRange
from headtally.backends.tensorrt.logger import capture_log_messages, get_logger
from headtally.errors import HeadtallyError

CONTEXT_COUNT = 2
"""While one computes, the other copies. More would only take memory."""
CALLS_BEFORE_CAPTURE = 3
"""Consecutive calls with the same shapes and addresses that trigger CUDA graph capture."""

# `trt.nptype` breaks on TensorRT 8.5 with a current NumPy.
_NUMPY_TYPES = {"FLOAT": np.float32, "HALF": np.float16, "INT32": np.int32, "UINT8": np.uint8}
_MEMORY_REMEDY = "free some of the GPU's memory, or compile with a --size"


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A computed output that stayed on the device."""

    memory: bindings.DeviceMemory
    shape: Shape
    dtype: np.dtype[Any]


class Engine:
    """Thread-safe: each call has exclusive use of one execution context."""

    def __init__(self, content: bytes) -> None:
        bindings.get_device()
        contexts = [_Context(import_required("tensorrt"), content) for _ in range(CONTEXT_COUNT)]
        self.ranges = contexts[0].ranges
        """The shape range of each input."""
        self._idle_contexts: LifoQueue[_Context] = LifoQueue()
        for context in contexts:
            self._idle_contexts.put(context)

    def run(
        self, inputs: Mapping[str, Any], device_outputs: Collection[str] = ()
    ) -> dict[str, Any]:
        if inputs.keys() != self.ranges.keys():
            raise UnusableEngineError(f"takes {', '.join(self.ranges)}, not {', '.join(inputs)}")
        context = self._idle_contexts.get()
        try:
            return context.run(inputs, device_outputs)
        finally:
            self._idle_contexts.put(context)


class _Context:
    """An execution context with its stream and buffers."""

    def __init__(self, trt: Any, content: bytes) -> None:
        self._trt, self._runtime = trt, trt.Runtime(get_logger(trt))
        with capture_log_messages() as messages:
            # One engine per context: before TensorRT 10, contexts cannot share a profile.
            self._engine = engine = self._runtime.deserialize_cuda_engine(content)
            if engine is None:
                raise UnusableEngineError(
                    f"cannot be read by TensorRT {trt.__version__}: it is damaged or truncated, or "
                    f"from another version or GPU ({'; '.join(messages[:2])})"
                )
            self._context = engine.create_execution_context()
            if self._context is None:
                raise HeadtallyError(
                    f"cannot start an engine ({'; '.join(messages)}); {_MEMORY_REMEDY}"
                )
        self.ranges: dict[str, ShapeRange] = {}
        self._types: dict[str, np.dtype[Any]] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            type_name = engine.get_tensor_dtype(name).name
            if (
                type_name not in _NUMPY_TYPES
                or engine.get_tensor_format(name) != trt.TensorFormat.LINEAR
            ):
                raise UnusableEngineError(f"has {name} in another type or layout than the graph")
            self._types[name] = np.dtype(_NUMPY_TYPES[type_name])
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                shape = tuple(engine.get_tensor_shape(name))
                bounds = engine.get_tensor_profile_shape(name, 0) if -1 in shape else [shape] * 3
                self.ranges[name] = ShapeRange(*map(tuple, bounds))
        self._stream = bindings.Stream()
        self._buffers: dict[str, tuple[bindings.PinnedMemory, bindings.DeviceMemory]] = {}
        self._memory_pools: dict[tuple[str, int], deque[bindings.DeviceMemory]] = defaultdict(deque)
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._graph: bindings.Graph | None = None
        self._repeat_count = 0

    def run(self, inputs: Mapping[str, Any], device_outputs: Collection[str]) -> dict[str, Any]:
        self._set_shapes({name: tuple(value.shape) for name, value in inputs.items()})
        outputs = [name for name in self._types if name not in inputs]
        device_results = {
            name: self._allocate_output(name) for name in outputs if name in device_outputs
        }
        on_device = {n: v for n, v in inputs.items() if isinstance(v, DeviceArray)} | device_results
        if any(array.dtype != self._types[name] for name, array in on_device.items()):
            raise UnusableEngineError(
                "takes its features in another type than the first graph returns"
            )
        copied = {name: self._get_buffers(name) for name in self._types if name not in on_device}
        memories = {n: a.memory for n, a in on_device.items()} | {
            n: b[1] for n, b in copied.items()
        }
        self._bind_addresses({name: memory.address for name, memory in memories.items()})
        try:
            for name in copied.keys() & inputs.keys():
                self._get_host_array(name)[...] = inputs[name]
                self._stream.upload(*copied[name], self._get_byte_count(name))
            self._execute()
            for name in copied.keys() - inputs.keys():
                self._stream.download(copied[name][1], copied[name][0], self._get_byte_count(name))
        finally:
            self._stream.wait()  # also after a failure: the buffers are about to be reused
        return {
            name: device_results.get(name) or self._get_host_array(name).copy() for name in outputs
        }

    def _set_shapes(self, shapes: Mapping[str, Shape]) -> None:
        if shapes.items() <= self._shapes.items():
            return
        self._shapes, self._graph, self._repeat_count = {}, None, 0
        for name, shape in shapes.items():
            is_covered = self.ranges[name].covers(shape)
            if not (is_covered and self._context.set_input_shape(name, self._trt.Dims(shape))):
                raise UnusableEngineError(f"takes {name} at {self.ranges[name]}, not at {shape}")
        resolved = {name: tuple(self._context.get_tensor_shape(name)) for name in self._types}
        if any(min(shape, default=0) < 1 for shape in resolved.values()):
            raise UnusableEngineError(f"has no output for the shapes {dict(shapes)}")
        self._shapes = resolved

    def _bind_addresses(self, addresses: dict[str, int]) -> None:
        if addresses == self._addresses:
            return
        self._addresses, self._graph, self._repeat_count = {}, None, 0
        for name, address in addresses.items():
            if not self._context.set_tensor_address(name, address):
                raise HeadtallyError(f"TensorRT rejected the address of {name}")
        self._addresses = addresses

    def _execute(self) -> None:
        self._repeat_count += 1
        # The first call initialises the context, which cannot be captured.
        if self._repeat_count == CALLS_BEFORE_CAPTURE:
            self._graph = self._stream.capture(self._enqueue)
        if self._graph:
            self._stream.launch(self._graph)
            return
        with capture_log_messages() as messages:
            if not self._enqueue():
                raise HeadtallyError(
                    f"TensorRT failed to run ({'; '.join(messages)}); {_MEMORY_REMEDY}"
                )

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(int(self._stream.handle)))

    def _get_buffers(self, name: str) -> tuple[bindings.PinnedMemory, bindings.DeviceMemory]:
        size = self._get_byte_count(name)
        if name not in self._buffers or self._buffers[name][0].size < size:
            self._buffers[name] = bindings.PinnedMemory(size), bindings.DeviceMemory(size)
        return self._buffers[name]

    def _allocate_output(self, name: str) -> DeviceArray:
        """Its memory returns to the pool when collected: freeing would stall every stream."""
        pool = self._memory_pools[name, self._get_byte_count(name)]
        memory = pool.pop() if pool else bindings.DeviceMemory(self._get_byte_count(name))
        array = DeviceArray(memory, self._shapes[name], self._types[name])
        weakref.finalize(array, pool.append, memory)
        return array

    def _get_host_array(self, name: str) -> NDArray[Any]:
        return self._buffers[name][0].view(self._shapes[name], self._types[name])

    def _get_byte_count(self, name: str) -> int:
        return math.prod(self._shapes[name]) * self._types[name].itemsize
