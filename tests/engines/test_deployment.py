"""The requirements and Dockerfiles in runtime/, and the runtime on a Jetson's library versions."""

import os
import re
import subprocess
import sys

import pytest

from headtally.settings import read_toml
from tests.engines.fixtures import ROOT, TOOLS

PROJECT = read_toml(ROOT / "pyproject.toml")["project"]


def read_requirements(target):
    lines = (ROOT / f"runtime/requirements-{target}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize(("target", "replaced"), [("gpu", "onnxruntime"), ("jetson", "opencv")])
def test_requirements_include_the_package_dependencies(target, replaced):
    listed = read_requirements(target)
    for needed in (*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["live"]):
        is_omitted = needed.startswith((replaced, "openvino"))  # only a CPU deployment needs it
        assert any(line.startswith(needed) for line in listed) != is_omitted


@pytest.mark.parametrize("target", ["gpu", "jetson"])
def test_dockerfile_copies_only_files_in_the_build_context(target):
    text = (ROOT / f"runtime/Dockerfile.{target}").read_text()
    included = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = {ROOT / name for line in re.findall(r"COPY (.+) \S+", text) for name in line.split()}
    assert copied <= {path for pattern in included for path in ROOT.glob(pattern)}
    assert copied >= {ROOT / name for name in (PROJECT["readme"], *PROJECT["license-files"])}


@pytest.mark.slow
@pytest.mark.parametrize(("python", "glibc"), [("3.10", "2_35"), ("3.12", "2_39")])
def test_jetson_requirements_resolve_to_wheels_without_replacing_jetpack_packages(python, glibc):
    command = [sys.executable, "-m", "uv", "pip", "compile", "runtime/requirements-jetson.txt"]
    command += ["--python-version", python, "--python-platform", f"aarch64-manylinux_{glibc}"]
    output = subprocess.check_output([*command, "--only-binary=:all:"], cwd=ROOT, timeout=300)
    pins = dict(re.findall(r"^(\S+)==(\S+)", output.decode(), re.MULTILINE))
    assert (pins["numpy"][:2], pins["cuda-bindings"][:3]) == ("1.", "12.")
    assert pins["onnxruntime"].startswith("1.20.") == (python == "3.10")
    assert [name for name in pins if re.search("tensorrt|opencv|torch|^nvidia", name)] == []


@pytest.mark.slow
def test_runtime_tests_pass_on_numpy_1_and_opencv_4():
    python = TOOLS / "jetson/bin/python"
    if not python.exists():
        pytest.skip("run .ci/engines to make an environment like a Jetson's")
    script = "import cv2, numpy; print(numpy.__version__[0], cv2.__version__[0])"
    assert subprocess.check_output([python, "-c", script], text=True, timeout=120) == "1 4\n"
    tests = [*ROOT.glob("tests/runtime/test_*.py"), "tests/media/test_images.py"]
    tests += ["tests/test_concurrency.py", "tests/output/test_heatmaps.py"]
    tests.append("tests/engines/test_shipped.py")
    command = [python, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", *tests]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ROOT}, check=True, timeout=900
    )
