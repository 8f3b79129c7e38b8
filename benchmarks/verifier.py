"""Measure what the verifier removes from images without people, and from real crowds.

python benchmarks/verifier.py ShanghaiTech negatives/val --model hanet-lite
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image, ImageOps

import headtally
from headtally.data import open_dataset
from headtally.media.discovery import find_images
from headtally.media.images import Pixels, read_image, resize_image
from headtally.media.sampling import sample_evenly
from headtally.modelcard import DEFAULT_MODEL

TRANSFORMS: dict[str, Callable[[Pixels], Pixels]] = {
    "unchanged": lambda image: image,
    "quarter size": lambda image: resize_image(image, image.shape[1] // 4, image.shape[0] // 4),
    "grey": lambda image: np.asarray(Image.fromarray(image).convert("L").convert("RGB")),
    "darkened to 30%": lambda image: (image * 0.3).astype(np.uint8),
}

_COMPOSITE_COUNT = 50


def place_side_by_side(crowd: Pixels, gravel: Pixels) -> Pixels:
    """Add gravel of the crowd's height, and of half its width, on the right."""
    height, width = crowd.shape[:2]
    fitted = ImageOps.fit(Image.fromarray(gravel), (width // 2, height))
    return np.hstack([crowd, np.asarray(fitted)])


def count_both_ways(counter: headtally.Counter, images: Iterable[Pixels]) -> np.ndarray:
    """Return each image's count without the verifier and with it, and whether it has a warning."""
    assert counter.verifier is not None
    unverified, rows = headtally.Counter(counter.card, counter.backend), []
    for result in unverified.count_many(images, keep_images=True):
        assert result.image is not None
        assert result.density is not None
        density, warning = counter.verifier.verify_density(
            result.image, result.density, is_frame=False
        )
        rows.append((result.count, density.sum(), warning is not None))
    return np.array(rows, float).T


def report_negatives(counter: headtally.Counter, name: str, paths: Sequence[Path]) -> None:
    for transform in ("unchanged", "grey"):
        images = map(TRANSFORMS[transform], map(read_image, paths))
        before, after, _ = count_both_ways(counter, images)
        print(
            f"{name}, {len(paths)} images, {transform}: "
            f"over 5: {(before > 5).sum()} -> {(after > 5).sum()}; "
            f"at most {before.max():.1f} -> {after.max():.1f}",
            flush=True,
        )


def measure_verifier(
    data: Annotated[Path, typer.Argument(help="ShanghaiTech.")],
    negatives: Annotated[
        list[Path], typer.Argument(help="Directories without people; `sediment-*` is gravel.")
    ],
    model: str = DEFAULT_MODEL,
    split: str = "test",
) -> None:
    counter, samples = headtally.load(model), open_dataset(data).split(split)
    gravel = []
    for directory in negatives:
        paths = list(map(Path, find_images([directory])))
        gravel += [path for path in paths if path.name.startswith("sediment-")]
        report_negatives(counter, directory.name, paths)
    for part in sorted({sample.part for sample in samples}):
        selected = [sample for sample in samples if sample.part == part]
        labels = np.array([len(sample.points) for sample in selected])
        for name, transform in TRANSFORMS.items():
            images = (transform(read_image(sample.image)) for sample in selected)
            before, after, has_warning = count_both_ways(counter, images)
            removed_share = max(0, 1 - after.sum() / before.sum())
            print(
                f"{part}, {name}: MAE {abs(before - labels).mean():.2f} -> "
                f"{abs(after - labels).mean():.2f}; removed {removed_share:.2%}; "
                f"{has_warning.sum():.0f} of {len(labels)} with a warning",
                flush=True,
            )
    crowds = [read_image(sample.image) for sample in sample_evenly(samples, _COMPOSITE_COUNT)]
    composites = map(place_side_by_side, crowds, map(read_image, gravel))
    before, after, _ = count_both_ways(counter, composites)
    alone = count_both_ways(counter, crowds[: len(before)])[1]
    print(
        f"crowd beside gravel, {len(before)} images: within 10% of the crowd alone: "
        f"{(abs(before / alone - 1) <= 0.1).sum()} -> {(abs(after / alone - 1) <= 0.1).sum()}"
    )


if __name__ == "__main__":
    typer.run(measure_verifier)
