"""A synthetic crowd image, for self-tests and as the sample input of `make count`.

Model cards store its expected counts, so its pixels must never change. It therefore uses only
integers and `random.random`, whose sequence Python keeps stable across versions.
"""

from __future__ import annotations

import random

import numpy as np
from numpy.typing import NDArray

from headtally.media.images import Pixels

_SKIN_COLOURS = ((232, 190, 160), (205, 155, 120), (160, 110, 80), (220, 170, 140))
_HAIR_COLOURS = ((25, 22, 20), (45, 32, 25), (15, 15, 18), (90, 62, 38))


def draw_crowd(width: int, height: int, seed: int = 0) -> Pixels:
    """Draw rows of heads and shoulders that grow towards the viewer, with gaps between them."""
    return draw_labelled_crowd(width, height, seed)[0]


def draw_labelled_crowd(width: int, height: int, seed: int) -> tuple[Pixels, NDArray[np.float32]]:
    """Return the image of `draw_crowd`, and the x and y of each head in it."""
    heads = []
    rng = random.Random(seed)

    def draw_int(limit: int) -> int:
        return int(rng.random() * limit)

    canvas = np.full((height, width, 3), (120, 116, 110), np.int32)
    row = 8
    while row < height:
        size = 4 + 5 * row // height
        column = draw_int(4 * size)
        while column < width:
            x, y, tone = column, row + draw_int(3 * size) - size, 30 + draw_int(170)
            if y < height:
                heads.append((x + 0.5, y + 0.5))
            coat = (tone + draw_int(56), tone + draw_int(40), tone + draw_int(56))
            skin, hair = _SKIN_COLOURS[draw_int(4)], _HAIR_COLOURS[draw_int(4)]
            _draw_ellipse(canvas, x, y + 4 * size, 2 * size, 3 * size, coat)
            _draw_ellipse(canvas, x, y, size, size + 1, hair)
            _draw_ellipse(canvas, x + draw_int(3) - 1, y + size // 2, size - 1, size, skin)
            for side in (-1, 1):
                _draw_ellipse(canvas, x + side * (size // 3), y + size // 3, 1, 1, (95, 65, 55))
            column += 3 * size + draw_int(2 * size) + 8 * size * (draw_int(6) == 0)
        row += 4 * size
    padded = np.pad(canvas, ((1, 1), (1, 1), (0, 0)), mode="edge")
    blurred = (
        2 * canvas + padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    )
    return np.asarray(blurred // 6, np.uint8), np.array(heads, np.float32).reshape(-1, 2)


def _draw_ellipse(
    canvas: NDArray[np.int32], x: int, y: int, rx: int, ry: int, colour: tuple[int, int, int]
) -> None:
    """Fill an ellipse with radii `rx` and `ry`, shaded darker towards its edge."""
    top, left = max(y - ry, 0), max(x - rx, 0)
    window = canvas[top : max(y + ry + 1, 0), left : max(x + rx + 1, 0)]
    dy = np.arange(window.shape[0])[:, None, None] + top - y
    dx = np.arange(window.shape[1])[:, None] + left - x
    squared_distance = 100 * dx * dx // (rx * rx) + 100 * dy * dy // (ry * ry)
    window[:] = np.where(
        squared_distance < 100, np.array(colour) * (250 - squared_distance) // 250, window
    )
