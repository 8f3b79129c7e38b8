"""Writes the model directory of an imported network, and exports such a directory again."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from torch import nn

from headtally.errors import HeadtallyError
from headtally.export.importing.adapter import Adapter
from headtally.export.importing.checkpoints import load_checkpoint
from headtally.export.importing.geometry import Geometry, measure_geometry
from headtally.export.importing.onnx_source import OnnxSource, set_input_shape
from headtally.export.importing.preprocessing import build_preprocessing
from headtally.export.importing.source import Size, Source
from headtally.export.importing.torch_source import TorchSource, copy_module, create_module
from headtally.export.model_directory import (
    PARITY_IMAGE_COUNT,
    ExportImages,
    select_precisions,
    write_variants,
)
from headtally.export.parity import TOLERANCE, check_parity, validate_tolerance
from headtally.media.images import Pixels
from headtally.media.sampling import read_sample
from headtally.media.synthetic import draw_crowd
from headtally.methods import DENSITY
from headtally.modelcard import (
    WEIGHTS_FILENAME,
    Model,
    ModelCard,
    Precision,
    Tiling,
    Training,
    compute_sha256,
)
from headtally.models import Graph
from headtally.models.baselines import PUBLISHED_NETWORKS
from headtally.models.serialization import IMPORTED_PREFIX

(_GRAPH,) = DENSITY.graphs
_SCENE_SIZES = ((200, 136), (331, 277))
_EXTRA_SIZES = ((77, 109), (1, 1))
_THIN_SIDE = 33  # of the longest inputs, which expose a branch on the size at little cost
_TILE_MARGIN = 192  # CSRNet's receptive field extends 142 pixels from a cell
_MAX_SIDES = range(512, 8193)

log = logging.getLogger(__name__)


def import_model(
    network: nn.Module | str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    preprocess: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    divisor: float = 1.0,
    density_output: str | int | None = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    multiple: int = 1,
    max_side: int = Tiling.whole,
    size: Size | None = None,
    precision: str = "auto",
    images: Sequence[str | os.PathLike[str]] = (),
    tolerance: float = TOLERANCE,
) -> Model:
    """Write a model directory for a module, an `.onnx` path, `package.module:Class` or `csrnet`.

    The parameters are the options of `headtally export`, which docs/import.md describes. Nothing is
    written unless the graph agrees with the original network. A module is left unchanged.
    """
    if preprocess is None and mean is None and std is None and network in PUBLISHED_NETWORKS:
        preprocess = "imagenet"
        log.info("using --preprocess imagenet, as the training code of %s does", network)
    preprocessing = build_preprocessing(preprocess, mean, std, bgr)
    _validate_options(divisor, multiple, max_side, precision)
    validate_tolerance(tolerance)
    directory, paths = Path(output_directory), [Path(each) for each in images]
    export_images = ExportImages.from_paths(paths, paths[0].resolve().parent.name if paths else "")
    precisions = _select_precisions(precision, export_images, None)
    _check_output_directory(directory)
    selection = None if density_output is None else str(density_output)
    source = _open_source(
        network, Path(weights) if weights else None, weights_key, arguments, selection
    )
    if source.fixed_size and (size not in (None, source.fixed_size) or multiple > 1):
        raise HeadtallyError(
            "{} is fixed to {}x{}; omit --size and --multiple".format(network, *source.fixed_size)
        )
    size = size or source.fixed_size
    geometry = measure_geometry(source, size, multiple)
    _report_geometry(source, geometry, size, max_side)

    adapter = Adapter(source, preprocessing, geometry, divisor)
    batches = _read_batches(size, export_images)
    graph = adapter.build_graph(batches[0], size)
    trials = batches[: len(_SCENE_SIZES) + PARITY_IMAGE_COUNT]
    if size is None:
        sizes = (*_EXTRA_SIZES, (max_side, _THIN_SIDE), (_THIN_SIDE, max_side))
        trials += [draw_crowd(*each)[None] for each in sizes]
        trials.append(np.concatenate([255 - batches[0], batches[0]]))
    reference = Graph(adapter.create_reference(), ("image",), (DENSITY.count_output,))
    check_parity(reference, graph, ([torch.tensor(each)] for each in trials), tolerance)
    log.info("the graph agrees with %s on %d inputs", source.name, len(trials))

    card = ModelCard(
        architecture=IMPORTED_PREFIX + source.name,
        settings={
            "preprocessing": asdict(preprocessing),
            "divisor": divisor,
            "density_output": selection,
            "geometry": asdict(geometry),
        },
        stride=geometry.stride,
        tiling=Tiling(max_side, max_side, min(_TILE_MARGIN, max_side // 8)),
        training=Training("unknown (imported)", "unknown", steps=0, hours=0, recipe={}),
        weights=compute_sha256(graph.SerializeToString()),
        size=size,
    )
    feeds = {_GRAPH: [{"image": each} for each in batches]}
    return write_variants(card, directory, {_GRAPH: graph}, feeds, precisions, export_images)


def export_imported_model(
    model: Model, directory: Path, size: Size | None, precision: str, images: ExportImages | None
) -> Model:
    """Export an imported model again from its FP32 graph, to add precisions or to fix its size."""
    card, images = model.card, images or ExportImages()
    if size and card.size and size != card.size:
        raise HeadtallyError(
            "this model was imported for {}x{} only; omit --size, or import it again".format(
                *card.size
            )
        )
    _check_output_directory(directory)
    graph = onnx.load_from_string(model.read_graph(_GRAPH, "fp32"))
    previous: Model | None = model
    if size and not card.size:
        if directory.resolve() == model.directory.resolve():
            raise HeadtallyError(
                "--size would replace the only graph of a dynamic size; pass another --output"
            )
        set_input_shape(graph.graph, [1, size[1], size[0], 3])
        graph = onnxscript.optimizer.optimize(graph)
        card, previous = replace(card, size=size, variants={}, drift={}), None
    precisions = _select_precisions(precision, images, previous)
    feeds = {_GRAPH: [{"image": each} for each in _read_batches(card.size, images)]}
    return write_variants(card, directory, {_GRAPH: graph}, feeds, precisions, images, previous)


def _validate_options(divisor: float, multiple: int, max_side: int, precision: str) -> None:
    if not 0 < divisor < math.inf:
        raise HeadtallyError(f"--divisor must be above 0, not {divisor:g}")
    if not 1 <= multiple <= 512:
        raise HeadtallyError(f"--multiple must be from 1 to 512, not {multiple}")
    if max_side not in _MAX_SIDES:
        raise HeadtallyError(
            f"--max-side must be from {_MAX_SIDES[0]} to {_MAX_SIDES[-1]}, not {max_side}"
        )
    if precision != "auto" and precision not in get_args(Precision):
        raise HeadtallyError(f"unknown precision {precision!r}; choose auto, fp32, fp16 or int8")


def _check_output_directory(directory: Path) -> None:
    if (directory / WEIGHTS_FILENAME).exists():
        raise HeadtallyError(
            f"{directory} holds a {WEIGHTS_FILENAME}, whose model an import would replace; pass "
            "another --output"
        )


def _select_precisions(precision: str, images: ExportImages, previous: Model | None) -> list[str]:
    """Without images, `auto` still writes FP16, so that `compile --images` can measure it."""
    is_uncalibrated = precision == "auto" and not images.held_out
    return select_precisions("fp16" if is_uncalibrated else precision, images, previous)


def _open_source(
    network: nn.Module | str | os.PathLike[str],
    weights: Path | None,
    weights_key: str | None,
    arguments: Mapping[str, Any] | None,
    density_output: str | None,
) -> Source:
    if isinstance(network, nn.Module):
        if arguments:
            raise HeadtallyError("arguments are for a class's name; this module is already created")
        module, name = copy_module(network), type(network).__name__
    elif (reference := os.fspath(network)).lower().endswith(".onnx"):
        if weights or weights_key or arguments:
            raise HeadtallyError("an ONNX file holds its weights; omit --weights and --argument")
        return OnnxSource(Path(reference), density_output)
    else:
        if weights is None:
            raise HeadtallyError(f"pass the checkpoint of {reference} with --weights")
        module, name = create_module(reference, arguments or {}), reference.rpartition(":")[2]
    if weights:
        load_checkpoint(module, weights, weights_key)
    return TorchSource(module, name, density_output)


def _report_geometry(source: Source, geometry: Geometry, size: Size | None, max_side: int) -> None:
    log.info("%s has stride %d", source.name, geometry.stride)
    if geometry.multiple > 1:
        log.info("images are padded with black to a multiple of %d pixels", geometry.multiple)
    if size is None:
        log.info("an image with a side above %d pixels (--max-side) is counted in tiles", max_side)
    if dropped := geometry.dropped_pixels:
        remedy = f"--multiple {1 << dropped.bit_length()} pads images so that they are counted"
        can_pad = not source.fixed_size and geometry.multiple <= dropped
        log.warning(
            "%s gives no density for up to %d pixels at the right and bottom edges, so it can miss "
            "people there, as its own code does%s",
            source.name, dropped, f"; {remedy}" if can_pad else "",
        )  # fmt: skip


def _read_batches(size: Size | None, images: ExportImages) -> list[Pixels]:
    """Return the synthetic scenes and the calibration images, each as a batch of one."""
    scenes = [draw_crowd(*(size or each), seed) for seed, each in enumerate(_SCENE_SIZES)]
    return [each[None] for each in (*scenes, *(read_sample(p, size) for p in images.calibration))]
