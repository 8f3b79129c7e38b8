"""Compiling on the fake, whose engines run the ONNX graphs."""

import shlex
from contextlib import nullcontext

import pytest
from PIL import Image

import headtally
from headtally.backends.tensorrt.profiles import build_profile
from headtally.backends.tensorrt.trtexec import build_trtexec_command
from headtally.backends.tensorrt.versions import Version
from headtally.engines.compiler import compile_model
from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import compute_sha256, open_model
from tests.engines.fixtures import is_device_memory_freed

WEAK_TYPING_FLAGS = {"FP16", "OBEY_PRECISION_CONSTRAINTS"}


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        Image.fromarray(draw_crowd(120 + seed, 90, seed)).save(path)
    return paths


@pytest.mark.parametrize(
    ("trt", "network_flags", "flags"),
    [
        ("8.6.1", 0b01, WEAK_TYPING_FLAGS),
        ("10.3.0", 0, WEAK_TYPING_FLAGS),
        ("10.11.0.33", 0, WEAK_TYPING_FLAGS),
        ("10.12.0.36", 0b10, set()),
        ("11.4.0.106", 0b10, set()),
    ],
    indirect=["trt"],
)
def test_builder_and_trtexec_use_the_fp16_flags_of_each_version(
    trt, density_model, network_flags, flags
):
    (file,) = compile_model(density_model, precision="fp16")
    ((network, config),) = trt.builds
    assert (network.flags, config.flags) == (network_flags, flags)
    assert network.graph == density_model.read_graph("density", "fp16")
    pinned = [e.name for e in network.layers if e.precision is e.output_type is not None]
    assert pinned == list(
        build_profile(network.graph, density_model.card).fp32_layers if flags else ()
    )

    arguments = shlex.split(build_trtexec_command(file, Version.parse(trt.__version__)))
    options = dict(word.partition("=")[::2] for word in arguments[1:])
    assert ("--fp16" in options) == bool(flags)
    assert ("--stronglyTyped" in options) == trt.__version__.startswith("10.12")
    assert options.get("--layerPrecisions", "") == ",".join(f"{name}:fp32" for name in pinned)
    assert options["--saveEngine"] == str(file.path)
    for bound, shape in zip(("min", "opt", "max"), config.shapes["image"], strict=True):
        assert options[f"--{bound}Shapes"] == "image:" + "x".join(map(str, shape))


def test_record_describes_the_engine_and_device_memory_is_freed(trt, patch_model):
    files = compile_model(patch_model, precision="fp16")
    assert [file.path.name for file in files] == ["classify.fp16.engine", "count.fp16.engine"]
    record = files[1].read_record()
    assert (record.tensorrt, record.gpu, record.capability) == ("10.3.0", "Fake", "8.7")
    assert record.engine == compute_sha256(files[1].path.read_bytes())
    assert (record.shapes["index"].min, record.shapes["features_0"].max[0]) == ((1,), 64)
    assert is_device_memory_freed(trt)


def test_timing_cache_persists_and_is_replaced_if_corrupt(trt, density_model, tmp_path):
    for _ in range(2):
        compile_model(density_model)
    (cache,) = (tmp_path / "cache" / "timings").iterdir()
    assert cache.read_bytes() == b"timed;timed;"
    cache.write_bytes(b"rubbish")
    compile_model(density_model)
    assert cache.read_bytes() == b"timed;"


def test_progress_is_the_fraction_of_nested_phases(trt, density_model):
    fractions = []
    compile_model(density_model, progress=lambda name: nullcontext(fractions.append))
    assert fractions == [0.25, 1]


@pytest.mark.parametrize(
    ("gain", "finding"),
    [
        (1.011, r"drifts 1\.\d\d%"),
        (0.98, "drifts"),
        (float("nan"), "overflows"),
        (1e39, "overflows"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_engine_that_drifts_is_not_kept(trt, density_model, images, tmp_path, gain, finding):
    trt.gain["fp16"] = gain
    with pytest.raises(HeadtallyError, match=f"{finding}.* not kept. Use --precision fp32"):
        compile_model(density_model, tmp_path / "out", "fp16", images=images)
    assert (
        list((tmp_path / "out").iterdir()) == list(density_model.directory.glob("*.engine")) == []
    )


def test_auto_selects_fp16_only_if_drift_on_real_images_is_small(
    trt, density_model, images, tmp_path
):
    def compile_and_get_precision(name, **options):
        (file,) = compile_model(density_model, tmp_path / name, **options)
        assert headtally.load(tmp_path / name).backend.precision == file.precision
        return file.precision

    assert compile_and_get_precision("unmeasured") == "fp32"
    trt.gain["fp16"] = 1.009
    assert compile_and_get_precision("close", images=images) == "fp16"
    drift = open_model(tmp_path / "close").card.drift["fp16"]
    assert (drift.mean, drift.images) == (pytest.approx(0.009, abs=0.001), 3)
    assert drift.backend == "TensorRT 10.3.0 on Fake"
    trt.gain["fp16"] = 1.02
    assert compile_and_get_precision("far", images=images) == "fp32"


def test_unmeasured_fp16_engine_must_be_requested_explicitly(trt, density_model):
    compile_model(density_model, precision="fp16")
    with pytest.raises(HeadtallyError, match="pass --precision fp16"):
        headtally.load(density_model.directory)
    assert headtally.load(density_model.directory, precision="fp16").backend.name == "tensorrt"


@pytest.mark.parametrize(
    ("stage", "reason"), [("parses", "no such operator"), ("builds_engines", "out of memory")]
)
def test_tensorrt_error_message_reaches_the_user(trt, density_model, stage, reason):
    setattr(trt, stage, False)
    with pytest.raises(HeadtallyError, match=reason):
        compile_model(density_model)
