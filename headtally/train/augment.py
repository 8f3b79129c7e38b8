"""Photometric augmentation that imitates real cameras. It never moves a head."""

from __future__ import annotations

import cv2
import numpy as np
import simplejpeg
from numpy.random import Generator

from headtally.media.images import Pixels
from headtally.train.recipe import Crops


def augment_image(pixels: Pixels, rng: Generator, settings: Crops) -> Pixels:
    if rng.random() < settings.colour:
        gain = np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.05, 3))
        pixels = _apply_tone_curve(pixels, np.exp(rng.normal(0, 0.2)), gain, rng.normal(0, 0.04))
    if rng.random() < settings.camera:
        pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.4, 1.3)), np.uint8)
    if rng.random() < settings.camera / 2:
        pixels = _apply_tone_curve(
            pixels, rng.uniform(1, 1.5), np.full(3, rng.uniform(0.25, 0.6)), 0.02
        )
    if rng.random() < settings.camera:
        noise = rng.standard_normal(pixels.shape, np.float32) * rng.uniform(2, 10)
        pixels = np.clip(pixels + noise, 0, 255).astype(np.uint8)
    if rng.random() < settings.grey:
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        pixels = np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.uint8)
    if rng.random() < settings.camera:
        encoded = simplejpeg.encode_jpeg(pixels, int(rng.integers(20, 80)), colorsubsampling="420")
        pixels = simplejpeg.decode_jpeg(encoded)
    return pixels


def _apply_tone_curve(
    pixels: Pixels, gamma: float, gain: np.typing.ArrayLike, lift: float
) -> Pixels:
    levels = np.linspace(0, 1, 256)[:, None, None] ** gamma * np.asarray(gain) + lift
    return np.asarray(cv2.LUT(pixels, np.clip(levels * 255, 0, 255).astype(np.uint8)), np.uint8)
