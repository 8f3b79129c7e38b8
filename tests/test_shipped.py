"""The shipped weights keep the accuracy that docs/models.md gives them."""

import json
from dataclasses import replace

import pytest

import headtally
from headtally.media.video import read_frames
from headtally.modelcard import list_shipped_models, open_model
from headtally.settings import build_settings
from headtally.train.recipe import Recipe, read_recipe
from tests.train.small import RECIPES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "part", "images", "most"),
    [
        ("hanet-lite", "A", 182, 68),
        ("hanet-lite", "B", 316, 9),
        ("hanet-nano", "A", 182, 77),
        ("hanet-nano", "B", 316, 11),
        ("prm-lite", "A", 182, 80),
    ],
)
def test_the_error_on_shanghaitech(run_cli, data_directory, model, part, images, most):
    done = run_cli(
        "evaluate",
        data_directory / f"ShanghaiTech/part_{part}",
        "--model",
        model,
        "--format",
        "json",
    )
    scores = json.loads(done.stdout)
    assert scores["images"] == images
    assert 0 < scores["mae"] <= most


@pytest.mark.parametrize("name", list_shipped_models())
def test_a_landscape_is_no_crowd(name, data_directory):
    assert headtally.load(name).count(data_directory / "exif/Landscape_1.jpg").count < 10


def test_a_few_people_close_by_are_no_crowd(counter, data_directory):
    frames = read_frames(str(data_directory / "video/one-by-one-person-detection.mp4"), every=2)
    assert max(each.count for each in counter.count_many(f.pixels for f in frames)) <= 5


@pytest.mark.parametrize("name", list_shipped_models())
def test_it_comes_with_every_precision_and_its_drift(name):
    card = open_model(name).card
    assert sorted(card.variants) == ["fp16", "fp32", "int8"]
    assert sorted(card.drift) == ["fp16", "int8"]


@pytest.mark.parametrize("name", list_shipped_models())
def test_the_committed_recipe_is_the_one_on_its_card(name):
    recipe = read_recipe(RECIPES / f"{name}.toml")
    made = build_settings(Recipe, open_model(name).card.training.recipe, "the card")
    assert recipe == replace(made, model=name)
