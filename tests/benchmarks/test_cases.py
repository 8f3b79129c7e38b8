"""A comparison is fair only if every case does the same work."""

import json
import os
import shutil
import sys

import pytest

from benchmarks.suite.context import BenchmarkContext, sample_by_size
from benchmarks.suite.networks import BackendWrapper, prepare_counter, prepare_paper_mix
from benchmarks.suite.results import Timing
from benchmarks.suite.sections import baselines, runtimes
from benchmarks.suite.sections.peak import count_gmacs
from benchmarks.suite.sections.processes import measure_process
from benchmarks.suite.stock import StockExports, prepare_pytorch
from benchmarks.suite.timing import BenchmarkCase, build_timing_row, time_interleaved
from headtally import Counter, HeadtallyError
from headtally.media.images import read_image, read_image_size
from headtally.modelcard import open_model
from headtally.models import ARCHITECTURES
from headtally.models.prm_reference import count_patch_by_patch


def test_sample_is_even_by_size_and_described(context):
    all_images = context.sample_images("all")
    sampled = sample_by_size(all_images, 2)
    assert [read_image_size(path) for path in sampled] == [(128, 96), (300, 130)]
    assert context.describe_images(sampled) == "2 sampled of the 4 Part A test images"
    assert "sampled" not in context.describe_images(all_images)


@pytest.mark.parametrize("batched", [True, False])
def test_stock_loop_matches_patch_reference(context, batched):
    network, images = context.get_network("prm-lite"), context.sample_images("all")[:2]
    expected = [count_patch_by_patch(network, read_image(path)) for path in images]
    assert min(expected) > 1
    assert list(prepare_pytorch(network, batched)[0](images)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hanet-lite", "prm-lite"])
def test_stock_cases_match_eager_pytorch(context, tmp_path, name):
    benchmark_model, images = context.get_model(name), context.sample_images("all")
    exports = StockExports(benchmark_model, context.warm_up, tmp_path)
    expected = list(prepare_pytorch(benchmark_model.network)[0](images))
    for count, precision in (
        exports.prepare_onnxruntime(True, use_headtally_graph=name == "hanet-lite"),
        exports.prepare_onnxruntime(True, int8=True, use_headtally_graph=name == "hanet-lite"),
        exports.prepare_openvino(True),
        exports.prepare_openvino(True, throughput=True),
    ):
        tolerance = {"fp32": 1e-3, "int8": 0.5}.get(precision, 0.1)  # stock INT8 drifts far
        assert list(count(images)) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("library", ["openvino", "nncf"])
def test_missing_library_gives_not_installed_row(context, tmp_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    exports = StockExports(context.get_model("hanet-lite"), context.warm_up, tmp_path)
    case = BenchmarkCase(
        "NNCF", "tuned", lambda: exports.prepare_openvino(True, int8=True), context.warm_up
    )
    (timing,) = time_interleaved([case], context.warm_up, 1)
    assert build_timing_row(timing) == {"Case": "NNCF", "Note": f"not installed: {library}"}


@pytest.mark.slow
def test_paper_table_has_measured_errors_for_any_trained_model(context, tmp_path, monkeypatch):
    """The model is of a new architecture, and has weights but no graphs."""
    directory = shutil.copytree(open_model("hanet-lite").directory, tmp_path / "model")
    card = json.loads((directory / "model.json").read_text())
    monkeypatch.setitem(ARCHITECTURES, "new-network", ARCHITECTURES[card["architecture"]])
    card |= {"architecture": "new-network", "variants": {}, "drift": {}}
    (directory / "model.json").write_text(json.dumps(card))
    networks = {name: baselines._PAPER_NETWORKS[name] for name in ("csrnet", "prm")}
    monkeypatch.setattr(baselines, "_PAPER_NETWORKS", networks)
    table, _ = baselines.time_paper_baselines(
        BenchmarkContext(context.plan, context.dataset, tmp_path, [directory])
    )
    errors = {row["Case"]: row.get("Measured MAE") for row in table.rows}
    expected = pytest.approx(errors["hanet-lite through headtally"], rel=0.05)
    assert errors["new-network through headtally"] == expected
    assert errors["CSRNet"] is None


def test_every_pass_at_the_paper_mix_does_the_same_work(context):
    calls = []

    class Recorder(BackendWrapper):
        def after_run(self, graph, inputs, device_outputs, outputs):
            calls.append((graph, len(inputs["image"])))

    counter = context.get_model("prm-lite").create_counter()
    count, _ = prepare_paper_mix(Counter(counter.card, Recorder(counter.backend)))
    passes = []
    for _ in range(3):
        list(count(context.sample_images("all")))
        passes.append(sorted(calls))
        calls.clear()
    assert passes[0] == passes[1] == passes[2]
    assert {graph for graph, _ in passes[0]} == {"classify", "count"}


def test_each_target_is_held_against_the_right_stock_case(context):
    timings = [
        Timing(name, kind, 1, 1, precision, passes=[seconds] * 2)
        for name, kind, precision, seconds in [
            ("headtally", "ours", "int8 (openvino)", 5),
            ("headtally, `--precision int8 --no-verify`", "ours", "int8 (openvino)", 4),
            ("headtally, `--precision fp32 --no-verify`", "ours", "fp32 (openvino)", 8),
            ("Eager PyTorch", "default", "fp32", 20),
            ("OpenVINO, throughput mode", "tuned", "fp32", 6),
            ("OpenVINO, NNCF", "tuned", "int8 and fp32", 5),
            (runtimes.NANO_CASE, "ours", "int8 (openvino)", 2),
        ]
    ]
    checks = runtimes._check_targets(context, "hanet-lite", "", timings, include_first_pass=False)
    assert [(check.what.split(",")[0], check.figure.median, check.met) for check in checks] == [
        ("hanet-lite", 4, True),
        ("hanet-nano", 2.5, True),
        ("hanet-lite", 1.25, True),
        ("hanet-lite", 0.75, False),
    ]


def test_unreadable_file_fails_the_case(counter, tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(HeadtallyError, match="empty"):
        list(prepare_counter(counter)[0]([tmp_path / "empty.jpg"]))


def test_csrnet_has_published_gmacs(context):
    assert count_gmacs(context, "csrnet", context.write_mosaic((864, 576))) == pytest.approx(
        206, abs=0.5
    )


def test_peak_memory_excludes_parent_process():
    small, large = (
        measure_process([sys.executable, "-S", "-c", f"b'x' * {size}"], 1, os.environ)[1]
        for size in (1, 10**8)
    )
    assert small < 50
    assert large - small == pytest.approx(100, abs=10)
