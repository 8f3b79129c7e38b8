"""Rounds a convolution's weights so as to minimise its output error on real inputs.

Each weight's error is propagated to those not yet rounded, by the covariance of their inputs
(Frantar et al., arXiv 2210.17323). The mean error goes into the bias: noise cancels in a sum over
thousands of cells, and a shift does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

_WINDOWS_PER_CALL = 512
_DAMPING = 0.003  # of the mean variance; regularises for inputs unlike the calibration data


class QuantisedWeights(NamedTuple):
    values: NDArray[np.int8]
    scale: NDArray[np.float32]
    """For each output channel, as is `shift`."""
    shift: NDArray[np.float32]
    """To add to the bias."""


class WindowStatistics:
    """The mean and covariance of one convolution's input windows."""

    def __init__(self, weight_shape: Sequence[int], dilations: Sequence[int]) -> None:
        self._inputs, *kernel = weight_shape[1:]
        self._offsets = [
            (np.arange(k) - k // 2) * d for k, d in zip(kernel, dilations, strict=True)
        ]
        self._window_count = 0
        self._sum: Any = 0
        self._products: Any = 0

    def add(self, features: NDArray[np.float32], rng: Generator) -> None:
        """Accumulate random windows of an N x C x H x W input, padded with zeros."""
        batch_size, channels, height, width = features.shape
        item, y, x = rng.integers((batch_size, height, width), size=(_WINDOWS_PER_CALL, 3)).T
        rows, columns = (y[:, None] + self._offsets[0])[:, :, None], (x[:, None] + self._offsets[1])
        columns = columns[:, None]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        windows = (
            features[item[:, None, None], :, rows % height, columns % width] * inside[..., None]
        )
        grouped = windows.transpose(3, 1, 2, 0).reshape(channels // self._inputs, -1, len(windows))
        grouped = grouped.astype(np.float64, "C")  # a variance may be far below the squared mean
        self._window_count += len(windows)
        self._sum += grouped.sum(axis=2, keepdims=True)
        self._products += grouped @ grouped.transpose(0, 2, 1)

    def quantise_weights(
        self, weight: NDArray[Any], gain: NDArray[Any], max_value: int
    ) -> QuantisedWeights:
        """Round `weight` to integers up to `max_value`, for an input scaled by `gain`."""
        groups = len(self._sum)
        per_input = np.repeat(gain, weight[0, 0].size).reshape(groups, -1, 1)
        mean = self._sum / self._window_count * per_input
        second_moment = (
            self._products / self._window_count * per_input * per_input.transpose(0, 2, 1)
        )
        exact = weight.reshape(groups, len(weight) // groups, -1) / per_input.transpose(0, 2, 1)
        scale = np.maximum(np.abs(exact).max(axis=2, keepdims=True), 1e-12) / max_value
        integers = _round_with_compensation(
            exact / scale, second_moment - mean @ mean.transpose(0, 2, 1), max_value
        )
        return QuantisedWeights(
            integers.astype(np.int8).reshape(weight.shape),
            scale.astype(np.float32).ravel(),
            ((exact - integers * scale) @ mean).astype(np.float32).ravel(),
        )


def _round_with_compensation(
    exact: NDArray[Any], covariance: NDArray[Any], max_value: int
) -> NDArray[Any]:
    """Round groups x outputs x inputs, from the last input to the first."""
    inputs = exact.shape[2]
    variance = np.trace(covariance, axis1=1, axis2=2)[:, None, None] / inputs
    damped = covariance + (_DAMPING * np.abs(variance) + 1e-6) * np.eye(inputs)
    upper = np.linalg.cholesky(damped).transpose(0, 2, 1)
    carry = (upper / np.diagonal(upper, axis1=1, axis2=2)[..., None]).astype(np.float32, "C")
    targets = exact.transpose(0, 2, 1).astype(np.float32, "C")
    integers, errors = np.empty_like(targets), np.zeros_like(targets)
    for i in reversed(range(inputs)):
        correction = (carry[:, None, i, i + 1 :] @ errors[:, i + 1 :])[:, 0]
        integers[:, i] = np.clip(np.rint(targets[:, i] + correction), -max_value, max_value)
        errors[:, i] = targets[:, i] - integers[:, i]
    return integers.transpose(0, 2, 1)
