"""A network and a backend each take one file and one registry entry."""

import importlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import headtally
from headtally.backends.registry import BACKENDS, BackendSpec
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import Training, open_model
from headtally.models import ARCHITECTURES
from headtally.models.serialization import load_network

SCENE = draw_crowd(75, 50)


@pytest.fixture
def toy_model(run_cli, monkeypatch, tmp_path):
    """Register both toys, and export the network through the command line."""
    monkeypatch.setitem(BACKENDS, "toy", BackendSpec("tests.extending.toy_backend", "cpu"))
    importlib.import_module("tests.extending.toy_network")
    torch.manual_seed(0)
    process = run_cli("export", "toy", "--output", tmp_path / "model", in_process=True)
    assert process.returncode == 0, process.stderr
    model = open_model(tmp_path / "model")
    replace(
        model, card=replace(model.card, training=Training("none", "none", 0, 0, {}))
    ).write_card()
    yield model
    del ARCHITECTURES["toy"], sys.modules["tests.extending.toy_network"]


@pytest.mark.parametrize("backend", ["toy", "auto", "onnxruntime", "torch"])
def test_toy_network_counts_and_its_second_output_reaches_the_result(
    toy_model, run_cli, tmp_path, backend
):
    with torch.no_grad():
        density, confidence = load_network(toy_model).compute_outputs(torch.tensor(SCENE[None]))
    path = tmp_path / "scene.png"
    Image.fromarray(SCENE).save(path)
    options = ("--model", toy_model.directory, "--backend", backend, "--format", "jsonl")

    process = run_cli("count", path, *options, in_process=True)
    result = headtally.load(toy_model.directory, backend=backend).count(path)

    assert process.returncode == 0, process.stderr
    assert backend == "auto" or f"toy on {backend} " in process.stderr
    assert density.sum() > 1
    assert json.loads(process.stdout)["count"] == pytest.approx(density.sum().item(), abs=0.06)
    np.testing.assert_allclose(result.maps["confidence"], confidence[0, 0], atol=1e-4)


@pytest.mark.parametrize("name", ["toy_network.py", "toy_backend.py"])
def test_documentation_shows_the_tested_code(name):
    code = Path(__file__).with_name(name).read_text().split("\n\n", 1)[1]
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    assert code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
