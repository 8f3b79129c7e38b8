import subprocess
import sys

import numpy as np
import pytest

import headtally
from headtally.backends.onnxruntime import create_cpu_session, fold_constants
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.verifier.networks import VerifierNetworks, read_graph

backend = pytest.importorskip("headtally.backends.openvino")

PEAK_MEMORY_SCRIPT = """
import numpy, headtally
counter = headtally.load(backend="openvino")
sizes = [(64 * height, 64 * width, 3) for height in range(1, 19) for width in range(1, 19)]
numpy.random.default_rng(0).shuffle(sizes)
for part in ([(1152, 1152, 3)] * 4 + sizes[:120], sizes[120:]):
    assert all(r.error is None for r in counter.count_many(numpy.zeros(s, "uint8") for s in part))
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def count_scene(model="hanet-lite", precision="fp32"):
    counter = headtally.load(model, backend="openvino", precision=precision)
    return counter.count(draw_crowd(128, 96)).count


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_cached_or_corrupt_compiled_model_changes_no_count(tmp_path, monkeypatch, precision):
    monkeypatch.setenv("HEADTALLY_CACHE", str(tmp_path))
    first = count_scene(precision=precision)
    files = {file: file.stat().st_ino for file in tmp_path.rglob("*.blob")}
    assert files
    assert count_scene(precision=precision) == first
    assert {file: file.stat().st_ino for file in files} == files
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[:20_000] + bytes(200_000) + content[220_000:])
    assert count_scene(precision=precision) == first


@pytest.mark.parametrize(
    ("machine", "is_int8"), [("x86_64", True), ("aarch64", False), ("arm64", False)]
)
def test_auto_selects_int8_except_on_arm(monkeypatch, machine, is_int8):
    monkeypatch.setattr(backend.platform, "machine", lambda: machine)
    assert (headtally.load(backend="openvino").backend.precision == "int8") == is_int8
    assert "int8" in backend.list_precisions(open_model("hanet-lite"))


def test_cpu_backends_compute_the_classifier_in_fp32_despite_its_int8_weights():
    scene = draw_crowd(448, 448)
    session = create_cpu_session(fold_constants(read_graph("classifier", "fp32")), 2)
    expected = session.run(None, {"image": scene[None]})[0][0, 0]
    for name in ("onnxruntime", "openvino"):
        actual = VerifierNetworks(name).run_classifier(scene)
        np.testing.assert_allclose(actual, expected, atol=0.002)


def test_unwritable_cache_is_skipped(tmp_path, monkeypatch):
    expected = count_scene()
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADTALLY_CACHE", str(tmp_path / "file"))
    assert count_scene() == expected


@pytest.mark.parametrize("model", ["hanet-lite", "prm-lite"])
def test_rewritten_graphs_match_onnxruntime(model):
    openvino, reference = (
        headtally.load(model, backend=name, precision="fp32")
        for name in ("openvino", "onnxruntime")
    )
    for image in (draw_crowd(40, 30), draw_crowd(700, 300)):
        expected = reference.count(image).density
        np.testing.assert_allclose(openvino.count(image).density, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_exported_pools_are_recognised(precision):
    model = backend.ov.Core().read_model(open_model("hanet-lite").read_graph("density", precision))
    backend.use_native_pools(model)
    assert [op.get_type_name() for op in model.get_ops()].count("AdaptiveAvgPool") == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stops_growing_with_the_number_of_sizes(monkeypatch):
    monkeypatch.setenv("HEADTALLY_THREADS", "2")
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT], text=True, timeout=300
    )
    early_peak, final_peak = map(int, output.split())
    assert final_peak < 1.25 * early_peak


def test_a_quotient_of_the_network_is_not_mistaken_for_a_pool():
    from headtally.backends.openvino import ov
    from headtally.backends.openvino_graphs import use_native_pools

    ops, features = ov.opset13, ov.opset13.parameter([1, 2, 4, 4], np.float32)
    weights = ops.divide(features, np.float32(2))
    product = ops.matmul(ops.matmul(weights, features, False, False), features, False, False)
    model = ov.Model([product], [features])
    use_native_pools(model)
    assert [node.get_type_name() for node in model.get_ordered_ops()].count("MatMul") == 2


@pytest.mark.parametrize(("model", "graph_count"), [("hanet-lite", 1), ("prm-lite", 2)])
def test_one_image_compiles_each_graph_once(monkeypatch, model, graph_count):
    loaded, load_compiled_model = [], backend._load_compiled_model
    monkeypatch.setattr(
        backend, "_load_compiled_model", lambda *a: loaded.append(a) or load_compiled_model(*a)
    )
    headtally.load(model, backend="openvino", verify=False).count(draw_crowd(1024, 768))
    assert len(loaded) == graph_count


def test_one_cached_file_serves_every_number_of_streams(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADTALLY_CACHE", str(tmp_path))
    graph = open_model("hanet-lite").read_graph("density", "fp32")
    stream_counts = range(1, 1 + min(2, backend.get_cpu_count()))
    for streams in stream_counts:
        options = backend._CompileOptions("density", streams, 1)
        compiled = backend._load_compiled_model(graph, options, {"NUM_STREAMS": streams})
        assert compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") == streams
    assert len(list(tmp_path.rglob("*.blob"))) == 1
