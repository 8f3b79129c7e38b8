"""The losses of the density networks and of the verifier."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.models.hanet import CascadeNetwork
from headtally.models.layers import conv_bn_relu
from headtally.train.losses import Batch

from .sampler import HEAD_MAP_STRIDE

_SIGMA = 3.0  # pixels
_BLOCK_SIZES = (4, 8, 16, 32)  # cells
_PEOPLE_WEIGHT = 4.0  # removing a person is worse than keeping a false one


class BatchObjective(nn.Module):
    """Called on a prepared batch, it returns the loss."""

    network: nn.Module

    def prepare(self, batch: Batch) -> Batch:
        """Derive the inputs and targets that need no gradient."""
        return batch


def compute_density_target(heads: Tensor, stride: int) -> Tensor:
    """Blur a head map and sum it into cells of `stride` pixels. The total is unchanged."""
    axis = torch.arange(heads.shape[2], device=heads.device) * HEAD_MAP_STRIDE
    blur = (-0.5 * ((axis[:, None] - axis) / _SIGMA) ** 2).softmax(0)
    pooling = torch.unflatten(blur, 0, (-1, stride // HEAD_MAP_STRIDE)).sum(1)
    return pooling @ heads @ pooling.T


def compute_density_loss(density: Tensor, target: Tensor) -> Tensor:
    """The Poisson deviance plus block count errors, with less weight per head in dense crops."""
    error = density - target
    deviance = error + torch.xlogy(target, target) - target * torch.log(density + 1e-20)
    loss = deviance.sum((1, 2, 3))
    for block_size in _BLOCK_SIZES:
        sums = F.avg_pool2d(error, min(block_size, error.shape[2]), divisor_override=1)
        costs = F.smooth_l1_loss(sums, torch.zeros_like(sums), reduction="none", beta=2.0)
        loss = loss + 0.3 * costs.sum((1, 2, 3))
    # A weight from the labels would favour crops with fewer labels, and so bias counts downward.
    return (loss * (200 / (density.detach().sum((1, 2, 3)) + 100)).sqrt()).mean()


class DensityObjective(BatchObjective):
    """The density loss and, given a teacher's features, their error after a learned projection."""

    network: CascadeNetwork

    def __init__(self, network: CascadeNetwork, example: Batch) -> None:
        super().__init__()
        self.network = network
        if "deep_features" in example:
            with torch.no_grad():
                deep, head = network.eval().extract_features(example["image"][:1].cpu())
            width = example["deep_features"].shape[1]
            self.deep_projection = nn.Sequential(
                nn.AvgPool2d(deep.shape[2] // example["deep_features"].shape[2]),
                conv_bn_relu(deep.shape[1], width, 1),
                nn.Conv2d(width, width, 1),
            )
            self.head_projection = nn.Conv2d(head.shape[1], example["head_features"].shape[1], 1)

    def forward(self, batch: Batch) -> Tensor:
        deep, head = self.network.extract_features(batch["image"])
        loss = compute_density_loss(self.network.compute_density(head), batch["density"])
        if "deep_features" in batch:
            for projected, expected in (
                (self.deep_projection(deep), batch["deep_features"]),
                (self.head_projection(head), batch["head_features"]),
            ):
                error = F.mse_loss(projected.float(), expected.float())
                loss = loss + batch["feature_weight"] * error
        return loss


class ScreenObjective(BatchObjective):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        logits = self.network(batch["image"]).float()
        return compute_verifier_loss(logits, *label_cells(batch, logits.shape[2]))


def label_cells(batch: Batch, side: int) -> tuple[Tensor, Tensor]:
    """Return which cells of a `side` x `side` grid hold a head, and which show only negatives.

    The remaining cells of crowd images have no label: they hold bodies and unmarked far people.
    """
    has_head = F.adaptive_max_pool2d(batch["heads"], side) > 0.2
    return has_head, F.adaptive_max_pool2d(1 - batch["is_negative"], side) == 0


def compute_verifier_loss(logits: Tensor, has_head: Tensor, is_empty: Tensor) -> Tensor:
    loss = _PEOPLE_WEIGHT * has_head * F.softplus(-logits) + is_empty * F.softplus(logits)
    return 100 * loss.mean()
