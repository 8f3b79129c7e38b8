"""Gives a time to each row of a file, and loads the rows into a database for the report."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from headtally.errors import HeadtallyError
from headtally.history.database import open_for_writing, translate_errors, write_transaction
from headtally.history.records import (
    CameraRecord,
    Sample,
    build_sample,
    group_samples,
    make_encodable,
    parse_row_time,
)
from headtally.history.report.options import ReportOptions
from headtally.history.report.row_files import RowFile
from headtally.history.store import Store
from headtally.history.times import DAY, MAX_DAYS, SECOND, parse_time, to_milliseconds
from headtally.media.capture_times import read_capture_time
from headtally.media.discovery import get_natural_sort_key, is_video
from headtally.output.rows import Row

_INTERVAL_SAMPLE_SIZE = 1000
_CHUNK_ROWS = 20_000


@dataclass
class ImportedRows:
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The start and end of each camera's rows."""
    is_elapsed: bool = False
    """Whether times are from the start of each recording, and not wall-clock times."""
    notes: list[str] = field(default_factory=list)


def import_rows(path: Path, database: Path, options: ReportOptions, zone: ZoneInfo) -> ImportedRows:
    """A video is a camera, and so is a directory of still images."""
    rows = RowFile(path)
    with rows.locate_errors():
        importer = _Importer(rows, options, zone)
        with translate_errors("write", database), closing(open_for_writing(database)) as connection:
            importer.write_database(connection)
    return importer.result


