"""Selection of unlabelled frames."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headtally.media.images import read_image
from headtally.media.video import open_video_writer
from headtally.train.labelling.frames import assign_splits, collect_frames
from headtally.train.recipe import MIN_FRAME_COUNT
from tests.data.files import write_image, write_text


def write_ramp_video(path, frame_count, interval_seconds):
    """Frame n is red, with the value 2n."""
    with open_video_writer(path) as writer:
        for index in range(frame_count):
            writer.write(
                np.full((32, 32, 3), (2 * index, 0, 0), np.uint8), index * interval_seconds
            )
    return path


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(MIN_FRAME_COUNT, 3000))
def test_validation_frames_are_separated_from_training_frames(frame_count):
    splits = np.array(assign_splits(frame_count))
    training, validation = (np.flatnonzero(splits == name) for name in ("train", "val"))
    assert len(splits) == frame_count
    assert len(training) >= frame_count / 2
    assert len(validation) >= frame_count / 10
    assert np.abs(training[:, None] - validation).min() > max(1, frame_count / 50)


@pytest.mark.parametrize("interval_seconds", [0.02, 0.1, 2, 60])
def test_frames_span_a_video_of_any_duration(tmp_path, interval_seconds):
    video = write_ramp_video(tmp_path / "a.mp4", 120, interval_seconds)
    indices = [read_image(path)[0, 0, 0] / 2 for path in collect_frames(video, 10, tmp_path)]
    assert len(indices) == 10
    assert indices == pytest.approx(np.arange(0, 120, 12), abs=12)


def test_directory_gives_images_and_videos_in_order_without_scoring_splits(tmp_path):
    source = tmp_path / "camera"
    for name in ("10.png", "9.png", "9.points.jpg", "test/1.png", "val/1.png"):
        write_image(source / name)
    write_ramp_video(source / "clip.mp4", 60, 1)
    write_text(source / "damaged.mp4", "not a video")
    frames = collect_frames(source, 20, tmp_path)
    assert [path.name for path in frames[:3]] == ["9.png", "10.png", "frame-0.png"]
    assert len(frames) == 2 + 9
