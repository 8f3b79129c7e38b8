from dataclasses import replace
from pathlib import Path

import pytest
import torch

from headtally import train
from headtally.errors import HeadtallyError
from headtally.modelcard import open_model
from headtally.models import create
from headtally.models.serialization import build_model_card
from headtally.train.crops import CropSampler
from headtally.train.objectives import create_objective
from headtally.train.plan import plan_run
from headtally.train.recipe import read_recipe
from headtally.train.trainer import Trainer
from tests.data.files import write_text
from tests.train.small import CPU, RECIPES, flatten_weights

RECIPE_PATHS = [
    *sorted(path for path in RECIPES.rglob("*.toml") if path.parent.name != "pretrain"),
    *sorted(Path(train.__file__).parent.glob("*.toml")),
]


@pytest.mark.slow
@pytest.mark.parametrize("path", RECIPE_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_recipe_gives_every_weight_a_gradient(spot_dataset, path):
    recipe = read_recipe(path)
    if recipe.loss.teacher:
        recipe = replace(recipe, loss=replace(recipe.loss, teacher="hanet-lite"))
    recipe = replace(recipe, crops=replace(recipe.crops, backgrounds=""))
    parts = {mix.part for mix in recipe.crops.mix}
    samples = [replace(sample, part=part) for part in parts for sample in spot_dataset.samples]
    torch.manual_seed(0)
    network = create(recipe.model, **recipe.settings)
    objective, _ = create_objective(
        network, build_model_card(recipe.model, network), recipe, samples
    )
    trainer, initial_weights = (
        Trainer(network, objective, recipe.optimiser, CPU),
        flatten_weights(network),
    )
    crop = CropSampler(samples, replace(recipe.crops, batch=1), recipe.seed).sample_batch(0)
    assert trainer.step(objective.prepare(crop), 0) > 0
    assert not torch.equal(flatten_weights(network), initial_weights)
    unused_parameters = [
        n for n, p in network.named_parameters() if p.requires_grad and p.grad is None
    ]
    assert bool(unused_parameters) == (
        path.stem == "vacm-early-early"
    )  # which drops the late features


def test_recipes_are_distinct():
    assert len({repr(read_recipe(path)) for path in RECIPE_PATHS}) == len(RECIPE_PATHS) > 40


@pytest.mark.parametrize(
    ("name", "per_image", "size", "adaptive", "folds"),
    [
        ("shanghaitech-a", 4, 128, False, None),
        ("shanghaitech-b", 4, 256, False, None),
        ("ucf-cc-50", 8, 128, False, 5),
        ("ucf-qnrf", 8, 128, True, None),
    ],
)
def test_hanet_recipes_match_tables_1_and_2(name, per_image, size, adaptive, folds):
    recipe = read_recipe(RECIPES / f"hanet/{name}.toml")
    crops, optimiser = recipe.crops, recipe.optimiser
    assert (crops.per_image, crops.size, crops.batch) == (per_image, size, 8 * per_image)
    assert (recipe.loss.adaptive, recipe.folds) == (adaptive, folds)
    assert (optimiser.kind, optimiser.rate, optimiser.weight_decay) == ("sgd", 1e-4, 5e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps = 1\n[crops]\nbatchs = 2", "crops: unknown setting 'batchs'; try batch"),
        ("steps = 1\n[crops]\nflip = 2", "flip is a probability"),
        ("steps = 1\nfolds = 1", "folds must be 2 or more"),
        ("seed = 1", "set steps, epochs or minutes"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "other.toml"', r"cannot read .*other\.toml"),
        ("steps = 1\nmodel = hanet", "line 2"),
    ],
)
def test_invalid_recipe_error_names_the_problem(tmp_path, content, message):
    with pytest.raises(HeadtallyError, match=message):
        read_recipe(write_text(tmp_path / "mine.toml", content))


def test_default_recipe_depends_on_architecture():
    plans = [plan_run(None, model) for model in (None, "prm-lite", "hanet")]
    assert [(plan.model, plan.start, plan.crops.size, plan.minutes) for plan in plans] == [
        ("hanet-lite", "trained", 448, 5),
        ("prm-lite", "trained", 256, 5),
        ("hanet", "imagenet", 448, 5),
    ]


def test_options_override_recipe():
    path, directory = RECIPES / "lite/scales-1-2-3-6.toml", str(open_model("hanet-lite").directory)
    assert plan_run(path, pretrained=False).start == "random"
    plan = plan_run(path, directory, minutes=2, folds=3)
    assert (plan.model, plan.start, plan.minutes, plan.folds) == (directory, "trained", 2, 3)


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_minutes_must_be_positive_and_finite(minutes):
    with pytest.raises(HeadtallyError, match="--minutes must be above 0"):
        plan_run(None, minutes=minutes)
