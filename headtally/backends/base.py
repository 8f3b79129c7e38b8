"""The backend interface.

A backend's module has two functions:

    list_precisions(model) -> the precisions that it can run on this machine, fastest first
    open_backend(model, precision) -> Backend

Both raise `HeadtallyError`, with the remedy, if the backend cannot be used.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from headtally.errors import HeadtallyError
from headtally.modelcard import Model


class Backend(Protocol):
    """One model at one precision. Thread-safe.

    Two members are optional: `find_accepted_input(width, height) -> AcceptedInput`, if the backend
    does not accept every size, and `components`, a sequence of `Component`.
    """

    name: str
    precision: str
    workers: int
    """The number of concurrent calls that saturates the hardware."""
    batch_pixels: int
    """The maximum number of pixels per batch, or 0 if batching gives no speedup."""

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        """Run a graph on contiguous NumPy arrays. The caller owns the returned arrays.

        An output named in `device_outputs` may stay on the device: it is then a handle, valid only
        as an input to this backend, and freed when garbage collected. `single_threaded` means that
        other calls run concurrently, so this call should use one core.
        """


@dataclass(frozen=True)
class AcceptedInput:
    """The input size nearest to a requested one that a backend accepts."""

    size: tuple[int, int]
    """Width and height."""
    max_batch_size: int = sys.maxsize
    description: str = ""
    """The accepted sizes and how to add to them, for an error message."""


@dataclass(frozen=True)
class Component:
    """A part of a backend that the self-test checks alone, such as one of several engines."""

    backend: Backend
    """Runs only this part."""
    is_verified: bool
    """It was built from the model's graph, and compared with FP32 at that time."""
    format_error: Callable[[str], str]
    """Completes a reason such as "was built from other weights" with the file and the remedy."""


class UnusableEngineError(HeadtallyError):
    """A compiled engine is faulty, and must be rebuilt. The message omits the subject."""


def find_accepted_input(backend: Backend, width: int, height: int) -> AcceptedInput:
    """Ask a density model's backend for the accepted input nearest to `width` x `height`."""
    find = getattr(backend, "find_accepted_input", None)
    return find(width, height) if find else AcceptedInput((width, height))


def read_model_graphs(model: Model, precision: str) -> dict[str, bytes]:
    """Return the ONNX files of one precision, by graph name."""
    names = model.card.variants[precision].hashes
    return {name: model.read_graph(name, precision) for name in names}
