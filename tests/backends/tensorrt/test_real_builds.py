"""Real engines, from TensorRT-RTX: it builds without a GPU, but cannot run them."""

import dataclasses
import functools
import sys
from types import ModuleType

import onnx
import pytest
import torch

from headtally.backends.cuda.limits import ShapeRange
from headtally.backends.tensorrt.builder import build_engine
from headtally.backends.tensorrt.logger import get_logger
from headtally.backends.tensorrt.profiles import Profile, build_profile
from headtally.errors import HeadtallyError
from headtally.export.fp16 import convert_to_fp16
from headtally.export.model_directory import write_model
from headtally.export.modules import trace_graph
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Tiling, open_model
from headtally.models import ARCHITECTURES, create
from headtally.models.serialization import build_model_card
from headtally.targets import export_target
from headtally.verifier.engine_files import list_verifier_engine_files

pytestmark = pytest.mark.slow

PYTORCH_ONLY = ("cp-cnn", "zoomcount", "cc-2p")
"""Baselines of the timing table. Their `unfold` does not export at a dynamic size."""
SIZE = (72, 56)
LARGE_GRAPH_BYTES = 40e6
"""Bytes of graph. An engine also holds some megabytes of kernels, which FP16 does not shrink."""


@functools.cache
def _import_tensorrt_rtx():
    """TensorRT-RTX has its own version numbers, and has the interface of TensorRT 11."""
    module = ModuleType("tensorrt")
    vars(module).update(vars(pytest.importorskip("tensorrt_rtx")), __version__="11.4")
    return module


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt", _import_tensorrt_rtx())

    def build(graph, card, precision, size=None, report=lambda fraction: None):
        profile = build_profile(graph, card, size)
        return build_engine(graph, profile, precision, tmp_path / "timings", report)

    return build


def get_layer_names(graph):
    trt = _import_tensorrt_rtx()
    network = trt.Builder(get_logger(trt)).create_network(0)
    parser = trt.OnnxParser(network, get_logger(trt))
    assert parser.parse(graph)
    return {network.get_layer(index).name for index in range(network.num_layers)}


def export_graphs(network, card, directory):
    """Each graph in FP32 and FP16. A complete export would spend most of its time counting."""
    if network.method != "density":  # only the runtime knows the second graph's inputs
        model = write_model(network, card, directory, "fp16")
        return [[model.read_graph(name, p) for p in ("fp32", "fp16")] for name in network.graphs()]
    image = draw_crowd(*SIZE)[None]
    fp32 = trace_graph(network.graphs()["density"], [torch.from_numpy(image)], free=not card.size)
    return [
        [fp32.SerializeToString(), convert_to_fp16(fp32, [{"image": image}]).SerializeToString()]
    ]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in PYTORCH_ONLY])
def test_every_network_builds_at_fixed_and_dynamic_sizes_and_fp16_halves_it(name, build, tmp_path):
    torch.manual_seed(0)
    network = create(name).eval()
    with torch.no_grad():
        for weight in network.parameters():  # equal tensors would be stored once
            weight += 1e-3 * torch.randn_like(weight)
    for size in (None, SIZE) if network.method == "density" else (None,):
        card = dataclasses.replace(build_model_card(name, network), size=size)
        for fp32, fp16 in export_graphs(network, card, tmp_path):
            ratio = len(build(fp16, card, "fp16")) / len(build(fp32, card, "fp32"))
            print(f"{name} {size}: {ratio:.2f}, {len(fp16) / len(fp32):.2f} of {len(fp32)}")
            assert 0.45 < len(fp16) / len(fp32) < 0.6
            if len(fp32) > LARGE_GRAPH_BYTES:
                assert 0.45 < ratio < 0.65
            assert set(build_profile(fp16, card).fp32_layers) <= get_layer_names(
                fp16
            )  # pinned by name


def test_dynamic_graph_builds_for_one_size_and_reports_progress(build, density_model):
    fractions = []
    assert build(
        density_model.read_graph("density", "fp16"),
        density_model.card,
        "fp16",
        (640, 360),
        fractions.append,
    )
    assert 0 <= min(fractions) < max(fractions) <= 1


def test_shipped_density_graph_builds_for_batches_of_one_size(build):
    model = open_model("hanet-lite")
    graph = model.read_graph("density", "fp16")
    assert build_profile(graph, model.card, (640, 360)).shapes["image"].max == (8, 384, 640, 3)
    assert build(graph, model.card, "fp16", (640, 360))


def test_hard_coded_size_in_a_dynamic_graph_fails_the_build(build, density_model):
    hard_coded = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        baked (uint8[1, H, W, 3] image) => (float[1, 2764800] density) {
            shape = Constant <value = int64[2] {1, 2764800}> ()
            pixels = Cast <to = 1> (image)
            density = Reshape (pixels, shape)
        }""")
    card = dataclasses.replace(
        density_model.card, tiling=Tiling()
    )  # tuned for 1280x720, which fits
    with pytest.raises(HeadtallyError, match="not self-consistent"):
        build(hard_coded.SerializeToString(), card, "fp32")


@pytest.mark.parametrize("size", [(1280, 720), (2101, 131)])  # padded, and tiled
def test_deepstream_graphs_build_for_batches(build, tmp_path, size):
    export_target(open_model("hanet-lite"), "deepstream", tmp_path, size)
    shapes = ShapeRange(*((batch_size, 3, size[1], size[0]) for batch_size in (1, 4, 4)))
    for precision in ("fp32", "fp16"):
        (path,) = tmp_path.glob(f"*.{precision}.onnx")
        profile, cache = Profile({"frame": shapes}, ()), tmp_path / "timings"
        assert build_engine(path.read_bytes(), profile, precision, cache, lambda fraction: None)


def test_verifier_graphs_build_in_fp32(build):
    model = open_model("hanet-lite")
    for file in list_verifier_engine_files(model):
        graph = file.read_graph()
        nodes = onnx.load_from_string(graph).graph.node
        assert [n.op_type for n in nodes if n.domain or "quantize" in n.op_type.lower()] == []
        byte_count = len(build(graph, model.card, file.precision))
        print(f"{file.graph}: {byte_count / 1e6:.0f} MB")
        assert 0.9 < byte_count / len(graph) < 1.3
