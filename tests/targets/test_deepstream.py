"""The DeepStream files, used as nvinfer documents. DeepStream itself does not run here."""

import configparser
import dataclasses
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import headtally
from headtally.backends.onnxruntime import create_cpu_session
from headtally.errors import HeadtallyError
from headtally.export.model_directory import write_model
from headtally.media.images import read_image
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Drift, Model, open_model
from headtally.targets import deepstream, export_target
from headtally.targets.deepstream_graph import wrap_graph
from tests.engines.networks import create_tiny_network


def read_config(directory, precision="fp32"):
    parser = configparser.ConfigParser()
    parser.read_string((directory / f"nvinfer.{precision}.txt").read_text())
    return parser["property"]


def run_nvinfer(directory, images, precision="fp32"):
    """nvinfer sends net-scale-factor * (pixel - offset) as planar floats; format 0 is RGB."""
    config = read_config(directory, precision)
    channels = {0: [0, 1, 2], 1: [2, 1, 0]}[config.getint("model-color-format")]
    offsets = np.array(config.get("offsets", "0;0;0").split(";"), np.float32)
    pixels = config.getfloat("net-scale-factor") * (np.stack(images)[..., channels] - offsets)
    session = create_cpu_session((directory / config["onnx-file"]).read_bytes(), 1)
    (tensor,) = session.get_inputs()
    assert tensor.shape[1:] == [3, *images[0].shape[:2]]
    (density,) = session.run(None, {tensor.name: pixels.transpose(0, 3, 1, 2)})
    assert density.dtype == np.float32
    return density


def estimate_densities(model, images):
    counter = headtally.load(model.directory, backend="onnxruntime", precision="fp32")
    return np.stack([each.density[None] for each in counter.estimator.estimate(images, False)])


@pytest.mark.parametrize("kind", ["density_model", "unpadded_model"])
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(width=st.integers(32, 1100), height=st.integers(32, 800))
@example(width=512, height=512)
@example(width=513, height=33)
@example(width=1001, height=771)
def test_graph_pads_and_tiles_a_batch_as_the_runtime_does(request, tmp_path, kind, width, height):
    model = request.getfixturevalue(kind)
    export_target(model, "deepstream", tmp_path / "out", (width, height))
    images = list(np.random.default_rng(0).integers(256, size=(2, height, width, 3), dtype="uint8"))
    actual = run_nvinfer(tmp_path / "out", images)
    np.testing.assert_allclose(actual, estimate_densities(model, images), rtol=1e-4, atol=1e-6)


def test_shipped_model_gives_the_count_of_a_real_image(data_directory, tmp_path, caplog):
    image = read_image(next(data_directory.glob("ShanghaiTech/part_B*/test_data/images/IMG_1.jpg")))
    image = np.ascontiguousarray(image[:720, :1001])
    export_target(open_model("hanet-lite"), "deepstream", tmp_path, (1001, 720))
    expected = headtally.load(precision="fp32", verify=False).count(image).count
    assert "DeepStream runs no verifier" in caplog.text
    assert expected > 10
    assert run_nvinfer(tmp_path, [image]).sum() == pytest.approx(expected, rel=0.001)
    assert run_nvinfer(tmp_path, [image], "fp16").sum() == pytest.approx(expected, rel=0.01)
    for path in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)


def test_fixed_size_model_needs_no_size_and_refuses_another(density_model, tmp_path):
    card = dataclasses.replace(density_model.card, size=(75, 50))
    model = write_model(create_tiny_network("density"), card, tmp_path / "fixed")
    export_target(model, "deepstream", tmp_path / "out", None)
    images = [draw_crowd(75, 50)]
    actual = run_nvinfer(tmp_path / "out", images)
    np.testing.assert_allclose(actual, estimate_densities(model, images), rtol=1e-4)
    with pytest.raises(HeadtallyError, match="exported for 75x50 only"):
        export_target(model, "deepstream", tmp_path / "out", (64, 64))


