"""Objectives: a network and its loss, as the single module that a training step calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.data.targets import build_density_target, compute_adaptive_sigmas
from headtally.models import Network
from headtally.train.crops import Crop
from headtally.train.recipe import Loss

Batch: TypeAlias = dict[str, Tensor]
"""Inputs and targets by name."""


class Objective(nn.Module):
    """Maps a batch to its loss, summed over cells and averaged over inputs."""

    def prepare(self, crops: Sequence[Crop]) -> Batch:
        """Build inputs and targets. Uses no weights, and runs in prefetch threads."""
        raise NotImplementedError


class DensityObjective(Objective):
    def __init__(self, network: Network, settings: Loss) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    def prepare(self, crops: Sequence[Crop]) -> Batch:
        return {
            "images": stack_images(crops),
            "density": stack_maps([*map(self._build_target, crops)]),
        }

    def forward(self, batch: Batch) -> Tensor:
        return compute_density_loss(self.network(batch["images"]), batch["density"], self.settings)

    def _build_target(self, crop: Crop) -> NDArray[np.float32]:
        height, width = crop.pixels.shape[:2]
        sigma = self.settings.sigma
        sigmas = compute_adaptive_sigmas(crop.points, sigma) if self.settings.adaptive else sigma
        return build_density_target(crop.points, width, height, self.network.stride, sigmas)


def stack_images(crops: Sequence[Crop]) -> Tensor:
    return torch.from_numpy(np.stack([crop.pixels for crop in crops]))


def stack_maps(maps: Sequence[NDArray[np.float32]]) -> Tensor:
    return torch.from_numpy(np.stack(maps))[:, None]


def compute_density_loss(density: Tensor, target: Tensor, settings: Loss) -> Tensor:
    """Return the loss between two N x 1 x H x W maps, summed over cells and averaged over N."""
    if settings.kind == "poisson":  # the deviance, so that a perfect map scores 0
        log_ratio_term = torch.xlogy(target, target) - target * torch.log(density + 1e-20)
        loss = (density - target + log_ratio_term).sum()
    else:
        loss = (density - target).square().sum()
    for block_size in (4, 8, 16) if settings.blocks else ():
        error = F.avg_pool2d(density - target, block_size, ceil_mode=True, divisor_override=1)
        costs = F.smooth_l1_loss(
            error, torch.zeros_like(error), reduction="none", beta=settings.slack
        )
        loss = loss + settings.blocks * costs.sum()
    return loss / len(density)
