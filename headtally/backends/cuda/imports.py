"""NVIDIA's packages, imported on first use."""

from __future__ import annotations

import importlib
import platform
from typing import Any

from headtally.errors import HeadtallyError

_TARGET = "jetson" if "tegra" in platform.release() else "gpu"

INSTALL_COMMAND = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && " * (_TARGET == "gpu")
    + f"pip install -r runtime/requirements-{_TARGET}.txt"
)
"""Run in the checkout. The two builds of ONNX Runtime overwrite each other's files."""
NO_GPU_MESSAGE = (
    "no NVIDIA GPU can be used ({}). Install or update the driver until `nvidia-smi` works (in "
    "Docker, pass --gpus all), or count on the CPU with --backend onnxruntime"
)


def import_required(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HeadtallyError(
            f"cannot import {module} ({error}); in the checkout, run {INSTALL_COMMAND}"
        ) from error
