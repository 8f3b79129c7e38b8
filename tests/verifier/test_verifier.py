"""The verifier's decisions, with networks that read their logits from the pixels."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.modelcard import VerifierOffsets
from headtally.verifier.grids import find_densest_window, split_into_tiles
from headtally.verifier.verifier import Verifier

STRIDE = 8
NO_OFFSETS = VerifierOffsets()
# The red channel holds the screen's logit and the green channel the classifier's, both plus 128.
PEOPLE, GRAVEL, UNCLEAR = (140, 140, 0), (116, 116, 200), (116, 127, 100)
UNFAMILIAR_PEOPLE, GREY_GRAVEL = (116, 140, 50), (116, 116, 116)


class FakeNetworks:
    def __init__(self):
        self.screen_calls = self.classifier_calls = 0

    def run_screen(self, thumbnail):
        self.screen_calls += 1
        return read_logits(thumbnail[..., 0], 10)

    def run_classifier(self, tile):
        self.classifier_calls += 1
        return read_logits(tile[..., 1], 32)


def read_logits(channel, side):
    return cv2.resize(channel.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA) - 128


def create_scene(background, count, width=512, height=512):
    shape = (height // STRIDE, width // STRIDE)
    density = np.full(shape, count / np.prod(shape), np.float32)
    return np.full((height, width, 3), background, np.uint8), density


def add_region(scene, colour, count, left, top, side):
    image, density = (each.copy() for each in scene)
    image[top : top + side, left : left + side] = colour
    cells = density[top // STRIDE :, left // STRIDE :][: side // STRIDE, : side // STRIDE]
    cells[:] = count / cells.size
    return image, density


def verify(verifier, scene, is_frame=False):
    density, warning = verifier.verify_density(*scene, is_frame=is_frame)
    return float(density.sum()), warning


@pytest.fixture
def networks():
    return FakeNetworks()


@pytest.fixture
def verifier(networks):
    return Verifier(networks, STRIDE, NO_OFFSETS)


def test_a_small_count_runs_no_network(verifier, networks):
    assert verify(verifier, create_scene(GRAVEL, 2)) == (pytest.approx(2), None)
    assert (networks.screen_calls, networks.classifier_calls) == (0, 0)


def test_a_crowd_that_the_screen_accepts_skips_the_classifier(verifier, networks):
    assert verify(verifier, create_scene(PEOPLE, 500)) == (pytest.approx(500), None)
    assert (networks.screen_calls, networks.classifier_calls) == (1, 0)


@pytest.mark.parametrize(("doubted_count", "expected_calls"), [(100, 0), (900, 1)])
def test_mild_doubt_runs_the_classifier_only_for_most_of_a_count(
    verifier, networks, doubted_count, expected_calls
):
    verify(verifier, add_region(create_scene(PEOPLE, 500), (128, 140, 0), doubted_count, 0, 0, 256))
    assert networks.classifier_calls == expected_calls


@pytest.mark.parametrize(
    ("colour", "window_logit", "expected_count", "expected_calls"),
    [(GRAVEL, 3, 500, 0), (GRAVEL, 2, 0, 1), (GREY_GRAVEL, 5, 500, 0), (GREY_GRAVEL, 4, 0, 1)],
)
def test_a_marginal_tile_needs_a_second_view(
    verifier, networks, colour, window_logit, expected_count, expected_calls
):
    logits = iter([5, window_logit])
    networks.run_screen = lambda thumbnail: np.full((10, 10), next(logits), np.float32)
    assert verify(verifier, create_scene(colour, 500))[0] == pytest.approx(expected_count)
    assert networks.classifier_calls == expected_calls


def test_calibration_covers_a_second_view_that_fails(verifier, networks):
    scene = create_scene((130, 116, 0), 60)
    assert verify(verifier, scene)[0] == 0
    calibrated = Verifier(networks, STRIDE, verifier.calibrate_offsets([scene]))
    assert verify(calibrated, scene) == (pytest.approx(60), None)


def test_the_screen_alone_removes_nothing(verifier):
    assert verify(verifier, create_scene(UNFAMILIAR_PEOPLE, 500)) == (pytest.approx(500), None)


def test_gravel_is_removed_and_reported(verifier):
    scene = create_scene(GRAVEL, 800)
    count, warning = verify(verifier, scene)
    assert count == 0
    assert "removed 800" in warning
    assert scene[1].sum() == pytest.approx(800)


def test_people_on_gravel_are_kept(verifier):
    count, _ = verify(verifier, add_region(create_scene(GRAVEL, 100), PEOPLE, 20, 64, 128, 96))
    assert 20 <= count < 24


def test_an_unclear_count_stands_with_a_warning(verifier):
    count, warning = verify(verifier, create_scene(UNCLEAR, 300))
    assert count == pytest.approx(300)
    assert "300 of this count may not be people" in warning


def test_an_uncalibrated_model_only_gets_a_warning(networks):
    count, warning = verify(Verifier(networks, STRIDE, None), create_scene(GRAVEL, 800))
    assert count == pytest.approx(800)
    assert "may not be people" in warning


def test_only_suspect_tiles_of_a_large_image_are_classified(verifier, networks):
    scene = add_region(create_scene(PEOPLE, 900, 2688, 2688), GRAVEL, 400, 0, 0, 896)
    assert verify(verifier, scene)[0] == pytest.approx(800, rel=1e-3)
    assert (networks.screen_calls, networks.classifier_calls) == (9, 1)


@pytest.mark.parametrize(("is_frame", "expected_calls"), [(True, 2), (False, 10)])
def test_each_camera_view_is_classified_once(verifier, networks, is_frame, expected_calls):
    for _ in range(5):
        assert verify(verifier, create_scene(GRAVEL, 800), is_frame)[0] == 0
        assert verify(verifier, create_scene(UNCLEAR, 40), is_frame)[0] == pytest.approx(40)
    assert networks.classifier_calls == expected_calls


@pytest.mark.parametrize("colour", [PEOPLE, UNFAMILIAR_PEOPLE])
@pytest.mark.parametrize("arrivals", [1, 20])
def test_people_who_enter_a_cached_view_are_counted(verifier, colour, arrivals):
    beach = create_scene(GRAVEL, 20)
    verify(verifier, beach, is_frame=True)
    count, _ = verify(verifier, add_region(beach, colour, arrivals, 192, 192, 48), is_frame=True)
    assert arrivals <= count < arrivals + 1


def test_people_may_move_in_an_accepted_view_but_gravel_is_noticed(verifier, networks):
    floor = create_scene(PEOPLE, 0)
    for left in (0, 128, 256):
        scene = add_region(floor, UNFAMILIAR_PEOPLE, 30, left, 0, 160)
        assert verify(verifier, scene, is_frame=True) == (pytest.approx(30), None)
    assert networks.classifier_calls == 1
    assert verify(verifier, add_region(floor, GRAVEL, 900, 0, 0, 256), is_frame=True)[0] < 150


def test_calibration_protects_the_people_of_the_training_data(verifier, networks):
    thermal = create_scene((120, 122, 0), 60)
    assert verify(verifier, thermal)[0] == 0
    offsets = verifier.calibrate_offsets([thermal] * 10)
    assert offsets == VerifierOffsets(screen=9, classifier=6)
    calibrated, networks.classifier_calls = Verifier(networks, STRIDE, offsets), 0
    assert verify(calibrated, thermal) == (pytest.approx(60), None)
    assert networks.classifier_calls == 0
    assert verify(calibrated, create_scene(GRAVEL, 800))[0] == 0


@pytest.mark.parametrize("examples", [[], [create_scene(PEOPLE, 50)]])
def test_ordinary_data_needs_no_offsets(verifier, networks, examples):
    assert verifier.calibrate_offsets(examples) == NO_OFFSETS
    assert networks.classifier_calls == 0


@given(st.integers(1, 1200), st.integers(1, 1200), st.sampled_from([4, 8, 16]))
def test_tiles_partition_the_density_map(rows, columns, stride):
    coverage = np.zeros((rows, columns), int)
    for cells in split_into_tiles(coverage.shape, stride):
        coverage[cells] += 1
        assert 0 < min(coverage[cells].shape) <= max(coverage[cells].shape) <= 1400 / stride
    assert (coverage == 1).all()


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 14), st.integers(0, 1000))
def test_no_window_is_denser_than_the_one_found(rows, columns, side, seed):
    density = np.random.default_rng(seed).random((rows, columns), np.float32)
    window = density[find_densest_window(density, side)]
    assert window.shape == (min(side, rows, columns),) * 2
    sums = np.lib.stride_tricks.sliding_window_view(density, window.shape).sum(axis=(2, 3))
    assert window.sum() == pytest.approx(sums.max(), rel=1e-5)
