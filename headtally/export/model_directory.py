"""Writes a model directory: weights, verified graphs at each precision, and their drift."""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from headtally.backends.base import Backend, read_model_graphs
from headtally.backends.onnxruntime import OnnxRuntimeBackend
from headtally.backends.registry import import_backend
from headtally.errors import HeadtallyError
from headtally.evaluate.drift import measure_drift
from headtally.export.activations import Feed
from headtally.export.fp16 import convert_to_fp16, simulate_fp16
from headtally.export.int8 import quantise_to_int8
from headtally.export.modules import format_exception, trace_graph
from headtally.export.parity import TOLERANCE, check_parity
from headtally.files import write_file
from headtally.geometry.patches import MEDIUM
from headtally.media.sampling import read_sample, sample_evenly
from headtally.media.synthetic import draw_crowd
from headtally.methods import get_method
from headtally.modelcard import (
    WEIGHTS_FILENAME,
    Model,
    ModelCard,
    Variant,
    compute_sha256,
    open_model,
    stage_model_directory,
)
from headtally.models import Network
from headtally.models.backend import TorchBackend
from headtally.models.serialization import serialize_weights
from headtally.runtime import self_test
from headtally.runtime.counter import Counter
from headtally.runtime.loading import select_cpu_backend

CALIBRATION_IMAGE_COUNT = 32
DRIFT_IMAGE_COUNT = 200
PARITY_IMAGE_COUNT = 4
_SIMULATION_IMAGE_COUNT = 50  # rounding each layer makes inference several times slower
_SIMULATION_LABEL = "onnxruntime on a CPU, with each layer rounded to FP16"

