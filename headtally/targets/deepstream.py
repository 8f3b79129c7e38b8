"""Writes the graphs, the nvinfer configurations and the probe for a DeepStream pipeline."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np

from headtally.backends.base import read_model_graphs
from headtally.backends.onnx_metadata import requires_fp32_layers
from headtally.backends.onnxruntime import OnnxRuntimeBackend
from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.media.synthetic import draw_crowd
from headtally.methods import DENSITY, get_method
from headtally.modelcard import Model, compute_sha256
from headtally.runtime.counter import Counter
from headtally.targets.deepstream_graph import INPUT_NAME, wrap_graph
from headtally.targets.templates import read_template

_NETWORK_MODES = {"fp32": 0, "fp16": 2}
_PARITY_TOLERANCE = 0.001

log = logging.getLogger(__name__)


def write_deepstream_files(
    model: Model, output_directory: Path, size: tuple[int, int] | None
) -> None:
    """Write FP32, and FP16 too if it is known to be accurate whichever layers TensorRT converts."""
    card = model.card
    if get_method(card.method) != DENSITY:
        raise HeadtallyError(
            "nvinfer runs one graph on whole frames, and this model routes patches between two; "
            "use a density model such as hanet-lite, or --target triton"
        )
    if size is None:
        raise HeadtallyError("--target deepstream needs the frame size, such as --size 1280x720")
    counter = Counter(card, OnnxRuntimeBackend(read_model_graphs(model, "fp32"), "fp32"))
    counter.check_size(*size)
    (name,) = DENSITY.graphs
    has_fp16 = "fp16" in card.variants and card.is_drift_acceptable("fp16")
    precisions = ["fp32", "fp16"] if has_fp16 and not requires_fp32_layers(model) else ["fp32"]
    graphs = {
        precision: wrap_graph(model.read_graph(name, precision), card, *size).SerializeToString()
        for precision in precisions
    }
    _check_parity(counter, graphs["fp32"], *size)
    for precision in _NETWORK_MODES:
        config_path = output_directory / f"nvinfer.{precision}.txt"
        if graph := graphs.get(precision):
            filename = f"{name}.{size[0]}x{size[1]}.{compute_sha256(graph)[:12]}.{precision}.onnx"
            write_file(output_directory / filename, graph)
            write_file(config_path, _format_config(filename, precision, *size))
        else:
            config_path.unlink(missing_ok=True)  # it would run the previously exported model
    write_file(output_directory / "probe.py", read_template("deepstream_probe.py"))
    log.warning(
        "DeepStream runs no verifier: its counts are those of `headtally count --no-verify`, "
        "which can include gravel or foliage"
    )


def _format_config(graph_filename: str, precision: str, width: int, height: int) -> str:
    return read_template("nvinfer.txt").format(
        graph_filename=graph_filename,
        precision=precision,
        network_mode=_NETWORK_MODES[precision],
        width=width,
        height=height,
    )


def _check_parity(counter: Counter, graph: bytes, width: int, height: int) -> None:
    """Raise unless `graph` gives the runtime's density map on a synthetic scene."""
    scene = draw_crowd(width, height)
    expected = counter.estimator.estimate([scene], False)[0].density
    frame = np.ascontiguousarray(scene.transpose(2, 0, 1)[None], np.float32)
    outputs = OnnxRuntimeBackend({"wrapped": graph}, "fp32").run("wrapped", {INPUT_NAME: frame})
    error = np.abs(outputs[DENSITY.count_output][0, 0] - expected).sum()
    if not error <= _PARITY_TOLERANCE * max(1, np.abs(expected).sum()):
        raise HeadtallyError(
            f"at {width}x{height}, the DeepStream graph differs from `headtally count` by "
            f"{error:.3g} in a count of {expected.sum():.3g}; use --target triton"
        )
