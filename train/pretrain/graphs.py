"""Compilation and CUDA graph replay. Without a GPU, functions are called as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from headtally.train.losses import Batch
from headtally.train.trainer import select_training_precision

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compile_on_gpu(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False) if DEVICE.type == "cuda" else function


def autocast() -> torch.autocast:
    has_bf16 = select_training_precision(DEVICE) == "bf16"
    return torch.autocast(DEVICE.type, torch.bfloat16, has_bf16, cache_enabled=False)


class ReplayedFunction:
    """A function captured on its own stream, so that the steps of several networks overlap."""

    def __init__(self, function: Callable[[], Batch]) -> None:
        self._function = function
        self._stream: Any = None
        if DEVICE.type != "cuda":
            self.outputs = function()
            """Overwritten by each launch."""
            return
        self._graph = torch.cuda.CUDAGraph()
        self._stream = stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(2):  # compilation and lazy initialisation cannot be captured
                function()
        with torch.cuda.graph(self._graph, stream=stream):
            self.outputs = function()
        self.launch()
        self.wait()

    def launch(self) -> None:
        """Start after the work that is queued on the current stream."""
        if self._stream is None:
            self.outputs = self._function()
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._graph.replay()

    def wait(self) -> None:
        """Make the current stream wait for the last launch."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
