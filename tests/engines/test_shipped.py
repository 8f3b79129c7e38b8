"""Compiles and runs the shipped models on the fake device, without PyTorch as on a Jetson."""

import json
import subprocess
import sys

import pytest
from PIL import Image

import headtally
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import DEFAULT_MODEL, SHIPPED_DIRECTORY, list_shipped_models, open_model


@pytest.mark.parametrize("name", list_shipped_models())
def test_shipped_model_compiles_into_the_cache_and_auto_selects_it(trt, run_cli, tmp_path, name):
    before, image = sorted(SHIPPED_DIRECTORY.rglob("*")), tmp_path / "crowd.png"
    Image.fromarray(draw_crowd(250, 200)).save(image)
    has_verifier = name == DEFAULT_MODEL  # its engines are the same for every model, and slow here
    options = ("--size", "250x200", "--verify" if has_verifier else "--no-verify")
    process = run_cli("compile", name, *options, in_process=True)
    assert process.returncode == 0, process.stderr
    assert sorted(SHIPPED_DIRECTORY.rglob("*")) == before
    engines = list((tmp_path / "cache").rglob("*.engine"))
    assert len(engines) == len(open_model(name).card.variants["fp32"].hashes) + 2 * has_verifier

    trt.cuda.calls.clear()
    process = run_cli("count", image, "--model", name, "--format", "jsonl", in_process=True)
    expected = headtally.load(name, backend="onnxruntime", precision="fp32").count(image).count
    assert (process.returncode, json.loads(process.stdout)["count"]) == (
        0,
        pytest.approx(expected, rel=0.01, abs=0.1),
    )
    assert trt.cuda.calls["bytes up"] >= 250 * 200 * 3


def test_the_modules_that_count_with_an_engine_do_not_import_onnxruntime():
    script = """
import sys
sys.modules["onnxruntime"] = None
import headtally.backends.tensorrt.backend, headtally.verifier.engine_files
from headtally.cli import main
main(["count", "--help"])
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
