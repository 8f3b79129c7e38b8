"""PRM's class, segmentation and count losses, on the patches of each crop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.geometry.patches import HIGH, LOW, PATCH_SIZE, VIEWS
from headtally.models.layers import build_output_layer, conv_bn_relu, to_density
from headtally.models.prm import PRM
from headtally.train.losses import Batch

from .objectives import BatchObjective, compute_density_loss, compute_density_target

_ROUTING_NOISE = 0.3  # of the log count: the classifier errs near a threshold
_MISROUTING_PROBABILITY = 0.08
_MIN_COUNT = 0.3  # a blend of labels and the teacher's density is never exactly 0
_DENSITY_STRIDE = 8


class PatchObjective(BatchObjective):
    network: PRM

    def __init__(self, network: PRM, cc_max: float) -> None:
        super().__init__()
        self.network, self._cc_max = network, cc_max
        if not network.settings.align:
            # One number per patch is a weak signal, so a map is also learned during training.
            first_layer: Any = network.head[0]
            width = first_layer[0].out_channels
            self.map_head = nn.Sequential(conv_bn_relu(width, 64, 3), build_output_layer(64))
            first_layer.register_forward_hook(self._store_head_features)

    def prepare(self, batch: Batch) -> Batch:
        patches_per_side = batch["image"].shape[1] // PATCH_SIZE
        image = _split_patches(batch["image"].permute(0, 3, 1, 2).float(), patches_per_side)
        heads = _split_patches(batch["heads"], patches_per_side)
        count = heads.sum((1, 2, 3))
        routed = self._classify(count * (_ROUTING_NOISE * torch.randn_like(count)).exp())
        is_misrouted = torch.rand_like(count) < _MISROUTING_PROBABILITY
        routed = torch.where(is_misrouted, torch.randint_like(routed, LOW, HIGH + 1), routed)
        quarter = torch.randint_like(routed, HIGH - 1, len(VIEWS))
        view = torch.where(routed == HIGH, quarter, routed.clamp(min=LOW) - 1)
        view_heads = _render_views(heads, view, keeps_total=True)
        density = compute_density_target(view_heads, _DENSITY_STRIDE)
        # The padding of a shrunk view is 0 by construction, so what the blur spills is moved back.
        cell_count = PATCH_SIZE // _DENSITY_STRIDE
        density = density * _render_views(
            count.new_ones(len(view), 1, cell_count, cell_count), view
        )
        total = view_heads.sum((1, 2, 3), keepdim=True)
        return {
            "image": image.permute(0, 2, 3, 1),
            "view_image": _render_views(image, view).round().permute(0, 2, 3, 1),
            "view": view,
            "class": self._classify(count),
            "density": density * total / density.sum((1, 2, 3), keepdim=True).clamp(min=1e-9),
            "mask": _build_mask(heads),
            "view_mask": _build_mask(view_heads),
        }

    def forward(self, batch: Batch) -> Tensor:
        network, settings, target = self.network, self.network.settings, batch["density"]
        scores, state = network.classify(batch["image"])
        assert scores is not None
        index = torch.arange(len(scores), device=scores.device)
        counts, late_masks = network.count(
            network.get_shared_features(state), batch["view_image"], index, batch["view"]
        )
        if settings.align:
            loss = compute_density_loss(counts, target)
        else:
            density = to_density(self.map_head(self._head_features))
            loss = 2 * compute_density_loss(counts, target.sum((2, 3), keepdim=True))
            loss = loss + 0.5 * compute_density_loss(density, target)
        loss = loss + 5 * F.cross_entropy(scores, batch["class"])
        masks = state.masks + late_masks
        for level, logits in enumerate(masks):
            # A branch that is segmented before the view joins sees the patch unchanged.
            mask = batch["mask" if level < settings.stages[settings.branch_out] else "view_mask"]
            mask = F.max_pool2d(mask, mask.shape[2] // logits.shape[2])
            loss = loss + 20 * F.binary_cross_entropy_with_logits(logits.float(), mask) / len(masks)
        return loss

    def _classify(self, count: Tensor) -> Tensor:
        return (
            (count > _MIN_COUNT).long() + (20 * count > self._cc_max) + (5 * count > self._cc_max)
        )

    def _store_head_features(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._head_features = output


def _split_patches(maps: Tensor, patches_per_side: int) -> Tensor:
    rows = maps.chunk(patches_per_side, dim=2)
    return torch.cat([patch for row in rows for patch in row.chunk(patches_per_side, dim=3)])


def _render_views(maps: Tensor, view_index: Tensor, keeps_total: bool = False) -> Tensor:
    """Draw each of N x C x S x S maps as its entry of `VIEWS` draws a patch."""
    side, rendered = maps.shape[2], torch.zeros_like(maps)
    for index, view in enumerate(VIEWS):
        top, left, length = (
            value * side // PATCH_SIZE for value in (view.top, view.left, view.side)
        )
        square = maps[..., top : top + length, left : left + length]
        square = F.interpolate(square, scale_factor=view.zoom, mode="bilinear")
        square = F.pad(
            square / view.zoom**2 if keeps_total else square, (0, side - square.shape[2]) * 2
        )
        rendered = torch.where((view_index == index)[:, None, None, None], square, rendered)
    return rendered


def _build_mask(heads: Tensor) -> Tensor:
    """1 within about 7 pixels of a head."""
    return (F.avg_pool2d(heads, 7, 1, 3, divisor_override=1) > _MIN_COUNT).float()
