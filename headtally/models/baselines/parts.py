"""Layers and base classes that the baselines share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from headtally.errors import HeadtallyError
from headtally.models.network import Network

VGG16_TO_STRIDE_8 = "64 64 P 128 128 P 256 256 256 P 512 512 512"


@dataclass(frozen=True)
class NoSettings:
    pass


class Baseline(Network):
    def __init__(self, settings: Any, pretrained: bool) -> None:
        super().__init__()
        if pretrained:
            raise HeadtallyError(
                f"{type(self).__name__} is a baseline for timing and has no ImageNet weights; "
                "pass --no-pretrained"
            )
        self.settings = settings


def build_conv_stack(
    inputs: int, layers: str, dilation: int = 1, ceil_mode: bool = True
) -> nn.Sequential:
    """Convolutions with ReLU: `64` channels at 3x3, `16x11` 16 at 11x11. `P` is a max pool.

    Without `ceil_mode`, a pool drops an odd last row or column.
    """
    modules: list[nn.Module] = []
    for layer in layers.split():
        if layer == "P":
            modules.append(nn.MaxPool2d(2, ceil_mode=ceil_mode))
            continue
        outputs, kernel = map(int, (layer if "x" in layer else f"{layer}x3").split("x"))
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation)
        nn.init.kaiming_normal_(conv.weight)
        modules += [conv, nn.ReLU(inplace=True)]
        inputs = outputs
    return nn.Sequential(*modules)


def extract_windows(pixels: Tensor, side: int, step: int) -> tuple[Tensor, tuple[int, int]]:
    """Return square windows that cover N x 3 x H x W as one batch, and their grid shape."""
    rows, columns = (max(0, -((side - length) // step)) + 1 for length in pixels.shape[2:])
    height, width = ((count - 1) * step + side for count in (rows, columns))
    padded = F.pad(pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2]))
    windows = padded.unfold(2, side, step).unfold(3, side, step)
    return windows.permute(0, 2, 3, 4, 5, 1).reshape(-1, side, side, 3).movedim(3, 1), (
        rows,
        columns,
    )
