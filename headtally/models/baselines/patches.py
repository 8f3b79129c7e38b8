"""Counting by patches of 224 pixels that are classified and rescaled, as in PRM's predecessors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headtally.geometry.patches import PATCH_SIZE as _PRM_PATCH
from headtally.geometry.patches import VIEWS, get_view_indices
from headtally.models.baselines.parts import Baseline, extract_windows
from headtally.models.layers import Normalise, to_density

PATCH_SIZE = 224
PAPER_MIX = (0.13, 0.419, 0.311, 0.14)
"""The proportions of the classes among Part A's test patches, by the PRM paper."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class PatchSettings:
    paper_mix: bool = True
    """Route at the paper's mix of classes: an untrained classifier gives all patches one class."""


def generate_paper_classes(first: int, number: int) -> list[int]:
    """Return a slice of an infinite class sequence; any slice approximates `PAPER_MIX`."""
    positions = np.arange(first + 1, first + number + 1) * _GOLDEN_RATIO % 1
    return [int(each) for each in np.searchsorted(np.cumsum(PAPER_MIX[:-1]), positions)]


class PatchBaseline(Baseline):
    """A density cell is a whole patch. An image's patches run as one batch, then its views."""

    stride = PATCH_SIZE

    def __init__(self, settings: Any, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.normalise = Normalise()

    def classify(self, patches: Tensor) -> Tensor:
        """N x 4 scores."""
        raise NotImplementedError

    def regress(self, views: Tensor) -> Tensor:
        """M x 1 logits of counts."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        patches, grid = extract_windows(self.normalise(image), PATCH_SIZE, PATCH_SIZE)
        scores = self.classify(patches)
        use_paper_mix = self.settings.paper_mix
        classes = (
            generate_paper_classes(0, len(patches)) if use_paper_mix else scores.argmax(1).tolist()
        )
        selected = [
            (index, view) for index, each in enumerate(classes) for view in get_view_indices(each)
        ]
        counts = torch.zeros(len(patches), device=image.device)
        if selected:
            views = torch.cat(
                [_render_view(patches[index, None], view) for index, view in selected]
            )
            patch_indices = torch.tensor([index for index, _ in selected], device=image.device)
            counts = counts.index_add(0, patch_indices, to_density(self.regress(views))[:, 0])
        return counts.reshape(-1, 1, *grid)


def _render_view(patch: Tensor, number: int) -> Tensor:
    view = VIEWS[number]
    left, top, side, output_side = (
        length * PATCH_SIZE // _PRM_PATCH
        for length in (view.left, view.top, view.side, view.output_side)
    )
    square = F.interpolate(
        patch[:, :, top : top + side, left : left + side], output_side, mode="bilinear"
    )
    return F.pad(square, (0, PATCH_SIZE - output_side, 0, PATCH_SIZE - output_side))
