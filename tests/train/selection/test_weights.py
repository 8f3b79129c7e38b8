"""Weight selection, on networks whose density maps are given."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from headtally.data import Sample
from headtally.modelcard import ModelCard, Tiling
from headtally.models import Network
from headtally.train.selection.significance import is_significantly_greater
from headtally.train.selection.weights import is_clearly_better, select_weights
from headtally.train.trainer import TrainingProgress
from headtally.train.validation import compute_block_errors, validate_network

CARD = ModelCard("lookup", {}, 8, Tiling())
IMAGE_COUNT = 10
LABELS = np.full((IMAGE_COUNT, 2, 2), 20.0)
"""The people in each of the four blocks of each image."""
CHECKERBOARD = np.array([[1, -1], [-1, 1]])


class LookupNetwork(Network):
    """Predicts `block_counts[n]` for the image whose pixels have the value n."""

    stride = 8

    def __init__(self, block_counts):
        super().__init__()
        self.block_counts = torch.tensor(block_counts, dtype=torch.float32)
        self.output = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.output.bias)

    def forward(self, image):
        counts = self.block_counts[image[:, 0, 0, 0].long()] * self.output.bias.exp()
        return torch.kron(counts, torch.full((1, 16, 16), 1 / 256))[:, None]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    points = np.array([[64, 64], [192, 64], [64, 192], [192, 192]], np.float32).repeat(20, axis=0)
    for index in range(IMAGE_COUNT):
        Image.new("RGB", (256, 256), (index,) * 3).save(directory / f"{index}.png")
    return [Sample(directory / f"{index}.png", points) for index in range(IMAGE_COUNT)]


def validate_counts(block_counts, samples):
    return validate_network(LookupNetwork(block_counts), CARD, samples)


def select_from(earlier, last, validation_samples, calibration_samples=()):
    trainer = SimpleNamespace(
        progress=TrainingProgress(step=879, best_step=100),
        best=LookupNetwork(earlier),
        averaged=LookupNetwork(last),
    )
    return select_weights(trainer, CARD, validation_samples, calibration_samples)


def test_last_step_is_kept_when_earlier_totals_are_right_by_cancellation(samples):
    earlier, last = LABELS + 6 * CHECKERBOARD, LABELS + 0.5
    assert str(validate_counts(earlier, samples)) == "0.00 (bias +0.00, block error 24.00)"
    selection = select_from(earlier, last, samples)
    assert str(selection.validation) == "2.00 (bias +2.00, block error 2.00)"
    assert (selection.step, selection.is_selected_by_validation) == (879, False)


def test_last_step_is_kept_when_earlier_step_wins_on_one_image_only(samples):
    last = LABELS + 1
    last[0] += 20
    assert select_from(LABELS + 1.5, last, samples).step == 879


def test_last_step_is_kept_when_gain_is_consistent_but_small(samples):
    assert select_from(LABELS + 1.95, LABELS + 2, samples).step == 879


@pytest.mark.parametrize("image_count", [1, IMAGE_COUNT])
def test_earlier_step_is_kept_when_clearly_better(samples, image_count):
    selection = select_from(LABELS + 1, LABELS + 3, samples[:image_count])
    assert (selection.step, selection.is_selected_by_validation) == (100, True)
    assert selection.validation.parts[""].mae == pytest.approx(4)


def test_equally_good_steps_rarely_override_the_last(samples):
    rng = np.random.default_rng(0)
    counts = LABELS + rng.normal(0, 2, (20, 2, *LABELS.shape))
    steps = [select_from(earlier, last, samples).step for earlier, last in counts]
    assert steps.count(100) <= 1


def test_lower_block_error_is_not_better_with_clearly_worse_totals(samples):
    biased, unbiased = LABELS + 2, LABELS + 3 * CHECKERBOARD
    assert not is_clearly_better(*(validate_counts(each, samples) for each in (biased, unbiased)))


def test_model_with_cancelling_errors_is_not_better_than_its_start(samples):
    new, initial = LABELS + 6 * CHECKERBOARD, LABELS + 0.5
    assert not is_clearly_better(*(validate_counts(each, samples) for each in (new, initial)))


@pytest.mark.parametrize("validation_factor", [0.9, 1])
def test_calibration_is_dropped_only_if_clearly_worse(samples, validation_factor):
    counts = 0.9 * LABELS
    counts[5:] = validation_factor * LABELS[5:]
    selection = select_from(counts, counts, samples[5:], samples[:5])
    assert selection.validation.parts[""].bias == pytest.approx(0, abs=1e-3)
    assert selection.is_selected_by_validation == (validation_factor == 1)


def test_insignificant_training_bias_is_not_calibrated(samples):
    counts = LABELS + np.resize([3, -2], IMAGE_COUNT)[:, None, None]
    selection = select_from(counts, counts, samples, samples)
    assert selection.validation.parts[""].bias == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(
    ("values", "expected"), [([], False), ([9], False), ([1, 2, 3], True), ([0, 2, 4], False)]
)
def test_t_test_matches_its_table(values, expected):
    """With two degrees of freedom the critical value is 2.92; these have t = 3.46 and 1.73."""
    first, second = [10 + value for value in values], [10 - value for value in values]
    assert is_significantly_greater(first, second) is expected


def test_large_gain_on_images_of_different_density_is_significant():
    assert is_significantly_greater([3, 8], [0.1, 0.15])
    assert is_significantly_greater([10, 12, 9, 11, 400], [5, 6, 5, 5, 200])


def test_differences_on_empty_images_are_negligible():
    assert not is_significantly_greater([0.02] * 8 + [5, 5], [0.01] * 8 + [6, 4])


@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 30))
def test_block_errors_cover_every_cell_and_head(width, height, head_count):
    rng = np.random.default_rng(head_count)
    points = (rng.random((head_count, 2)) * (width, height)).astype(np.float32)
    density = rng.random((-(-height // 8), -(-width // 8)), np.float32)
    missed = compute_block_errors(0 * density, 8, Sample(None, points))
    spurious = compute_block_errors(density, 8, Sample(None, points[:0]))
    assert (sum(missed), sum(spurious)) == pytest.approx((head_count, density.sum()), rel=1e-4)


def test_block_errors_ignore_density_outside_the_region():
    region = np.array([[0, 0], [124, 0], [124, 128], [0, 128]], np.float32)
    sample = Sample(None, np.full((6, 2), 50, np.float32), region=region)
    assert compute_block_errors(np.ones((16, 32), np.float32), 8, sample) == (250, 0)
