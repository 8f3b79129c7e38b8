"""Packages a model directory for NVIDIA's Triton Inference Server or DeepStream."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, TypeAlias, get_args

from headtally.engines.planning import check_fixed_size
from headtally.errors import HeadtallyError, require_extra
from headtally.modelcard import Model
from headtally.targets.triton import write_triton_repository

__all__ = ["Target", "export_target"]

Target: TypeAlias = Literal["triton", "deepstream"]


def export_target(
    model: Model, target: Target, output_directory: Path, size: tuple[int, int] | None = None
) -> None:
    """Write the files that `target` needs, from the model's ONNX graphs and card alone.

    `size` is the width and height of DeepStream's frames. By default it is the model's fixed size.
    """
    if target not in get_args(Target):
        raise HeadtallyError(f"unknown target {target!r}; choose {' or '.join(get_args(Target))}")
    if model.card.training is None:
        raise HeadtallyError(
            f"this network is untrained, so its counts on {target} would mean nothing; train it "
            "with `headtally train`"
        )
    check_fixed_size(model.card, size)
    if target == "triton":
        if size and not model.card.size:
            raise HeadtallyError("Triton counts each image at its own size; omit --size")
        write_triton_repository(model, output_directory)
    else:
        with require_extra("train"):
            from headtally.targets.deepstream import write_deepstream_files
        write_deepstream_files(model, output_directory, size or model.card.size)
