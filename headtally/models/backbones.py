"""The counting networks' backbones. Those from timm are truncated after the last stage used."""

from __future__ import annotations

from typing import Any

import timm
import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn

from headtally.errors import HeadtallyError
from headtally.models.layers import IMAGENET_MEAN, IMAGENET_STD, Normalise, PixelConv, conv_bn_relu


def build_vgg16_bn(pretrained: bool) -> nn.Sequential:
    """The first ten convolutions: 512 channels at stride 8."""
    layers = list(_create_timm_model("vgg16_bn.tv_in1k", pretrained).features[:33])
    for layer in layers:
        if isinstance(layer, nn.MaxPool2d):
            layer.ceil_mode = True  # no edge pixel is dropped
    return nn.Sequential(Normalise(), *layers)


class MobileBackbone(nn.Module):
    """MobileNetV4-Conv-Small up to stride 16: 64 channels at stride 8, and 96 at stride 16."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        source = _create_timm_model("mobilenetv4_conv_small.e2400_r224_in1k", pretrained)
        first_conv = PixelConv(3, 32, 3, stride=2, padding=1, bias=False)
        with torch.no_grad():
            scaled_weight = source.conv_stem.weight / torch.tensor(IMAGENET_STD).view(3, 1, 1)
            first_conv.weight.copy_(scaled_weight * 64)
            offset = scaled_weight * torch.tensor(IMAGENET_MEAN).view(3, 1, 1)
            source.bn1.running_mean += offset.sum((1, 2, 3))
        self.stem = nn.Sequential(first_conv, source.bn1)
        self.fine = source.blocks[:2]
        self.coarse = source.blocks[2]
        for layer in (self.coarse[0].dw_start, self.coarse[0].dw_mid):
            layer.conv = _Fp32Depthwise(layer.conv)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(self.stem(image))
        return fine, self.coarse(fine)

    def first_layers(self) -> nn.Sequential:
        """Return the layers up to stride 8. They share this backbone's weights."""
        return nn.Sequential(self.stem, self.fine)


class PlainBackbone(nn.Module):
    """Plain convolutions from stride 4. Outputs 48 channels at stride 8 and 64 at stride 16."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            PixelConv(3, 32, 5, stride=4, padding=2, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            conv_bn_relu(32, 48, 3, stride=2),
            conv_bn_relu(48, 48, 3),
        )
        self.coarse = nn.Sequential(
            conv_bn_relu(48, 64, 3, stride=2), *(conv_bn_relu(64, 64, 3) for _ in range(3))
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(image)
        return fine, self.coarse(fine)


class ConvNeXtBackbone(nn.Module):
    """ConvNeXt-Tiny's first three stages. Outputs 288 channels at stride 8 and 384 at stride 16."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        source = _create_timm_model("convnext_tiny.in12k_ft_in1k", pretrained, drop_path_rate=0.2)
        self.stem = nn.Sequential(Normalise(), source.stem)
        self.stages = source.stages[:3]
        self.norms = nn.ModuleList(LayerNorm2d(width) for width in (96, 192, 384))
        self.detail = conv_bn_relu(96, 96, 3, stride=2)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features, outputs = self.stem(image), []
        for stage, norm in zip(self.stages, self.norms, strict=True):
            features = stage(features)
            outputs.append(norm(features))
        return torch.cat([self.detail(outputs[0]), outputs[1]], dim=1), outputs[2]


class _Fp32Depthwise(nn.Conv2d):
    """Stays in FP32 on a CPU: oneDNN's BF16 gradient for it takes half of a whole training step."""

    def __init__(self, conv: Any) -> None:
        width = conv.in_channels
        super().__init__(width, width, 5, conv.stride, 2, groups=width, bias=False)
        self.weight = conv.weight

    def forward(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)


def _create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # the HTTP client's errors share no base class
        if not pretrained:
            raise
        raise HeadtallyError(
            f"the ImageNet weights timm/{name} could not be downloaded from huggingface.co "
            f"({type(error).__name__}). Check the connection, or pass --no-pretrained to start "
            "from random weights, which are less accurate."
        ) from error
