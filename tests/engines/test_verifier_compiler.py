"""The verifier's engines on the fake device, with tiny graphs in place of the shipped ones."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path

import onnx
import pytest

import headtally
from headtally.engines.compiler import compile_model
from headtally.engines.verifier_compiler import compile_verifier
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Model, VerifierOffsets, compute_sha256
from headtally.verifier import networks

SCENE = draw_crowd(256, 256)
SCENE[:, :128] = 0


def write_verifier(directory, bias=-10):
    """Each graph's logits are negative where the image is black."""
    directory.mkdir(exist_ok=True)
    hashes = {}
    for name, size in networks.INPUT_SIZES.items():
        kernel = [size // 32] * 2
        content = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["" : 17]>
            tiny (uint8[1, {size}, {size}, 3] image) => (float[1, 1, 32, 32] logits)
            <int8[1, 3, 1, 1] values = {{1, 2, 3}}, float scale = {{0.1}},
             float[1] bias = {{{bias}}}>
            {{
                weights = DequantizeLinear (values, scale)
                pixels = Cast <to = 1> (image)
                planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
                cells = AveragePool <kernel_shape = {kernel}, strides = {kernel}> (planes)
                logits = Conv (cells, weights, bias)
            }}""").SerializeToString()
        (directory / f"{name}.fp32.onnx").write_bytes(content)
        hashes[f"{name}.fp32.onnx"] = compute_sha256(content)
    (directory / networks.MANIFEST_FILENAME).write_text(json.dumps({"hashes": hashes}))


@pytest.fixture
def model(trt, density_model, tmp_path, monkeypatch):
    """It has its own engine, and none for the verifier."""
    write_verifier(tmp_path / "verifier")
    monkeypatch.setattr(networks, "VERIFIER_DIRECTORY", tmp_path / "verifier")
    card = dataclasses.replace(density_model.card, verifier=VerifierOffsets())
    model = Model(density_model.directory, card)
    model.write_card()
    compile_model(model, size=(256, 256))
    return model


def assert_verifies_as_the_cpu_does(model, counter):
    expected = headtally.load(model.directory, backend="onnxruntime").count(SCENE)
    actual = counter.count(SCENE)
    assert (counter.backend.name, "removed" in actual.warning) == ("tensorrt", True)
    assert (actual.count, actual.warning) == (pytest.approx(expected.count), expected.warning)


def test_verifier_runs_on_the_gpu_without_onnxruntime(trt, model, monkeypatch, caplog):
    compile_verifier(model)
    with monkeypatch.context() as patch:  # the fake device keeps the sessions that it has
        patch.setitem(sys.modules, "onnxruntime", None)
        counter = headtally.load(model.directory)
        trt.cuda.calls.clear()
        counter.count(SCENE)
    assert trt.cuda.calls["bytes up"] == 3 * (256**2 + 160**2 + 448**2)
    assert_verifies_as_the_cpu_does(model, counter)
    assert "on the CPU" not in caplog.text


def test_tensorrt_gets_no_quantised_weights(trt, model):
    compile_verifier(model)
    for network, config in trt.builds[1:]:
        operators = {node.op_type for node in onnx.load_from_string(network.graph).graph.node}
        assert (operators, config.flags) == ({"Cast", "Transpose", "AveragePool", "Conv"}, set())
    assert len(trt.builds) == 3


@pytest.mark.parametrize("has_earlier_engines", [False, True])
def test_without_current_engines_the_verifier_runs_on_the_cpu(
    model, tmp_path, caplog, has_earlier_engines
):
    if has_earlier_engines:
        write_verifier(tmp_path / "verifier", bias=10)
        compile_verifier(model)
        write_verifier(tmp_path / "verifier")
    assert_verifies_as_the_cpu_does(model, headtally.load(model.directory))
    assert (
        f"run: headtally compile {model.directory} --precision fp32 --size 256x256" in caplog.text
    )


def test_only_a_faulty_engine_is_built_again(trt, model, run_cli):
    _, classifier = compile_verifier(model)
    assert compile_verifier(model) == []
    classifier.path.write_bytes(classifier.path.read_bytes()[:-10])
    with pytest.raises(HeadtallyError, match=r"verifier-classifier.* truncated"):
        headtally.load(model.directory)
    assert run_cli("doctor", "--model", model.directory, in_process=True).returncode == 2
    assert headtally.load(model.directory, verify=False).count(SCENE).warning is None
    assert compile_verifier(model) == [classifier]
    trt.__version__ = "11.4.0"
    assert len(compile_verifier(model)) == 2


@pytest.mark.parametrize("gain", [1.01, float("nan")])
def test_engine_with_other_logits_is_not_kept(trt, model, gain):
    trt.gain["fp32"] = gain
    with pytest.raises(HeadtallyError, match=r"logits differ .* own engines were kept"):
        compile_verifier(model)
    assert [path.name for path in model.directory.glob("*.engine")] == [
        "density.fp32.256x256.engine"
    ]


def test_output_directory_gets_the_engines(model, run_cli, tmp_path):
    process = run_cli("compile", model.directory, "--output", tmp_path / "out", in_process=True)
    assert process.returncode == 0
    assert len(list((tmp_path / "out").glob("verifier-*.engine"))) == 2
    assert list(model.directory.glob("verifier-*")) == []


def test_engines_from_the_trtexec_commands_are_used(trt, model, run_cli, caplog):
    process = run_cli("compile", model.directory, "--trtexec", "10.3", in_process=True)
    for line in process.stdout.splitlines()[1:]:
        options = dict(word.partition("=")[::2] for word in shlex.split(line))
        graph = Path(options["--onnx"]).read_bytes()
        assert b"DequantizeLinear" not in graph
        Path(options["--saveEngine"]).write_bytes(trt.serialize_engine(graph, {}))
    assert_verifies_as_the_cpu_does(model, headtally.load(model.directory))
    assert "on the CPU" not in caplog.text
