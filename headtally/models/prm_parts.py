"""The building blocks of the PRM network."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.geometry.patches import PATCH_SIZE, VIEWS
from headtally.models.layers import conv_bn_relu


class ResidualUnit(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        kernels = (1, 3, 1) if layers == 3 else (3, 3)
        convolutions = [conv_bn_relu(width, width, kernel) for kernel in kernels]
        self.body = nn.Sequential(*convolutions[:-1], convolutions[-1][:2])
        nn.init.constant_(convolutions[-1][1].get_parameter("weight"), 0.1)  # starts near identity

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(features + self.body(features))


class Fusion(nn.Module):
    """Each branch becomes the sum of all: stride-2 3x3 convolutions down, bilinear up."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        count = len(widths)
        self.paths = nn.ModuleList(
            _build_fusion_path(widths, source, target)
            for target in range(count)
            for source in range(count)
        )

    def forward(self, branches: Sequence[Tensor]) -> list[Tensor]:
        paths, fused = iter(self.paths), []
        for _ in branches:
            first, *rest = (next(paths)(branch) for branch in branches)
            fused.append(F.relu(sum(rest, first)) if rest else first)
        return fused


def _build_fusion_path(widths: Sequence[int], source: int, target: int) -> nn.Module:
    if source == target:
        return nn.Identity()
    if source > target:
        projection = conv_bn_relu(widths[source], widths[target], 1)[:2]
        return nn.Sequential(projection, build_upsampler(source - target))
    steps = [conv_bn_relu(widths[i], widths[i + 1], 3, stride=2) for i in range(source, target)]
    return nn.Sequential(*steps[:-1], steps[-1][:2])


def build_upsampler(levels: int) -> nn.Module:
    return nn.Upsample(scale_factor=2**levels, mode="bilinear") if levels else nn.Identity()


class Attention(nn.Module):
    """VACM on one branch: three convolutions make a segmentation map that gates their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.segment = nn.Sequential(
            conv_bn_relu(width, width // 2, 3),
            conv_bn_relu(width // 2, width // 2, 3),
            nn.Conv2d(width // 2, 1, 1),
        )
        self.adjust = conv_bn_relu(2 * width, width, 1)

    def attend(self, features: Tensor, masks: list[Tensor]) -> Tensor:
        """Gate `features`, and add the map's logits to `masks`."""
        masks.append(self.segment(features))
        return features * torch.sigmoid(masks[-1])

    def join(self, attended: Tensor, other: Tensor) -> Tensor:
        joined: Tensor = self.adjust(torch.cat([attended, other], dim=1))
        return joined


class Alignment(nn.Module):
    """Crops and resizes a patch's features, M x C x H x W, to match each item's view."""

    rows: Tensor
    columns: Tensor

    def __init__(self, cells: int) -> None:
        super().__init__()
        for name, starts in (
            ("rows", [v.top for v in VIEWS]),
            ("columns", [v.left for v in VIEWS]),
        ):
            matrices = torch.zeros(len(VIEWS), cells, cells)
            for matrix, view, start in zip(matrices, VIEWS, starts, strict=True):
                source = torch.eye(cells)[None, :, start * cells // PATCH_SIZE :]
                source, output_cells = (
                    source[..., : view.side * cells // PATCH_SIZE],
                    view.output_side * cells // PATCH_SIZE,
                )
                matrix[:output_cells] = F.interpolate(source, output_cells, mode="linear")[0].T
            self.register_buffer(name, matrices, persistent=False)

    def forward(self, features: Tensor, view: Tensor) -> Tensor:
        rows, columns = (each.index_select(0, view) for each in (self.rows, self.columns))
        resized_columns = features.flatten(1, 2) @ columns.transpose(1, 2)
        return rows[:, None] @ resized_columns.view_as(features)
