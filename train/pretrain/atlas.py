"""All training images in one tensor on the device, so that one `grid_sample` call cuts a batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from headtally.data import Points, Sample
from headtally.data.negatives import generate_blank_frame, generate_empty_scene
from headtally.media.images import Pixels, read_image, resize_image
from headtally.media.synthetic import draw_labelled_crowd
from headtally.runtime.loading import load, select_cpu_backend

from .ground import render_ground

LEVEL_COUNT = 3
"""Each image is stored at scales 1, 1/2 and 1/4, so that shrinking does not alias."""

_ATLAS_WIDTH = 16384
_BORDER = 2  # the radius of the bicubic kernel
_GENERATED_SIZE = 384
_HARD_COUNT = 2
_NO_POINTS = np.zeros((0, 2), np.float32)


@dataclass(frozen=True, eq=False)
class TrainingImage:
    group: str
    pixels: Pixels
    points: Points

    def resize(self, factor: float) -> TrainingImage:
        height, width = (round(side * factor) for side in self.pixels.shape[:2])
        points = self.points * np.float32(factor)
        return TrainingImage(self.group, resize_image(self.pixels, width, height), points)


def load_images(samples: Sequence[Sample], negatives: Sequence[Path]) -> list[TrainingImage]:
    """Decode the labelled images and the negatives, and add generated scenes without people."""
    entries = [(sample.part, sample.image, sample.points) for sample in samples]
    entries += [(group, path, _NO_POINTS) for group, path in _group_negatives(negatives)]
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(lambda e: TrainingImage(e[0], read_image(e[1]), e[2]), entries))
    rng = np.random.default_rng(len(negatives))
    textures = [image.pixels for image in images if image.group in ("sediment", "hard")]
    images += [TrainingImage("ground", render_ground(each, rng), _NO_POINTS) for each in textures]
    for group, draw, divisor in (
        ("generated", generate_empty_scene, 3),
        ("blank", generate_blank_frame, 30),
    ):
        for _ in range(1 + len(negatives) // divisor):
            images.append(
                TrainingImage(group, draw(rng, _GENERATED_SIZE, _GENERATED_SIZE), _NO_POINTS)
            )
    # The self-test and `make count` use a drawn crowd, so the networks must respond to one.
    for seed in range(1, 2 + len(negatives) // 50):
        images.append(TrainingImage("drawn", *draw_labelled_crowd(640, 480, seed)))
    return images


def _group_negatives(paths: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Group by file name prefix. `stock` images that the default model miscounts are `hard`."""
    counter = load(backend=select_cpu_backend(), verify=False)
    for path, result in zip(paths, counter.count_many(paths), strict=True):
        group = path.stem.partition("-")[0]
        yield "hard" if group == "stock" and (result.count or 0) >= _HARD_COUNT else group, path


class ImageAtlas:
    def __init__(self, images: Sequence[TrainingImage], device: torch.device) -> None:
        images = sorted(images, key=lambda image: image.group)
        self.groups = [image.group for image in images]
        sizes = np.array([image.pixels.shape[1::-1] for image in images])
        level_sizes = -(-sizes[:, None] // 2 ** np.arange(LEVEL_COUNT)[:, None])
        corners, height = _pack_rectangles(level_sizes.reshape(-1, 2) + 2 * _BORDER)
        corners = corners.reshape(-1, LEVEL_COUNT, 2)
        self.pixels = torch.zeros(1, 3, height, _ATLAS_WIDTH, device=device)
        points = np.full((len(images), max(len(i.points) for i in images), 2), -1e6, np.float32)
        for index, image in enumerate(images):
            points[index, : len(image.points)] = image.points
            level = torch.tensor(image.pixels, device=device).permute(2, 0, 1)[None].float()
            for left, top in corners[index]:
                padded = F.pad(level, (_BORDER,) * 4, mode="replicate")
                self.pixels[..., top:, left:][..., : padded.shape[2], : padded.shape[3]] = padded
                level = F.avg_pool2d(level, 2, ceil_mode=True)
        self.points = torch.tensor(points, device=device)
        """Images x points x 2. Unused rows lie far outside every image."""
        self.sizes = torch.tensor(sizes, device=device).float()
        """Images x 2: width and height."""
        self.origins = torch.tensor(corners + _BORDER, device=device).float()
        """Images x levels x 2: the position in `pixels` of each level's top left corner."""
        self.is_negative = torch.tensor([not len(image.points) for image in images], device=device)


def _pack_rectangles(sizes: np.typing.NDArray[np.int64]) -> tuple[np.typing.NDArray[np.int64], int]:
    """Shelf packing. Return each rectangle's left and top, and the total height."""
    corners, left, top, bottom = np.zeros_like(sizes), 0, 0, 0
    for index in np.argsort(-sizes[:, 1]):
        width, height = sizes[index]
        if left + width > _ATLAS_WIDTH:
            left, top = 0, bottom
        corners[index] = left, top
        left, bottom = left + width, max(bottom, top + height)
    return corners, int(bottom)
