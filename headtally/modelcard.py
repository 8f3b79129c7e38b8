"""`model.json` and its model directory: the contract between training, export and the runtime."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from headtally.errors import HeadtallyError
from headtally.files import replace_atomically, write_file
from headtally.intervals import IntervalCalibration
from headtally.settings import build_settings

FORMAT = 1
CARD_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"
DEFAULT_MODEL = "hanet-lite"
LARGE_MODEL = "hanet-large"
"""Its trained weights are in the repository, but not in the wheel."""
SHIPPED_DIRECTORY = Path(__file__).parent / "pretrained"
MAX_DRIFT = 0.01

Precision: TypeAlias = Literal["fp32", "fp16", "bf16", "int8"]

_INCOMING = ".incoming"
_STAGING_PREFIX = ".partial-"


@dataclass(frozen=True)
class Tiling:
    """How an image of any size is tiled and padded. All lengths are in pixels."""

    whole: int = 2048
    """The maximum side of an image that is counted without tiling."""
    tile: int = 1280
    """The maximum side of the equal tiles of a larger image, margins included."""
    margin: int = 32
    """The overlap that gives a tile context from its neighbours, and is not counted."""
    multiple: int = 1
    """Inputs are padded with black to a multiple of this, so that backends see few shapes."""
    pads: bool = False
    """Trained with black padding, so a fixed-size graph may count other sizes too."""

    def __post_init__(self) -> None:
        if not (0 <= 4 * self.margin < self.tile <= self.whole and self.multiple >= 1):
            raise ValueError("tile must be over four margins and at most whole")


@dataclass(frozen=True)
class Variant:
    """The graphs at one precision."""

    hashes: dict[str, str]
    """SHA-256 of each graph's file, by graph name."""
    answer: tuple[float, ...] = ()
    """Their block counts on the synthetic scene; see `runtime.self_test`."""


@dataclass(frozen=True)
class Drift:
    """Absolute difference in count from FP32, relative to the mean count."""

    mean: float
    worst: float
    images: int
    data: str
    backend: str


@dataclass(frozen=True)
class Accuracy:
    data: str
    split: str
    images: int
    mae: float
    rmse: float


@dataclass(frozen=True)
class TeacherAgreement:
    """Differences from the teacher's counts on held-out model-labelled frames. Not an accuracy."""

    teacher: str
    images: int
    mean_absolute_difference: float
    mean_teacher_count: float


@dataclass(frozen=True)
class Training:
    data: str
    licence: str
    steps: int
    hours: float
    recipe: dict[str, Any]


@dataclass(frozen=True)
class VerifierOffsets:
    """Added to the verifier's logits, so that it accepts the people of a model's training data."""

    screen: float = 0.0
    classifier: float = 0.0


@dataclass(frozen=True)
class ModelCard:
    architecture: str
    settings: dict[str, Any]
    stride: int
    tiling: Tiling
    method: str = "density"
    """A key of `headtally.methods.METHODS`."""
    cc_max: float | None = None
    """For the patch method, the maximum head count of any training patch."""
    training: Training | None = None
    """None for an untrained network, which never gives a user a count."""
    weights: str = ""
    """SHA-256 of the weights file, or of the FP32 graph that an imported model started with."""
    size: tuple[int, int] | None = None
    """Width and height, if the graphs have a fixed input size."""
    variants: dict[str, Variant] = field(default_factory=dict)
    """By precision."""
    drift: dict[str, Drift] = field(default_factory=dict)
    """By precision."""
    accuracy: tuple[Accuracy, ...] = ()
    teacher_agreement: TeacherAgreement | None = None
    """Set, in place of `accuracy`, if the model was trained on model-labelled frames."""
    verifier: VerifierOffsets | None = None
    """None if the verifier is not calibrated for this model: it then only warns."""
    intervals: IntervalCalibration | None = None
    """None if they are not calibrated for this model: the wide defaults then apply."""
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.stride < 1 or (self.size and min(self.size) < 1):
            raise ValueError("stride and size must be 1 or more")

    def is_drift_acceptable(self, precision: str) -> bool:
        """Whether `--precision auto` may select `precision`."""
        drift = self.drift.get(precision)
        return precision == "fp32" or (drift is not None and drift.mean <= MAX_DRIFT)


