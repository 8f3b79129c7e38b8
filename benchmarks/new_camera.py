"""The gain from training without head points, on degraded images that stand for a new camera.

`compare` scores two models under each degradation, on validation images. `train` fine-tunes on
training images of one degradation, and scores the result. See docs/training.md.
"""

from __future__ import annotations

import csv
import io
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image

import headtally
from headtally.data import Sample, open_dataset
from headtally.evaluate.metrics import predict_counts
from headtally.media.images import Pixels, read_image, resize_image
from headtally.media.sampling import sample_evenly
from headtally.modelcard import DEFAULT_MODEL

FINE_TUNING_RECIPE = Path(headtally.__file__).parent / "train" / "finetune.toml"

DataArgument = Annotated[Path, typer.Argument(help="Labelled images, such as ShanghaiTech/part_B.")]

app = typer.Typer(help=__doc__)


def halve_image(image: Pixels) -> Pixels:
    return resize_image(image, image.shape[1] // 2, image.shape[0] // 2)


def compress_image(image: Pixels, quality: int) -> Pixels:
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return read_image(buffer.getvalue())


def darken_image(image: Pixels) -> Pixels:
    """A quarter of the brightness, with sensor noise that is seeded by the image."""
    noise = np.random.default_rng(zlib.crc32(image.tobytes())).normal(0, 6, image.shape)
    return np.asarray(np.clip(image / 4 + noise, 0, 255), np.uint8)


DEGRADATIONS: dict[str, Callable[[Pixels], Pixels]] = {
    "none": np.asarray,
    "blur": lambda image: np.asarray(cv2.GaussianBlur(image, (0, 0), 2.5), np.uint8),
    "night": darken_image,
    "inverted": np.invert,
    "half": halve_image,
    "half-jpeg": lambda image: compress_image(halve_image(image), 15),
    "half-night": lambda image: darken_image(halve_image(image)),
    "half-inverted": lambda image: np.invert(halve_image(image)),
}


@app.command("compare")
def compare_degradations(
    data: DataArgument,
    student: Annotated[str, typer.Option()],
    teacher: Annotated[str, typer.Option()],
    images: Annotated[int, typer.Option(help="The most validation images to score.")] = 40,
    degradation: Annotated[list[str] | None, typer.Option(help="By default, all.")] = None,
) -> None:
    """Print both models' MAE on the validation split, under each degradation."""
    samples = sample_evenly(open_dataset(data).split("val"), images)
    print(f"| {len(samples)} validation images | {student} | {teacher} |\n|---|---|---|")
    for name in degradation or DEGRADATIONS:
        with tempfile.TemporaryDirectory() as directory:
            degraded = _write_degraded_images(samples, name, Path(directory))
            maes = [np.abs(_compute_errors(each, degraded)).mean() for each in (student, teacher)]
        print(f"| {name} | {maes[0]:.1f} | {maes[1]:.1f} |", flush=True)


@app.command("train")
def measure_training(
    data: DataArgument,
    degradation: Annotated[str, typer.Option(help=", ".join(DEGRADATIONS))],
    student: str = DEFAULT_MODEL,
    teacher: Annotated[str | None, typer.Option(help="Without it, train on totals.")] = None,
    frames: int = 100,
    minutes: float = 10,
    steps: Annotated[int | None, typer.Option(help="Stop earlier, after this many.")] = None,
    split: str = "test",
    images: Annotated[int, typer.Option(help="The most images of --split to score.")] = 1000,
) -> None:
    """Run `headtally train` on degraded training images, and print the MAE before and after."""
    dataset = open_dataset(data)
    with tempfile.TemporaryDirectory() as directory:
        camera, output, recipe = (Path(directory, n) for n in ("camera", "model", "recipe.toml"))
        training = sample_evenly(dataset.split("train"), frames)
        training = _write_degraded_images(training, degradation, camera)
        recipe.write_text(
            f"extends = '{FINE_TUNING_RECIPE}'\n" + f"steps = {steps}\n" * bool(steps)
        )
        options = ["--model", student, "--output", output, "--recipe", recipe]
        options += ["--minutes", minutes]
        if teacher:
            options += ["--teacher", teacher, "--frames", frames]
        else:
            with (camera / "totals.csv").open("w", newline="") as file:
                rows = [(sample.image.name, sample.count) for sample in training]
                csv.writer(file).writerows([("image", "count"), *rows])
        started = time.monotonic()
        command = [sys.executable, "-m", "headtally", "train", camera, *options]
        subprocess.run([*map(str, command)], check=True)
        print(f"\nThe command took {(time.monotonic() - started) / 60:.1f} minutes.")
        scored = sample_evenly(dataset.split(split), images)
        scored = _write_degraded_images(scored, degradation, Path(directory, "scored"))
        models = {"before": student, "after": str(output)}
        models |= {"teacher": teacher} if teacher else {}
        errors = {name: _compute_errors(each, scored) for name, each in models.items()}
    print(f"\n| {len(scored)} {split} images, {degradation} | MAE | Bias |\n|---|---|---|")
    for name, values in errors.items():
        print(f"| {name} | {np.abs(values).mean():.1f} | {values.mean():+.1f} |")
    _print_gain(np.abs([*errors.values()]))


def _print_gain(errors: NDArray[np.float64]) -> None:
    """`errors` has a row of absolute errors for before, after and optionally the teacher."""
    image_count = errors.shape[1]
    resamples = np.random.default_rng(0).integers(image_count, size=(2000, image_count))
    resamples[0] = np.arange(image_count)  # the estimate itself
    before, after, *teacher = errors[:, resamples].mean(axis=2)
    gains = (before - after) / (before - teacher[0] if teacher else before)
    low, high = np.percentile(gains, (2.5, 97.5))
    print(
        f"\nTraining removed {gains[0]:.0%} of the {'gap to the teacher' if teacher else 'MAE'} "
        f"(95% interval, by a paired bootstrap: {low:.0%} to {high:.0%})."
    )


def _write_degraded_images(
    samples: Sequence[Sample], degradation: str, output_directory: Path
) -> list[Sample]:
    """Return samples with totals, since a degradation may move the points."""
    output_directory.mkdir(exist_ok=True)
    degraded = []
    for index, sample in enumerate(samples):
        path = output_directory / f"{index}.png"
        pixels = DEGRADATIONS[degradation](read_image(sample.image))
        Image.fromarray(pixels).save(path, compress_level=1)
        degraded.append(replace(sample, image=path, points=sample.points[:0], total=sample.count))
    return degraded


def _compute_errors(model: str, samples: Sequence[Sample]) -> NDArray[np.float64]:
    return np.array([each.error for each in predict_counts(headtally.load(model), samples)])


if __name__ == "__main__":
    app()
