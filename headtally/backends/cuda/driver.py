"""GPU detection through the driver library, which is fast and needs no Python package."""

from __future__ import annotations

import ctypes
import sys

from headtally.backends.cuda.imports import NO_GPU_MESSAGE
from headtally.errors import HeadtallyError


def get_gpu_error() -> str | None:
    """Return the reason why no GPU can be used, or None if one can."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no driver is installed"
    status = driver.cuInit(0)
    return f"cuInit failed with status {status}" if status else None


def require_gpu() -> None:
    if gpu_error := get_gpu_error():
        raise HeadtallyError(NO_GPU_MESSAGE.format(gpu_error))