@dataclass(frozen=True)
class Model:
    """A model directory."""

    directory: Path
    card: ModelCard

    def graph_path(self, graph: str, precision: str) -> Path:
        size = "" if self.card.size is None else ".{}x{}".format(*self.card.size)
        return self.directory / f"{graph}.{precision}{size}.onnx"

    def read_graph(self, graph: str, precision: str) -> bytes:
        """Return an ONNX file's bytes, verified against the hash on the card."""
        expected_hash = self.card.variants[precision].hashes[graph]
        return read_verified(self.graph_path(graph, precision), expected_hash)

    def require_graphs(self) -> None:
        if not self.card.variants:
            raise HeadtallyError(
                f"{self.directory} holds weights but no graphs; create a model directory with "
                f"`headtally export {self.directory} --output DIR`"
            )

    def read_weights(self) -> bytes:
        """Return the safetensors file's bytes, verified against the hash on the card."""
        return read_verified(self.directory / WEIGHTS_FILENAME, self.card.weights)

    def write_card(self) -> None:
        write_file(self.directory / CARD_FILENAME, json.dumps(asdict(self.card), indent=1) + "\n")


def list_shipped_models() -> list[str]:
    return sorted(card.parent.name for card in SHIPPED_DIRECTORY.glob(f"*/{CARD_FILENAME}"))


def open_model(name: str | os.PathLike[str]) -> Model:
    """Open a shipped model by name, or a directory (as `./name`, if the names collide)."""
    directory = (
        SHIPPED_DIRECTORY / name if name in list_shipped_models() else Path(name).expanduser()
    )
    if (directory / _INCOMING / CARD_FILENAME).is_file():  # see `stage_model_directory`
        directory /= _INCOMING
    path = directory / CARD_FILENAME
    if directory.is_file() and directory.suffix.lower() == ".onnx":
        raise HeadtallyError(
            f"{name} is a graph, not a model directory; create one with `headtally export {name} "
            "--preprocess imagenet --output DIR`, stating the preprocessing that it expects"
        )
    if name == LARGE_MODEL and not path.is_file():
        raise HeadtallyError(
            f"{name} is not part of the package. In the checkout, run `headtally export "
            f"weights/{name} --output {name}`, then pass the path of that directory"
        )
    if not path.is_file():
        raise HeadtallyError(
            f"{name} is neither a shipped model ({', '.join(list_shipped_models())}) "
            f"nor a directory with a {CARD_FILENAME}; `headtally train` or `export` creates one"
        )
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HeadtallyError(f"cannot read {path}: {error}; copy the directory again") from error
    if isinstance(values, dict) and values.get("format", FORMAT) != FORMAT:
        raise HeadtallyError(
            f"{path} has format {values['format']} and this headtally reads {FORMAT}; upgrade it"
        )
    return Model(directory, build_settings(ModelCard, values, str(path)))


@contextmanager
def stage_model_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, then move the model written there into `directory`.

    A killed process leaves the complete previous model or the complete new one. One rename turns
    the new one into `.incoming`, which `open_model` prefers until its files have been copied out.
    """
    directory.mkdir(parents=True, exist_ok=True)
    _commit_incoming(directory)
    for orphan in directory.glob(f"{_STAGING_PREFIX}????????"):  # left by a killed process
        shutil.rmtree(orphan, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as scratch:
        staged = Path(scratch, "model")
        staged.mkdir()
        yield staged
        staged.rename(directory / _INCOMING)
    _commit_incoming(directory)


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _commit_incoming(directory: Path) -> None:
    incoming = directory / _INCOMING
    if (incoming / CARD_FILENAME).is_file():
        for file in incoming.iterdir():
            with replace_atomically(directory / file.name) as temporary:
                shutil.copyfile(file, temporary)
        (incoming / CARD_FILENAME).unlink()
    shutil.rmtree(incoming, ignore_errors=True)


def read_verified(path: Path, expected_hash: str) -> bytes:
    remedy = "copy the whole model directory again, or export it again"
    try:
        content = path.read_bytes()
    except OSError as error:
        raise HeadtallyError(f"cannot read {path}: {error.strerror}; {remedy}") from error
    if compute_sha256(content) != expected_hash:
        raise HeadtallyError(f"{path} is not the file that {CARD_FILENAME} describes; {remedy}")
    return content
