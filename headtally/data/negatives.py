"""Negative samples. Crowd datasets have no empty scenes, so models learn false positives."""

from __future__ import annotations

import string
from functools import cache
from importlib.resources import files

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from headtally.media.images import Pixels, read_image, resize_image

# Public-domain and CC0 photographs that scikit-image installs; NOTICE credits them.
_PHOTOGRAPHS = (
    "brick.png", "grass.png", "gravel.png", "coffee.png", "rocket.jpg", "hubble_deep_field.jpg",
    "coins.png", "text.png", "ihc.png", "chelsea.png",
)  # fmt: skip


def generate_empty_scene(rng: Generator, width: int, height: int) -> Pixels:
    """A random image without people: a texture, clutter, a pattern, text or a photograph."""
    generators = (
        _generate_gradient,
        _generate_fractal_noise,
        _generate_clutter,
        _generate_clutter,
        _generate_lattice,
        _generate_text,
        _crop_photograph,
        _crop_photograph,
    )
    scene = generators[rng.integers(len(generators))](rng, width, height)
    return np.ascontiguousarray(np.clip(scene, 0, 255), np.uint8)


def generate_blank_frame(rng: Generator, width: int, height: int) -> Pixels:
    """The frame of a covered, overexposed or unlit camera: one level, with optional noise."""
    level = rng.choice([0, 255, rng.uniform(0, 40), rng.uniform(0, 255)])
    noise = rng.standard_normal((height, width, rng.choice([1, 3])), np.float32)
    frame = np.full((height, width, 3), level) + noise * rng.choice([0, rng.uniform(1, 20)])
    return np.asarray(np.clip(frame, 0, 255), np.uint8)


def _sample_colour(rng: Generator) -> NDArray[np.float64]:
    return np.clip(rng.uniform(-20, 275) + rng.normal(0, rng.choice([5, 30, 90]), 3), 0, 255)


def _generate_noise_field(
    rng: Generator, width: int, height: int, cell_size: float
) -> NDArray[np.float32]:
    shape = (int(height / cell_size) + 2, int(width / cell_size) + 2)
    coarse = rng.standard_normal(shape, np.float32)
    return np.asarray(
        cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC), np.float32
    )


def _generate_gradient(rng: Generator, width: int, height: int) -> NDArray[np.float32]:
    """A wall, the sky or a dark sensor: a smooth gradient plus noise."""
    gradient = _generate_noise_field(rng, width, height, 200)[..., None] * rng.uniform(1, 20)
    grain = rng.standard_normal((height, width, rng.choice([1, 3])), np.float32)
    level = _sample_colour(rng) * rng.choice([0.1, 1, 1])
    return np.asarray(level + gradient + grain * 40 * rng.random() ** 3, np.float32)


def _generate_fractal_noise(rng: Generator, width: int, height: int) -> NDArray[np.float32]:
    """Fractal noise between two colours, like foliage, rock or water."""
    slope = rng.uniform(-0.2, 0.8)
    noise = np.sum(
        [_generate_noise_field(rng, width, height, g) * g**slope for g in (2, 4, 8, 16, 48)], axis=0
    )
    blend = np.tanh(noise / (noise.std() + 1e-6) * rng.uniform(0.3, 2))[..., None] / 2 + 0.5
    return np.asarray(blend * _sample_colour(rng) + (1 - blend) * _sample_colour(rng), np.float32)


def _create_canvas(rng: Generator, width: int, height: int) -> Pixels:
    return np.full((height, width, 3), _sample_colour(rng), np.uint8)


def _generate_clutter(rng: Generator, width: int, height: int) -> Pixels:
    """Overlapping leaves, twigs or boxes."""
    canvas, base_colour, size = (
        _create_canvas(rng, width, height),
        _sample_colour(rng),
        3 * 15 ** rng.random(),
    )
    shape, colour_std, shape_count = (
        rng.integers(3),
        rng.uniform(10, 70),
        int(6 * 100 ** rng.random()),
    )
    positions = (rng.random((shape_count, 2)) * (width, height)).astype(int).tolist()
    extents = (1 + rng.exponential(size, (shape_count, 2))).astype(int).tolist()
    colour_offsets = rng.normal(0, colour_std, (shape_count, 1)) + rng.normal(
        0, colour_std / 2, (shape_count, 3)
    )
    for (x, y), (a, b), colour in zip(
        positions, extents, (base_colour + colour_offsets).tolist(), strict=True
    ):
        if shape == 0:
            cv2.ellipse(canvas, (x, y), (a, 1 + b // 2), 37 * x, 0, 360, colour, -1)
        elif shape == 1:
            cv2.line(canvas, (x, y), (x + 4 * (a - b), y + 3 * b), colour, 1 + a % 3, cv2.LINE_AA)
        else:
            cv2.rectangle(canvas, (x, y), (x + 2 * a, y + 2 * b), colour, -1)
    return canvas


def _generate_lattice(rng: Generator, width: int, height: int) -> NDArray[np.float32]:
    """Rows of seats, bricks or windows, seen at an angle."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    pitch = rng.uniform(6, 40) * (1 + y / height * rng.uniform(0, 0.8))
    v = (y + x * rng.normal(0, 0.15)) / pitch
    u = (x - width / 2) / (pitch * rng.uniform(0.6, 2.5)) + np.floor(v) * rng.choice([0, 0.5])
    power = rng.choice([2, 4, 12])
    edge = np.abs(u % 1 * 2 - 1) ** power + np.abs(v % 1 * 2 - 1) ** power
    unit = np.clip((rng.uniform(0.3, 0.9) - edge) * 5, 0, 1)[..., None]
    shade = 1 - (v % 1)[..., None] * rng.uniform(0, 0.7)
    grain = _generate_noise_field(rng, width, height, 5)[..., None] * rng.uniform(0, 15)
    return np.asarray(
        unit * shade * _sample_colour(rng) + (1 - unit) * _sample_colour(rng) + grain, np.float32
    )


def _generate_text(rng: Generator, width: int, height: int) -> Pixels:
    canvas, text_colour, size = (
        _create_canvas(rng, width, height),
        _sample_colour(rng).tolist(),
        rng.uniform(0.3, 1.8),
    )
    letters = list(string.ascii_letters + string.digits + " " * 10)
    for y in range(10, height + 10, int(32 * size)):
        line = "".join(rng.choice(letters, int(width / size / 14) + 1))
        cv2.putText(
            canvas, line, (0, y), cv2.FONT_HERSHEY_SIMPLEX, size, text_colour, 1 + int(size)
        )
    return canvas


def _crop_photograph(rng: Generator, width: int, height: int) -> NDArray[np.float32]:
    photograph = np.rot90(
        _load_photograph(_PHOTOGRAPHS[rng.integers(len(_PHOTOGRAPHS))]), int(rng.integers(4))
    )
    scale = min(photograph.shape[0] / height, photograph.shape[1] / width) * rng.uniform(0.3, 1)
    rows, columns = max(1, int(height * scale)), max(1, int(width * scale))
    top, left = (
        rng.integers(photograph.shape[0] - rows + 1),
        rng.integers(photograph.shape[1] - columns + 1),
    )
    crop = np.ascontiguousarray(photograph[top : top + rows, left : left + columns])
    return np.asarray(resize_image(crop, width, height) * rng.uniform(0.6, 1.3, 3), np.float32)


@cache
def _load_photograph(name: str) -> Pixels:
    return read_image((files("skimage") / "data" / name).read_bytes())
