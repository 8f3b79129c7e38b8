"""Compiles the verifier's graphs to engines, which are kept only if their logits match."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from headtally.backends.base import UnusableEngineError
from headtally.backends.onnxruntime import OnnxRuntimeBackend
from headtally.backends.tensorrt.backend import load_engine
from headtally.backends.tensorrt.engine import Engine
from headtally.backends.tensorrt.engine_files import EngineFile
from headtally.engines.building import (
    ProgressFactory,
    build_engine_content,
    create_record,
    ignore_progress,
)
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Model
from headtally.verifier.engine_files import list_verifier_engine_files
from headtally.verifier.networks import INPUT_SIZES, read_graph

_LOGIT_TOLERANCE = 0.05  # the verifier's thresholds are at least 1 apart


def compile_verifier(model: Model, progress: ProgressFactory = ignore_progress) -> list[EngineFile]:
    """Build into the engine directory of `model`, and return the files that were written."""
    files: list[EngineFile] = [f for f in list_verifier_engine_files(model) if not _is_current(f)]
    for file in files:
        try:
            engine = Engine(content := build_engine_content(file, progress))
            _check_logits(file.graph, engine)
        except HeadtallyError as error:
            raise HeadtallyError(
                f"{file.path.name} was not built: {error}. The model's own engines were kept"
            ) from error
        file.write(content, create_record(file, content, engine))
    return files


def _is_current(file: EngineFile) -> bool:
    """Whether an earlier `compile` built it with this TensorRT, on this type of GPU."""
    with suppress(FileNotFoundError, UnusableEngineError):
        return load_engine(file)[1]
    return False


def _check_logits(graph: str, engine: Engine) -> None:
    """Compare with ONNX Runtime on a drawn crowd and on noise."""
    reference, side = (
        OnnxRuntimeBackend({graph: read_graph(graph, "fp32")}, "fp32"),
        INPUT_SIZES[graph],
    )
    noise = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    for pixels in (draw_crowd(side, side), noise):
        inputs = {"image": pixels[None]}
        error = np.abs(engine.run(inputs)["logits"] - reference.run(graph, inputs)["logits"]).max()
        if not error <= _LOGIT_TOLERANCE:
            raise HeadtallyError(
                f"its logits differ from ONNX Runtime's by {error:.2g}, and the limit is "
                f"{_LOGIT_TOLERANCE}"
            )
