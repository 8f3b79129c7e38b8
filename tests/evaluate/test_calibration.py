from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.evaluate.calibration import (
    calibrate_general_intervals,
    calibrate_intervals,
    fit_camera_intervals,
)
from headtally.evaluate.coverage import CoverageScores, LabelledInterval, score_coverage
from headtally.evaluate.metrics import Prediction, predict_counts
from headtally.intervals import IntervalCalibration
from headtally.runtime.counter import CountOptions
from tests.data.files import write_image
from tests.runtime.scaled_counter import create_counter

NO_POINTS = np.zeros((0, 2), np.float32)


def create_samples(directory, count, label_ratios):
    path = write_image(directory / "a.png", (64, 64))
    return [Sample(path, NO_POINTS, total=count * ratio) for ratio in label_ratios]


@pytest.mark.parametrize(
    "draw_errors",
    [
        lambda rng, counts: rng.normal(0, 0.05 * counts),
        lambda rng, counts: rng.normal(0, np.sqrt(counts)),
        lambda rng, counts: rng.laplace(0, 0.05 * counts),
        lambda rng, counts: rng.normal(0.2 * counts, 0.02 * counts),
    ],
    ids=["relative", "poisson", "heavy tails", "biased"],
)
def test_ten_frames_reach_the_coverage_in_most_draws(draw_errors):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(60):
        counts = rng.uniform(20, 300, 210)
        pairs = list(zip(counts, counts + draw_errors(rng, counts), strict=True))
        calibration = fit_camera_intervals(
            [Prediction(Sample(Path(), NO_POINTS, total=label), c) for c, label in pairs[:10]]
        )
        intervals = [(calibration.compute_interval(c), label) for c, label in pairs[10:]]
        coverages.append(np.mean([low <= label <= high for (low, high), label in intervals]))
    assert np.mean(coverages) >= 0.93
    assert np.mean(np.array(coverages) >= 0.9) >= 0.8


def test_camera_calibration_is_tighter_and_needs_ten_frames(tmp_path):
    counter, samples = create_counter(400), create_samples(tmp_path, 400, [0.97, 1.03] * 5)
    assert calibrate_intervals(counter, samples[:9]) is None
    calibration = calibrate_intervals(counter, samples)
    low, high = calibration.compute_interval(400)
    assert 360 < low < 388 < 412 < high < 440
    assert calibration.max_count == pytest.approx(600, abs=2)


def test_usual_disagreement_of_a_camera_gives_no_warning(tmp_path):
    counter, samples = create_counter(400, 1), create_samples(tmp_path, 400, [1] * 10)
    assert counter.count(samples[0].image).warning
    counter.card = replace(counter.card, intervals=calibrate_intervals(counter, samples))
    assert counter.count(samples[0].image).warning is None


def test_general_calibration_doubles_the_error_and_is_never_tighter_than_default(tmp_path):
    counter, default = create_counter(4000), IntervalCalibration()
    exact = calibrate_general_intervals(counter, create_samples(tmp_path, 4000, [1] * 10))
    assert (exact.low_ratio, exact.high_ratio) == (default.low_ratio, default.high_ratio)
    poor = calibrate_general_intervals(counter, create_samples(tmp_path, 4000, [2] * 10))
    assert (poor.low_ratio, poor.high_ratio) == pytest.approx((0.25, 4), rel=0.01)
    with pytest.raises(HeadtallyError, match="needs 10 images"):
        calibrate_general_intervals(counter, create_samples(tmp_path, 4000, [1] * 9))


def test_interval_of_a_sample_is_that_of_its_region(tmp_path):
    (sample,) = create_samples(tmp_path, 400, [1])
    left = replace(sample, region=np.array([[0, 0], [16, 0], [16, 64], [0, 64]], np.float32))
    (prediction,) = predict_counts(create_counter(400), [left], CountOptions(confidence=True))
    assert prediction.interval == pytest.approx(IntervalCalibration().compute_interval(100, 400))


def test_coverage_scores_match_known_values():
    items = [
        LabelledInterval(10, 10, (8, 12), False),
        LabelledInterval(13, 10, (8, 12), False),
        LabelledInterval(0, 0, (0, 2), False),
        LabelledInterval(90, 10, (5, 20), True),
    ]
    assert score_coverage(items) == CoverageScores(0.5, 2 / 3, 0.25, 0.95)
    assert score_coverage(items[3:]).unflagged_coverage is None
