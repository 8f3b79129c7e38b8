"""The paths of a model's engines, and the record that `headtally compile` stores with each."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from headtally.backends.cuda.limits import ShapeRange
from headtally.errors import HeadtallyError
from headtally.files import get_cache_directory, write_file
from headtally.methods import get_method
from headtally.modelcard import SHIPPED_DIRECTORY, Drift, Model
from headtally.settings import build_settings

PRECISIONS = ("fp16", "fp32")
"""The precisions of engines, fastest first."""


@dataclass(frozen=True)
class EngineRecord:
    tensorrt: str
    gpu: str
    capability: str
    graph: str
    """SHA-256 of the ONNX file."""
    engine: str
    """SHA-256 of the engine file. It differs if `trtexec` overwrote the file."""
    length: int
    """The size of the engine file in bytes."""
    shapes: dict[str, ShapeRange]
    drift: Drift | None
    """None for a graph that gives no count."""


@dataclass(frozen=True)
class EngineFile:
    """The location of an engine, which may not exist yet."""

    model: Model
    graph: str
    precision: str
    size: tuple[int, int] | None = None
    """The image width and height, if a dynamic-size graph is built for one size."""

    @property
    def path(self) -> Path:
        size = ".{}x{}".format(*self.size) if self.size else ""
        return get_engine_directory(self.model) / f"{self.graph_path.stem}{size}.engine"

    @property
    def graph_path(self) -> Path:
        return self.model.graph_path(self.graph, self.precision)

    @property
    def graph_hash(self) -> str:
        return self.model.card.variants[self.precision].hashes[self.graph]

    def read_graph(self) -> bytes:
        """Return the ONNX graph from which this engine is built."""
        return self.model.read_graph(self.graph, self.precision)

    @property
    def command(self) -> str:
        """The command that builds this engine."""
        size = " --size {}x{}".format(*self.size) if self.size else ""
        return (
            f"headtally compile {get_model_argument(self.model)} --precision {self.precision}{size}"
        )

    def read_record(self) -> EngineRecord | None:
        """Return None if it is missing or invalid. The engine then counts as unverified."""
        try:
            return build_settings(
                EngineRecord, json.loads(self.path.with_suffix(".json").read_bytes()), ""
            )
        except (OSError, ValueError, HeadtallyError):
            return None

    def write(self, content: bytes, record: EngineRecord) -> None:
        write_file(self.path, content)
        write_file(self.path.with_suffix(".json"), json.dumps(asdict(record), indent=1) + "\n")


def is_shipped(model: Model) -> bool:
    return model.directory.parent == SHIPPED_DIRECTORY


def get_model_argument(model: Model) -> str:
    """Return the shell-quoted argument that selects this model."""
    return shlex.quote(model.directory.name if is_shipped(model) else str(model.directory))


def get_engine_directory(model: Model) -> Path:
    if is_shipped(model):
        return (
            get_cache_directory() / "engines" / f"{model.directory.name}-{model.card.weights[:12]}"
        )
    return model.directory


def find_engines(model: Model, precision: str) -> list[EngineFile]:
    """Return the existing engines, fixed-size ones first."""
    files = []
    variant = model.card.variants.get(precision)
    for graph in variant.hashes if variant else ():
        default = EngineFile(model, graph, precision)
        for path in sorted(default.path.parent.glob(f"{default.path.stem}.*.engine")):
            size = re.fullmatch(r"\.([1-9]\d*)x([1-9]\d*)", Path(path.stem).suffix)
            if size and get_method(model.card.method).has_dynamic_size:
                files.append(EngineFile(model, graph, precision, (int(size[1]), int(size[2]))))
        files.append(default)
    return [file for file in files if file.path.is_file()]


def list_built_precisions(model: Model) -> list[str]:
    """Return the precisions that have an engine, fastest first."""
    return [precision for precision in PRECISIONS if find_engines(model, precision)]
