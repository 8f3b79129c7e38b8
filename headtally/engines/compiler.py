"""Compiles each graph of a model to an engine, which is kept only if its counts match FP32."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from headtally.backends.cuda import bindings
from headtally.backends.cuda.imports import import_required
from headtally.backends.tensorrt.backend import TensorRtBackend
from headtally.backends.tensorrt.engine import Engine
from headtally.backends.tensorrt.engine_files import (
    EngineFile,
    EngineRecord,
    get_engine_directory,
    is_shipped,
)
from headtally.engines.building import (
    ProgressFactory,
    build_engine_content,
    create_record,
    ignore_progress,
)
from headtally.engines.comparison import Comparison
from headtally.engines.planning import copy_model, plan_engine_files, resolve_precisions
from headtally.errors import HeadtallyError
from headtally.modelcard import (
    Drift,
    Model,
)

log = logging.getLogger(__name__)


class _DriftError(HeadtallyError):
    """An engine's counts differ from FP32 by more than `MAX_DRIFT`."""


def compile_model(
    model: Model,
    output: Path | None = None,
    precision: str = "auto",
    size: tuple[int, int] | None = None,
    images: Sequence[Path] = (),
    progress: ProgressFactory = ignore_progress,
) -> list[EngineFile]:
    """Build into a copy of `model` at `output`, or by default into its engine directory.

    `auto` selects FP16 if it drifts 1% or less on `images`, or according to the model card.
    """
    precisions = resolve_precisions(model, precision, has_real_images=bool(images))
    plans = [plan_engine_files(model, each, size) for each in precisions]
    bindings.get_device()
    import_required("tensorrt")
    directory = output or get_engine_directory(model)
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # fail before minutes of building
        raise HeadtallyError(f"cannot write to {directory}; pass another directory with --output")
    comparison = Comparison(model, plans[0][0].size or model.card.size, images)
    for files in plans:
        try:
            built = _build_and_compare(files, comparison, progress)
            break
        except _DriftError as error:
            if files is plans[-1]:
                raise
            log.warning("%s", error)
    if output:
        model = copy_model(model, output)
    files = [replace(file, model=model) for file in files]
    for file, (content, record) in zip(files, built, strict=True):
        file.write(content, record)
    precision, drift = files[0].precision, built[0][1].drift
    if drift and comparison.uses_real_images and precision != "fp32" and not is_shipped(model):
        _store_drift(model, precision, drift)
    return files


def _build_and_compare(
    files: Sequence[EngineFile], comparison: Comparison, progress: ProgressFactory
) -> list[tuple[bytes, EngineRecord]]:
    model, precision = files[0].model, files[0].precision
    gpu, version = bindings.get_device(), import_required("tensorrt").__version__
    contents = {file.graph: build_engine_content(file, progress) for file in files}
    engines = {name: [Engine(content)] for name, content in contents.items()}
    label = f"TensorRT {version} on {gpu.name}"
    result = comparison.compare_backend(TensorRtBackend(model.card, precision, engines), label)
    drift = result.drift
    outcome = f"drifts {drift.mean:.2%} from FP32" if math.isfinite(drift.mean) else "overflows"
    finding = f"the {precision} engine {outcome} on {drift.images} images ({drift.data})"
    if not result.passed:
        stale = f". Delete the earlier {files[0].path} too" if files[0].path.exists() else ""
        raise _DriftError(f"{finding}, so it was not kept. {_format_remedy(precision)}{stale}")
    log.info("%s", finding)
    return [
        (content, create_record(file, content, engines[file.graph][0], drift))
        for file, content in zip(files, contents.values(), strict=True)
    ]


def _format_remedy(precision: str) -> str:
    if precision == "fp32":
        return "Try a --size or another TensorRT version, or count with --backend onnxruntime-cuda"
    return (
        "Use --precision fp32, or run `headtally export --precision fp16 --images` with these "
        "images, which keeps the layers that come near FP16's limit on them in FP32"
    )


def _store_drift(model: Model, precision: str, drift: Drift) -> None:
    card = replace(model.card, drift=model.card.drift | {precision: drift})
    Model(model.directory, card).write_card()
