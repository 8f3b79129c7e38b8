"""The conversion of pixels to a network's input, as its author states it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from headtally.errors import HeadtallyError
from headtally.models.layers import IMAGENET_MEAN, IMAGENET_STD

_PIXEL_DIVISORS = {"0-1": 255, "0-255": 1}


@dataclass(frozen=True)
class Preprocessing:
    """input = (pixel - mean) / std, on the scale of 0 to 255 and in the network's channel order."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool


def build_preprocessing(
    name: str | None, mean: Sequence[float] | None, std: Sequence[float] | None, bgr: bool
) -> Preprocessing:
    """`mean` and `std` apply after the scaling that `name` selects, as in `Normalize`."""
    if name == "imagenet":
        if mean is not None or std is not None:
            raise HeadtallyError("--mean and --std need --preprocess 0-1 or 0-255, not imagenet")
        return Preprocessing(IMAGENET_MEAN, IMAGENET_STD, bgr)
    if name not in _PIXEL_DIVISORS:
        raise HeadtallyError(
            "state the network's input with --preprocess: imagenet (ToTensor, then ImageNet's "
            "Normalize), 0-1 (ToTensor alone) or 0-255. The last two accept --mean and --std"
        )
    divisor = _PIXEL_DIVISORS[name]
    means, stds = _expand_channels("mean", mean, 0), _expand_channels("std", std, 1)
    if min(stds) <= 0:
        raise HeadtallyError(f"--std must be above 0, not {min(stds):g}")
    largest_mean = max(map(abs, means))
    if largest_mean and (largest_mean <= 1) != (name == "0-1"):
        raise HeadtallyError(
            f"a --mean of {largest_mean:g} is not on the scale of --preprocess {name}; use "
            f"--preprocess {'0-255' if name == '0-1' else '0-1'}"
        )
    return Preprocessing(
        tuple(divisor * each for each in means), tuple(divisor * each for each in stds), bgr
    )


def _expand_channels(name: str, values: Sequence[float] | None, default: float) -> list[float]:
    channels = [default] if values is None else [float(each) for each in values]
    if len(channels) not in (1, 3) or not all(map(math.isfinite, channels)):
        raise HeadtallyError(f"--{name} takes one or three finite numbers, not {channels}")
    return channels * (3 // len(channels))
