"""CSRNet (Li, Zhang and Chen, CVPR 2018), as its authors compute it, and as we train it."""

from __future__ import annotations

from torch import Tensor, nn

from headtally.models.baselines.parts import (
    VGG16_TO_STRIDE_8,
    Baseline,
    NoSettings,
    build_conv_stack,
)
from headtally.models.layers import Normalise, build_output_layer, to_density
from headtally.models.registry import register_network

_BACKEND = "512 512 512 256 128 64"


class PublishedCSRNet(nn.Module):
    """The authors' parameter names and arithmetic. Takes normalised N x 3 x H x W."""

    def __init__(self) -> None:
        super().__init__()
        self.frontend = build_conv_stack(3, VGG16_TO_STRIDE_8, ceil_mode=False)
        self.backend = build_conv_stack(512, _BACKEND, dilation=2)
        self.output_layer = nn.Conv2d(64, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        density: Tensor = self.output_layer(self.backend(self.frontend(image)))
        return density


@register_network("csrnet", NoSettings)
class CSRNet(Baseline):
    """For training and timing: its pools keep edge pixels, and a softplus ends it."""

    stride = 8

    def __init__(self, settings: NoSettings, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.backbone = nn.Sequential(Normalise(), build_conv_stack(3, VGG16_TO_STRIDE_8))
        self.backend = build_conv_stack(512, _BACKEND, dilation=2)
        self.output = build_output_layer(64)

    def forward(self, image: Tensor) -> Tensor:
        return to_density(self.output(self.backend(self.backbone(image))))
