"""The pretraining loop on a CPU. Its CUDA graphs and compilation need a GPU."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import headtally
from headtally.data import open_dataset
from headtally.models import create
from headtally.settings import build_settings, read_toml
from tests.data.files import write_camera_dataset
from tests.train.small import RECIPES
from train.pretrain.classifier import ClassifierRecipe, fit_head
from train.pretrain.publish import publish_model
from train.pretrain.recipe import CropRecipe, CropSource, PretrainingRecipe
from train.pretrain.run import PretrainingRun


def read_recipe(name, recipe_type=PretrainingRecipe):
    return build_settings(recipe_type, read_toml(RECIPES / f"pretrain/{name}.toml"), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe_name", "network"),
    [("teacher", "hanet-large"), ("students", "hanet-nano"), ("students", "prm-lite")],
)
def test_a_run_changes_the_weights_and_publishes_a_model(
    tmp_path, monkeypatch, recipe_name, network
):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # one second per iteration
    monkeypatch.setattr("train.pretrain.run.time", clock)
    data = write_camera_dataset(tmp_path / "spots")
    recipe = read_recipe(recipe_name)
    settings = replace(recipe.learners[network], batch_size=2, pretrained=False, ema_decay=0)
    crops = CropRecipe(256, (CropSource("", 1),))
    recipe = replace(recipe, seconds=3, crops=crops, learners={network: settings})
    if recipe.teacher:
        teacher = {k: v.contiguous() for k, v in create(recipe.teacher).state_dict().items()}
        safetensors.torch.save_file(teacher, tmp_path / f"{recipe.teacher}.safetensors")
    run = PretrainingRun(recipe, open_dataset(data), [], tmp_path)
    initial = {k: v.clone() for k, v in run._learners[0].average.named_parameters()}
    run.train()
    trained = safetensors.torch.load_file(tmp_path / f"{network}.safetensors")
    assert all(value.isfinite().all() for value in trained.values())
    assert sum(not torch.equal(trained[k], v) for k, v in initial.items()) > len(initial) / 2
    publish_model(tmp_path, network, data, tmp_path / "model", weights_only=True)
    counter = headtally.load(tmp_path / "model", backend="torch", verify=False)
    steps = json.loads((tmp_path / f"{network}.json").read_text())["steps"]
    assert counter.card.training.steps == steps > 0


def test_the_screen_recipe_is_valid():
    assert list(read_recipe("screen").learners) == ["screen"]


def test_the_classifier_head_separates_tokens():
    torch.manual_seed(0)
    has_head = torch.rand(500) < 0.3
    tokens, head = torch.randn(500, 8) + 2 * has_head[:, None], torch.nn.Linear(8, 1)
    recipe = replace(read_recipe("classifier", ClassifierRecipe), steps=200, learning_rate=0.05)
    fit_head(head, tokens, has_head, recipe)
    assert ((head(tokens)[:, 0] > 0) == has_head).float().mean() > 0.9
