"""The TensorRT backend, which runs engines built by `headtally compile` or `trtexec`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from headtally.backends.base import AcceptedInput, Component, UnusableEngineError
from headtally.backends.cuda import bindings
from headtally.backends.cuda.imports import import_required
from headtally.backends.cuda.limits import (
    GPU_BATCH_PIXELS,
    MIN_IMAGE_SIDE,
    get_decode_thread_count,
)
from headtally.backends.tensorrt.engine import Engine
from headtally.backends.tensorrt.engine_files import (
    EngineFile,
    find_engines,
    get_model_argument,
    list_built_precisions,
)
from headtally.errors import HeadtallyError
from headtally.geometry.patches import PATCH_SIZE
from headtally.methods import get_method
from headtally.modelcard import Model, ModelCard, compute_sha256


def list_precisions(model: Model) -> list[str]:
    bindings.get_device()
    import_required("tensorrt")
    if not (built := list_built_precisions(model)):
        raise HeadtallyError(
            f"this model has no engine yet; run: headtally compile {get_model_argument(model)}"
        )
    return built


def open_backend(model: Model, precision: str) -> TensorRtBackend:
    card, method = model.card, get_method(model.card.method)
    files = find_engines(model, precision)
    for graph in method.graphs:
        if all(file.graph != graph for file in files):
            missing = EngineFile(model, graph, precision)
            raise HeadtallyError(f"{missing.path} is missing; run: {missing.command}")
    engines: dict[str, list[Engine]] = defaultdict(list)
    components = []
    for file in files:
        try:
            engine, is_verified = load_engine(file)
            if method.has_dynamic_size:
                _check_image_input(engine)
        except UnusableEngineError as error:
            raise HeadtallyError(format_engine_error([file], str(error))) from error
        engines[file.graph].append(engine)
        if len(method.graphs) == 1:
            alone = TensorRtBackend(card, precision, {file.graph: [engine]})
            components.append(Component(alone, is_verified, partial(format_engine_error, [file])))
    if not components:  # engines that feed each other can only be tested together
        together = TensorRtBackend(card, precision, engines)
        components.append(Component(together, False, partial(format_engine_error, files)))
    return TensorRtBackend(card, precision, engines, components)


class TensorRtBackend:
    """`engines` holds one engine per graph, or for a dynamic size one per compiled `--size`."""

    name = "tensorrt"

    def __init__(
        self,
        card: ModelCard,
        precision: str,
        engines: Mapping[str, Sequence[Engine]],
        components: Sequence[Component] = (),
    ) -> None:
        self.precision, self.components = precision, components
        self.workers = get_decode_thread_count()
        self._method, self._engines = get_method(card.method), dict(engines)
        max_batch_sizes = [
            shapes.max[0]
            for alternatives in engines.values()
            for engine in alternatives
            for shapes in engine.ranges.values()
        ]
        if self._method.has_dynamic_size:  # `find_accepted_input` reports each engine's own limit
            self.batch_pixels = GPU_BATCH_PIXELS if max(max_batch_sizes) > 1 else 0
        else:
            self.batch_pixels = min(max_batch_sizes) * PATCH_SIZE**2

    def find_accepted_input(self, width: int, height: int) -> AcceptedInput:
        (alternatives,) = self._engines.values()
        shapes = _select_engine(alternatives, width, height).ranges["image"]
        sizes = " or ".join(engine.ranges["image"].size_description for engine in alternatives)
        return AcceptedInput(
            shapes.find_nearest_size(width, height),
            shapes.max[0],
            f"its engines accept {sizes}; run `headtally compile` with that --size, or with none",
        )

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        engine, *others = self._engines[graph]
        if others:
            height, width = inputs["image"].shape[1:3]
            engine = _select_engine(self._engines[graph], width, height)
        return engine.run(inputs, device_outputs)


def _select_engine(engines: Sequence[Engine], width: int, height: int) -> Engine:
    """Return the engine that covers the most of the input at once, then with the least padding."""

    def compute_score(engine: Engine) -> tuple[int, int]:
        size = engine.ranges["image"].find_nearest_size(width, height)
        return min(size[0], width) * min(size[1], height), -math.prod(size)

    return max(engines, key=compute_score)


def load_engine(file: EngineFile) -> tuple[Engine, bool]:
    """Return the engine, and whether `headtally compile` built it from the model's graph."""
    content, record = file.path.read_bytes(), file.read_record()
    if record is None or record.engine != compute_sha256(content):
        try:
            return Engine(content), False
        except UnusableEngineError as error:
            if record and len(content) < record.length:
                reason = f"has {len(content):,} of its {record.length:,} bytes, so it is truncated"
                raise UnusableEngineError(reason) from error
            raise
    gpu, version = bindings.get_device(), import_required("tensorrt").__version__
    if (record.tensorrt, record.capability) != (version, gpu.capability):
        raise UnusableEngineError(
            f"was built by TensorRT {record.tensorrt} on {record.gpu}, and this is TensorRT "
            f"{version} on {gpu.name}"
        )
    if record.graph != file.graph_hash:
        raise UnusableEngineError("was built from other weights, or from another export of them")
    return Engine(content), True


def _check_image_input(engine: Engine) -> None:
    shapes = engine.ranges.get("image")
    if shapes is None or len(shapes.max) != 4:
        raise UnusableEngineError("was built from another network")
    if min(shapes.max[1:3]) < MIN_IMAGE_SIDE:
        raise UnusableEngineError(
            f"accepts only {shapes.size_description}: `trtexec` was given no shapes"
        )


def format_engine_error(files: Sequence[EngineFile], reason: str) -> str:
    paths = " or ".join(str(file.path) for file in files)
    return f"{paths} {reason}. Build it again: {files[0].command}"
