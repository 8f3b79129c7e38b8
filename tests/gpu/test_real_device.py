"""Tests on a real GPU, for `make test-gpu`. They need runtime/requirements-{gpu,jetson}.txt.

A backend whose package is missing is skipped; one that is installed must work. With
HEADTALLY_DATA set the images are ShanghaiTech's, else synthetic.
"""

import gc
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import headtally
from headtally.backends.cuda import bindings
from headtally.backends.cuda.imports import import_required
from headtally.backends.onnxruntime_cuda import ort
from headtally.backends.tensorrt.trtexec import build_trtexec_command
from headtally.backends.tensorrt.versions import Version
from headtally.engines.compiler import compile_model
from headtally.engines.planning import copy_model, plan_engine_files
from headtally.engines.verifier_compiler import compile_verifier
from headtally.media.images import read_image
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import MAX_DRIFT, list_shipped_models, open_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("HEADTALLY_GPU"), reason="run by `make test-gpu`"),
]
each_precision = pytest.mark.parametrize("precision", ["fp32", "fp16"])
requires_tensorrt = pytest.mark.skipif(
    not find_spec("tensorrt"), reason="TensorRT is not installed"
)


@pytest.fixture(scope="module")
def images():
    """Images of varying size, then enough of one size to trigger CUDA graph capture."""
    frames = [draw_crowd(640, 360, seed) for seed in range(8)]
    if root := os.environ.get("HEADTALLY_DATA"):
        paths = sorted(Path(root).glob("ShanghaiTech/part_A/test_data/images/*.jpg"))
        return [*map(read_image, paths[:16]), *frames]
    return [draw_crowd(331, 277), draw_crowd(2200, 900), draw_crowd(40, 33), *frames]


@pytest.fixture(params=list_shipped_models())
def model(request, tmp_path):
    return copy_model(open_model(request.param), tmp_path / "model")


def assert_counts_match_cpu(model, backend, precision, images):
    reference = headtally.load(model.directory, backend="onnxruntime", precision="fp32")
    expected = np.array([reference.count(each).count for each in images])
    counter = headtally.load(model.directory, backend=backend, precision=precision)
    assert (counter.backend.name, counter.backend.precision) == (backend, precision)
    with ThreadPoolExecutor(4) as pool:
        result_sets = [map(counter.count, images), pool.map(counter.count, images)]
        for results in (*result_sets, counter.count_many(images)):
            errors = np.abs([each.count for each in results] - expected)
            assert errors.mean() <= MAX_DRIFT * expected.mean()


@requires_tensorrt
@each_precision
@pytest.mark.parametrize("size", [None, (640, 360)])
def test_compiled_engines_match_the_cpu(model, images, precision, size):
    compile_model(model, precision=precision, size=size)
    assert len(compile_verifier(model)) == 2
    assert_counts_match_cpu(model, "tensorrt", precision, images[-8:] if size else images)


@each_precision
def test_trtexec_engines_match_the_cpu(model, images, precision):
    if not (program := shutil.which("trtexec") or shutil.which("/usr/src/tensorrt/bin/trtexec")):
        pytest.skip("trtexec is not installed")
    for file in plan_engine_files(model, precision, None):
        arguments = shlex.split(
            build_trtexec_command(file, Version.parse(import_required("tensorrt").__version__))
        )
        subprocess.run([program, *arguments[1:]], check=True)
    assert_counts_match_cpu(model, "tensorrt", precision, images)


@each_precision
@pytest.mark.parametrize("backend", ["onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda"])
def test_other_gpu_backends_match_the_cpu(model, images, backend, precision):
    if backend == "torch-cuda":
        pytest.importorskip("headtally.models")
    elif "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    elif "tensorrt" in backend and not pytest.importorskip("tensorrt").__version__.startswith(
        "10."
    ):
        pytest.skip("the provider needs TensorRT 10")
    assert_counts_match_cpu(model, backend, precision, images)


@requires_tensorrt
def test_truncated_engine_gives_one_message(model, run_cli):
    file = compile_model(model, precision="fp32")[0]
    file.path.write_bytes(file.path.read_bytes()[:-1000])
    process = run_cli("count", __file__, "--model", model.directory)
    assert (process.returncode, process.stdout, "truncated" in process.stderr) == (2, "", True)


@requires_tensorrt
def test_device_memory_is_stable_across_counters(model, images):
    compile_model(model, precision="fp32")
    free_bytes = []
    for _ in range(6):
        list(headtally.load(model.directory).count_many(images))
        gc.collect()
        free_bytes.append(bindings.cudart.cudaMemGetInfo()[1])
    assert free_bytes[1] - free_bytes[-1] < 64 << 20
