"""Writes a Triton model repository, in which the Python backend runs a `Counter`.

An ensemble of Triton's own backends would need a second implementation of decoding, tiling, patch
routing and the verifier, and would count differently wherever it differed.
"""

from __future__ import annotations

from pathlib import Path

from headtally.engines.planning import copy_model
from headtally.files import write_file
from headtally.modelcard import Model
from headtally.targets.templates import read_template

MODEL_NAME = "crowd_counter"


def write_triton_repository(model: Model, output_directory: Path) -> None:
    """Add `MODEL_NAME` to the repository at `output_directory`, which may hold other models."""
    directory = output_directory / MODEL_NAME
    copy_model(model, directory / "1" / "network")
    write_file(directory / "1" / "model.py", read_template("triton_model.py"))
    write_file(directory / "config.pbtxt", read_template("config.pbtxt"))
