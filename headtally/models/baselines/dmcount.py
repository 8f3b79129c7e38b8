"""DM-Count's network (Wang et al., NeurIPS 2020), as its authors compute it, and as we train it."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional as F

from headtally.models.baselines.parts import Baseline, NoSettings, build_conv_stack
from headtally.models.layers import Normalise
from headtally.models.registry import register_network

_VGG19 = "64 64 P 128 128 P 256 256 256 256 P 512 512 512 512 P 512 512 512 512"


class PublishedDMCount(nn.Module):
    """The authors' parameter names and arithmetic. Takes normalised N x 3 x H x W."""

    def __init__(self) -> None:
        super().__init__()
        self.features = build_conv_stack(3, _VGG19, ceil_mode=False)
        self.reg_layer = build_conv_stack(512, "256 128")
        self.density_layer = build_conv_stack(128, "1x1")

    def forward(self, image: Tensor) -> Tensor:
        features = self.features(image)
        features = F.interpolate(features, scale_factor=2, mode="bilinear", align_corners=True)
        density: Tensor = self.density_layer(self.reg_layer(features))
        return density


@register_network("dm-count", NoSettings)
class DMCount(Baseline):
    """For training and timing: its pools keep edge pixels."""

    stride = 8

    def __init__(self, settings: NoSettings, pretrained: bool) -> None:
        super().__init__(settings, pretrained)
        self.backbone = nn.Sequential(Normalise(), build_conv_stack(3, _VGG19))
        self.head = build_conv_stack(512, "256 128 1x1")

    def forward(self, image: Tensor) -> Tensor:
        cells = [(side + self.stride - 1) // self.stride for side in image.shape[1:3]]
        features = F.interpolate(self.backbone(image), cells, mode="bilinear", align_corners=True)
        density: Tensor = self.head(features)
        return density
