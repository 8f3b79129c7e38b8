"""Random colour, exposure, sharpness, noise and compression for a batch on the device."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .graphs import compile_on_gpu

_JPEG_INTERVAL = 7  # every seventh crop is compressed


class PhotometricAugmentation:
    """Maps N x 3 x S x S values from 0 to 255 to the same range."""

    def __init__(self, device: torch.device) -> None:
        frequency = torch.arange(8.0, device=device)
        self._dct = F.normalize(torch.cos((frequency + 0.5) * frequency[:, None] * math.pi / 8))
        self._quantization = 1 + 0.6 * (frequency + frequency[:, None])
        self._distort = compile_on_gpu(_distort)

    def __call__(self, image: Tensor) -> Tensor:
        distorted: Tensor = self._distort(
            image, torch.rand(20, len(image), 1, 1, 1, device=image.device)
        )
        compressed = distorted[::_JPEG_INTERVAL]
        compressed += self._compute_jpeg_error(compressed.mean(1))[:, None]
        return distorted.clamp(0, 255)

    def _compute_jpeg_error(self, luma: Tensor) -> Tensor:
        blocks = luma.unfold(1, 8, 8).unfold(2, 8, 8)
        strength = 2 + 12 * torch.rand(len(luma), 1, 1, 1, 1, device=luma.device)
        step, coefficients = self._quantization * strength, self._dct @ blocks @ self._dct.T
        error: Tensor = (
            self._dct.T @ ((coefficients / step).round() * step - coefficients) @ self._dct
        )
        return error.transpose(2, 3).reshape(luma.shape)


def _distort(image: Tensor, uniform: Tensor) -> Tensor:
    values = iter(uniform.unbind())
    is_jittered, is_grey = next(values) < 0.75, next(values) < 0.15

    def sample_factor(log_range: float) -> Tensor:
        return ((2 * next(values) - 1) * log_range * is_jittered).exp()

    blurred = F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    blur = (1.6 * next(values) - 0.6) * (next(values) < 0.2)  # below 0, it sharpens
    image = (image + blur * (blurred - image)).clamp(0, 255) / 255
    grey = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
    image = (grey + (image - grey) * sample_factor(0.6) * ~is_grey).clamp(1e-4, 1)
    # Many negatives are toned and faded, so some crowds must be too.
    is_toned = next(values) < 0.04
    contrast = sample_factor(0.35) * torch.where(is_toned, 0.5, 1)
    image = ((image ** sample_factor(0.45) - 0.45) * contrast + 0.45) * sample_factor(0.3)
    gains = torch.cat([next(values) for _ in range(3)], 1) - 0.5
    image = image * (gains * torch.where(is_toned, 1.0, 0.25 * (is_jittered & ~is_grey))).exp()
    image = image * torch.where(next(values) < 0.07, 0.15 + 0.5 * next(values), 1)
    noise = 0.05 * next(values) * (next(values) < 0.15)
    return ((image + noise * torch.randn_like(image)).clamp(0, 1) * 255).contiguous()