# By precision: converts an FP32 graph, given calibration inputs.
_CONVERTERS: dict[str, Callable[[onnx.ModelProto, Sequence[Feed]], onnx.ModelProto]] = {
    "fp16": convert_to_fp16,
    "int8": quantise_to_int8,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportImages:
    """Real images for calibrating and verifying an export. The two sets are disjoint."""

    calibration: Sequence[Path] = ()
    held_out: Sequence[Path] = ()
    name: str = ""

    @classmethod
    def from_paths(cls, paths: Sequence[Path], name: str) -> ExportImages:
        calibration = sample_evenly(paths[::2], CALIBRATION_IMAGE_COUNT)
        held_out = [path for path in paths if path not in calibration]
        return cls(calibration, sample_evenly(held_out, DRIFT_IMAGE_COUNT), name)


def write_model(
    network: Network,
    card: ModelCard,
    directory: Path,
    precision: str = "auto",
    images: ExportImages | None = None,
    previous: Model | None = None,
    tolerance: float = TOLERANCE,
) -> Model:
    """Export `network` at `card.size` into `directory`. FP32 is always written.

    `auto` adds FP16 and INT8 if there are images to calibrate on. If `previous` has the same
    weights and size, its variants are copied unless they are exported again.
    """
    images = images or ExportImages()
    if card.size and not get_method(card.method).has_dynamic_size:
        log.warning("this model counts patches of one size, so --size changes nothing")
        card = replace(card, size=None)
    network = copy.deepcopy(network).cpu().eval()
    weights = serialize_weights(network)
    card = replace(card, weights=compute_sha256(weights), variants={}, drift={})
    if previous and (previous.card.weights, previous.card.size) != (card.weights, card.size):
        previous = None
    precisions = select_precisions(precision, images, previous)
    feeds = _record_feeds(network, card, images.calibration)
    graphs = _export_graphs(network, card, feeds, tolerance)
    return write_variants(card, directory, graphs, feeds, precisions, images, previous, weights)


def select_precisions(precision: str, images: ExportImages, previous: Model | None) -> list[str]:
    """Return the precisions to convert the FP32 graphs to."""
    if images.held_out:
        return [each for each in _CONVERTERS if precision in ("auto", each)]
    if precision not in _CONVERTERS or (previous and precision in previous.card.variants):
        return []
    if precision == "int8":
        raise HeadtallyError("INT8 is calibrated on real images: pass two or more with --images")
    return [precision]


def write_variants(
    card: ModelCard,
    directory: Path,
    graphs: Mapping[str, onnx.ModelProto],
    feeds: Mapping[str, Sequence[Feed]],
    precisions: Sequence[str],
    images: ExportImages,
    previous: Model | None = None,
    weights: bytes | None = None,
) -> Model:
    """Write the verified FP32 `graphs`, their conversions, calibrated on `feeds`, and the card."""
    with stage_model_directory(directory) as staged:
        if weights is not None:
            write_file(staged / WEIGHTS_FILENAME, weights)
        model = _copy_variants(Model(staged, card), previous)
        model = _add_variant(model, "fp32", graphs)
        for precision in precisions:
            log.info("converting to %s", precision)
            try:
                converted = {
                    name: _CONVERTERS[precision](graph, feeds[name])
                    for name, graph in graphs.items()
                }
                model = _add_variant(model, precision, converted)
            except Exception as error:  # ONNX's and ONNX Runtime's errors share no base class
                raise HeadtallyError(
                    f"the graph cannot be converted to {precision}; pass another --precision, "
                    f"such as fp32 ({format_exception(error)})"
                ) from error
        if images.held_out:
            log.info("measuring drift on %d images", len(images.held_out))
            model = _add_drift(model, images)
        model.write_card()
    return open_model(directory)


class _Recorder(TorchBackend):
    """Records the inputs that the runtime sends to each graph, as examples for tracing."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.feeds: dict[str, list[Feed]] = defaultdict(list)
        self.force_medium_class = False

    def run(
        self,
        graph: str,
        inputs: Mapping[str, Any],
        *,
        device_outputs: Collection[str] = (),
        single_threaded: bool = False,
    ) -> dict[str, Any]:
        self.feeds[graph].append({name: np.array(value) for name, value in inputs.items()})
        outputs = super().run(graph, inputs)
        if self.force_medium_class and "classes" in outputs:
            outputs["classes"][:, MEDIUM] = outputs["classes"].max() + 1
        return outputs


def _record_feeds(
    network: Network, card: ModelCard, paths: Sequence[Path]
) -> dict[str, list[Feed]]:
    recorder = _Recorder(network)
    estimator = Counter(card, recorder).estimator
    scenes = [
        draw_crowd(*size) for size in ([card.size] if card.size else [(200, 136), (331, 277)])
    ]
    for image in (*scenes, *(read_sample(path, card.size) for path in paths)):
        estimator.estimate([image], False)
    if recorder.feeds.keys() != network.graphs().keys():  # every patch was classified as empty
        recorder.force_medium_class = True
        for image in scenes:
            estimator.estimate([image], False)
    return recorder.feeds


def _export_graphs(
    network: Network, card: ModelCard, feeds: Mapping[str, list[Feed]], tolerance: float
) -> dict[str, onnx.ModelProto]:
    graphs = {}
    for name, graph in network.graphs().items():
        calls = feeds[name][: 2 + PARITY_IMAGE_COUNT]
        trials = [[torch.from_numpy(feed[each]) for each in graph.inputs] for feed in calls]
        graphs[name] = trace_graph(graph, trials[0], free=card.size is None)
        if card.size is None and get_method(card.method).has_dynamic_size:
            (image,) = trials[0]  # GPU backends send batches, which the CPU recording lacks
            trials.append([torch.cat([255 - image, image])])
        check_parity(graph, graphs[name], trials, tolerance)
        log.info("%s agrees with PyTorch on %d inputs", name, len(trials))
    return graphs


def _copy_variants(model: Model, previous: Model | None) -> Model:
    if previous is None:
        return model
    for precision, variant in previous.card.variants.items():
        for name in variant.hashes:
            write_file(model.graph_path(name, precision), previous.read_graph(name, precision))
    card = replace(model.card, variants=previous.card.variants, drift=previous.card.drift)
    return Model(model.directory, card)


def _add_variant(model: Model, precision: str, graphs: Mapping[str, onnx.ModelProto]) -> Model:
    def replace_variant(variant: Variant) -> Model:
        variants = model.card.variants | {precision: variant}
        drift = {key: old for key, old in model.card.drift.items() if key != precision}
        return Model(model.directory, replace(model.card, variants=variants, drift=drift))

    hashes = {}
    for name, graph in graphs.items():
        content = graph.SerializeToString()
        write_file(model.graph_path(name, precision), content)
        hashes[name] = compute_sha256(content)
    backend = _open_cpu_backend(replace_variant(Variant(hashes)), precision)
    return replace_variant(Variant(hashes, self_test.compute_block_counts(model.card, backend)))


def _open_cpu_backend(model: Model, precision: str) -> Backend:
    graphs = read_model_graphs(model, precision)
    if precision == "fp16":
        for name, content in graphs.items():
            graphs[name] = simulate_fp16(onnx.load_from_string(content)).SerializeToString()
    return OnnxRuntimeBackend(graphs, precision)


def _add_drift(model: Model, images: ExportImages) -> Model:
    name = select_cpu_backend()
    module = import_backend(name)

    def count_held_out(precision: str) -> list[float]:
        counter = Counter(model.card, module.open_backend(model, precision))
        return _count_images(counter, images.held_out)

    reference, drift = count_held_out("fp32"), dict(model.card.drift)
    for precision in module.list_precisions(model):
        if precision != "fp32":
            drift[precision] = measure_drift(
                count_held_out(precision), reference, images.name, name
            )
    if "fp16" in model.card.variants:
        reference_by_path = dict(zip(images.held_out, reference, strict=True))
        paths = sample_evenly(images.held_out, _SIMULATION_IMAGE_COUNT)
        try:
            actual = _count_images(Counter(model.card, _open_cpu_backend(model, "fp16")), paths)
            drift["fp16"] = measure_drift(
                actual, [reference_by_path[path] for path in paths], images.name, _SIMULATION_LABEL
            )
        except HeadtallyError as overflow:  # the images all succeeded in FP32
            log.warning("--precision auto will not select FP16: %s", overflow)
            drift.pop("fp16", None)
    return Model(model.directory, replace(model.card, drift=drift))


def _count_images(counter: Counter, paths: Iterable[Path]) -> list[float]:
    counts = []
    for result in counter.count_many(paths):
        if result.count is None:
            raise HeadtallyError(f"{result.source}: {result.error}")
        counts.append(result.count)
    return counts
