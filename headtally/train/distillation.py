"""The objective of a network that learns from another network."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from headtally.models import Network
from headtally.models.hanet import CascadeNetwork
from headtally.train.crops import Crop
from headtally.train.losses import Batch, DensityObjective, compute_density_loss, stack_maps
from headtally.train.recipe import Loss

_RIDGE = 1e-3


class ImitationObjective(DensityObjective):
    """The target blends the labels with the teacher's density, which is zero in empty crops."""

    def __init__(self, network: Network, settings: Loss, teacher: Network) -> None:
        super().__init__(network, settings)
        self.teacher = teacher.eval().requires_grad_(False)

    def prepare(self, crops: Sequence[Crop]) -> Batch:
        foreground = stack_maps([*map(self._build_foreground_mask, crops)])
        return super().prepare(crops) | {"foreground": foreground}

    def forward(self, batch: Batch) -> Tensor:
        density, features = self._run_network(self.network, batch["images"])
        taught, expected_features = self._run_network(self.teacher, batch["images"])
        target = (taught * batch["foreground"]).lerp(batch["density"], self.settings.labels)
        feature_loss = sum(map(compute_unexplained_variance, features, expected_features))
        loss = compute_density_loss(density, target, self.settings)
        return loss + self.settings.features * feature_loss

    def _run_network(self, network: Network, images: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the density, and the feature maps that are compared."""
        if not self.settings.features:
            return network(images), ()
        assert isinstance(network, CascadeNetwork)
        features = network.extract_features(images)
        return network.compute_density(features[-1]), features

    def _build_foreground_mask(self, crop: Crop) -> NDArray[np.float32]:
        mask, stride = np.ones(crop.pixels.shape[:2], np.float32), self.network.stride
        for left, top, width, height in crop.empty_regions:
            mask[top:, left:][:height, :width] = 0
        return mask[::stride, ::stride]


def compute_unexplained_variance(features: Tensor, expected: Tensor) -> Tensor:
    """Return 1 - R² of the best linear map between the channels of two N x C x H x W maps.

    The map is solved for each batch, so it has no weights to train or to checkpoint.
    """
    with torch.autocast(features.device.type, enabled=False):
        expected = F.adaptive_avg_pool2d(expected, (features.shape[2], features.shape[3]))
        inputs, targets = (
            (each - each.mean((0, 2, 3), keepdim=True)).movedim(1, -1).flatten(0, 2)
            for each in (features.float(), expected.float())
        )
        with torch.no_grad():  # at the optimum, the loss has no gradient through the map
            gram = inputs.T @ inputs
            gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-6)
            projection = torch.linalg.solve(gram, inputs.T @ targets)
        return F.mse_loss(inputs @ projection, targets) / (targets.square().mean() + 1e-6)
