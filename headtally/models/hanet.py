"""HANet (Wang et al., arXiv 2106.02324), and its attention cascade on other backbones."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.modelcard import Tiling
from headtally.models.backbones import (
    ConvNeXtBackbone,
    MobileBackbone,
    PlainBackbone,
    build_vgg16_bn,
)
from headtally.models.layers import build_output_layer, conv_bn_relu, to_density
from headtally.models.network import Network
from headtally.models.registry import register_network


@dataclass(frozen=True)
class HANetSettings:
    scales: tuple[int, ...] = (1, 2, 3, 6)
    """The pool size K of each attention module, in order."""
    backend: bool = True
    """If false, one 1x1 convolution outputs the density (row 1 of the paper's Table 6)."""

    def __post_init__(self) -> None:
        if any(scale < 1 for scale in self.scales):
            raise ValueError("scales must be 1 or more")


class HybridAttention(nn.Module):
    """A spatial and a channel half, each gated by the input's K x K average pool.

    The halves' 3x3 convolutions read the same input, so they are stored and run as one.
    """

    def __init__(self, width: int, scale: int, hidden: int) -> None:
        super().__init__()
        self.scale = scale
        self.features = conv_bn_relu(width, width, 3, bias=True)
        self.spatial = nn.Conv2d(width, width // 2, 1)
        self.channel = nn.Sequential(
            nn.Flatten(),
            nn.Linear(width * scale**2, hidden, bias=False),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, width // 2, bias=False),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        spatial, channel = self.features(inputs).chunk(2, dim=1)
        pooled = F.adaptive_avg_pool2d(inputs, self.scale)
        context = self.spatial(pooled)
        if self.scale > 1:
            context = F.interpolate(context, inputs.shape[2:], mode="bilinear", align_corners=True)
        gate = torch.sigmoid(self.channel(pooled))[:, :, None, None]
        return torch.cat([spatial * torch.sigmoid(spatial + context), channel * gate], dim=1)


class CascadeNetwork(Network):
    """A backbone, the attention cascade and a head, then a 1x1 convolution to the density."""

    stride = 8
    steep = True
    """The `steep` argument of `to_density`."""
    output: nn.Conv2d

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deepest features and the head's features, which distillation compares."""
        raise NotImplementedError

    def compute_density(self, head_features: Tensor) -> Tensor:
        return to_density(self.output(head_features), self.steep)

    def forward(self, image: Tensor) -> Tensor:
        return self.compute_density(self.extract_features(image)[1])


@register_network("hanet", HANetSettings)
class HANet(CascadeNetwork):
    """The paper's network, on VGG16-BN."""

    tiling = Tiling(margin=96)
    steep = False

    def __init__(self, settings: HANetSettings, pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = build_vgg16_bn(pretrained)
        self.attention = nn.Sequential(*(HybridAttention(512, k, 128) for k in settings.scales))
        widths = (512, 256, 128, 64) if settings.backend else (512,)
        self.backend = nn.Sequential(
            *(conv_bn_relu(width, width // 2, 3, dilation=2, bias=True) for width in widths[:-1])
        )
        self.output = build_output_layer(widths[-1])
        for layer in (*self.attention.modules(), *self.backend.modules()):
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.01)

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(image)
        return features, self.backend(self.attention(features))


class ResidualHANet(CascadeNetwork):
    """The cascade at stride 16, each module added to its input, then joined with stride 8."""

    tiling = Tiling(multiple=64, pads=True)
    backbone: nn.Module
    """Returns features at stride 8 and at stride 16."""
    attention: nn.ModuleList
    lateral: nn.Module
    backend: nn.Sequential

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine, coarse = self.backbone(image)
        for module in self.attention:
            coarse = coarse + module(coarse)
        return coarse, self._join(fine, self.lateral(coarse))

    def _join(self, fine: Tensor, coarse: Tensor) -> Tensor:
        context = F.interpolate(coarse, fine.shape[2:], mode="nearest")
        features: Tensor = self.backend(torch.cat([fine, context], dim=1))
        return features


@register_network("hanet-lite", HANetSettings)
class HANetLite(ResidualHANet):
    """On MobileNetV4-Conv-Small."""

    backbone: MobileBackbone

    def __init__(self, settings: HANetSettings, pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = MobileBackbone(pretrained)
        self.attention = nn.ModuleList(HybridAttention(96, k, 32) for k in settings.scales)
        self.lateral = conv_bn_relu(96, 64, 1)
        self.backend = nn.Sequential()
        if settings.backend:
            self.backend = nn.Sequential(conv_bn_relu(128, 64, 1), conv_bn_relu(64, 48, 3))
        self.output = build_output_layer(48 if settings.backend else 128)


@dataclass(frozen=True)
class HANetNanoSettings(HANetSettings):
    scales: tuple[int, ...] = (1, 3)


@register_network("hanet-nano", HANetNanoSettings)
class HANetNano(ResidualHANet):
    """On plain convolutions from stride 4, which have no pretrained weights."""

    def __init__(self, settings: HANetSettings, pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = PlainBackbone()
        self.attention = nn.ModuleList(HybridAttention(64, k, 32) for k in settings.scales)
        self.lateral = conv_bn_relu(64, 48, 1)
        self.backend = nn.Sequential()
        if settings.backend:
            self.backend = nn.Sequential(conv_bn_relu(96, 32, 1), conv_bn_relu(32, 32, 3))
        self.output = build_output_layer(32 if settings.backend else 96)


@register_network("hanet-large", HANetSettings)
class HANetLarge(ResidualHANet):
    """On ConvNeXt-Tiny. Its 384 channels at stride 16 are halved before the cascade."""

    tiling = Tiling(margin=96, multiple=64, pads=True)

    def __init__(self, settings: HANetSettings, pretrained: bool) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = ConvNeXtBackbone(pretrained)
        self.lateral = conv_bn_relu(384, 192, 1)
        self.attention = nn.ModuleList(HybridAttention(192, k, 32) for k in settings.scales)
        self.backend = nn.Sequential()
        if settings.backend:
            self.backend = nn.Sequential(
                conv_bn_relu(480, 192, 1), conv_bn_relu(192, 128, 3), conv_bn_relu(128, 128, 3)
            )
        self.output = build_output_layer(128 if settings.backend else 480)

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine, deepest = self.backbone(image)
        coarse = self.lateral(deepest)
        for module in self.attention:
            coarse = coarse + module(coarse)
        return deepest, self._join(fine, coarse)
