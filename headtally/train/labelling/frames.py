"""Selection of unlabelled frames from images and videos, and their validation split."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import cv2

from headtally.data.file_index import FileIndex
from headtally.errors import HeadtallyError
from headtally.media.discovery import get_natural_sort_key, is_video
from headtally.media.sampling import sample_evenly
from headtally.media.video import read_frames

_VALIDATION_FRACTION = 0.05  # of the frames, in each of the two validation ranges
_GAP_FRACTION = 0.02  # of the frames, on each side of a validation range
_PROBE_INTERVALS_SECONDS = (600, 30, 1, 0)
_MIN_PROBE_FRAME_COUNT = 5

log = logging.getLogger(__name__)


def collect_frames(source: Path, max_count: int, frame_directory: Path) -> list[Path]:
    """Return at most `max_count` evenly spaced frames, ordered by file name and then by time.

    `source` is a video, or a directory of images and videos. The frames of videos are written to
    `frame_directory`.
    """
    paths = _list_media(source)
    files = sample_evenly(paths, max_count)
    video_count = sum(is_video(str(path)) for path in files)
    frames_per_video = math.ceil((max_count - len(files) + video_count) / max(video_count, 1))
    if len(files) < len(paths):
        log.info("using %d of %d files; --frames sets that number", len(files), len(paths))
    frames = []
    for index, path in enumerate(files):
        if is_video(str(path)):
            frames += _extract_frames(path, frames_per_video, frame_directory / str(index))
        else:
            frames.append(path)
    return sample_evenly(frames, max_count)


def assign_splits(frame_count: int) -> list[str]:
    """Return `train`, `val` or `unused` for each frame of a sequence.

    Adjacent frames show the same people, so validation takes one contiguous range in the middle
    and one at the end, and `unused` frames separate them from the training frames.
    """
    length = math.ceil(_VALIDATION_FRACTION * frame_count)
    gap = math.ceil(_GAP_FRACTION * frame_count)
    training_count = frame_count - 2 * length - 3 * gap
    boundary_and_range = ["unused"] * gap + ["val"] * length
    return [
        *["train"] * (training_count // 2),
        *boundary_and_range,
        *["unused"] * gap,
        *["train"] * (training_count - training_count // 2),
        *boundary_and_range,
    ]


def _list_media(source: Path) -> list[Path]:
    if not source.exists():
        raise HeadtallyError(f"{source} does not exist")
    if not source.is_dir():
        if not is_video(str(source)):
            raise HeadtallyError(f"--teacher takes a video or a directory of frames, not {source}")
        return [source]
    file_index = FileIndex(source.resolve())
    paths = [*file_index.images, *(p for p in file_index.other_files if is_video(str(p)))]
    # The user may score the new model on these splits, so it must not be trained on them.
    usable = [path for path in paths if file_index.infer_split(path) not in ("val", "test")]
    if len(usable) < len(paths):
        log.info("files in val and test directories are not used: %d", len(paths) - len(usable))
    return sorted(usable, key=lambda path: get_natural_sort_key(str(path)))


def _extract_frames(video: Path, max_count: int, output_directory: Path) -> list[Path]:
    """Write up to about `max_count` frames as PNG, which keeps the pixels that are counted."""
    interval_seconds = _estimate_duration(video) / max_count
    output_directory.mkdir()
    paths, errors = [], []
    for frame in read_frames(str(video), interval_seconds):
        if frame.pixels is None:
            errors.append(frame.error)
            continue
        paths.append(output_directory / f"frame-{frame.index}.png")
        _, encoded = cv2.imencode(".png", cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2BGR))
        paths[-1].write_bytes(encoded.tobytes())
    if errors:
        log.warning("%s: frames that cannot be read: %d; %s", video, len(errors), errors[0])
    if paths and interval_seconds < 1:
        log.warning(
            "%s: its frames are under a second apart, so they teach little and the validation "
            "frames resemble the training frames; use a longer recording",
            video,
        )
    return sample_evenly(paths, max_count)


def _estimate_duration(video: Path) -> float:
    """Return seconds, up to a fifth too few. Raw and unfinished streams state no duration."""
    times: Sequence[float] = ()
    for interval_seconds in _PROBE_INTERVALS_SECONDS:
        times = [frame.time or 0 for frame in read_frames(str(video), interval_seconds)]
        if len(times) >= _MIN_PROBE_FRAME_COUNT:
            break
    return max(times, default=0)
