"""A toy network with a second output. docs/extending.md shows this code."""

from dataclasses import dataclass

import torch
from torch import nn

from headtally.models.layers import Normalise, build_output_layer, to_density
from headtally.models.network import Network
from headtally.models.registry import register_network


@dataclass(frozen=True)
class ToySettings:
    width: int = 8


@register_network("toy", ToySettings)
class ToyNetwork(Network):
    stride = 8
    extra_outputs = ("confidence",)

    def __init__(self, settings, pretrained):
        super().__init__()
        self.settings = settings
        self.backbone = nn.Sequential(Normalise(), nn.Conv2d(3, settings.width, 15, 8, 7))
        self.output = build_output_layer(settings.width)
        self.confidence = nn.Conv2d(settings.width, 1, 1)

    def forward(self, image):
        return to_density(self.output(self.backbone(image)))

    def compute_outputs(self, image):
        features = self.backbone(image)
        return to_density(self.output(features)), torch.sigmoid(self.confidence(features))
