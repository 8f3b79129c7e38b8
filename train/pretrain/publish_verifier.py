"""Export the verifier's networks from a finished run into the package.

python -m train.pretrain.publish_verifier runs/pretrain ShanghaiTech negatives/train
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
import typer
from onnx import helper, numpy_helper

from headtally.data import open_dataset
from headtally.export.int8 import quantise_to_int8
from headtally.export.modules import trace_graph
from headtally.export.parity import check_parity
from headtally.files import write_file
from headtally.media.images import Pixels, read_image, resize_image
from headtally.media.sampling import sample_evenly
from headtally.modelcard import compute_sha256
from headtally.models import Graph
from headtally.verifier.networks import MANIFEST_FILENAME, VERIFIER_DIRECTORY, create_thumbnail

from .verifier_networks import ClassifierNetwork, ScreenNetwork

_CALIBRATION_IMAGE_COUNT = 64  # of each kind
_MIN_COMPRESSED_SIZE = 100_000


def publish_verifier(run_directory: Path, data: Path, negatives: Path) -> None:
    crowds = [sample.image for sample in open_dataset(data).split("train")]
    images = [
        read_image(path)
        for paths in (crowds, sorted(negatives.glob("*.jpg")))
        for path in sample_evenly(paths, _CALIBRATION_IMAGE_COUNT)
    ]
    screen = _export_network(run_directory, "screen", images[0])
    feeds = [{"image": create_thumbnail(image)[None]} for image in images]
    graphs = {
        "screen.fp32.onnx": screen,
        # Most of its weights are in the 5 x 5 stage, which would otherwise stay in FP32.
        "screen.int8.onnx": quantise_to_int8(screen, feeds, max_fp32_area=0),
        "classifier.fp32.onnx": _compress_weights(
            _export_network(run_directory, "classifier", images[0])
        ),
    }
    hashes = {}
    for filename, graph in graphs.items():
        content = graph.SerializeToString()
        write_file(VERIFIER_DIRECTORY / filename, content)
        hashes[filename] = compute_sha256(content)
    write_file(
        VERIFIER_DIRECTORY / MANIFEST_FILENAME, json.dumps({"hashes": hashes}, indent=1) + "\n"
    )


def _export_network(run_directory: Path, name: str, image: Pixels) -> onnx.ModelProto:
    network = (ScreenNetwork if name == "screen" else ClassifierNetwork)(pretrained=False).eval()
    network.load_state_dict(safetensors.torch.load_file(run_directory / f"{name}.safetensors"))
    example = [torch.from_numpy(resize_image(image, network.input_size, network.input_size))[None]]
    graph = Graph(network, ("image",), ("logits",))
    model = trace_graph(graph, example, False)
    check_parity(graph, model, [example])
    return model


def _compress_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store large matrices in 8 bits with a scale per column. The arithmetic stays in FP32."""
    for tensor in list(model.graph.initializer):
        weights, name = numpy_helper.to_array(tensor), tensor.name
        if weights.ndim == 2 and weights.size >= _MIN_COMPRESSED_SIZE:
            scale, inputs = np.abs(weights).max(axis=0) / 127, [f"{name}/values", f"{name}/scale"]
            tensor.CopyFrom(
                numpy_helper.from_array(np.rint(weights / scale).astype("i1"), inputs[0])
            )
            model.graph.initializer.append(numpy_helper.from_array(scale, inputs[1]))
            model.graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name], axis=1))
    onnx.checker.check_model(model)
    return model


if __name__ == "__main__":
    typer.run(publish_verifier)
