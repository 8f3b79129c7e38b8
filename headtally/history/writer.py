"""Stores rows from a background thread, so that a slow, full or locked disk delays no count."""

from __future__ import annotations

import logging
import math
import os
import sqlite3
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import simplejpeg

from headtally.errors import HeadtallyError
from headtally.history.database import open_for_writing, translate_errors, write_transaction
from headtally.history.heatmaps import Heatmap
from headtally.history.records import (
    CameraRecord,
    Sample,
    build_sample,
    group_samples,
    parse_row_time,
)
from headtally.history.retention import delete_expired
from headtally.history.settings import HistoryConfig
from headtally.history.store import Store
from headtally.history.times import HOUR, SECOND, round_down
from headtally.media.images import Pixels, shrink_image
from headtally.output.rows import Row
from headtally.results import Result

COMMIT_INTERVAL = 0.4
"""In seconds."""
MAX_QUEUED_ROWS = 100_000
FRAME_SIDE = 960

_MAX_QUEUED_HEATMAPS = 4096
_TRANSACTION_ROWS = 2000
_MAINTENANCE_INTERVAL = 60.0  # seconds between writes of heat maps, and between retention checks
_CLOSE_TIMEOUT = 5.0

_log = logging.getLogger(__name__)


class HistoryWriter:
    """Rows wait in memory while the database cannot be written, up to `MAX_QUEUED_ROWS`."""

    def __init__(self, path: Path, settings: HistoryConfig) -> None:
        self.path, self.settings = path, settings
        self.error: str | None = None
        """Why the last write failed, or None if it succeeded."""
        self.dropped_count = 0
        self._condition = threading.Condition()  # guards the queues; never held during I/O
        self._cameras: dict[str, CameraRecord] = {}
        self._samples: deque[Sample] = deque()
        self._heatmaps: dict[tuple[str, int], Heatmap] = {}
        self._frames: dict[str, tuple[int, Pixels]] = {}
        self._row_times: dict[str, int] = {}
        self._frame_times: dict[str, int] = {}
        self._latest_time: int | None = None
        self._requested_flush = self._completed_flush = 0
        self._is_closing = False
        self._connection: sqlite3.Connection | None = None
        self._file_status: os.stat_result
        self._maintenance_due = self._retention_due = 0.0
        self._thread = threading.Thread(target=self._run, name="headtally-history", daemon=True)
        self._thread.start()

    def __enter__(self) -> HistoryWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_cameras(self, cameras: Iterable[CameraRecord]) -> None:
        with self._condition:
            self._cameras = self._cameras | {camera.name: camera for camera in cameras}

    def add_row(self, row: Row, result: Result | None = None, pixels: Pixels | None = None) -> None:
        """Queue a camera's row. `result` adds to the heat map, and `pixels` may be stored."""
        name, row_time = row["source"], parse_row_time(row)
        camera = self._cameras.get(name) or CameraRecord(name)
        duration = camera.get_row_duration(row_time, self._row_times.get(name))
        try:
            sample = build_sample(row, name, row_time, duration)
        except ValueError as error:
            sample = Sample(name, row_time, duration, {}, f"invalid count: {error}", False)
        heatmap = None
        if sample.values and result is not None and result.density is not None:
            heatmap = Heatmap.from_result(result)
        with self._condition:
            self._row_times[name] = self._latest_time = row_time
            self._samples.append(sample)
            if heatmap is not None:
                self._queue_heatmap((name, round_down(row_time, HOUR)), heatmap)
            if self.settings.frames and sample.values and pixels is not None:
                elapsed = abs(row_time - self._frame_times.get(name, -math.inf))
                if elapsed >= self.settings.frame_every * SECOND:
                    self._frame_times[name], self._frames[name] = row_time, (row_time, pixels)
            self._drop_overflow()

    def store_alert(self, event: Row) -> None:
        """Commit `event` to the disk, once for each `id`, or raise `HeadtallyError`."""
        with translate_errors("write", self.path), closing(open_for_writing(self.path)) as database:
            database.execute("PRAGMA synchronous = FULL")
            with write_transaction(database):
                Store(database).add_alert(event)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait for one attempt to write everything that is queued. Return whether it succeeded."""
        with self._condition:
            self._requested_flush = request = self._requested_flush + 1
            self._condition.notify_all()
            is_done = self._condition.wait_for(lambda: self._completed_flush >= request, timeout)
            return is_done and self.error is None

    def close(self) -> None:
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        self._thread.join(_CLOSE_TIMEOUT)
        if lost_count := len(self._samples):
            _log.warning("%d rows were not stored in %s", lost_count, self.path)

    def _queue_heatmap(self, key: tuple[str, int], heatmap: Heatmap) -> None:
        queued = self._heatmaps.get(key)
        self._heatmaps[key] = heatmap if queued is None else queued + heatmap

    def _drop_overflow(self) -> None:
        while len(self._samples) > MAX_QUEUED_ROWS:
            self._samples.popleft()
            self.dropped_count += 1
        while len(self._heatmaps) > _MAX_QUEUED_HEATMAPS:
            del self._heatmaps[next(iter(self._heatmaps))]

    def _run(self) -> None:
        while True:
            with self._condition:
                flush, is_closing = self._requested_flush, self._is_closing
            try:
                with translate_errors("write", self.path):
                    self._write_queues(is_closing or flush > self._completed_flush)
                error = None
            except Exception as exception:  # the thread must survive any failure
                error = str(exception)
            if error is not None or is_closing:
                self._disconnect()
            self._set_error(error)
            with self._condition:
                self._completed_flush = flush
                self._condition.notify_all()
                if is_closing:
                    return
                self._condition.wait_for(
                    lambda: self._is_closing or self._requested_flush > self._completed_flush,
                    COMMIT_INTERVAL,
                )

    def _set_error(self, error: str | None) -> None:
        if error is not None and self.error is None:
            _log.warning("%s; counting continues, and rows wait in memory", error)
        elif error is None and self.error is not None:
            _log.info("storing history again; rows dropped so far: %d", self.dropped_count)
        self.error = error

    def _connect(self) -> tuple[sqlite3.Connection, Store]:
        # Writes to a file that was deleted or replaced would succeed, and be lost.
        if self._connection and not os.path.samestat(self._file_status, self.path.stat()):
            self._disconnect()
        if self._connection is None:
            self._connection = open_for_writing(self.path)
            self._store, self._file_status = Store(self._connection), self.path.stat()
        return self._connection, self._store

    def _disconnect(self) -> None:
        if self._connection is not None:
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = None

    def _write_queues(self, is_flush: bool) -> None:
        connection, store = self._connect()
        now = time.monotonic()
        # First, because it frees the pages that a full disk needs for new rows.
        if self._latest_time is not None and (is_flush or now >= self._retention_due):
            self._retention_due = now + _MAINTENANCE_INTERVAL
            with write_transaction(connection):
                if delete_expired(connection, self.settings, self._latest_time):
                    self._retention_due = now
        for _ in range(len(self._samples) // _TRANSACTION_ROWS + 1):
            self._write_samples(connection, store)
        if self._heatmaps and (is_flush or now >= self._maintenance_due):
            self._maintenance_due = now + _MAINTENANCE_INTERVAL
            self._write_heatmaps(connection, store)
        while self._frames:
            with self._condition:
                name, (frame_time, pixels) = self._frames.popitem()
            jpeg = simplejpeg.encode_jpeg(shrink_image(pixels, FRAME_SIDE).copy(), 75, "RGB", "420")
            with write_transaction(connection):
                store.add_frame(name, frame_time, jpeg)

    def _write_samples(self, connection: sqlite3.Connection, store: Store) -> None:
        with self._condition:
            row_count = min(len(self._samples), _TRANSACTION_ROWS)
            samples = [self._samples.popleft() for _ in range(row_count)]
        try:
            with write_transaction(connection):
                for camera in self._cameras.values():
                    store.set_camera(camera)
                for batch in group_samples(samples):
                    store.add_batch(batch)
        except Exception:
            with self._condition:
                self._samples.extendleft(reversed(samples))
                self._drop_overflow()
            raise

    def _write_heatmaps(self, connection: sqlite3.Connection, store: Store) -> None:
        with self._condition:
            heatmaps, self._heatmaps = self._heatmaps, {}
        try:
            with write_transaction(connection):
                for (name, hour), heatmap in heatmaps.items():
                    store.add_heatmap(name, hour, heatmap)
        except Exception:
            with self._condition:
                for key, heatmap in heatmaps.items():
                    self._queue_heatmap(key, heatmap)
            raise


def check_database(path: Path) -> None:
    """Raise `HeadtallyError` unless a writer could use `path`. Nothing is created."""
    with translate_errors("write", path):
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")
        if path.exists():
            if not os.access(path, os.W_OK):
                raise HeadtallyError(f"cannot write the history in {path}: it is read-only")
            open_for_writing(path).close()
