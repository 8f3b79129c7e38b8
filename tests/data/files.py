"""Small labelled images, written for the tests of data, training and evaluation."""

import numpy as np
from PIL import Image

from headtally.media.synthetic import draw_crowd

HEADS = [[10.5, 20.25], [40, 30], [63, 5]]


def write_image(path, size=(64, 48), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_crowd(*size, seed)).save(path)
    return path


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_camera_dataset(directory, frames=10, size=(96, 64)):
    """Frame n has n + 1 bright spots on a dark background, and `labels.csv` has their centres."""
    rng, rows = np.random.default_rng(0), ["image,x,y"]
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(frames):
        pixels = rng.integers(20, 40, (size[1], size[0], 3), np.uint8)
        for x, y in rng.integers(4, np.subtract(size, 4), (index + 1, 2)):
            pixels[y - 3 : y + 3, x - 3 : x + 3] = (250, 220, 180)
            rows.append(f"{index}.png,{x},{y}")
        Image.fromarray(pixels).save(directory / f"{index}.png")
    write_text(directory / "labels.csv", "\n".join(rows) + "\n")
    return directory


def get_heads_by_name(dataset):
    return {sample.image.name: sample.points.tolist() for sample in dataset.samples}
