import numpy as np
import pytest

from headtally import Counter, CountOptions
from headtally.media.images import read_image, resize_image
from headtally.verifier.missed_crowds import MissedCrowdDetector
from headtally.verifier.networks import VerifierNetworks
from tests.runtime.scaled_counter import create_counter

UNMASKED = np.ones((8, 8), bool)


class BrightnessNetworks:
    """Sees people in bright cells."""

    run_count = 0

    def run_classifier(self, image):
        self.run_count += 1
        return resize_image(image, 32, 32)[..., 0].astype(np.float32) - 128


def draw_people(share):
    image = np.zeros((320, 320, 3), np.uint8)
    image[: round(320 * share)] = 255
    return image


@pytest.mark.parametrize(
    ("share", "count", "expected"),
    [(0.5, 0.1, True), (0.5, 3, False), (0.05, 0, False), (1, 4, True), (1, 5, False)],
)
def test_people_need_a_count_in_proportion_to_their_area(share, count, expected):
    networks = BrightnessNetworks()
    detector = MissedCrowdDetector(networks)
    assert detector.is_crowd_missed(draw_people(share), count, UNMASKED, is_frame=False) is expected
    assert networks.run_count == (count < 5)


def test_masked_people_are_not_missed():
    is_unmasked = UNMASKED.copy()
    is_unmasked[:4] = False
    detector = MissedCrowdDetector(BrightnessNetworks())
    assert not detector.is_crowd_missed(draw_people(0.5), 0, is_unmasked, is_frame=False)


def test_view_is_classified_once_and_people_who_left_are_not_missed():
    networks = BrightnessNetworks()
    detector = MissedCrowdDetector(networks)
    frames = [draw_people(share) for share in (0.25, 0.25, 0)]
    missed = [detector.is_crowd_missed(frame, 0, UNMASKED, is_frame=True) for frame in frames]
    assert (missed, networks.run_count) == ([True, True, False], 1)


def test_shipped_classifier_sees_a_real_crowd_that_a_model_counts_as_zero(data_directory):
    blind = create_counter(0)
    detector = MissedCrowdDetector(VerifierNetworks("onnxruntime"))
    counter = Counter(blind.card, blind.backend, missed_crowds=detector, options=blind.options)
    crowd = read_image(data_directory / "ShanghaiTech/part_A/train_data/images/IMG_1.jpg")
    assert "sees people that were not counted" in counter.count(crowd).warning
    assert counter.count(crowd, CountOptions()).warning is None
    assert counter.count(data_directory / "exif/Landscape_1.jpg").warning is None
