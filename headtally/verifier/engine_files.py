"""The TensorRT engines of the verifier's graphs, which are stored with those of a model."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from headtally.backends.base import UnusableEngineError
from headtally.backends.onnxruntime import fold_constants
from headtally.backends.tensorrt.engine_files import (
    PRECISIONS,
    EngineFile,
    find_engines,
    get_engine_directory,
)
from headtally.errors import HeadtallyError
from headtally.modelcard import Model
from headtally.verifier.networks import INPUT_SIZES, GraphRunner, get_graph_hash, read_graph

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifierEngineFile(EngineFile):
    @property
    def graph_path(self) -> Path:
        """It is written only for `trtexec`. The hash hides the engines of an earlier verifier."""
        filename = f"verifier-{self.graph}.{self.graph_hash[:12]}.onnx"
        return get_engine_directory(self.model) / filename

    @property
    def graph_hash(self) -> str:
        return get_graph_hash(self.graph, self.precision)

    def read_graph(self) -> bytes:
        """Weights stored as INT8 become FP32, or TensorRT would build a quantised network."""
        return fold_constants(read_graph(self.graph, self.precision))

    @property
    def command(self) -> str:
        """The command that built one of the model's own engines. It builds this one too."""
        built = [file for each in PRECISIONS for file in find_engines(self.model, each)]
        return built[0].command if built else super().command


def list_verifier_engine_files(model: Model) -> list[VerifierEngineFile]:
    return [VerifierEngineFile(model, graph, "fp32") for graph in INPUT_SIZES]


def load_verifier_engines(model: Model) -> dict[str, GraphRunner]:
    """Return the existing engines by graph, and log a warning if one is missing."""
    from headtally.backends.tensorrt.backend import format_engine_error, load_engine  # imports CUDA

    engines: dict[str, GraphRunner] = {}
    files = list_verifier_engine_files(model)
    for file in filter(lambda each: each.path.is_file(), files):
        try:
            engines[file.graph] = load_engine(file)[0].run
        except UnusableEngineError as error:
            raise HeadtallyError(format_engine_error([file], str(error))) from error
    if len(engines) < len(files):
        log.warning("the verifier runs on the CPU; to build its engines, run: %s", files[0].command)
    return engines
