"""A fake for `cuda.bindings.runtime`. It checks the order of calls, and says nothing of speed.

Work on a stream happens only when the host waits for it, and new memory holds NaN, so a missing
wait or an early reuse changes the counts. Each call also goes to the real bindings, which check its
arguments and then find no driver.
"""

import contextlib
import ctypes
import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime as real

from headtally.backends.cuda.driver import get_gpu_error

OK = real.cudaError_t.cudaSuccess
_NO_DRIVER = get_gpu_error() == "no driver is installed"  # a real GPU must not see these addresses


class FakeCuda:
    def __init__(self):
        self.name, self.major = b"Fake", 8
        self.device, self.pinned = {}, {}
        self.streams, self.capturing, self.graphs, self.executables = {}, {}, {}, {}
        self.calls, self.faults = Counter(), []
        self.can_capture, self.capacity = True, float("inf")
        self._handles = itertools.count(1 << 20, 256)

    def __getattr__(self, name):
        if not callable(real_attribute := getattr(real, name)) or isinstance(real_attribute, type):
            return real_attribute

        def call(*arguments):
            self.calls[name] += 1
            result = object.__getattribute__(self, f"_{name}")(*arguments)
            if _NO_DRIVER:
                with contextlib.suppress(RuntimeError):  # cuda-bindings 12.8 has no status for it
                    self.check(len(real_attribute(*arguments)) == len(result), f"{name}'s results")
            return result

        return call

    def check(self, condition, fault):
        """Record the fault as well as raising it, as exceptions in finalizers are ignored."""
        if not condition:
            self.faults.append(fault)
            raise AssertionError(fault)

    @property
    def allocation_count(self):
        tables = (self.device, self.pinned, self.streams, self.graphs, self.executables)
        return sum(map(len, tables))

    def get_array(self, address, shape, dtype):
        self.check(address in self.device, "not device memory")
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.check(size <= self.device[address].size, "past the end of device memory")
        return self.device[address][:size].view(dtype).reshape(shape)

    def enqueue(self, stream, work, resources):
        stream = int(stream)
        self.check(stream in self.streams, "not a stream of its own")
        for other, queue in list(self.streams.items()):
            busy = {each for _, used in list(queue) for each in used}
            self.check(other == stream or busy.isdisjoint(resources), "two streams race")
        self.capturing.get(stream, self.streams[stream]).append((work, resources))

    def is_pending(self, resource):
        return any(resource in used for q in list(self.streams.values()) for _, used in list(q))

    def _release(self, table, handle):
        self.check(int(handle) in table, "freed twice")
        self.check(not self.is_pending(int(handle)), "freed while in use")
        del table[int(handle)]
        return (OK,)

    def _allocate(self, table, kind, value):
        table[handle := next(self._handles)] = value
        return OK, kind(handle)

    def _cudaGetDeviceCount(self):
        return OK, 1

    def _cudaGetDeviceProperties(self, index):
        properties = {"name": self.name, "major": self.major, "minor": 7}
        self.check(all(hasattr(real.cudaDeviceProp, key) for key in properties), "a property")
        return OK, SimpleNamespace(**properties)

    def _cudaGetErrorString(self, status):
        return OK, b"the fake refuses"

    def _cudaGetLastError(self):
        return (OK,)

    def _cudaMalloc(self, size):
        if size > self.capacity:
            return real.cudaError_t.cudaErrorMemoryAllocation, None
        return self._allocate(self.device, int, np.full(size, 255, np.uint8))

    def _cudaMallocHost(self, size):
        block = np.full(size, 255, np.uint8)
        self.pinned[block.ctypes.data] = block
        return OK, block.ctypes.data

    def _cudaFree(self, address):
        return self._release(self.device, address)

    def _cudaFreeHost(self, address):
        return self._release(self.pinned, address)

    def _cudaMemcpyAsync(self, target, source, size, kind, stream):
        is_upload = kind == real.cudaMemcpyKind.cudaMemcpyHostToDevice
        host, device = (source, target) if is_upload else (target, source)
        self.check(host in self.pinned and size <= self.pinned[host].size, "not pinned memory")
        self.calls["bytes up" if is_upload else "bytes down"] += size

        def copy():
            ends = self.get_array(device, (size,), np.uint8).ctypes.data, host
            ctypes.memmove(*(ends if is_upload else ends[::-1]), size)

        self.enqueue(stream, copy, {host, device})
        return (OK,)

    def _cudaStreamCreateWithFlags(self, flags):
        self.check(flags == real.cudaStreamNonBlocking, "a stream that waits for the default one")
        return self._allocate(self.streams, real.cudaStream_t, [])

    def _cudaStreamDestroy(self, stream):
        self.check(not self.streams[int(stream)], "destroyed with work left")
        return self._release(self.streams, stream)

    def _cudaStreamSynchronize(self, stream):
        self.check(int(stream) not in self.capturing, "waited for while recording")
        queue = self.streams[int(stream)]
        while queue:
            queue[0][0]()
            del queue[0]
        return (OK,)

    def _cudaStreamBeginCapture(self, stream, mode):
        self.capturing[int(stream)] = []
        return (OK,)

    def _cudaStreamEndCapture(self, stream):
        captured = self.capturing.pop(int(stream))
        if not self.can_capture:
            return real.cudaError_t.cudaErrorStreamCaptureInvalidated, None
        return self._allocate(self.graphs, real.cudaGraph_t, captured)

    def _cudaGraphInstantiate(self, graph, flags):
        return self._allocate(self.executables, real.cudaGraphExec_t, self.graphs[int(graph)])

    def _cudaGraphDestroy(self, graph):
        return self._release(self.graphs, graph)

    def _cudaGraphExecDestroy(self, executable):
        return self._release(self.executables, executable)

    def _cudaGraphLaunch(self, executable, stream):
        for work, resources in self.executables[int(executable)]:
            self.enqueue(stream, work, {*resources, int(executable)})
        return (OK,)
