"""From a checkpoint or a stock ONNX file to a count and an engine."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import headtally
from headtally import HeadtallyError
from headtally.export import export_module, import_model
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models.baselines import PUBLISHED_NETWORKS
from tests.backends.tensorrt.test_real_builds import build
from tests.export.importing import networks
from tests.export.importing.networks import (
    IMAGENET,
    SIZES,
    compute_reference_count,
    create_network,
)
from tests.export.test_pools import FunctionModule

__all__ = ["build"]

MULTI_OUTPUT_OPTIONS = (
    "--preprocess 0-255 --mean 104,117,123 --bgr --divisor 100 --density-output 1"
)
OPTIONS = {
    "CSRNet": "--preprocess imagenet",
    "CAN": "--preprocess 0-1 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
    "MultiOutput": MULTI_OUTPUT_OPTIONS,
}


def create_named_network(name):
    arguments = {"load_weights": True} if name == "CSRNet" else {}
    return create_network(getattr(networks, name), **arguments)


def assert_counts_match(directory, network, sizes=SIZES, backend="auto"):
    counter = headtally.load(directory, backend=backend, precision="fp32")
    for size in sizes:
        image = draw_crowd(*size, seed=7)
        expected = compute_reference_count(network, image)
        assert expected > 1
        assert counter.count(image).count == pytest.approx(expected, rel=1e-3)


def assert_engine_builds(build, directory):
    model = open_model(directory)
    assert build(model.read_graph("density", "fp16"), model.card, "fp16")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    for seed in range(4):
        Image.fromarray(draw_crowd(160 + seed, 120, seed)).save(directory / f"{seed}.png")
    return directory


@pytest.fixture(scope="module")
def imported_can(tmp_path_factory):
    network = create_named_network("CAN")
    return import_model(network, tmp_path_factory.mktemp("can"), preprocess="imagenet").directory


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_checkpoint_counts_like_its_own_code_and_builds(name, run_cli, build, tmp_path):
    network = create_named_network(name)
    torch.save(
        {"epoch": 3, "state_dict": nn.DataParallel(network).state_dict()}, tmp_path / "w.pth"
    )
    options = OPTIONS[name].split() + ["--argument", "load_weights=true"] * (name == "CSRNet")
    process = run_cli(
        "export", f"{networks.__name__}:{name}", "--weights", tmp_path / "w.pth", *options,
        "--output", tmp_path / "model", in_process=True,
    )  # fmt: skip
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert f"up to {15 if name == 'MultiOutput' else 7} pixels" in process.stderr
    for backend in ("onnxruntime", "openvino"):
        assert_counts_match(tmp_path / "model", network, backend=backend)
    assert_engine_builds(build, tmp_path / "model")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_stock_onnx_file_counts_like_its_code_or_is_fixed(name, dynamo, run_cli, build, tmp_path):
    network, path = create_named_network(name), tmp_path / "stock.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 96, 144),), path, dynamo=dynamo)
    options = (*OPTIONS[name].split(), "--output", tmp_path / "model")
    process = run_cli("export", path, *options, in_process=True)
    assert process.returncode == 0, process.stderr
    assert ("fixed to 144x96" in process.stderr) == (name == "CAN"), process.stderr
    assert_counts_match(tmp_path / "model", network, [(144, 96)] if name == "CAN" else SIZES)
    if name == "CAN":
        with pytest.raises(headtally.InputError, match="fixed to 144x96"):
            headtally.load(tmp_path / "model").count(draw_crowd(288, 192))
    assert_engine_builds(build, tmp_path / "model")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3]),
        lambda x: x * F.adaptive_avg_pool2d(x, 2).mean((2, 3), keepdim=True),
        lambda x: x * torch.linspace(0, 1, x.shape[3]),
        lambda x: F.pad(x, (0, -x.shape[3] % 5, 0, -x.shape[2] % 5)),
    ],
)
def test_onnx_file_with_a_constant_from_its_size_is_fixed(function, tmp_path):
    network, path = FunctionModule(lambda x: function(x[:, :1])), tmp_path / "stock.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 64, 96),), path, dynamo=False)
    assert import_model(path, tmp_path, preprocess="0-1", precision="fp32").card.size == (96, 64)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_dynamic_onnx_file_with_a_constant_pool_is_rejected(tmp_path):
    network = FunctionModule(lambda x: x[:, :1] * F.adaptive_avg_pool2d(x, 6).amax((1, 2, 3), True))
    shapes = ({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},)
    path = tmp_path / "stock.onnx"
    torch.onnx.export(network, (torch.zeros(1, 3, 48, 72),), path, dynamic_shapes=shapes)
    with pytest.raises(HeadtallyError, match="only at the traced size"):
        import_model(path, tmp_path / "model", preprocess="0-1")


@pytest.mark.slow
def test_graph_from_export_module_keeps_its_dynamic_size(tmp_path):
    network = create_named_network("CAN")
    export_module(network, torch.zeros(1, 3, 96, 96), tmp_path / "can.onnx", dynamic=True)
    import_model(tmp_path / "can.onnx", tmp_path, preprocess="imagenet", precision="fp32")
    assert_counts_match(tmp_path, network)


def test_graph_with_a_uint8_input_is_imported(tmp_path):
    network = FunctionModule(lambda x: F.avg_pool2d(x.float().permute(0, 3, 1, 2), 2).mean(1))
    export_module(network, torch.zeros(1, 64, 64, 3).byte(), tmp_path / "g.onnx", dynamic=True)
    import_model(tmp_path / "g.onnx", tmp_path, preprocess="0-255", precision="fp32")
    image = draw_crowd(90, 50)
    assert headtally.load(tmp_path).count(image).count == pytest.approx(image.sum() / 12)


@pytest.mark.parametrize("size", [None, (101, 67)])
def test_required_multiple_is_found_and_padded_to(size, tmp_path):
    network, image = create_network(networks.UNet).train(), draw_crowd(101, 67)
    card = import_model(network, tmp_path, preprocess="imagenet", size=size).card
    assert network.training
    assert (card.stride, card.settings["geometry"]["multiple"]) == (1, 4)
    expected = network(IMAGENET(np.pad(image, ((0, 1), (0, 3), (0, 0))))[None])["density"].sum()
    assert headtally.load(tmp_path).count(image).count == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("multiple", "expected"), [(1, 0), (8, 3 * 64)])
def test_dropped_edge_pixels_are_reported_or_counted(multiple, expected, tmp_path, caplog):
    network = FunctionModule(lambda x: 64 * F.avg_pool2d(x[:, :1], 8))
    import_model(network, tmp_path, preprocess="0-1", multiple=multiple, precision="fp32")
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert ["--multiple 8" in each for each in warnings] == [True] * (multiple == 1)
    image = np.zeros((64, 67, 3), np.uint8)
    image[:, 64:] = 255
    assert headtally.load(tmp_path).count(image).count == pytest.approx(expected)


def test_tiles_of_a_local_network_add_up_to_its_count(tmp_path):
    network = create_named_network("CSRNet")
    import_model(network, tmp_path, preprocess="imagenet", max_side=512, precision="fp32")
    assert_counts_match(tmp_path, network, [(1200, 696)])


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x[:, :1], {"preprocess": None}, "state the network's input"),
        (lambda x: x[:, :1], {"mean": [104, 117, 123]}, "use --preprocess 0-255"),
        (lambda x: x[:, :1], {"std": [0]}, "above 0"),
        (lambda x: x[:, :1], {"divisor": 0}, "above 0"),
        (lambda x: (x[:, :1], None, x), {}, r"outputs are 0 \(1x1x128x128\), 2 \(1x3x"),
        (lambda x: x, {}, "expected a density map"),
        (lambda x: x.mean(1).view(1, -1, 2), {}, "no density map"),
        (lambda x: x.mean(1).view(1, -1, 2), {"size": (64, 64)}, "no density map"),
        (lambda x: x[:, :1] / 0, {}, "NaN or infinity"),
        (lambda x: x[:, :1] / int(x.shape[3]), {}, "one --size"),
        (lambda x: x[:, :1] * (2 if x.shape[3] > 1024 else 1), {}, "one --size"),
        (lambda x: x[:, :1] * x.mean(), {}, "one --size"),
        (lambda x: x.cuda(), {}, "fails at 128x128"),
    ],
)
def test_unsound_import_is_rejected_and_writes_nothing(function, options, message, tmp_path):
    with pytest.raises(HeadtallyError, match=message):
        import_model(FunctionModule(function), tmp_path / "out", **{"preprocess": "0-1"} | options)
    assert not (tmp_path / "out").exists()


def test_import_does_not_replace_a_trained_model(tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(b"trained")
    with pytest.raises(HeadtallyError, match="another --output"):
        import_model(create_named_network("CAN"), tmp_path, preprocess="imagenet")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("w.pth", "needs its network"),
        ("hanet-lite --divisor 100", "do not apply"),
        ("missing.onnx --preprocess 0-1", "cannot read missing.onnx"),
        ("no.such:Net --preprocess 0-1", "--weights"),
        ("no.such:Net --preprocess 0-1 --weights w.pth", "cannot import no.such"),
        (f"{networks.__file__}:Net --preprocess 0-1 --weights w.pth", "CSRNet, CAN"),
        (f"{networks.__name__}:CSRNet --preprocess 0-1 --weights w.pth", "(load_weights=False)"),
        (f"{networks.__name__}:CAN --preprocess 0-1 --weights w.pth", "w.pth is not one"),
        ("hanet --preprocess 0-1 --weights w.pth", "csrnet or dm-count"),
        ("a:B --argument 3", "NAME=VALUE"),
        ("a:B --mean red", "takes numbers"),
    ],
)
def test_invalid_command_gives_one_message(arguments, message, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    process = run_cli("export", *arguments.split(), "--output", tmp_path / "out", in_process=True)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert message in process.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_export_adds_int8_and_a_fixed_size(imported_can, image_directory, run_cli, tmp_path):
    options = ("--images", image_directory, "--size", "161x120", "--output")
    assert run_cli("export", imported_can, *options, imported_can, in_process=True).returncode == 2
    run_cli("export", imported_can, *options[:2], "--output", tmp_path, in_process=True)
    drift = open_model(tmp_path).card.drift
    assert (drift["fp16"].mean < 0.01, drift["int8"].mean < 0.03) == (True, True)
    assert headtally.load(tmp_path, precision="int8").backend.precision == "int8"
    run_cli("export", imported_can, *options[2:], tmp_path / "fixed", in_process=True)
    assert open_model(tmp_path / "fixed").card.size == (161, 120)
    assert_counts_match(tmp_path / "fixed", create_named_network("CAN"), [(161, 120)])


@pytest.mark.slow
def test_imported_model_counts_without_pytorch(imported_can, image_directory):
    program = "import sys; sys.modules['torch'] = None; from headtally.cli import main; main()"
    arguments = ["count", "--model", imported_can, "--format", "jsonl", image_directory / "0.png"]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments])
    expected = compute_reference_count(create_named_network("CAN"), draw_crowd(160, 120))
    assert json.loads(output)["count"] == pytest.approx(expected, rel=1e-3)


def test_onnx_file_as_a_model_names_the_export_command(imported_can):
    with pytest.raises(HeadtallyError, match=r"headtally export .*onnx --preprocess"):
        headtally.load(imported_can / "density.fp32.onnx")


def test_pytorch_backend_is_reported_as_unavailable(imported_can, run_cli):
    process = run_cli("doctor", "--model", imported_can, in_process=True)
    assert (process.returncode, "no PyTorch network" in process.stdout) == (0, True)
    with pytest.raises(HeadtallyError, match="no PyTorch network"):
        headtally.load(imported_can, backend="torch")


@pytest.mark.slow
@pytest.mark.parametrize("options", [("triton",), ("deepstream", "--size", "161x120")])
def test_network_is_imported_straight_to_a_target(options, run_cli, tmp_path):
    torch.save(create_named_network("CAN").state_dict(), tmp_path / "can.pth")
    process = run_cli(
        "export", f"{networks.__name__}:CAN", "--weights", tmp_path / "can.pth", "--preprocess",
        "imagenet", "--output", tmp_path / "out", "--target", *options, in_process=True,
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    assert list((tmp_path / "out").rglob("*.onnx"))


def compute_published_density(name, state, inputs):
    """Compute the authors' forward pass from their checkpoint keys."""

    def convolve(x, key, dilation=1):
        weight = state[f"{key}.weight"]
        return F.conv2d(
            x, weight, state[f"{key}.bias"], 1, weight.shape[2] // 2 * dilation, dilation
        )

    def run_layers(x, prefix, indices, pooled=(), dilation=1):
        for index in indices:
            x = F.relu(convolve(x, f"{prefix}.{index}", dilation))
            x = F.max_pool2d(x, 2) if index in pooled else x
        return x

    if name == "csrnet":
        x = run_layers(inputs, "frontend", (0, 2, 5, 7, 10, 12, 14, 17, 19, 21), (2, 7, 14))
        return convolve(run_layers(x, "backend", range(0, 12, 2), dilation=2), "output_layer")
    indices = (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)
    x = nn.UpsamplingBilinear2d(scale_factor=2)(
        run_layers(inputs, "features", indices, (2, 7, 16, 25))
    )
    return run_layers(run_layers(x, "reg_layer", (0, 2)), "density_layer", (0,))


@pytest.mark.parametrize(("name", "expected"), [("csrnet", 16_263_489), ("dm-count", 21_499_457)])
def test_published_network_has_its_authors_keys_and_arithmetic(name, expected):
    network, inputs = PUBLISHED_NETWORKS[name](), IMAGENET(draw_crowd(59, 43))[None]
    state = network.state_dict()
    assert sum(each.numel() for each in state.values()) == expected
    list(state.values())[-2].abs_()  # keeps DM-Count's last ReLU active
    with torch.no_grad():
        torch.testing.assert_close(network(inputs), compute_published_density(name, state, inputs))
