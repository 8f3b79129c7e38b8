"""Small recipes and trainers whose runs take about a second."""

from dataclasses import replace
from pathlib import Path

import torch

from headtally.models import create
from headtally.train.losses import DensityObjective
from headtally.train.recipe import Crops, Loss, Optimiser, Recipe
from headtally.train.trainer import Trainer

CPU = torch.device("cpu")
RECIPES = Path(__file__).parents[2] / "train" / "recipes"
MUON = Optimiser("muon", rate=1e-3, warmup_steps=2, average=0.5, frozen=("backbone.stem",))
FINE_TUNING = Recipe(
    start="trained", steps=4, validate_every=2, crops=Crops(size=64, batch=2), optimiser=MUON
)


def create_trainer(settings, is_distributed=False):
    torch.manual_seed(0)
    network = create("hanet-lite", scales=[1, 2])
    return Trainer(network, DensityObjective(network, Loss()), settings, CPU, is_distributed)


def flatten_weights(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def replace_learning_rate(recipe, rate):
    return replace(recipe, optimiser=replace(recipe.optimiser, rate=rate))
