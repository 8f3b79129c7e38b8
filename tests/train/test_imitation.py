from dataclasses import replace

import numpy as np
import pytest
import torch

from headtally.errors import HeadtallyError
from headtally.media.synthetic import draw_crowd
from headtally.modelcard import open_model
from headtally.models.serialization import load_network
from headtally.train.crops import Crop, CropSampler
from headtally.train.distillation import compute_unexplained_variance
from headtally.train.objectives import create_objective
from headtally.train.recipe import Crops, Loss, Recipe
from headtally.train.trainer import Trainer
from tests.train.small import CPU, MUON

UNLABELLED_CROWD = Crop(draw_crowd(256, 128), np.zeros((0, 2), np.float32))


def create_distillation_objective(student, teacher, **settings):
    model = open_model(student)
    recipe = Recipe(steps=1, loss=Loss(imitate=teacher, **settings))
    return create_objective(load_network(model), model.card, recipe, [])[0]


def test_empty_regions_contain_no_heads(spot_dataset):
    batch = CropSampler(
        spot_dataset.samples, Crops(size=64, batch=40, mosaic=1, empty=0.3), 0
    ).sample_batch(0)
    for crop in batch:
        for left, top, width, height in crop.empty_regions:
            offsets = crop.points - (left, top)
            assert not ((offsets >= 0) & (offsets < (width, height))).all(axis=1).any()
        assert len(crop.points) >= 4 - len(crop.empty_regions)
    assert 0 < sum(len(crop.empty_regions) for crop in batch) < 4 * len(batch)


def test_teacher_copy_has_loss_only_in_empty_regions():
    objective = create_distillation_objective("hanet-lite", "hanet-lite")
    right_half_empty = replace(UNLABELLED_CROWD, empty_regions=((128, 0, 128, 128),))
    with torch.no_grad():
        right_half_count = float(
            objective.network(torch.from_numpy(UNLABELLED_CROWD.pixels[None]))[..., 16:].sum()
        )
        assert right_half_count > 1
        assert float(objective(objective.prepare([UNLABELLED_CROWD]))) == pytest.approx(0, abs=1e-3)
        assert float(objective(objective.prepare([right_half_empty]))) == pytest.approx(
            right_half_count, rel=1e-3
        )


def test_teacher_weights_do_not_change():
    objective = create_distillation_objective("hanet-lite", "hanet-lite")
    before = {name: value.clone() for name, value in objective.teacher.state_dict().items()}
    Trainer(objective.network, objective, MUON, CPU).step(
        objective.prepare([UNLABELLED_CROWD, UNLABELLED_CROWD]), 0
    )
    assert all(torch.equal(before[n], value) for n, value in objective.teacher.state_dict().items())


@pytest.mark.parametrize("pair", [("hanet-lite", "prm-lite"), ("prm-lite", "hanet-lite")])
def test_distillation_rejects_patch_networks(pair):
    with pytest.raises(HeadtallyError, match=r"imitate .* density"):
        create_distillation_objective(*pair)


def test_labels_take_their_share_of_the_target():
    objective = create_distillation_objective("hanet-lite", "hanet-lite", labels=1.0)
    with torch.no_grad():
        count = float(objective.network(torch.from_numpy(UNLABELLED_CROWD.pixels[None])).sum())
        loss = float(objective(objective.prepare([UNLABELLED_CROWD])))
    assert count > 1
    assert loss == pytest.approx(count, rel=1e-3)


def test_unexplained_variance_is_the_share_of_independent_channels():
    generator = torch.Generator().manual_seed(0)
    features, noise = torch.randn(2, 4, 8, 32, 32, generator=generator)
    copied = 3 * features.flip(1) + 5
    assert compute_unexplained_variance(features, copied) == pytest.approx(0, abs=1e-4)
    assert compute_unexplained_variance(features, noise) == pytest.approx(1, abs=0.01)
    mixed = torch.cat([features, noise], dim=1)
    assert compute_unexplained_variance(features, mixed) == pytest.approx(0.5, abs=0.02)


def test_feature_loss_grows_when_the_students_features_differ():
    objectives = [
        create_distillation_objective("hanet-lite", "hanet-lite", features=weight)
        for weight in (0.0, 10.0)
    ]
    batch = objectives[0].prepare([UNLABELLED_CROWD])
    with torch.no_grad():
        assert float(objectives[1](batch)) < 0.2
        for objective in objectives:
            objective.network.backbone.stem[0].weight.neg_()
        assert float(objectives[1](batch) - objectives[0](batch)) > 2
