"""Narrow networks in the style of research code, and the reference count of each."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import transforms

SIZES = [(256, 192), (333, 251), (97, 143), (640, 360), (71, 64)]
IMAGENET = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def make_layers(widths, channels=3, dilation=1, batch_norm=False):
    layers = []
    for width in widths:
        if width == "M":
            layers.append(nn.MaxPool2d(2, 2))
            continue
        layers.append(nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation))
        layers += [nn.BatchNorm2d(width)] * batch_norm + [nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers)


class CSRNet(nn.Module):
    def __init__(self, load_weights=False):
        super().__init__()
        if not load_weights:
            raise ConnectionError("cannot download VGG-16")
        self.frontend = make_layers([4, "M", 8, "M", 8, "M", 16])
        self.backend = make_layers([16, 8], 16, dilation=2)
        self.output_layer = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        return self.output_layer(self.backend(self.frontend(x)))


class CAN(nn.Module):
    def __init__(self, bins=(1, 2, 3, 6)):
        super().__init__()
        self.frontend = make_layers([4, "M", 8, "M", 8, "M", 16])
        self.scales = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d((n, n)), nn.Conv2d(16, 16, 1, bias=False))
            for n in bins
        )
        self.contrast = nn.Conv2d(16, 16, 1)
        self.backend = make_layers([16, 8], 32, dilation=2, batch_norm=True)
        self.output_layer = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        local = self.frontend(x)
        size = local.size(2), local.size(3)
        contexts = [F.interpolate(scale(local), size, mode="bilinear") for scale in self.scales]
        gates = [torch.sigmoid(self.contrast(local - context)) for context in contexts]
        mixed = sum(gate * context for gate, context in zip(gates, contexts, strict=True))
        return self.output_layer(self.backend(torch.cat([mixed / sum(gates), local], 1)))


class MultiOutput(nn.Module):
    """Takes BGR minus a mean. Its second output is 100 times the density, at stride 4."""

    MEAN = (104.0, 117.0, 123.0)

    def __init__(self):
        super().__init__()
        self.features = make_layers([4, "M", 8, "M", 8, "M", 16, "M", 16])
        self.gate = nn.Linear(16, 16)
        self.attention, self.density = nn.Conv2d(16, 1, 1), nn.Conv2d(16, 1, 1)

    def forward(self, x):
        x = self.features(x / 64)
        gate = torch.sigmoid(self.gate(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1)))
        x = x * gate.view(x.size(0), -1, 1, 1)
        x = F.interpolate(x, scale_factor=4, mode="bilinear", align_corners=True)
        attention = torch.sigmoid(self.attention(x))
        density = 100 * F.relu(self.density(x)) * attention
        return attention, density, density.view(x.size(0), -1).sum(1)


class UNet(nn.Module):
    """Its concatenation fails unless the sides are multiples of 4."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = make_layers([4]), make_layers(["M", 4, "M", 4], 4)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        fine = self.fine(x)
        coarse = F.interpolate(self.coarse(fine), scale_factor=4)
        return {"density": self.head(torch.cat([fine, coarse], 1)).squeeze(1), "loss": None}


def create_network(factory, **arguments):
    """Random weights whose count is positive and depends on the image."""
    torch.manual_seed(0)
    network = factory(**arguments)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
                if layer.out_channels == 1:
                    layer.weight.abs_().mul_(0.05)
                    layer.bias.fill_(0.001)
            elif isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(std=0.2)
    return network.eval().requires_grad_(False)


def compute_reference_count(network, image):
    if isinstance(network, MultiOutput):
        inputs = (image[..., ::-1] - np.array(network.MEAN)).transpose(2, 0, 1)
        return network(torch.tensor(inputs[None], dtype=torch.float32))[1].sum().item() / 100
    return network(IMAGENET(image)[None]).sum().item()
