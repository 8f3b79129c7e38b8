"""Counts image and video files, and yields their rows. Also writes their artifacts."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from fractions import Fraction
from pathlib import Path

import numpy as np

from headtally.batch.artifacts.options import ArtifactOptions
from headtally.batch.items import CountedItem, Job
from headtally.geometry.zones import Zone
from headtally.media.aspect import apply_aspect
from headtally.media.discovery import is_heatmap, is_video
from headtally.media.images import DecodedImage, Pixels, Source, get_file_error, read_image_size
from headtally.output.rows import Row, build_row
from headtally.results import Result
from headtally.runtime.counter import Counter, CountOptions


@dataclass(frozen=True)
class JobOptions:
    """The options that apply to every file."""

    zones: tuple[Zone, ...] = ()
    every: float = 0
    """Seconds between counted frames. 0 counts every frame."""
    confidence: bool = False
    points: bool = False
    """Whether rows have points. Some artifacts need them regardless."""
    artifacts: ArtifactOptions = field(default_factory=ArtifactOptions)
    base_directory: str = ""
    """The directory that relative paths are resolved against."""
    aspect: Fraction | None = None
    """The displayed width-to-height ratio, if the files state none or a wrong one."""

    def get_settings(self) -> dict[str, object]:
        """The values that affect rows, by flag."""
        return {
            "--every": self.every,
            "--zones": [astuple(zone) for zone in self.zones],
            "--aspect": None if self.aspect is None else str(self.aspect),
            "--confidence": self.confidence or None,
            "--points": self.points or None,
        }


@dataclass(frozen=True, eq=False)
class _Item:
    """One image or frame, before it is counted."""

    job: Job
    frame: int | None = None
    time: float | None = None
    error: str | None = None


def count_jobs(counter: Counter, jobs: Iterable[Job], options: JobOptions) -> Iterator[Row]:
    """Yield a row for each image and each counted frame, lazily and in order."""
    if options.aspect is not None:
        counter = _add_aspect_correction(counter, options.aspect)
    items = (item for job in jobs for item in _read_items(job, options))
    counted = _count_items(counter, items, options)
    for item in options.artifacts.write_items(counted, options.zones, options.base_directory):
        job, row = item.job, item.row
        if job.needs_rows and row.get("frame", job.first_frame) >= job.first_frame:
            yield {key: row[key] for key in row if key != "points" or options.points}


def _add_aspect_correction(counter: Counter, aspect: Fraction) -> Counter:
    """Return a copy of `counter` that stretches image files. The video reader stretches frames."""

    def decode(source: Source) -> Pixels | DecodedImage:
        decoded = counter.decoder(source)
        if isinstance(source, np.ndarray):
            return decoded
        if isinstance(decoded, DecodedImage):
            return replace(decoded, pixels=apply_aspect(decoded.pixels, aspect))
        return apply_aspect(decoded, aspect)

    corrected = copy.copy(counter)
    corrected.decoder = decode
    return corrected


def _read_items(job: Job, options: JobOptions) -> Iterator[tuple[_Item, Source | None]]:
    path = os.path.join(options.base_directory, job.source)
    if is_heatmap(path):
        yield _Item(job, error="this file is a heat map; count its source instead"), None
    elif not is_video(path):
        yield _Item(job), path
    elif error := get_file_error(path):
        yield _Item(job, None if job.first_frame else 0, error=error), None
    else:
        yield from _read_video_items(job, path, options)


def _read_video_items(
    job: Job, path: str, options: JobOptions
) -> Iterator[tuple[_Item, Source | None]]:
    from headtally.media.video import read_frames  # images do not pay for FFmpeg's import

    # Start at the last frame that has a row: reaching it proves that the file is still readable.
    last_counted, last_read = job.first_frame - 1, -1
    needs_all_frames = options.artifacts.needs_all_frames
    start = 0 if needs_all_frames else max(0, last_counted)
    for frame in read_frames(path, options.every, start, aspect=options.aspect):
        last_read = frame.index
        if needs_all_frames or frame.index > last_counted:
            yield _Item(job, frame.index, frame.time, frame.error), frame.pixels
    if last_read < last_counted:
        error = f"cannot resume: the video no longer reaches frame {last_counted}"
        yield _Item(job, error=error), None


def _count_items(
    counter: Counter, items: Iterable[tuple[_Item, Source | None]], options: JobOptions
) -> Iterator[CountedItem]:
    pending: deque[_Item] = deque()

    def generate_sources() -> Iterator[Source]:
        for item, source in items:
            pending.append(item)
            yield b"" if source is None else source  # a placeholder that fails immediately

    count_options = CountOptions(
        options.confidence, options.points or options.artifacts.needs_points
    )
    keep_images = options.artifacts.needs_images
    for result in counter.count_many(generate_sources(), count_options, keep_images=keep_images):
        item = pending.popleft()
        if item.error is not None:
            result = Result(None, error=item.error)
        yield _build_counted_item(item, result, options)


def _build_counted_item(item: _Item, result: Result, options: JobOptions) -> CountedItem:
    path, size = os.path.join(options.base_directory, item.job.source), result.original_size
    points = result.points
    if points is not None and options.aspect is not None and item.frame is None:
        size = read_image_size(Path(path))  # of the file, which is not stretched
        scaled = points * np.divide(size, result.original_size)
        points = np.minimum(scaled, np.subtract(size, 0.1)).astype(np.float32)
    row = build_row(
        replace(result, source=item.job.source, points=points),
        options.zones,
        confidence=options.confidence,
        points=options.points,
    )
    if item.frame is not None:
        row |= {"frame": item.frame, "time": item.time}
    return CountedItem(item.job, path, result, row, size)
