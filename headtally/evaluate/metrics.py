"""Counts labelled images and computes the error metrics of the crowd-counting literature."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.evaluate.coverage import CoverageScores, LabelledInterval, score_coverage
from headtally.geometry.zones import compute_polygon_intervals, integrate_polygons
from headtally.intervals import Interval
from headtally.runtime.counter import Counter, CountOptions

_BOOTSTRAP_RESAMPLES = 2000


@dataclass(frozen=True, eq=False)
class Prediction:
    sample: Sample
    count: float
    """Restricted to the sample's region, if it has one."""
    classes: NDArray[Any] | None = None
    """The class that a PRM model predicted for each patch."""
    interval: Interval | None = None
    """Of `count`, if the counter has `confidence` set. So is `spread`."""
    spread: float | None = None
    warning: str | None = None

    @property
    def error(self) -> float:
        return self.count - self.sample.count


@dataclass(frozen=True)
class Scores:
    images: int
    mae: float
    rmse: float
    bias: float
    """The mean signed error: negative if the counter undercounts."""
    mean_count: float
    """The mean labelled count."""
    mae_interval: Interval | None
    """95%, by the percentile bootstrap over images. None for a single image."""
    rmse_interval: Interval | None
    confidence: CoverageScores | None = None
    """The scores of the counts' own intervals, if they have any."""


def predict_counts(
    counter: Counter, samples: Sequence[Sample], options: CountOptions | None = None
) -> Iterator[Prediction]:
    """Count each sample. Raises on the first failure, since a score on the rest would be biased."""
    results = counter.count_many((sample.image for sample in samples), options)
    for sample, result in zip(samples, results, strict=True):
        if result.count is None or result.density is None:
            raise HeadtallyError(f"{sample.image}: {result.error}")
        count = result.count
        interval = None if result.low is None or result.high is None else (result.low, result.high)
        if sample.region is not None:
            polygon = sample.region * counter.scale / counter.card.stride
            (count,) = integrate_polygons(result.density, result.extent, [polygon])
            if intervals := compute_polygon_intervals([polygon], result):
                (interval,) = intervals
        spread = result.uncertainty.spread if result.uncertainty else None
        yield Prediction(
            sample, count, result.maps.get("classes"), interval, spread, result.warning
        )


def score_predictions(predictions: Sequence[Prediction]) -> Scores:
    errors = np.array([prediction.error for prediction in predictions])
    intervals: list[Interval | None] = [None, None]
    if len(errors) > 1:
        rng = np.random.default_rng(0)
        resampled_scores = [
            _compute_mae_rmse(rng.choice(errors, len(errors))) for _ in range(_BOOTSTRAP_RESAMPLES)
        ]
        intervals = [
            (low, high) for low, high in np.percentile(resampled_scores, (2.5, 97.5), 0).T.tolist()
        ]
    mean_count = float(np.mean([prediction.sample.count for prediction in predictions]))
    labelled_intervals = [
        LabelledInterval(p.sample.count, p.count, p.interval, p.warning is not None)
        for p in predictions
        if p.interval
    ]
    confidence = score_coverage(labelled_intervals) if labelled_intervals else None
    return Scores(
        len(errors),
        *_compute_mae_rmse(errors),
        float(errors.mean()),
        mean_count,
        intervals[0],
        intervals[1],
        confidence,
    )


def score_parts(predictions: Sequence[Prediction]) -> dict[str, Scores]:
    """The scores of each part or scene, by name."""
    parts = defaultdict(list)
    for prediction in predictions:
        parts[prediction.sample.part].append(prediction)
    return {part: score_predictions(parts[part]) for part in sorted(parts)}


def _compute_mae_rmse(errors: NDArray[np.float64]) -> tuple[float, float]:
    return float(np.abs(errors).sum() / len(errors)), float(errors @ errors / len(errors)) ** 0.5
