"""Selection of the objective for a network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.geometry.patches import PATCH_SIZE
from headtally.modelcard import ModelCard, open_model
from headtally.models import Network
from headtally.models.hanet import CascadeNetwork, HANetLite
from headtally.models.prm import PRM
from headtally.models.serialization import load_network
from headtally.train.distillation import ImitationObjective
from headtally.train.losses import DensityObjective, Objective
from headtally.train.patch_loss import PatchObjective, compute_max_patch_count
from headtally.train.recipe import Recipe


def create_objective(
    network: Network, card: ModelCard, recipe: Recipe, samples: Sequence[Sample]
) -> tuple[Objective, ModelCard]:
    """Return the objective, and `card` updated with statistics of the training `samples`."""
    if not isinstance(network, PRM):
        if not recipe.loss.imitate:
            return DensityObjective(network, recipe.loss), card
        teacher = load_network(open_model(recipe.loss.imitate))
        if isinstance(teacher, PRM) or teacher.stride != network.stride:
            raise HeadtallyError(f"imitate must name a density model of stride {network.stride}")
        if recipe.loss.features and not all(
            isinstance(each, CascadeNetwork) for each in (network, teacher)
        ):
            raise HeadtallyError("loss.features requires the model and imitate to be HANets")
        return ImitationObjective(network, recipe.loss, teacher), card
    if recipe.loss.imitate:
        raise HeadtallyError("imitate requires a density network, but PRM counts patches")
    if recipe.crops.size != PATCH_SIZE:
        raise HeadtallyError(f"PRM trains on patches: set crops.size to {PATCH_SIZE}")
    if recipe.loss.teacher and recipe.start != "trained":
        _copy_teacher_stems(network, recipe.loss.teacher)
    # A trained classifier keeps the thresholds that it learned.
    cc_max = card.cc_max or float(compute_max_patch_count(samples))
    return PatchObjective(network, recipe.loss, cc_max), replace(card, cc_max=cc_max)


def _copy_teacher_stems(network: PRM, name: str) -> None:
    teacher = load_network(open_model(name))
    if not isinstance(teacher, HANetLite) or network.settings.stem != "mobile":
        raise HeadtallyError(
            'loss.teacher must be a hanet-lite, and requires settings.stem = "mobile"'
        )
    for stem in network.backbone.values():
        stem.load_state_dict(teacher.backbone.first_layers().state_dict())
