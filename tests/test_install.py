"""The package as users get it: built, installed outside the checkout, and run with no network."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from headtally.media.synthetic import draw_crowd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
OLDEST_PYTHON = ROOT / ".tools/python3.10/bin/python"
CLEAN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
OFFLINE_SCRIPT = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("attempted network access", file=sys.stderr)
        raise SystemExit(9)
sys.addaudithook(refuse)
from headtally.cli import main
main()
"""


def run_checked(*command, **options):
    process = subprocess.run(
        command, capture_output=True, text=True, env=CLEAN_ENVIRONMENT, **options
    )
    assert process.returncode == 0, process.stderr
    return process


def run_uv(*arguments):
    run_checked(sys.executable, "-m", "uv", *arguments)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_counts_outside_the_checkout(route, tmp_path, counter):
    if route == "wheel":
        base = OLDEST_PYTHON if OLDEST_PYTHON.exists() else "3.10"
        run_uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
        assert package.stat().st_size < 70e6
    else:
        base, package = sys.executable, f"headtally @ git+{ROOT.as_uri()}"
    run_uv("venv", "--python", base, tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run_uv("pip", "install", "--python", python, package)
    if route == "wheel":  # as on a Jetson
        run_uv("pip", "uninstall", "--python", python, "openvino")
    Image.fromarray(draw_crowd(320, 240)).save(tmp_path / "scene.png")
    arguments = ("count", "scene.png", "--format", "jsonl", "--heatmaps", "maps")

    process = run_checked(python, "-c", OFFLINE_SCRIPT, *arguments, cwd=tmp_path)

    assert "network" not in process.stderr
    assert ("on openvino" in process.stderr) == (route == "git" and platform.machine() == "x86_64")
    expected = counter.count(tmp_path / "scene.png").count
    assert json.loads(process.stdout)["count"] == pytest.approx(expected, rel=0.03)
    assert (tmp_path / "maps/scene.heatmap.jpg").is_file()
    run_checked(tmp_path / "venv/bin/headtally", *arguments, "--model", "prm-lite", cwd=tmp_path)
    train_process = subprocess.run(
        [python, "-m", "headtally", "train", "."],
        capture_output=True,
        text=True,
        env=CLEAN_ENVIRONMENT,
        cwd=tmp_path,
    )
    assert train_process.returncode == 2
    assert "[train]" in train_process.stderr
