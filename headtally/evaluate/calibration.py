"""Calibrates a model's intervals on held-out labelled images."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.evaluate.metrics import Prediction, predict_counts
from headtally.intervals import COVERAGE, IntervalCalibration
from headtally.media.sampling import sample_evenly
from headtally.runtime.counter import Counter, CountOptions

MIN_IMAGE_COUNT = 10

_SPREAD_IMAGE_COUNT = 12  # each costs eight counts
_SPREAD_QUANTILE = 0.975  # nominal: real spreads have a heavier tail than the fitted distribution
_MIN_SPREAD = 0.01
_SPREAD_HEADROOM = 1.1  # the frames of one recording may be nearly identical
_RELATIVE_ERROR = 0.1  # the error grows as sqrt(count) up to a count of 100, then linearly
_MIN_DISPERSION = 0.5  # a count is fractional, and its label is not
_TOLERANCE_CONFIDENCE = 0.9
_COUNT_EXTRAPOLATION = 1.5
_UNSEEN_SCENE_FACTOR = 2.0  # errors elsewhere, relative to those on ShanghaiTech's validation split


def calibrate_intervals(counter: Counter, samples: Sequence[Sample]) -> IntervalCalibration | None:
    """Return the calibration for the camera of `samples`, or None if there are too few of them.

    The model must not have been trained on `samples`, and their labels must not be a model's.
    """
    if len(samples) < MIN_IMAGE_COUNT:
        return None
    calibration = fit_camera_intervals(list(predict_counts(counter, samples, CountOptions())))
    selected = sample_evenly(samples, _SPREAD_IMAGE_COUNT)
    spread = _fit_max_spread(list(predict_counts(counter, selected, CountOptions(confidence=True))))
    return replace(calibration, max_spread=max(calibration.max_spread, _SPREAD_HEADROOM * spread))


def fit_camera_intervals(predictions: Sequence[Prediction]) -> IntervalCalibration:
    """Fit intervals that reach `COVERAGE` for nine in ten draws of `predictions`.

    A conformal quantile reaches it only on average: with ten images, it falls short in a third of
    the draws. A normal tolerance bound covers that case, and the quantile covers heavy tails.
    """
    from scipy import stats

    counts = np.maximum([prediction.count for prediction in predictions], 0)
    units = np.maximum(np.sqrt(counts + 1), _RELATIVE_ERROR * counts)
    scores = np.abs([prediction.error for prediction in predictions]) / units
    max_variance = scores @ scores / stats.chi2.ppf(1 - _TOLERANCE_CONFIDENCE, len(scores))
    tolerance_bound = float(stats.norm.ppf((1 + COVERAGE) / 2)) * math.sqrt(max_variance)
    dispersion = round(
        max(_compute_conformal_quantile(scores), tolerance_bound, _MIN_DISPERSION), 3
    )
    margin = _RELATIVE_ERROR * dispersion
    return IntervalCalibration(
        round(max(0.0, 1 - margin), 4),
        round(1 + margin, 4),
        dispersion,
        max_count=round(_COUNT_EXTRAPOLATION * float(counts.max() + 1), 1),
    )


def calibrate_general_intervals(counter: Counter, samples: Sequence[Sample]) -> IntervalCalibration:
    """Return the calibration of a model for any scene. It is never tighter than the default."""
    predictions = list(predict_counts(counter, samples, CountOptions(confidence=True)))
    parts = defaultdict(list)
    for prediction in predictions:
        parts[prediction.sample.part].append(prediction)
    if min(map(len, parts.values())) < MIN_IMAGE_COUNT:
        raise HeadtallyError(f"calibration needs {MIN_IMAGE_COUNT} images of each part of the data")
    max_spread = max(map(_fit_max_spread, parts.values()))
    log_errors = [
        abs(math.log((p.sample.count + 1) / (max(0, p.count) + 1)))
        for p in predictions
        if p.spread is not None and p.spread <= max_spread
    ]
    ratio = math.exp(_UNSEEN_SCENE_FACTOR * float(np.quantile(log_errors, COVERAGE)))
    return IntervalCalibration(round(1 / ratio, 3), round(ratio, 3), max_spread=max_spread).widen()


def _compute_conformal_quantile(scores: NDArray[np.float64]) -> float:
    return float(np.sort(scores)[math.ceil(COVERAGE * (len(scores) + 1)) - 1])


def _fit_max_spread(predictions: Sequence[Prediction]) -> float:
    """Fit a log-normal distribution, since a quantile of few images is noisy."""
    from scipy import stats

    log_spreads = np.log([max(_MIN_SPREAD, prediction.spread or 0) for prediction in predictions])
    deviation = stats.norm.ppf(_SPREAD_QUANTILE) * log_spreads.std(ddof=1)
    return round(math.exp(log_spreads.mean() + deviation), 3)
