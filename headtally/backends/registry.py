"""The backend registry. A backend's module is imported only when it is used."""

from __future__ import annotations

import importlib
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol, cast

from headtally.backends.base import Backend
from headtally.errors import HeadtallyError, require_extra
from headtally.modelcard import Model


@dataclass(frozen=True)
class BackendSpec:
    module: str
    device: Literal["cpu", "cuda"]
    extra: str | None = None
    """The install extra that provides the module's imports."""
    build_command: str = "export"
    """The `headtally` command that creates the files that the backend runs."""


class BackendModule(Protocol):
    def list_precisions(self, model: Model) -> list[str]: ...

    def open_backend(self, model: Model, precision: str) -> Backend: ...


# The PyTorch backends are in `headtally.models`, so that this package never imports torch.
BACKENDS = {
    "tensorrt": BackendSpec("headtally.backends.tensorrt.backend", "cuda", build_command="compile"),
    "onnxruntime-tensorrt": BackendSpec("headtally.backends.onnxruntime_tensorrt", "cuda"),
    "onnxruntime-cuda": BackendSpec("headtally.backends.onnxruntime_cuda", "cuda"),
    "torch-cuda": BackendSpec("headtally.models.cuda_backend", "cuda", "train"),
    "openvino": BackendSpec("headtally.backends.openvino", "cpu", "openvino"),
    "onnxruntime": BackendSpec("headtally.backends.onnxruntime", "cpu"),
    "torch": BackendSpec("headtally.models.backend", "cpu", "train"),
}


def is_gpu_backend(name: str) -> bool:
    return name in BACKENDS and BACKENDS[name].device == "cuda"


def import_backend(name: str) -> BackendModule:
    if name not in BACKENDS:
        raise HeadtallyError(f"unknown backend {name!r}; choose auto, {', '.join(BACKENDS)}")
    spec = BACKENDS[name]
    with require_extra(spec.extra) if spec.extra else nullcontext():
        return cast(BackendModule, importlib.import_module(spec.module))
