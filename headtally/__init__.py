"""headtally counts the people in crowded images and camera streams.

counter = headtally.load()
counter.count("square.jpg").count
"""

from __future__ import annotations

import importlib
from types import ModuleType

from headtally.errors import HeadtallyError, InputError, require_extra
from headtally.results import Result
from headtally.runtime.counter import Counter, CountOptions
from headtally.runtime.loading import load

__all__ = ["CountOptions", "Counter", "HeadtallyError", "InputError", "Result", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """Import `headtally.models` and `headtally.export` on first use, as they import PyTorch."""
    if name not in ("models", "export"):
        raise AttributeError(f"module 'headtally' has no attribute {name!r}")
    with require_extra("train"):
        return importlib.import_module(f"headtally.{name}")
