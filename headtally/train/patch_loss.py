"""The PRM objective: the sum of classification, segmentation and count losses."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from headtally.data import Points, Sample
from headtally.data.targets import build_density_target
from headtally.geometry.patches import (
    HIGH,
    LOW,
    MEDIUM,
    PATCH_SIZE,
    VIEWS,
    classify_patch,
    get_view_indices,
)
from headtally.models.prm import PRM
from headtally.train.crops import Crop
from headtally.train.losses import Batch, Objective, compute_density_loss, stack_images, stack_maps
from headtally.train.recipe import Loss

HEAD_RADIUS = 8
"""The segmentation target is a disc of this many pixels round each head."""

# Per axis, the probability that a patch is truncated as at an image border.
_BORDER_PROBABILITY = 0.12
# The classifier errs near a threshold, so the counter must train on both sides of it.
_ROUTING_NOISE = 0.3
# The Poisson loss sums over cells, and would dominate the other two at the paper's weights of 1.
_LOSS_WEIGHTS = {"squared": (1, 1), "poisson": (5, 20)}


class PatchObjective(Objective):
    """Each patch is counted in one of its class's views, so that every step has one shape."""

    def __init__(self, network: PRM, settings: Loss, cc_max: float) -> None:
        super().__init__()
        self.network, self.settings, self.cc_max = network, settings, cc_max
        has_density_map = network.settings.align and settings.kind != "squared"
        self._stride = network.stride if has_density_map else PATCH_SIZE

    def prepare(self, crops: Sequence[Crop]) -> Batch:
        patches, rendered, views = zip(*map(self._sample_view, crops), strict=True)
        network_settings, sigma = self.network.settings, self.settings.sigma
        batch = {
            "patches": stack_images(patches),
            "classes": torch.tensor(
                [classify_patch(len(each.points), self.cc_max) for each in patches]
            ),
            "rendered": stack_images(rendered),
            "views": torch.tensor(views),
            "density": stack_maps(
                [
                    build_density_target(each.points, PATCH_SIZE, PATCH_SIZE, self._stride, sigma)
                    for each in rendered
                ]
            ),
        }
        # The branches that are segmented before the view joins see the patch as it is.
        early_branch_count = network_settings.stages[
            network_settings.branch_out
        ] * network_settings.vacm.startswith("early")
        for level in range(network_settings.branches):
            branch_inputs, cells = (
                patches if level < early_branch_count else rendered,
                PATCH_SIZE // self.network.stride >> level,
            )
            batch[f"mask {level}"] = stack_maps(
                [_build_head_mask(each.points, cells) for each in branch_inputs]
            )
        return batch

    def forward(self, batch: Batch) -> Tensor:
        network, views = self.network, batch["views"]
        scores, state = network.classify(batch["patches"])
        index = torch.arange(len(views), device=views.device)
        counts, late_masks = network.count(
            network.get_shared_features(state), batch["rendered"], index, views
        )
        class_weight, mask_weight = _LOSS_WEIGHTS[self.settings.kind]
        loss = self._compute_count_loss(counts, batch["density"])
        if scores is not None:
            loss = loss + class_weight * F.cross_entropy(scores, batch["classes"])
        for level, logits in enumerate(masks := state.masks + late_masks):
            mask_loss = F.binary_cross_entropy_with_logits(logits.float(), batch[f"mask {level}"])
            loss = loss + mask_weight * mask_loss / len(masks)
        return loss

    def _sample_view(self, crop: Crop) -> tuple[Crop, Crop, int]:
        """Return the patch, one of its views, and that view's index."""
        rng = np.random.default_rng(zlib.crc32(crop.pixels[::16].tobytes()))
        patch, width, height = _truncate_at_border(crop, rng)
        noisy_class = classify_patch(
            len(patch.points) * np.exp(rng.normal(0, _ROUTING_NOISE)), self.cc_max
        )
        if self.settings.misrouted and rng.random() < self.settings.misrouted:
            noisy_class = int(rng.integers(LOW, HIGH + 1))
        patch_class = max(noisy_class, LOW) if self.network.settings.rescale else MEDIUM
        view = int(rng.choice(get_view_indices(patch_class, width, height)))
        pixels = np.zeros_like(patch.pixels)
        VIEWS[view].render_pixels(patch.pixels, pixels)
        return patch, Crop(pixels, VIEWS[view].transform_points(patch.points)), view

    def _compute_count_loss(self, counts: Tensor, target: Tensor) -> Tensor:
        if self._stride == PATCH_SIZE:
            counts = counts.sum((2, 3), keepdim=True)
        # A downscaled view's padding is 0, so move the target mass there back into the view.
        total = target.sum((2, 3), keepdim=True)
        target = target * (counts > 0)
        target = target * total / target.sum((2, 3), keepdim=True).clamp(min=1e-6)
        return compute_density_loss(counts, target, self.settings)


def compute_max_patch_count(samples: Sequence[Sample]) -> int:
    """Return `cc_max`: the maximum head count of a patch, over all positions in all images."""
    max_count = 1
    for points in sorted((sample.points for sample in samples), key=len, reverse=True):
        x, y = points[np.argsort(points[:, 0])].T
        for first, end in enumerate(np.searchsorted(x, x + PATCH_SIZE)):
            if end - first > max_count:
                strip = np.sort(y[first:end])
                window_counts = np.searchsorted(strip, strip + PATCH_SIZE) - np.arange(len(strip))
                max_count = max(max_count, int(window_counts.max()))
    return max_count


def _truncate_at_border(crop: Crop, rng: Generator) -> tuple[Crop, int, int]:
    width, height = np.where(
        rng.random(2) < _BORDER_PROBABILITY, rng.integers(1, PATCH_SIZE, 2), PATCH_SIZE
    )
    pixels = np.zeros_like(crop.pixels)
    pixels[:height, :width] = crop.pixels[:height, :width]
    points = crop.points[(crop.points < (width, height)).all(axis=1)]
    return Crop(pixels, points), int(width), int(height)


def _build_head_mask(points: Points, cells: int) -> np.typing.NDArray[np.float32]:
    """Return 1 for each cell that contains a head or is centred within `HEAD_RADIUS` of one."""
    size = PATCH_SIZE / cells
    radius_cells = int(np.ceil(HEAD_RADIUS / size))
    offsets = (
        np.mgrid[-radius_cells : radius_cells + 1, -radius_cells : radius_cells + 1]
        .reshape(2, -1)
        .T
    )
    neighbours = (points // size).astype(int)[:, None] + offsets
    is_near = np.square((neighbours + 0.5) * size - points[:, None]).sum(axis=2) <= HEAD_RADIUS**2
    x, y = neighbours[
        (is_near | ~offsets.any(axis=1)) & ((neighbours >= 0) & (neighbours < cells)).all(axis=2)
    ].T
    mask = np.zeros((cells, cells), np.float32)
    mask[y, x] = 1
    return mask
