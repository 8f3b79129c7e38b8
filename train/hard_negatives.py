"""Find augmented views of images without people in which a model counts a crowd.

    python train/hard_negatives.py runs/scenery runs/hard-prm --model runs/prm-lite-4

The output holds the images and those views, for a recipe's `backgrounds`. A trained model counts
nobody in most empty scenes, so it learns little from them unless the hard ones are oversampled.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import cv2
import numpy as np
import typer
from numpy.random import Generator
from PIL import Image

import headtally
from headtally.media.discovery import find_images
from headtally.media.images import Pixels, read_image, resize_image
from headtally.modelcard import DEFAULT_MODEL

_SIDE = 512
_MAX_VIEWS_PER_IMAGE = 6  # so that a few images do not dominate
_MIN_FALSE_COUNT = 2


def mine_hard_negatives(
    images: Path, output: Path, model: str = DEFAULT_MODEL, tries: int = 24
) -> None:
    counter, rng = headtally.load(model, verify=False), np.random.default_rng(0)
    output.mkdir(parents=True, exist_ok=True)
    for path in map(Path, find_images([images])):
        shutil.copy(path, output)
        image = read_image(path)
        views = [_jitter_colours(_warp_randomly(image, rng), rng) for _ in range(tries)]
        counts = np.array([result.count for result in counter.count_many(views)])
        for n in np.argsort(-counts)[
            : min(_MAX_VIEWS_PER_IMAGE, (counts >= _MIN_FALSE_COUNT).sum())
        ]:
            Image.fromarray(views[n]).save(output / f"{path.stem}-view-{n}.jpg", quality=92)


def _warp_randomly(image: Pixels, rng: Generator) -> Pixels:
    """Apply a random scale, rotation and ground-plane perspective."""
    size = np.ceil(np.array(image.shape[1::-1]) * 0.3 * 6 ** rng.random()).astype(int)
    far_half_width = _SIDE * rng.uniform(0.5, 1.1)
    ground = np.array(
        [(-far_half_width, -_SIDE), (far_half_width, -_SIDE), (_SIDE / 2, 0), (-_SIDE / 2, 0)]
    )
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
    source_corners = (ground + np.array([0, _SIDE / 2])) @ rotation + rng.random(2) * size
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32) * _SIDE
    warp = cv2.getPerspectiveTransform(source_corners.astype(np.float32), corners)
    scaled, shape = resize_image(image, *size.tolist()), (_SIDE, _SIDE)
    view = cv2.warpPerspective(scaled, warp, shape, None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
    return np.asarray(view, np.uint8)


def _jitter_colours(view: Pixels, rng: Generator) -> Pixels:
    mean = view.mean(axis=(0, 1))
    contrast = rng.uniform(0.8, 2.2) * rng.choice([1, 1, -1])
    level = mean[rng.permutation(3)] * rng.uniform(0.6, 1.3)
    return np.asarray(np.clip((view - mean) * contrast + level, 0, 255), np.uint8)


if __name__ == "__main__":
    typer.run(mine_hard_negatives)
