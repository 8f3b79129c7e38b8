"""The TensorRT backend on the fake device, whose engines run the ONNX graphs."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import headtally
from headtally.backends.tensorrt.engine import CALLS_BEFORE_CAPTURE
from headtally.engines.compiler import compile_model
from headtally.errors import HeadtallyError, InputError
from headtally.geometry.patches import FEATURE_NAMES
from headtally.media.synthetic import draw_crowd
from tests.engines.fixtures import is_device_memory_freed, requires_no_gpu

SIZES = [(200, 136), (331, 177), (33, 32), (530, 300), (200, 136)]


def load_on_cpu(model):
    return headtally.load(model.directory, backend="onnxruntime", precision="fp32")


def compile_and_load(model, size=None):
    compile_model(model, precision="fp32", size=size)
    return headtally.load(model.directory, backend="tensorrt")


def write_trtexec_engine(trt, model, shapes, source=None, **options):
    """Write an engine and no record."""
    path = model.graph_path("density", "fp32").with_suffix(".engine")
    graph = (source or model).read_graph("density", "fp32")
    path.write_bytes(trt.serialize_engine(graph, shapes and {"image": shapes}, **options))
    return path


def build_shape_range(min_side, max_side):
    return [(1, min_side, min_side, 3), (1, max_side, max_side, 3), (1, max_side, max_side, 3)]


@pytest.fixture
def image(tmp_path):
    Image.fromarray(draw_crowd(200, 136)).save(tmp_path / "crowd.png")
    return tmp_path / "crowd.png"


@pytest.mark.parametrize("fixture_name", ["density_model", "unpadded_model", "patch_model"])
def test_density_maps_match_the_cpu_as_sizes_grow_and_shrink(trt, fixture_name, request):
    model = request.getfixturevalue(fixture_name)
    counter, reference = compile_and_load(model), load_on_cpu(model)
    images = [draw_crowd(*size, seed) for seed, size in enumerate(SIZES)]
    results = [counter.count(each) for each in images]  # count all first, to detect shared buffers
    for result, each in zip(results, images, strict=True):
        np.testing.assert_allclose(result.density, reference.count(each).density, 1e-3, 1e-6)
    del counter
    assert is_device_memory_freed(trt)


@pytest.mark.parametrize("fixture_name", ["density_model", "patch_model"])
def test_concurrent_threads_use_separate_streams_and_results(trt, fixture_name, request):
    model = request.getfixturevalue(fixture_name)
    counter, reference = compile_and_load(model), load_on_cpu(model)
    images = [draw_crowd(*SIZES[seed % 2], seed) // (1 + seed) for seed in range(8)]
    expected = [reference.count(each).count for each in images]
    assert np.diff(np.log(sorted(expected))).min() > 2e-5

    barrier, wait = threading.Barrier(2, timeout=120), trt.cuda._cudaStreamSynchronize

    def wait_together(stream):  # passes only if two streams hold work at the same moment
        barrier.wait()
        trt.cuda._cudaStreamSynchronize = wait
        barrier.wait()
        return wait(stream)

    trt.cuda._cudaStreamSynchronize = wait_together
    with ThreadPoolExecutor(5) as pool:
        actual = [each.count for each in pool.map(counter.count, images)]
    assert actual == pytest.approx(expected, rel=1e-5)
    assert [each.count for each in counter.count_many(images)] == pytest.approx(actual, rel=1e-5)


@pytest.mark.parametrize(("size", "expected_sizes"), [((96, 64), {8, 4, 2, 1}), (None, {1})])
def test_only_a_fixed_size_engine_batches_and_counts_are_unchanged(
    trt, density_model, monkeypatch, size, expected_sizes
):
    counter, batch_sizes = compile_and_load(density_model, size), set()
    frames = [draw_crowd(96, 64, seed) // (1 + seed) for seed in range(15)]
    reference = load_on_cpu(density_model)
    counter.verifier = reference.verifier = None  # it takes far longer than the tiny network
    expected = [reference.count(frame).count for frame in frames]
    run = counter.backend.run

    def record_batch_size(graph, inputs, **options):
        batch_sizes.add(len(inputs["image"]))
        return run(graph, inputs, **options)

    monkeypatch.setattr(counter.backend, "run", record_batch_size)
    assert [result.count for result in counter.count_many(frames)] == pytest.approx(expected)
    assert batch_sizes == expected_sizes


def test_engine_with_batch_size_1_from_version_0_1_runs_next_to_a_batched_one(
    trt, density_model, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("headtally.backends.tensorrt.profiles.GPU_BATCH_PIXELS", 0)
        (file,) = compile_model(density_model, precision="fp32", size=(96, 64))
    assert file.read_record().shapes["image"].max == (1, 64, 96, 3)
    counter = compile_and_load(density_model, (64, 64))
    frames = [draw_crowd(width, 64, seed) for width in (96, 64) for seed in range(4)]
    expected = [load_on_cpu(density_model).count(frame).count for frame in frames]
    assert [result.count for result in counter.count_many(frames)] == pytest.approx(expected)


@pytest.mark.parametrize("can_capture", [True, False])
def test_repeated_size_runs_as_a_cuda_graph_if_capturable(trt, density_model, can_capture):
    counter, reference = compile_and_load(density_model), load_on_cpu(density_model)
    trt.cuda.can_capture = can_capture
    trt.cuda.calls.clear()
    for seed, size in enumerate(
        [(96, 64)] * (CALLS_BEFORE_CAPTURE + 2) + [(160, 96)] * CALLS_BEFORE_CAPTURE
    ):
        frame = draw_crowd(*size, seed)
        assert counter.count(frame).count == pytest.approx(reference.count(frame).count)
    assert trt.cuda.calls["cudaStreamBeginCapture"] == 2
    assert trt.cuda.calls["cudaGraphLaunch"] == 4 * can_capture
    assert trt.cuda.calls["cudaMalloc"] == 0
    del counter
    assert is_device_memory_freed(trt)


def test_features_stay_on_the_device_and_their_memory_is_reused(trt, patch_model):
    counter, frame = compile_and_load(patch_model), draw_crowd(256, 256)
    trt.cuda.calls.clear()
    for _ in range(4):
        counter.count(frame)
    pixels, cells = 256 * 256 * 3, 32 * 32 * 4
    assert trt.cuda.calls["bytes up"] == 4 * (pixels + 4 * (pixels + 4 + 4))
    assert trt.cuda.calls["bytes down"] == 4 * (4 * 4 + cells + 4 * cells)
    assert trt.cuda.calls["cudaMalloc"] == 0
    first, second = (
        counter.backend.run("classify", {"image": frame[None]}, device_outputs=FEATURE_NAMES)
        for _ in range(2)
    )
    assert first["features_0"].memory is not second["features_0"].memory


def test_device_failure_raises_and_the_next_count_is_correct(trt, density_model):
    counter, frame = compile_and_load(density_model), draw_crowd(500, 500)
    trt.cuda.capacity = 10
    with pytest.raises(HeadtallyError, match="cudaErrorMemoryAllocation"):
        counter.count(frame)
    trt.cuda.capacity, trt.runs = 1e9, False
    with pytest.raises(HeadtallyError, match="failed to run"):
        counter.count(frame)
    trt.runs = True
    assert counter.count(frame).count == pytest.approx(
        load_on_cpu(density_model).count(frame).count
    )


def test_a_size_outside_the_profile_is_tiled_as_a_fixed_export_would(trt, density_model, caplog):
    counter, reference = compile_and_load(density_model, (150, 128)), load_on_cpu(density_model)
    matching = draw_crowd(150, 128)
    assert counter.count(matching).count == pytest.approx(reference.count(matching).count)
    assert "tiled" not in caplog.text
    fixed = headtally.Counter(
        dataclasses.replace(density_model.card, size=(160, 128)), reference.backend
    )
    for size in ((64, 32), (416, 288)):
        frame = draw_crowd(*size)
        np.testing.assert_allclose(counter.count(frame).density, fixed.count(frame).density, 1e-5)
    assert caplog.text.count("tiled or padded to 160x128") == 1


def test_size_outside_the_profile_is_rejected_if_the_card_forbids_padding(trt, unpadded_model):
    compile_model(unpadded_model, precision="fp32", size=(64, 48))
    counter = compile_and_load(unpadded_model, (150, 128))
    frames = [draw_crowd(*size) for size in ((150, 128), (151, 128), (64, 48))]
    first, rejected, last = counter.count_many(frames)
    assert (rejected.count, "151x128" in rejected.error, "150x128" in rejected.error) == (
        None,
        True,
        True,
    )
    expected = [load_on_cpu(unpadded_model).count(each).count for each in frames[::2]]
    assert [first.count, last.count] == pytest.approx(expected)
    with pytest.raises(InputError, match="--size"):
        counter.count(frames[1])


@pytest.mark.parametrize("shapes", [build_shape_range(32, 512), build_shape_range(96, 96)])
def test_trtexec_engine_runs_unless_built_from_other_weights(
    trt, density_model, other_model, shapes
):
    write_trtexec_engine(trt, density_model, shapes)
    frame = draw_crowd(96, 96, 5)
    counter = headtally.load(density_model.directory)
    assert counter.backend.name == "tensorrt"
    assert counter.count(frame).count == pytest.approx(
        load_on_cpu(density_model).count(frame).count
    )
    write_trtexec_engine(trt, density_model, shapes, other_model)
    with pytest.raises(HeadtallyError, match="other weights"):
        headtally.load(density_model.directory)


def test_trtexec_may_overwrite_a_compiled_engine(trt, density_model):
    compile_model(density_model, precision="fp32")
    trt.__version__ = "11.4.0"
    write_trtexec_engine(trt, density_model, build_shape_range(32, 256))
    assert headtally.load(density_model.directory).backend.name == "tensorrt"


def test_patch_batches_respect_the_engine_limit(trt, patch_model):
    for graph in ("classify", "count"):  # as `trtexec` builds them when it is given no shapes
        path = patch_model.graph_path(graph, "fp32").with_suffix(".engine")
        path.write_bytes(trt.serialize_engine(patch_model.read_graph(graph, "fp32"), {}))
    frame = draw_crowd(520, 200)
    actual = headtally.load(patch_model.directory, backend="tensorrt").count(frame).count
    assert actual == pytest.approx(load_on_cpu(patch_model).count(frame).count, rel=1e-4)
    path.unlink()
    with pytest.raises(HeadtallyError, match=r"count\.fp32\.engine is missing; run: headtally"):
        headtally.load(patch_model.directory)


def corrupt_engine(fault, trt, model, other, patches):
    (file,) = compile_model(model, precision="fp32")
    if fault == "version":
        trt.__version__ = "11.4.0"
    elif fault == "gpu":
        trt.cuda.name, trt.cuda.major = b"Newer", 12
    elif fault == "weights":
        (other_file,) = compile_model(other, precision="fp32")
        file.write(other_file.path.read_bytes(), other_file.read_record())
    elif fault in ("truncated", "truncated, no record"):
        file.path.write_bytes(file.path.read_bytes()[:-100])
    elif fault == "empty, no record":
        file.path.write_bytes(b"")
    elif fault == "version, no record":
        write_trtexec_engine(trt, model, build_shape_range(32, 512), version="8.6.1")
    elif fault == "no shapes, no record":
        write_trtexec_engine(trt, model, {})
    elif fault == "network, no record":
        file.path.write_bytes(trt.serialize_engine(patches.read_graph("classify", "fp32"), {}))
    if fault.endswith("no record"):
        file.path.with_suffix(".json").unlink()


@pytest.mark.parametrize(
    ("fault", "fragments"),
    [
        ("version", ["TensorRT 10.3.0", "TensorRT 11.4.0"]),
        ("gpu", ["Fake", "Newer"]),
        ("weights", ["other weights"]),
        ("truncated", ["bytes, so it is truncated"]),
        ("truncated, no record", ["truncated"]),
        ("empty, no record", ["truncated"]),
        ("version, no record", ["10.3.0", "8.6.1"]),
        ("no shapes, no record", ["given no shapes"]),
        ("network, no record", ["another network"]),
    ],
)
def test_invalid_engine_gives_one_message_and_no_count(
    trt, density_model, other_model, patch_model, run_cli, image, fault, fragments
):
    corrupt_engine(fault, trt, density_model, other_model, patch_model)
    process = run_cli("count", image, "--model", density_model.directory, in_process=True)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    for fragment in (*fragments, f"headtally compile {density_model.directory} --precision fp32"):
        assert fragment in process.stderr


def test_missing_engine_error_names_the_compile_command(trt, density_model):
    with pytest.raises(HeadtallyError, match="run: headtally compile"):
        headtally.load(density_model.directory, backend="tensorrt")


@requires_no_gpu
@pytest.mark.parametrize(
    "backend", ["auto", "tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda"]
)
def test_no_driver_gives_one_message_and_no_count(
    density_model, run_cli, image, monkeypatch, backend
):
    """On the real cuda-bindings. This `tensorrt` raises on import, so any use of it fails."""
    (image.parent / "tensorrt.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(image.parent)
    density_model.graph_path("density", "fp32").with_suffix(".engine").write_bytes(b"engine")
    process = run_cli(
        "count", image, "--model", density_model.directory, "--backend", backend, in_process=True
    )
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert "no NVIDIA GPU can be used" in process.stderr
    assert "nvidia-smi" in process.stderr
