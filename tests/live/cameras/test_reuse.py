import av
import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headtally.live.cameras.reuse import MAX_REUSE_SECONDS, ChangeDetector
from headtally.live.cameras.thumbnails import Thumbnails
from headtally.media.synthetic import draw_crowd
from tests.live.cameras.scenes import add_noise, encode_h264

VIEW = draw_crowd(640, 360)


def list_changes(frames, interval=0.1, **options):
    detector = ChangeDetector(**options)
    return [detector.detect_change(Thumbnails(f), n * interval) for n, f in enumerate(frames)]


def add_person(image, x, y, contrast):
    """A figure of 6 x 12 pixels, darker or brighter than what it covers."""
    image = image.astype(int)
    region = image[y : y + 12, x : x + 6]
    region += contrast if region.mean() < 128 else -contrast
    return image.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("deviation", [0, 2, 4])
def test_sensor_noise_and_key_frames_are_not_a_change(deviation):
    decoder = av.CodecContext.create("h264", "r")
    packets = encode_h264(
        [add_noise(VIEW, deviation, seed) for seed in range(22)], preset="veryfast"
    )
    frames = [f.to_ndarray(format="rgb24") for p in [*packets, None] for f in decoder.decode(p)]
    assert list_changes(frames) == [True] + [False] * 21


@settings(max_examples=25, deadline=None)
@given(
    st.integers(0, 634), st.integers(0, 348), st.sampled_from([0, 2, 4]), st.sampled_from([1, 4])
)
def test_one_small_person_is_a_change_in_noise_and_in_dim_light(x, y, deviation, dimming):
    scenes = [VIEW, add_person(VIEW, x, y, 50), VIEW]
    frames = [add_noise(each, deviation, seed) // dimming for seed, each in enumerate(scenes)]
    assert list_changes(frames) == [True, True, True]


def test_slow_changes_accumulate():
    changes = list_changes([add_person(VIEW, 300, 200, contrast) for contrast in range(0, 30, 2)])
    assert changes[:2] == [True, False]
    assert any(changes[2:])


def test_another_size_is_a_change_and_reuse_expires():
    assert list_changes([VIEW, VIEW[:180]]) == [True, True]
    assert list_changes([VIEW] * 4, MAX_REUSE_SECONDS / 2) == [True, False, True, False]


def test_only_changes_outside_the_masks_are_changes():
    clock = cv2.putText(VIEW.copy(), "18:00", (10, 20), 0, 0.6, (255, 255, 255), 2)
    masks = (((0, 0), (0.2, 0), (0.2, 0.1), (0, 0.1)),)
    assert list_changes([VIEW, clock]) == [True, True]
    frames = [VIEW, clock, add_person(clock, 130, 10, 50)]
    assert list_changes(frames, masks=masks) == [True, False, True]
