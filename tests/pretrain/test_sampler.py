import numpy as np
import pytest
import torch

from train.pretrain.atlas import ImageAtlas, TrainingImage
from train.pretrain.objectives import compute_density_target
from train.pretrain.recipe import CropRecipe, CropSource
from train.pretrain.sampler import HEAD_MAP_STRIDE, CropSampler


def create_sampler(scale, **layout):
    """White squares mark the heads of a black image. The only negative is grey."""
    points = np.mgrid[40:400:80, 40:300:80].reshape(2, -1).T
    pixels = np.zeros((300, 400, 3), np.uint8)
    for x, y in points:
        pixels[y - 10 : y + 10, x - 10 : x + 10] = 255
    images = [
        TrainingImage("crowd", pixels, points.astype(np.float32)),
        TrainingImage("empty", np.full((200, 200, 3), 100, np.uint8), np.zeros((0, 2), np.float32)),
    ]
    recipe = CropRecipe(128, (CropSource("crowd", 3, scale), CropSource("empty", 1)), **layout)
    torch.manual_seed(0)
    sampler = CropSampler(ImageAtlas(images, torch.device("cpu")), recipe, 16)
    sampler._augment = lambda image: image.clamp(0, 255)
    return sampler


@pytest.mark.parametrize("scale", [(1, 1), (0.25, 0.5), (0.7, 2.0)])
@pytest.mark.parametrize("layout", [{}, {"mosaic": 1}, {"overlay": 1, "reflect": True}])
def test_targets_follow_the_heads_through_every_transform(scale, layout):
    batch = create_sampler(scale, **layout).sample_batch()
    heads = batch["heads"][:, 0]
    brightness = batch["image"][:, ::HEAD_MAP_STRIDE, ::HEAD_MAP_STRIDE, 0]
    assert heads.sum() > 5
    assert heads[brightness > 200].sum() > 0.85 * heads.sum()  # the rest is at a layer's edge
    is_grey = batch["image"][:, 4::8, 4::8, 0] == 100
    assert batch["is_negative"][:, 0][is_grey].mean() > 0.98
    totals = compute_density_target(batch["heads"], 8).sum((1, 2, 3))
    assert totals.numpy() == pytest.approx(heads.sum((1, 2)).round().numpy(), abs=1e-3)
