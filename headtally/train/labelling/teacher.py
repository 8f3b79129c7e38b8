"""A model-labelled dataset: a teacher's head points on unlabelled frames."""

from __future__ import annotations

import io
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from headtally.data import Dataset, Points, Sample
from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.geometry.points import locate_points
from headtally.modelcard import compute_sha256, open_model
from headtally.results import Result
from headtally.runtime.counter import Counter
from headtally.runtime.loading import load
from headtally.train.labelling.frames import assign_splits, collect_frames
from headtally.train.recipe import MIN_FRAME_COUNT, Labelling

CACHE_DIRECTORY_NAME = "checkpoint.labels"

ProgressTracker: TypeAlias = Callable[[Iterable[Result], int, str], Iterable[Result]]
"""Wraps the results, given their number and a description."""

log = logging.getLogger(__name__)


@contextmanager
def open_teacher_dataset(
    source: Path,
    settings: Labelling,
    output_directory: Path,
    track_progress: ProgressTracker = lambda results, total, description: results,
) -> Iterator[Dataset]:
    """Label the frames of `source`, a video or a directory, with the model `settings.teacher`.

    Labels are cached in `output_directory`, by the teacher and the frame's content. The frames of
    videos are temporary files, so that the model directory holds no images of people.
    """
    if open_model(settings.teacher).directory.resolve() == output_directory.resolve():
        raise HeadtallyError(f"--output would overwrite the teacher, {settings.teacher}")
    teacher = load(settings.teacher)
    with tempfile.TemporaryDirectory(prefix="headtally-frames-") as frame_directory:
        frames = collect_frames(source, settings.frames, Path(frame_directory))
        cache_paths = _build_cache_paths(teacher, frames, output_directory / CACHE_DIRECTORY_NAME)
        if len(cache_paths) < MIN_FRAME_COUNT:
            raise HeadtallyError(
                f"{source} has {len(cache_paths)} distinct frames, and --teacher needs at least "
                f"{MIN_FRAME_COUNT}; about 100 are recommended"
            )
        splits = dict(zip(cache_paths, assign_splits(len(cache_paths)), strict=True))
        used = {frame: path for frame, path in cache_paths.items() if splits[frame] != "unused"}
        labels = _label_frames(teacher, used, track_progress)
        samples = tuple(Sample(frame, points, splits[frame]) for frame, points in labels.items())
        for split in ("train", "val"):
            if not any(sample.split == split for sample in samples):
                raise HeadtallyError(f"no {split} frame of {source} can be read")
        if not any(sample.count for sample in samples if sample.split == "train"):
            raise HeadtallyError(
                f"{settings.teacher} counts nobody in the training frames of {source}; use frames "
                "with people, or label them yourself"
            )
        name = Path(settings.teacher).resolve().name
        yield Dataset(source, "model-labelled", samples, has_own_validation=True, teacher=name)


def _build_cache_paths(
    teacher: Counter, frames: Iterable[Path], cache_directory: Path
) -> dict[Path, Path]:
    """Map each frame to its cache file. Of identical frames, only the first is kept."""
    card = teacher.card
    teacher_key = repr((card.weights, card.tiling, card.verifier)).encode()
    frames_by_key: dict[str, Path] = {}
    for frame in frames:
        frames_by_key.setdefault(compute_sha256(teacher_key + frame.read_bytes()), frame)
    return {frame: cache_directory / f"{key}.npy" for key, frame in frames_by_key.items()}


def _label_frames(
    teacher: Counter, cache_paths: Mapping[Path, Path], track_progress: ProgressTracker
) -> dict[Path, Points]:
    """Return the points of each frame that can be counted, in the order of `cache_paths`."""
    labels = {frame: _read_cached_points(path) for frame, path in cache_paths.items()}
    pending = [frame for frame, points in labels.items() if points is None]
    log.info(
        "the teacher labels %d frames; %d are cached", len(pending), len(labels) - len(pending)
    )
    results = track_progress(teacher.count_many(pending), len(pending), "labelling")
    warnings = []
    for frame, result in zip(pending, results, strict=True):
        if result.error:
            log.warning("%s: left out: %s", frame, result.error)
            continue
        if result.warning:
            warnings.append(f"{frame.name}: {result.warning}")
        points = labels[frame] = locate_points(result)
        np.save(buffer := io.BytesIO(), points)
        write_file(cache_paths[frame], buffer.getvalue())
    if warnings:
        log.warning("the teacher warns of %d frames, such as %s", len(warnings), warnings[0])
    return {frame: points for frame, points in labels.items() if points is not None}


def _read_cached_points(path: Path) -> Points | None:
    try:
        return np.asarray(np.load(path), np.float32)
    except (FileNotFoundError, ValueError, EOFError):
        return None
