"""The verifier's two networks. Each maps a uint8 tile to a grid of logits: people, or none."""

from __future__ import annotations

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headtally.models.backbones import MobileBackbone
from headtally.models.layers import Normalise, conv_bn_relu
from headtally.verifier.networks import CLASSIFIER_SIZE, SCREEN_SIZE


class ScreenNetwork(nn.Module):
    """MobileNetV4-Conv-Small, fine-tuned. Its logits have a stride of 16."""

    input_size = SCREEN_SIZE

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        source: Any = timm.create_model("mobilenetv4_conv_small.e2400_r224_in1k", pretrained)
        self.backbone = MobileBackbone(pretrained)
        self.deepest = source.blocks[3:]
        self.lateral = conv_bn_relu(960, 64, 1)
        self.head = nn.Sequential(conv_bn_relu(96 + 64, 64, 1), nn.Conv2d(64, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)[1]
        context = F.interpolate(self.lateral(self.deepest(features)), scale_factor=2.0)
        logits: Tensor = self.head(torch.cat([features, context], dim=1))
        return logits


class ClassifierNetwork(nn.Module):
    """A classifier on each patch token of DINOv2-small, which is frozen. The stride is 14.

    Frozen features keep what DINOv2 knows of scenes that the training data lacks.
    """

    input_size = CLASSIFIER_SIZE
    grid_size = CLASSIFIER_SIZE // 14

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.backbone: Any = timm.create_model(
            "vit_small_patch14_dinov2.lvd142m", pretrained, img_size=CLASSIFIER_SIZE
        ).requires_grad_(False)
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(2 * 384, 64), nn.GELU(), nn.Linear(64, 1)
        )

    def round_backbone_weights(self) -> None:
        """Round the matrices to the 8 bits in which they are shipped."""
        for weight in self.backbone.parameters():
            if weight.ndim == 2:
                scale = weight.abs().amax(1, keepdim=True) / 127
                weight.copy_((weight / scale).round() * scale)

    def extract_tokens(self, image: Tensor) -> Tensor:
        """Return N x tokens x C features of the ninth and the last block."""
        features = self.backbone.forward_intermediates(
            self.normalise(image), [8, 11], norm=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(features, dim=2)

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.head(self.extract_tokens(image))
        return logits.reshape(-1, 1, self.grid_size, self.grid_size)
