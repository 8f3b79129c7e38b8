import av
import cv2
import numpy as np
import pytest

from headtally.live.cameras.faults import CameraFaultError, FaultDetector
from headtally.live.cameras.thumbnails import Thumbnails
from headtally.media.images import read_image, resize_image
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames
from tests.live.cameras.scenes import add_noise, encode_h264


def list_faults(detector, frames, start=0):
    """Return each frame's fault kind or None, at one frame a second."""
    faults = []
    for second, pixels in enumerate(frames, start):
        try:
            faults.append(detector.check_frame(Thumbnails(pixels), second))
        except CameraFaultError as error:
            faults.append(error.kind)
    return faults


def draw_clock(image, second, y):
    return cv2.putText(image.copy(), f"18:00:{second:02}", (10, y), 0, 0.6, (255, 255, 255), 2)


@pytest.fixture(scope="module")
def view():
    return draw_crowd(640, 360)


@pytest.mark.parametrize("level", [0, 20, 128, 255])
def test_a_blank_view_is_blinded_even_with_noise_and_a_caption(level, crowd_image):
    blank = add_noise(np.full((720, 1280, 3), level, np.uint8), 4, seed=0)
    blank[:40, :320] = crowd_image[:40]
    assert list_faults(FaultDetector(30, 8), [blank]) == ["blinded"]
    assert list_faults(FaultDetector(30, 0), [blank]) == [None]


@pytest.mark.parametrize("clock_y", [None, 24, 345])
def test_frozen_view_is_detected_despite_encoder_noise_and_a_clock(view, clock_y):
    images = [draw_clock(view, second, clock_y) if clock_y else view for second in range(21)]
    decoder, detector = av.CodecContext.create("h264", "r"), FaultDetector(20, 8)
    decoded = [frame for packet in [*encode_h264(images), None] for frame in decoder.decode(packet)]
    frames = [frame.to_ndarray(format="rgb24") for frame in decoded]
    assert (frames[-1][90:270] != frames[0][90:270]).any()
    assert list_faults(detector, [*frames, np.roll(view, 8, 1)]) == [None] * 20 + ["frozen", None]


def test_a_still_scene_with_sensor_noise_is_not_frozen(view):
    frames = (draw_clock(add_noise(view, 2, second), second, 24) for second in range(10))
    assert set(list_faults(FaultDetector(3, 8), frames)) == {None}


def test_one_small_moving_person_keeps_a_noiseless_view_alive(view):
    frames = (cv2.circle(view.copy(), (50 + 5 * n, 180), 4, (255, 0, 255), -1) for n in range(10))
    assert set(list_faults(FaultDetector(3, 8), frames)) == {None}


def test_a_turned_camera_is_moved_until_its_view_returns_or_is_accepted(view):
    detector, turned = FaultDetector(0, 8, moved_after=2), np.roll(view, (40, 200), (0, 1))
    frames = [view] * 8 + [turned] * 30 + [view] + [turned] * 3
    expected = [None] * 10 + ["moved"] * 28 + [None] * 3 + ["moved"]
    assert list_faults(detector, frames) == expected
    detector.accept_view()
    assert set(list_faults(detector, [turned] * 10, len(frames))) == {None}


def test_light_sway_size_and_an_arriving_crowd_are_not_a_turn(view):
    other = draw_crowd(640, 360, seed=5)
    filling = [np.hstack([other[:, :x], view[:, x:]]) for x in range(16, 641, 16)]
    changes = [view // 3, np.roll(view, (2, 2), (0, 1)), resize_image(view, 1280, 720)]
    frames = [view] * 8 + [frame for frame in changes for _ in range(3)] + filling + [other] * 5
    assert set(list_faults(FaultDetector(0, 0, moved_after=1), frames)) == {None}


@pytest.mark.slow
def test_real_views_have_no_fault_and_real_turns_are_noticed(data_directory):
    clip = str(next(data_directory.glob("video/*.mp4")))
    frames = [frame.pixels for frame in read_frames(clip, 1)]  # the room is often empty
    assert list_faults(FaultDetector(5, 8, moved_after=1), frames) == [None] * 140
    turn_faults = []
    for path in sorted(data_directory.glob("ShanghaiTech/*/train_data/images/*.jpg"))[::10]:
        image = read_image(path)
        assert list_faults(FaultDetector(30, 8), [image // 4]) == [None]
        width = image.shape[1] * 4 // 5
        turn = [image[:, :width].copy()] * 7 + [image[:, -width:].copy()] * 2
        turn_faults.append(list_faults(FaultDetector(0, 0, moved_after=1), turn)[-1])
    assert turn_faults.count("moved") >= 0.9 * len(turn_faults) > 0