def test_second_export_leaves_no_config_for_the_first_model(density_model, other_model, tmp_path):
    drift = {"fp16": Drift(0.001, 0.001, 1, "images", "backend")}
    accurate = Model(density_model.directory, dataclasses.replace(density_model.card, drift=drift))
    export_target(accurate, "deepstream", tmp_path, (64, 48))
    assert read_config(tmp_path, "fp16")["network-mode"] == "2"
    first_engine = read_config(tmp_path)["model-engine-file"]
    export_target(other_model, "deepstream", tmp_path, (64, 48))  # its FP16 drift is unknown
    assert read_config(tmp_path)["model-engine-file"] != first_engine
    assert not (tmp_path / "nvinfer.fp16.txt").exists()


def test_invalid_export_writes_nothing(density_model, patch_model, tmp_path, monkeypatch):
    untrained = Model(tmp_path, dataclasses.replace(density_model.card, training=None))
    # A card that differs from the runtime's makes the wrapper pad differently.
    tiling = dataclasses.replace(density_model.card.tiling, multiple=128)
    card = dataclasses.replace(density_model.card, tiling=tiling)
    monkeypatch.setattr(deepstream, "wrap_graph", lambda g, _, *size: wrap_graph(g, card, *size))
    for model, target, size, message in [
        (density_model, "deepstream", None, "needs the frame size"),
        (density_model, "deepstream", (70, 70), "differs from `headtally count`"),
        (density_model, "deepstream", (50_000, 50_000), "too large"),
        (patch_model, "deepstream", (64, 64), "--target triton"),
        (untrained, "triton", None, "untrained"),
        (density_model, "torchserve", None, "choose triton or deepstream"),
    ]:
        with pytest.raises(HeadtallyError, match=message):
            export_target(model, target, tmp_path / "out", size)
    assert not (tmp_path / "out").exists()


def link_items(*items):
    return SimpleNamespace(data=items[0], next=link_items(*items[1:])) if items else None


def create_user_meta(meta_type, name, values):
    dims = SimpleNamespace(numElements=values.size)
    layer = SimpleNamespace(layerName=name, buffer=values, dims=dims)
    return SimpleNamespace(base_meta=SimpleNamespace(meta_type=meta_type), user_meta_data=[layer])


def test_probe_sums_the_density_of_each_frame(density_model, tmp_path, monkeypatch):
    """The fake `pyds` shows the traversal and the sum only."""
    first, second = np.random.default_rng(0).random((2, 1, 6, 8), np.float32)
    metas = [
        [create_user_meta("tensor", "boxes", second), create_user_meta("tensor", "density", first)],
        [],
        [
            create_user_meta("other", "density", first),
            create_user_meta("tensor", "density", second),
        ],
    ]
    frames = [SimpleNamespace(frame_user_meta_list=link_items(*each)) for each in metas]
    batch = SimpleNamespace(frame_meta_list=link_items(*frames))
    caster = SimpleNamespace(cast=lambda data: data)
    pyds = SimpleNamespace(
        **dict.fromkeys(("NvDsFrameMeta", "NvDsUserMeta", "NvDsInferTensorMeta"), caster),
        NvDsMetaType=SimpleNamespace(NVDSINFER_TENSOR_OUTPUT_META="tensor"),
        gst_buffer_get_nvds_batch_meta={7: batch}.get,
        get_nvds_LayerInfo=lambda layers, index: layers[index],
        get_ptr=lambda array: array.ctypes.data,
    )
    monkeypatch.setitem(sys.modules, "pyds", pyds)
    export_target(density_model, "deepstream", tmp_path, (64, 48))
    counts = list(runpy.run_path(tmp_path / "probe.py")["read_counts"](7))
    assert counts == [
        (frames[0], pytest.approx(first.sum())),
        (frames[2], pytest.approx(second.sum())),
    ]
