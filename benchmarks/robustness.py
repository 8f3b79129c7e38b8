"""The sensitivity of a model's count to image transformations. See docs/models.md."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

import headtally
from headtally import Counter
from headtally.data import Sample, open_dataset
from headtally.media.images import Pixels, read_image, resize_image
from headtally.methods import get_method
from headtally.modelcard import DEFAULT_MODEL

SCALES = (0.25, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 4)
SAMPLE_STRIDE = 8  # the scale sweep and the tiling check use every 8th image


def scale_image(image: Pixels, scale: float) -> Pixels:
    return resize_image(image, round(image.shape[1] * scale), round(image.shape[0] * scale))


def compress_image(image: Pixels) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=30)
    return read_image(buffer.getvalue())


TRANSFORMS: dict[str, Callable[[Pixels], Pixels]] = {
    "Halved in size": partial(scale_image, scale=0.5),
    "JPEG at quality 30": compress_image,
    "Grey": lambda image: np.asarray(Image.fromarray(image).convert("L").convert("RGB")),
}


def main(
    data: Annotated[Path, typer.Argument(help="Labelled images, such as ShanghaiTech/part_B.")],
    model: str = DEFAULT_MODEL,
    split: str = "test",
) -> None:
    """Print Markdown tables of the effect of degradation, of head size and of tiling."""
    counter, samples = headtally.load(model), open_dataset(data).split(split)
    print(f"{model} in {counter.backend.precision}, {len(samples)} images of {data.name} {split}")
    print("\n| Change | The total moves by |\n|---|---|")
    original_total = _compute_total(counter, samples, np.asarray)
    for name, transform in TRANSFORMS.items():
        print(
            f"| {name} | {_compute_total(counter, samples, transform) / original_total - 1:+.1%} |"
        )
    _print_scale_table(counter, samples[::SAMPLE_STRIDE])
    if get_method(counter.card.method).has_dynamic_size:
        _print_tiling_effect(counter, samples[::SAMPLE_STRIDE])


def _print_scale_table(counter: Counter, samples: Sequence[Sample]) -> None:
    gaps = np.concatenate([KDTree(s.points).query(s.points, 2)[0][:, 1] for s in samples])
    print("\n| Scale | Median gap between heads, px | Counted, of those labelled |\n|---|---|---|")
    for scale in SCALES:
        fraction = _compute_total(counter, samples, partial(scale_image, scale=scale)) / len(gaps)
        print(f"| {scale} | {np.median(gaps) * scale:.0f} | {fraction:.0%} |")


def _print_tiling_effect(counter: Counter, samples: Sequence[Sample]) -> None:
    """Each image is repeated until it must be tiled, and also counted in one pass."""
    tiling = counter.card.tiling
    side = tiling.whole * 5 // 4
    one_pass = Counter(replace(counter.card, tiling=replace(tiling, whole=side)), counter.backend)

    def read_wrapped_image(sample: Sample) -> Pixels:
        image = read_image(sample.image)[:side, :side]
        missing = [(0, side - length) for length in image.shape[:2]]
        return np.pad(image, [*missing, (0, 0)], mode="wrap")

    tiled, whole = (
        _count_images(each, map(read_wrapped_image, samples)) for each in (counter, one_pass)
    )
    differences = np.abs(tiled - whole)
    print(
        f"\nTiling {len(samples)} images of {side}x{side} moves a count by "
        f"{differences.mean() / whole.mean():.1%} on average, "
        f"and by {(differences / whole).max():.1%} at most."
    )


def _compute_total(
    counter: Counter, samples: Sequence[Sample], transform: Callable[[Pixels], Pixels]
) -> float:
    return float(
        _count_images(counter, (transform(read_image(each.image)) for each in samples)).sum()
    )


def _count_images(counter: Counter, images: Iterable[Pixels]) -> NDArray[np.float64]:
    return np.array([result.count for result in counter.count_many(images)], np.float64)


if __name__ == "__main__":
    typer.run(main)
