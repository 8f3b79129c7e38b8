"""Builds the engine for an `EngineFile` on this GPU, and describes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from headtally.backends.cuda import bindings
from headtally.backends.cuda.imports import import_required
from headtally.backends.tensorrt.builder import ProgressCallback, build_engine
from headtally.backends.tensorrt.engine import Engine
from headtally.backends.tensorrt.engine_files import EngineFile, EngineRecord
from headtally.backends.tensorrt.profiles import build_profile
from headtally.files import get_cache_directory
from headtally.modelcard import Drift, compute_sha256

ProgressFactory: TypeAlias = Callable[[str], AbstractContextManager[ProgressCallback]]
"""Entered for each build, with the engine's file name."""


def ignore_progress(filename: str) -> AbstractContextManager[ProgressCallback]:
    return nullcontext(lambda fraction: None)


def build_engine_content(file: EngineFile, progress: ProgressFactory) -> bytes:
    gpu, version = bindings.get_device(), import_required("tensorrt").__version__
    cache_filename = f"{version}-{compute_sha256(gpu.name.encode())[:8]}.cache"
    timing_cache, graph = get_cache_directory() / "timings" / cache_filename, file.read_graph()
    with progress(file.path.name) as report:
        profile = build_profile(graph, file.model.card, file.size)
        return build_engine(graph, profile, file.precision, timing_cache, report)


def create_record(
    file: EngineFile, content: bytes, engine: Engine, drift: Drift | None = None
) -> EngineRecord:
    gpu = bindings.get_device()
    return EngineRecord(
        tensorrt=import_required("tensorrt").__version__,
        gpu=gpu.name,
        capability=gpu.capability,
        graph=file.graph_hash,
        engine=compute_sha256(content),
        length=len(content),
        shapes=engine.ranges,
        drift=drift,
    )
