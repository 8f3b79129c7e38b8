"""A run's output directory: its checkpoint, and the record from which `--resume` continues."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from headtally.data import Sample
from headtally.data.labels import read_json
from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.modelcard import SHIPPED_DIRECTORY, compute_sha256
from headtally.settings import build_settings
from headtally.train.recipe import Recipe

CHECKPOINT_FILENAME = "checkpoint.safetensors"
RECORD_FILENAME = "checkpoint.json"


@dataclass(frozen=True)
class RunRecord:
    recipe: Recipe
    validation: str
    """The validation split's fingerprint; see `compute_fingerprint`."""


def compute_fingerprint(samples: Sequence[Sample]) -> str:
    return compute_sha256(ascii(sorted((s.image.name, s.count) for s in samples)).encode())


def read_record(output: Path) -> RunRecord | None:
    path = output / RECORD_FILENAME
    return build_settings(RunRecord, read_json(path), str(path)) if path.is_file() else None


def write_record(output: Path, record: RunRecord) -> None:
    write_file(output / RECORD_FILENAME, json.dumps(asdict(record), indent=1) + "\n")


def check_no_previous_run(output: Path) -> None:
    if (output / CHECKPOINT_FILENAME).is_file():
        raise HeadtallyError(
            f"{output} contains a previous run: add --resume to continue it, choose another "
            f"--output, or delete {output / CHECKPOINT_FILENAME}"
        )


@contextmanager
def lock_output_directory(output: Path) -> Iterator[None]:
    """Lock `output` against other runs, and delete the partial files of a killed run."""
    if output.resolve().is_relative_to(SHIPPED_DIRECTORY.resolve()):
        raise HeadtallyError(f"{output} is reserved for shipped models; choose another --output")
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / ".training.lock").acquire(timeout=0)
    except Timeout as error:
        raise HeadtallyError(f"another run is writing {output}; choose another --output") from error
    with lock:
        for file in output.glob(f".{'[0-9a-f]' * 12}.partial.*"):
            file.unlink()
        for directory in output.glob(".partial-*"):
            shutil.rmtree(directory, ignore_errors=True)
        yield
