import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from headtally.data import Sample
from headtally.errors import HeadtallyError
from headtally.evaluate.classes import ClassScores, compute_class_scores
from headtally.evaluate.metrics import Prediction, predict_counts, score_predictions
from headtally.evaluate.report import score_by_crowd_size
from headtally.evaluate.trials import Trial, summarise_trials
from headtally.runtime.counter import Counter
from tests.data.files import write_image, write_text

NO_POINTS = np.zeros((0, 2), np.float32)


def create_prediction(labelled_count, count, part=""):
    return Prediction(
        Sample(Path("a.jpg"), np.ones((labelled_count, 2), np.float32), part=part), count
    )


def test_scores_match_known_values():
    scores = score_predictions(
        [create_prediction(10, 13), create_prediction(20, 16), create_prediction(0, 0)]
    )
    assert (scores.images, scores.mean_count) == (3, 10)
    assert (scores.mae, scores.rmse, scores.bias) == pytest.approx((7 / 3, (25 / 3) ** 0.5, -1 / 3))


def test_intervals_match_scipy_and_are_deterministic():
    errors = np.random.default_rng(1).laplace(0, 30, 150)
    predictions = [create_prediction(500, 500 + error) for error in errors]
    scores = score_predictions(predictions)
    for interval, values, root in (
        (scores.mae_interval, abs(errors), 1),
        (scores.rmse_interval, errors**2, 2),
    ):
        expected = stats.bootstrap([values], np.mean, method="percentile", random_state=0)
        assert interval == pytest.approx(np.power(expected.confidence_interval, 1 / root), rel=0.02)
    assert score_predictions(predictions) == scores
    assert score_predictions(predictions[:1]).mae_interval is None


def test_mean_of_parts_is_unweighted(counter):
    summary = summarise_trials(
        [Trial(counter, [create_prediction(5, 6, "a")] * 3 + [create_prediction(5, 10, "b")])]
    )
    assert {name: scores.mae for name, scores in summary.parts.items()} == {"a": 1, "b": 5}
    assert (summary.overall.mae, summary.mean_of_parts["mae"], summary.classes) == (2, 3, None)


def test_predictions_are_binned_by_crowd_size():
    bins = score_by_crowd_size(
        [
            create_prediction(labelled_count, labelled_count + 1)
            for labelled_count in (5000, 0, 9, 1, 10)
        ]
    )
    sizes = [(name, scores.images) for name, scores in bins.items()]
    assert sizes == [("0", 1), ("1 to 9", 2), ("10 to 29", 1), ("3000 up", 1)]


@pytest.mark.parametrize("scale", [1, 2])
def test_only_region_is_counted(counter, tmp_path, scale):
    counter = Counter(counter.card, counter.backend, scale)
    full_sample = Sample(write_image(tmp_path / "a.png", (256, 192)), NO_POINTS)
    left_sample = replace(
        full_sample, region=np.array([[0, 0], [96, 0], [96, 192], [0, 192]], np.float32)
    )
    full_count, region_count = (
        prediction.count for prediction in predict_counts(counter, [full_sample, left_sample])
    )
    density = counter.count(full_sample.image).density
    assert region_count == pytest.approx(density[:, : 12 * scale].sum(), rel=1e-4)
    assert region_count < 0.7 * full_count


def test_damaged_image_aborts_scoring(counter, tmp_path):
    path = write_image(tmp_path / "a.jpg", (256, 192))
    write_text(path, path.read_bytes()[:2000])
    with pytest.raises(HeadtallyError, match=rf"{re.escape(str(path))}: .*damaged"):
        list(predict_counts(counter, [Sample(path, NO_POINTS)]))


def test_precision_and_recall_of_patch_classes():
    # Patches of 0, 5, 6 and 21 heads: one of each class when cc_max is 100.
    points = np.array([[300, 9]] * 5 + [[9, 300]] * 6 + [[300, 300]] * 21, np.float32)
    assert compute_class_scores([(points, np.array([[0, 1], [1, 3]]))], 100) == {
        "NCP": ClassScores(1, 1, 1),
        "LCP": ClassScores(1, 0.5, 1),
        "MCP": ClassScores(1, None, 0),
        "HCP": ClassScores(1, 1, 1),
    }
