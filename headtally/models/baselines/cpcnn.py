"""An approximation of CP-CNN (Sindagi and Patel, ICCV 2017), from a description of a port of it.

The fully connected layers of the global classifier and the window's stride are our choices.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.models.baselines.parts import (
    VGG16_TO_STRIDE_8,
    Baseline,
    build_conv_stack,
    extract_windows,
)
from headtally.models.layers import Normalise, build_output_layer, to_density
from headtally.models.registry import register_network

_COLUMNS = (
    "16x11 P 24x9 16x7 P 16x7 8x5",
    "16x9 P 24x7 32x5 P 32x5 16x3",
    "16x7 P 24x5 48x3 P 48x3 24x3",
)
_WINDOW = 64
_LEVELS = 5


@dataclass(frozen=True)
class CPCNNSettings:
    window_stride: int = _WINDOW
    """The stride of the local classifier. Non-overlapping windows are the fastest case."""

    def __post_init__(self) -> None:
        if not 1 <= self.window_stride <= _WINDOW:
            raise ValueError(f"window_stride must be 1 to {_WINDOW}")


@register_network("cp-cnn", CPCNNSettings)
class CPCNN(Baseline):
    stride = 1

    def __init__(self, settings: CPCNNSettings, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.normalise = Normalise()
        self.columns = nn.ModuleList(build_conv_stack(3, layers) for layers in _COLUMNS)
        self.whole = _build_classifier(
            f"{VGG16_TO_STRIDE_8} P 512 512 512 P", 512 * 7 * 7, 512, 256
        )
        self.local = _build_classifier("8x5 64 P 128 128 P 128 128", 128 * 16 * 16, 1024, 512)
        self.fusion = nn.Sequential(
            build_conv_stack(48 + 2 * _LEVELS, "64x9 32x7"),
            nn.ConvTranspose2d(32, 32, 4, 2, 1),
            nn.ReLU(inplace=True),
            build_conv_stack(32, "16x5"),
            nn.ConvTranspose2d(16, 16, 4, 2, 1),
            nn.ReLU(inplace=True),
            build_output_layer(16),
        )

    def forward(self, image: Tensor) -> Tensor:
        pixels = self.normalise(image)
        features = [column(pixels) for column in self.columns]
        whole = self.whole(F.interpolate(pixels, (224, 224), mode="bilinear"))[:, :, None, None]
        windows, grid = extract_windows(pixels, _WINDOW, self.settings.window_stride)
        local = self.local(windows).reshape(-1, *grid, _LEVELS).movedim(3, 1)
        context = [F.interpolate(each, features[0].shape[2:]) for each in (whole, local)]
        logits = self.fusion(torch.cat(features + context, dim=1))
        return to_density(logits[:, :, : image.shape[1], : image.shape[2]])


def _build_classifier(layers: str, inputs: int, first: int, second: int) -> nn.Sequential:
    dense = [nn.Linear(inputs, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()]
    return nn.Sequential(
        build_conv_stack(3, layers),
        nn.Flatten(),
        *dense,
        nn.Linear(second, _LEVELS),
        nn.Softmax(dim=1),
    )
