"""Tiny networks with random weights."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from headtally.geometry.patches import HIGH
from headtally.modelcard import Tiling
from headtally.models import Network, create
from headtally.models.layers import Normalise, to_density


@dataclass(frozen=True)
class Settings:
    gain: float = 1
    """Its middle layers hold values this many times larger, and the last layer rescales them."""


class TinyNetwork(Network):
    """Its pool spans the image as HANet's does, so padding and tiling change its count."""

    stride = 8

    def __init__(self, tiling=None, gain=1):
        super().__init__()
        self.settings, self.tiling = Settings(gain), tiling or Tiling()
        self.normalise, self.first = Normalise(), nn.Conv2d(3, 8, 3, 8, 1)
        self.middle, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 1, 1)
        with torch.no_grad():
            self.middle.weight *= gain**0.5
            self.last.weight /= gain**0.5

    def forward(self, image):
        cells = F.relu(self.first(self.normalise(image)))
        context = F.interpolate(F.adaptive_avg_pool2d(cells, 3), cells.shape[2:])
        amplified = F.relu(self.middle(cells + context)) * self.settings.gain**0.5
        return to_density(self.last(amplified / self.settings.gain**0.5) * 8 - 2)


def create_tiny_network(kind):
    torch.manual_seed(1 if kind == "other" else 0)
    if kind != "patches":
        return TinyNetwork(
            Tiling(512, 384, 16, *((1, False) if kind == "unpadded" else (32, True)))
        ).eval()
    network = create("prm-lite", branches=2, width=4)
    noise = torch.randint(256, (2, 256, 256, 3), dtype=torch.uint8)
    with torch.no_grad():
        for _ in range(20):  # without running statistics, the output ignores the input
            network(noise)
        network.classifier[-1].bias[HIGH] = 20
        nn.init.normal_(network.head[-1].weight, std=0.5)
    return network.eval()
