"""Receding fields made from top-down textures.

A pebble beach or a field of flowers has the perspective of a crowd, and the negatives hold few.
"""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from headtally.media.images import Pixels, resize_image

_WIDTH, _HEIGHT = 672, 512
_BAND_HEIGHT = 90  # pixels, at scale 1
_MIN_BAND_HEIGHT = 14


def render_ground(texture: Pixels, rng: Generator) -> Pixels:
    """Paint bands of `texture` with ragged edges, 3 to 16 times smaller at the top.

    A projective warp would shear the objects, which stand upright in a real field.
    """
    near_scale, squash = rng.uniform(0.7, 2.2), rng.uniform(0.55, 1)
    far_scale = near_scale * np.exp(-rng.uniform(np.log(3), np.log(16)))
    image, top = np.zeros((_HEIGHT, _WIDTH, 3), np.float32), 0
    rows, columns = np.ogrid[:_HEIGHT, :_WIDTH]
    while top < _HEIGHT:
        scale = far_scale + (near_scale - far_scale) * top / _HEIGHT
        height, width = (np.multiply(texture.shape[:2], (scale * squash, scale)) + 1).astype(int)
        band_height = max(_MIN_BAND_HEIGHT, round(_BAND_HEIGHT * scale))
        tile = resize_image(texture, int(width), int(height))
        band = tile[(rows + rng.integers(height)) % height, (columns + rng.integers(width)) % width]
        knots = np.linspace(0, _WIDTH, 2 + int(3 * _WIDTH / band_height))
        edge = top - np.interp(columns, knots, rng.random(len(knots))) * band_height / 2
        image = np.where((rows >= edge)[..., None], band, image)
        top += band_height
    # Low sunlight gives more contrast and colour than the flat light of a close-up.
    mean = image.mean(axis=(0, 1))
    relit = (image - mean) * rng.uniform(1, 1.7) + mean * rng.uniform(0.82, 1.18, 3)
    return np.asarray(relit.clip(0, 255), np.uint8)