class _Importer:
    def __init__(self, rows: RowFile, options: ReportOptions, zone: ZoneInfo) -> None:
        self._rows, self._options, self._zone = rows, options, zone
        self.result = ImportedRows()
        self._sample_times: dict[str, list[int]] = defaultdict(list)
        self._start_times: dict[str, int | None] = {}  # by `source`; an image's is its only time
        videos, directories = self._scan_rows()
        starts = _parse_recording_starts(options, [*videos, *directories], zone)
        self._set_video_starts(videos, starts)
        self._set_image_times(directories, starts)

    def write_database(self, connection: sqlite3.Connection) -> None:
        store, cameras = Store(connection), {}
        with write_transaction(connection):
            for name, times in self._sample_times.items():
                gaps = np.diff(np.unique(times)) / SECOND
                every = float(np.median(gaps)) if len(gaps) else 1.0
                cameras[name] = CameraRecord(name, every, (), self._options.thresholds)
                store.set_camera(cameras[name])
            samples = self._generate_samples(store, cameras)
            while chunk := list(islice(samples, _CHUNK_ROWS)):
                for batch in group_samples(chunk):
                    store.add_batch(batch)
        if not self.result.ranges:
            raise HeadtallyError(
                f"{self._rows.path} has no row with a time; for images without an EXIF time, "
                "give the seconds between them with --every"
            )
        if self._rows.is_truncated:
            self.result.notes.append("The last row of the file is incomplete, and was left out.")

    def _scan_rows(self) -> tuple[list[str], dict[str, list[str]]]:
        """Return the videos, and the images of each directory."""
        videos: dict[str, None] = {}
        directories: dict[str, list[str]] = defaultdict(list)
        for row in self._rows:
            source, time = make_encodable(row["source"]), row.get("time")
            if time is None:
                if not is_video(source):
                    directories[_get_directory_name(source)].append(source)
            elif len(times := self._sample_times[source]) < _INTERVAL_SAMPLE_SIZE:
                if not isinstance(time, str):
                    if not is_video(source):
                        raise ValueError(f"the row has a time, but {source!r} is not a video")
                    videos[source] = None
                times.append(parse_row_time(row) if isinstance(time, str) else _get_offset(row))
        return list(videos), directories

    def _set_video_starts(self, videos: list[str], starts: Mapping[str, int]) -> None:
        from_metadata = {v: self._read_capture_time(v) for v in videos if v not in starts}
        self._start_times |= from_metadata | {v: starts[v] for v in videos if v in starts}
        missing = [video for video, start in from_metadata.items() if start is None]
        if missing and starts:
            raise HeadtallyError(
                f"{missing[0]} states no start; give --recording-start '{missing[0]}=TIME'"
            )
        if missing:
            self.result.is_elapsed = True
            self._start_times = dict.fromkeys(videos, 0)
            self.result.notes.append(
                f"The start of {Path(missing[0]).name} is unknown, so times are from the start "
                "of the recording. --recording-start gives wall-clock times."
            )
        elif from_metadata:
            self.result.notes.append("Times are from the creation time that the video states.")

    def _set_image_times(
        self, directories: Mapping[str, list[str]], starts: Mapping[str, int]
    ) -> None:
        every = self._options.every
        if every is not None and not directories:
            raise HeadtallyError(f"--every is for still images, and {self._rows.path} has none")
        if every is not None and not starts and not self._start_times:
            self.result.is_elapsed = True
        for name, images in directories.items():
            start = 0 if self.result.is_elapsed else starts.get(name)
            if every is None and name in starts:
                raise HeadtallyError("--recording-start needs --every for still images")
            if every is not None and start is None:
                raise HeadtallyError(f"--every needs --recording-start '{name}=TIME'")
            for index, image in enumerate(sorted(set(images), key=get_natural_sort_key)):
                if every is not None and start is not None:
                    time: int | None = start + round(index * every * SECOND)
                else:
                    time = None if self.result.is_elapsed else self._read_capture_time(image)
                self._start_times[image] = time
                if time is not None:
                    self._sample_times[name].append(time)

    def _read_capture_time(self, source: str) -> int | None:
        """A relative `source` is from the working directory, or else from the file of rows."""
        for path in (Path(source), self._rows.path.parent / source):
            if moment := read_capture_time(path):
                return to_milliseconds(moment.replace(tzinfo=moment.tzinfo or self._zone))
        return None

    def _generate_samples(
        self, store: Store, cameras: Mapping[str, CameraRecord]
    ) -> Iterator[Sample]:
        previous_times: dict[str, int] = {}
        untimed_counts: Counter[str] = Counter()
        for row in self._rows:
            if row.get("type") == "alert":
                _check_alert(row)
                store.add_alert(row)
                continue
            name, time = self._locate_row(row)
            if time is None:
                untimed_counts["failed" if row["count"] is None else "counted"] += 1
                continue
            # Consecutive still images may be in any order, so each represents the usual interval.
            previous_time = None if row.get("time") is None else previous_times.get(name)
            duration = cameras[name].get_row_duration(time, previous_time)
            previous_times[name] = time
            start, end = self.result.ranges.get(name, (time, time))
            self.result.ranges[name] = min(start, time), max(end, time + 1)
            yield build_sample(row, name, time, duration)
        for state, row_count in untimed_counts.items():
            self.result.notes.append(f"Rows that {_UNTIMED[state]} were left out: {row_count:,}.")

    def _locate_row(self, row: Row) -> tuple[str, int | None]:
        """Return the row's camera and time."""
        source = make_encodable(row["source"])
        if isinstance(row.get("time"), str):
            return source, parse_row_time(row)
        start = self._start_times.get(source)
        if row.get("time") is not None and start is not None:
            return source, start + _get_offset(row)
        return _get_directory_name(source), None if is_video(source) else start


_UNTIMED = {"failed": "failed and have no time", "counted": "have a count but no time"}


def _get_directory_name(image: str) -> str:
    return f"{Path(image).parent}/" if Path(image).parent.name else "images"


def _get_offset(row: Row) -> int:
    if not 0 <= row["time"] * SECOND <= MAX_DAYS * DAY:
        raise ValueError(f"time must be the seconds since the first frame, not {row['time']}")
    return round(float(row["time"]) * SECOND)


def _check_alert(event: Row) -> None:
    if not all(isinstance(event[name], str) for name in ("id", "alert", "state")):
        raise ValueError("an alert's id, alert and state must be text")


def _parse_recording_starts(
    options: ReportOptions, recordings: list[str], zone: ZoneInfo
) -> dict[str, int]:
    starts = {}
    for text in options.recording_starts:
        name, _, time = text.rpartition("=")
        matches = [
            recording
            for recording in recordings
            if not name or Path(name) in (Path(recording), Path(Path(recording).name))
        ]
        if len(matches) != 1:
            raise HeadtallyError(
                f"--recording-start {text!r} matches {len(matches)} recordings; give it as "
                f"NAME=TIME for each of: {', '.join(recordings[:10]) or 'none'}"
            )
        starts[matches[0]] = parse_time(time, zone, "--recording-start")
    return starts
