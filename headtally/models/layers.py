"""Layers that several networks share."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


class Normalise(nn.Module):
    """uint8 N x H x W x 3 to ImageNet-normalised N x 3 x H x W."""

    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer(
            "scale", 1 / torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False
        )

    def forward(self, image: Tensor) -> Tensor:
        return (to_channels_first(image) - self.mean) * self.scale


class PixelConv(nn.Conv2d):
    """A first convolution that reads raw uint8 N x H x W x 3; a batch norm must follow it.

    The scale of the normalisation goes into the weights and its mean into the batch norm, so no
    pass over the pixels is left, and an INT8 graph takes the decoder's bytes exactly.
    """

    def forward(self, image: Tensor) -> Tensor:
        return F.conv2d(
            to_channels_first(image), self.weight / 64, self.bias, self.stride, self.padding
        )


def to_channels_first(image: Tensor) -> Tensor:
    # TensorRT accepts uint8 only when the cast comes before the transpose.
    return image.float().permute(0, 3, 1, 2)


def conv_bn_relu(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    bias: bool = False,
) -> nn.Sequential:
    padding = kernel // 2 * dilation
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=bias),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def build_output_layer(width: int) -> nn.Conv2d:
    """Return the 1x1 convolution whose output feeds `to_density`."""
    layer = nn.Conv2d(width, 1, 1)
    nn.init.normal_(layer.weight, std=0.01)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, -3)  # about the mean density of a crowd
    return layer


def to_density(logits: Tensor, steep: bool = False) -> Tensor:
    """A softplus, so that no count is negative.

    A plain one never quite reaches zero, and a million empty cells add up to people. Below 0.001 of
    a person, the `steep` one falls four times as fast.
    """
    logits = logits.float()
    if steep:
        logits = F.leaky_relu(logits + 7, 4.0) - 7  # one chain, which OpenVINO fuses
    # The ReLU changes no exact value. OpenVINO's softplus errs by 1e-7 either side of zero.
    return F.relu(F.softplus(logits))
