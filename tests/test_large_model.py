"""hanet-large, whose weights are in the repository and whose graphs come from `export`."""

import json
from pathlib import Path

import pytest

import headtally
from headtally.data import open_dataset
from headtally.modelcard import open_model
from headtally.settings import build_settings, read_toml
from headtally.train.plan import plan_run
from tests.train.small import RECIPES
from train.pretrain.recipe import PretrainingRecipe

WEIGHTS = Path(__file__).parents[1] / "weights/hanet-large"


@pytest.mark.parametrize(
    "arguments",
    [
        ("count", __file__, "--model", "hanet-large"),
        ("count", __file__, "--model", WEIGHTS),
        ("compile", WEIGHTS),
        ("export", "hanet-large"),
        ("train", ".", "--model", "hanet-large"),
    ],
)
def test_without_an_export_the_error_names_the_command(run_cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    process = run_cli(*arguments, in_process=True)
    assert process.returncode == 2
    assert "weights/hanet-large --output" in process.stderr


def test_the_committed_recipe_is_the_one_on_its_card():
    recipe, made = (
        build_settings(PretrainingRecipe, values, "the recipe")
        for values in (
            read_toml(RECIPES / "pretrain/teacher.toml"),
            open_model(WEIGHTS).card.training.recipe,
        )
    )
    assert recipe == made


@pytest.mark.slow
def test_the_export_counts_on_each_cpu_backend(run_cli, data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    process = run_cli("export", WEIGHTS, "--output", "hanet-large", in_process=True)
    assert process.returncode == 0, process.stderr
    assert plan_run(None, "hanet-large").start == "trained"
    samples = open_dataset(data_directory / "ShanghaiTech/part_A").split("val")
    sample = min(samples, key=lambda each: each.image.stat().st_size)
    options = ("--model", "hanet-large", "--format", "jsonl")
    row = json.loads(run_cli("count", sample.image, *options, in_process=True).stdout)
    assert row["count"] == pytest.approx(sample.count, rel=0.2)
    for backend in ("onnxruntime", "torch"):
        result = headtally.load("hanet-large", backend=backend).count(sample.image)
        assert result.count == pytest.approx(row["count"], rel=0.01)
