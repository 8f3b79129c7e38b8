"""The coverage and width of intervals, and the share of warnings. See docs/confidence.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from robustness import TRANSFORMS, scale_image

import headtally
from headtally import Counter, CountOptions, Result
from headtally.data import Sample, open_dataset
from headtally.evaluate.calibration import MIN_IMAGE_COUNT, fit_camera_intervals
from headtally.evaluate.coverage import LabelledInterval, score_coverage
from headtally.evaluate.metrics import predict_counts
from headtally.geometry.zones import Zone, compute_zone_counts, compute_zone_intervals
from headtally.intervals import IntervalCalibration
from headtally.media.images import Pixels, read_image
from headtally.modelcard import DEFAULT_MODEL
from headtally.runtime.confidence import select_calibration

CHANGES: dict[str, Callable[[Pixels], Pixels]] = {
    "Unchanged": np.asarray,
    **TRANSFORMS,
    "Doubled in size": partial(scale_image, scale=2),
}
ZONE_SIDES = (0.15, 0.3, 0.5, 0.75)  # fractions of the image's sides
DRAW_COUNT = 20


def main(
    data: Annotated[Path, typer.Argument(help="Labelled heads, such as ShanghaiTech/part_B.")],
    model: str = DEFAULT_MODEL,
    split: str = "test",
    step: Annotated[int, typer.Option(help="Use every STEP-th image.", min=1)] = 1,
    unchanged_only: bool = False,
) -> None:
    """Print a Markdown table. Its last row calibrates on ten validation images, as `train` does."""
    counter, dataset = headtally.load(model, confidence=True), open_dataset(data)
    samples = dataset.split(split)[::step]
    print(f"{model} in {counter.backend.precision}, {len(samples)} images of {data.name} {split}")
    print("\n| Images | Warnings | Coverage | Without a warning | In zones | Median width |")
    print("|---|---|---|---|---|---|")
    results = {}
    for name, change in list(CHANGES.items())[: 1 if unchanged_only else None]:
        results[name] = list(counter.count_many(change(read_image(s.image)) for s in samples))
        _print_row(name, samples, results[name], results["Unchanged"])
    unchanged = results["Unchanged"]
    recalibrated = [
        _recalibrate(result, calibration)
        for calibration in _draw_calibrations(counter, dataset.split("val"))
        for result in unchanged
    ]
    _print_row("Calibrated on ten", samples * DRAW_COUNT, recalibrated, unchanged * DRAW_COUNT)


def _draw_calibrations(
    counter: Counter, samples: Sequence[Sample]
) -> Iterator[IntervalCalibration]:
    predictions = list(predict_counts(counter, samples, CountOptions()))
    rng = np.random.default_rng(0)
    for _ in range(DRAW_COUNT):
        indices = rng.choice(len(predictions), MIN_IMAGE_COUNT, replace=False)
        yield fit_camera_intervals([predictions[index] for index in indices])


def _recalibrate(result: Result, calibration: IntervalCalibration) -> Result:
    """A result whose scales disagree keeps its wide interval."""
    assert result.count is not None
    assert result.uncertainty is not None
    if result.uncertainty.conflicting_densities:
        return result
    calibration = select_calibration(calibration, result.count)
    low, high = calibration.compute_interval(result.count)
    uncertainty = replace(result.uncertainty, calibration=calibration)
    return replace(result, low=low, high=high, uncertainty=uncertainty)


def _print_row(
    name: str, samples: Sequence[Sample], results: Sequence[Result], unchanged: Sequence[Result]
) -> None:
    images, zones, rng = [], [], np.random.default_rng(0)
    for sample, result, original in zip(samples, results, unchanged, strict=True):
        if result.count is None or result.low is None or result.high is None:
            raise headtally.HeadtallyError(f"{sample.image}: {result.error}")
        is_flagged = result.warning is not None
        interval = result.low, result.high
        images.append(LabelledInterval(sample.count, result.count, interval, is_flagged))
        if not is_flagged:
            side = float(rng.choice(ZONE_SIDES))
            left, top = rng.uniform(0, 1 - side, 2).tolist()
            zones += _count_zone(sample.points / original.original_size, result, left, top, side)
    scores = score_coverage(images)
    shares = (
        scores.flagged,
        scores.coverage,
        scores.unflagged_coverage,
        score_coverage(zones).coverage,
        scores.median_width,
    )
    print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def _count_zone(
    points: NDArray[np.floating], result: Result, left: float, top: float, side: float
) -> list[LabelledInterval]:
    """`points` are in fractions. An empty zone is left out, since it is easy to cover."""
    right, bottom = left + side, top + side
    label = int(((points >= (left, top)) & (points < (right, bottom))).all(axis=1).sum())
    zones = [Zone("zone", ((left, top), (right, top), (right, bottom), (left, bottom)))]
    pairs = zip(
        compute_zone_counts(zones, result), compute_zone_intervals(zones, result) or [], strict=True
    )
    return [LabelledInterval(label, count, interval, False) for count, interval in pairs if label]


if __name__ == "__main__":
    typer.run(main)
