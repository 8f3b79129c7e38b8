"""Writes to the database. The caller opens each transaction."""

from __future__ import annotations

import json
import sqlite3
from dataclasses import asdict
from itertools import repeat

import numpy as np

from headtally.history.database import RAW, SUMMARY_PERIODS
from headtally.history.heatmaps import Heatmap
from headtally.history.records import (
    CameraRecord,
    Integers,
    SampleBatch,
    SeriesKey,
    parse_row_time,
)
from headtally.history.summaries import Summaries
from headtally.history.times import DAY, HOUR, round_down
from headtally.output.rows import Row

_INSERT_COUNT = """
    INSERT INTO counts VALUES (
        ?1, ?2, (SELECT count(*) FROM counts WHERE time = ?1 AND camera = ?2), ?3, ?4, ?5, ?6
    )
"""
_MERGE_SUMMARY = """
    INSERT INTO summaries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (period, start, series) DO UPDATE SET
        row_count = row_count + excluded.row_count,
        warning_count = warning_count + excluded.warning_count,
        duration = duration + excluded.duration,
        total = total + excluded.total,
        minimum = min(minimum, excluded.minimum),
        peak = max(peak, excluded.peak),
        peak_offset = CASE WHEN (excluded.peak, -excluded.peak_offset) > (peak, -peak_offset)
            THEN excluded.peak_offset ELSE peak_offset END
"""


class Store:
    """It caches row IDs, so it must be discarded after a rollback."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._camera_ids: dict[str, int] = {}
        self._series_ids: dict[tuple[int, str, str, str], int] = {}
        self._cameras: dict[str, CameraRecord] = {}

    def set_camera(self, camera: CameraRecord) -> None:
        if self._cameras.get(camera.name) == camera:
            return
        zones, thresholds = list(map(asdict, camera.zones)), list(map(asdict, camera.thresholds))
        self._connection.execute(
            "UPDATE cameras SET every = ?, zones = ?, thresholds = ? WHERE id = ?",
            (
                camera.every,
                json.dumps(zones),
                json.dumps(thresholds),
                self._get_camera_id(camera.name),
            ),
        )
        self._cameras[camera.name] = camera

    def add_batch(self, batch: SampleBatch) -> None:
        """Store the rows and merge them into their summaries, so that the two always agree."""
        camera_id = self._get_camera_id(batch.camera)
        days = np.unique(batch.times // DAY * DAY).tolist()
        resolution = min(self.add_day(day) for day in days)
        series = {self._get_series_id(camera_id, key): v for key, v in batch.values.items()}
        if resolution == RAW:
            self._insert_counts(camera_id, batch, series)
        for threshold in self._cameras.get(batch.camera, CameraRecord("")).thresholds:
            if (values := batch.values.get(threshold.series_key)) is not None:
                series_id = self._get_series_id(
                    camera_id, threshold.series_key, threshold.condition
                )
                series[series_id] = batch.durations * threshold.is_passed_by(values)
        for series_id, values in series.items():
            summaries = Summaries.from_values(batch.times, batch.warnings, batch.durations, values)
            for period in SUMMARY_PERIODS:
                if period >= resolution:
                    summaries = summaries.merge_periods(period)
                    self._merge_summaries(period, series_id, summaries)

    def add_day(self, start: int) -> int:
        """Record that the UTC day has rows. Return the shortest period that is kept for it."""
        self._connection.execute("INSERT OR IGNORE INTO days (start) VALUES (?)", (start,))
        query = "SELECT resolution FROM days WHERE start = ?"
        return int(self._connection.execute(query, (start,)).fetchone()[0])

    def add_alert(self, event: Row) -> None:
        """An event whose `id` is already stored is ignored."""
        self._connection.execute(
            "INSERT OR IGNORE INTO alerts (id, time, camera, event) VALUES (?, ?, ?, ?)",
            (
                event["id"],
                parse_row_time(event),
                self._get_camera_id(event["source"]),
                json.dumps(event),
            ),
        )

    def add_heatmap(self, camera: str, time: int, heatmap: Heatmap) -> None:
        for period in (HOUR, DAY):
            key = (period, round_down(time, period), self._get_camera_id(camera))
            stored = self._connection.execute(
                "SELECT cells, row_count, aspect FROM heatmaps "
                "WHERE (period, start, camera) = (?, ?, ?)",
                key,
            ).fetchone()
            total = Heatmap.decode(*stored) + heatmap if stored else heatmap
            self._connection.execute(
                "INSERT OR REPLACE INTO heatmaps VALUES (?, ?, ?, ?, ?, ?)",
                (*key, total.row_count, total.aspect, total.encode_cells()),
            )

    def add_frame(self, camera: str, time: int, jpeg: bytes) -> None:
        self._connection.execute(
            "INSERT OR IGNORE INTO frames VALUES (?, ?, ?)",
            (time, self._get_camera_id(camera), jpeg),
        )

    def _insert_counts(
        self, camera_id: int, batch: SampleBatch, series: dict[int, Integers]
    ) -> None:
        template = "{" + ",".join(f'"{series_id}":%d' for series_id in series) + "}"
        rows = np.array([batch.times, batch.durations, batch.warnings, *series.values()]).T.tolist()
        self._connection.executemany(
            _INSERT_COUNT,
            (
                (time, camera_id, duration, warning, batch.error, template % tuple(values))
                for time, duration, warning, *values in rows
            ),
        )

    def _merge_summaries(self, period: int, series_id: int, summaries: Summaries) -> None:
        columns = (*summaries[:-1], summaries.peak_time - summaries.start)
        starts, *statistics = (column.tolist() for column in columns)
        self._connection.executemany(
            _MERGE_SUMMARY, zip(repeat(period), starts, repeat(series_id), *statistics)
        )

    def _get_camera_id(self, camera: str) -> int:
        if camera not in self._camera_ids:
            self._connection.execute("INSERT OR IGNORE INTO cameras (name) VALUES (?)", (camera,))
            query = "SELECT id FROM cameras WHERE name = ?"
            self._camera_ids[camera] = self._connection.execute(query, (camera,)).fetchone()[0]
        return self._camera_ids[camera]

    def _get_series_id(self, camera_id: int, key: SeriesKey, condition: str = "") -> int:
        values = (camera_id, key.zone or "", key.on, condition)
        if values not in self._series_ids:
            self._connection.execute("INSERT OR IGNORE INTO series VALUES (NULL,?,?,?,?)", values)
            query = "SELECT id FROM series WHERE (camera, zone, measure, condition) = (?, ?, ?, ?)"
            self._series_ids[values] = self._connection.execute(query, values).fetchone()[0]
        return self._series_ids[values]
