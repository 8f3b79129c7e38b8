"""Reads from one snapshot of the database, always from the coarsest table that is exact."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from headtally.errors import InputError
from headtally.geometry.zones import Zone
from headtally.history.database import RAW, SUMMARY_PERIODS, open_for_reading
from headtally.history.heatmaps import Heatmap
from headtally.history.records import CameraRecord, Integers, SeriesKey, Threshold
from headtally.history.summaries import Summaries
from headtally.history.times import ALL_TIME, DAY, HOUR, MINUTE, round_down, round_up
from headtally.output.rows import Row

# One index lookup for each period, so the time is independent of the number of other series.
# Each column is one string, which NumPy parses faster than Python builds a tuple for each row.
_SELECT_SUMMARIES = """
    SELECT group_concat(start), group_concat(row_count), group_concat(warning_count),
        group_concat(duration), group_concat(total), group_concat(minimum), group_concat(peak),
        group_concat(start + peak_offset)
    FROM json_each(:starts)
    CROSS JOIN summaries ON (period, start, series) = (:period, value, :series)
"""
_SELECT_HEATMAPS = """
    SELECT start, cells, row_count, aspect
    FROM json_each(:starts)
    CROSS JOIN heatmaps ON (period, start, camera) = (:period, value, :camera)
"""
_SELECT_VALUES = """
    SELECT group_concat(time), group_concat(warning), group_concat(duration), group_concat(value)
    FROM (
        SELECT *, json_extract(hundredths, :path) AS value FROM counts
        WHERE time >= :start AND time < :end AND camera = :camera
    ) WHERE value IS NOT NULL
"""


@dataclass(frozen=True)
class StoredCamera:
    id: int
    record: CameraRecord
    series_ids: dict[tuple[SeriesKey, str], int]
    """By series and `Threshold.condition`, which is empty for the values themselves."""

    def select_series(self, zone: str | None = None) -> list[SeriesKey]:
        """Return the series of `zone`; by default the whole frame's, and then every zone's."""
        keys = [SeriesKey()]
        for configured in self.record.zones:
            keys.append(SeriesKey(configured.name))
            keys += [SeriesKey(configured.name, "density")] if configured.area_m2 else []
        keys = list(dict.fromkeys([*keys, *(key for key, _ in self.series_ids)]))
        return [key for key in keys if zone in (None, key.zone)]


class Reader:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._resolutions: dict[int, int] = dict(
            connection.execute("SELECT start, resolution FROM days")
        )

    def list_camera_names(self) -> list[str]:
        return [name for (name,) in self.connection.execute("SELECT name FROM cameras ORDER BY id")]

    def get_camera(self, name: str) -> StoredCamera:
        names = self.list_camera_names()
        if name not in names:
            known = ", ".join(map(repr, names[:20])) or "none"
            raise InputError(f"the history has no camera {name[:100]!r}; it has {known}")
        camera_id, every, zones, thresholds = self.connection.execute(
            "SELECT id, every, zones, thresholds FROM cameras WHERE name = ?", (name,)
        ).fetchone()
        record = CameraRecord(
            name,
            every,
            [Zone(**zone) for zone in json.loads(zones)],
            [Threshold(**threshold) for threshold in json.loads(thresholds)],
        )
        query = "SELECT zone, measure, condition, id FROM series WHERE camera = ? ORDER BY id"
        series_ids = {
            (SeriesKey(zone or None, measure), condition): series_id
            for zone, measure, condition, series_id in self.connection.execute(query, (camera_id,))
        }
        return StoredCamera(camera_id, record, series_ids)

    def get_resolution(self, start: int, end: int) -> int:
        """Return the shortest period that is kept for the whole range, or `RAW`."""
        return max(self._resolutions.get(day, RAW) for day in range(start - start % DAY, end, DAY))

    def get_stored_range(self, start: int, end: int) -> tuple[int, int] | None:
        """Return the smallest range that holds all rows between `start` and `end`, if any."""
        days = [day for day in self._resolutions if start - DAY < day < end]
        if not days:
            return None
        bounds = []
        for day, function in ((min(days), "min"), (max(days), "max")):
            period = self._resolutions[day]
            query = (
                f"SELECT {function}(start) FROM summaries "
                f"WHERE period = {period} AND start >= ? AND start < ?"
                if period
                else f"SELECT {function}(time) FROM counts WHERE time >= ? AND time < ?"
            )
            (time,) = self.connection.execute(query, (day, day + DAY)).fetchone()
            time = day if time is None else time
            bounds.append(time if function == "min" else time + (period or 1))
        return bounds[0], bounds[1]

    def read_series(
        self, camera: StoredCamera, key: SeriesKey, edges: Integers, condition: str = ""
    ) -> Summaries:
        """Summarise each interval. `edges` must be multiples of the resolution that is kept."""
        periods = [period for period in SUMMARY_PERIODS if not (edges[1:-1] % period).any()]
        series_id, parts = camera.series_ids.get((key, condition)), []
        for period, start, end in _split_range(int(edges[0]), int(edges[-1]), periods):
            if period in (RAW, HOUR):
                parts.append(self._read_periods(camera, series_id, period, start, end))
                continue
            # In a time zone with a half-hour offset, only the hours with an edge must be split.
            hours = np.arange(round_up(start, HOUR), round_down(end, HOUR), HOUR)
            hours = np.setdiff1d(hours, edges // HOUR * HOUR)
            starts = np.arange(start, end, period)
            starts = starts[~np.isin(starts // HOUR * HOUR, hours)]
            parts.append(self._read_summaries(series_id, HOUR, hours))
            parts.append(self._read_summaries(series_id, period, starts))
        return Summaries.concatenate(parts).sort_by_start().merge_intervals(edges)

    def read_camera_series(
        self, camera: StoredCamera, zone: str | None, edges: Integers
    ) -> dict[SeriesKey, Summaries]:
        """Read each of `camera.select_series(zone)`, except a former zone without counts."""
        current_zones = {None, zone, *(configured.name for configured in camera.record.zones)}
        series = {key: self.read_series(camera, key, edges) for key in camera.select_series(zone)}
        return {key: s for key, s in series.items() if len(s.start) or key.zone in current_zones}

    def read_finest(self, camera: StoredCamera, key: SeriesKey, start: int, end: int) -> Summaries:
        """Return raw rows for each day that has them, and otherwise its shortest summaries."""
        edges = [start, *range(round_down(start, DAY) + DAY, end, DAY), end]
        series_id = camera.series_ids.get((key, ""))
        return Summaries.concatenate(
            [
                self._read_periods(camera, series_id, self.get_resolution(*bounds), *bounds)
                for bounds in pairwise(edges)
            ]
        )

    def _read_periods(
        self, camera: StoredCamera, series_id: int | None, period: int, start: int, end: int
    ) -> Summaries:
        """Return the stored summaries of one `period`, or for `RAW` an entry for each row."""
        if period != RAW:
            return self._read_summaries(series_id, period, np.arange(start, end, period))
        parameters = {"start": start, "end": end, "camera": camera.id, "path": f'$."{series_id}"'}
        return Summaries.from_values(
            *self._read_columns(_SELECT_VALUES, parameters)
        ).sort_by_start()

    def _read_summaries(self, series_id: int | None, period: int, starts: Integers) -> Summaries:
        parameters = {"starts": json.dumps(starts.tolist()), "period": period, "series": series_id}
        return Summaries(*self._read_columns(_SELECT_SUMMARIES, parameters)).sort_by_start()

    def _read_columns(self, query: str, parameters: Mapping[str, object]) -> list[Integers]:
        texts = self.connection.execute(query, parameters).fetchone()
        return [np.fromstring(text or "", np.int64, sep=",") for text in texts]

    def read_alerts(
        self,
        camera: StoredCamera | None,
        start: int = -ALL_TIME,
        end: int = ALL_TIME,
        limit: int = -1,
    ) -> list[Row]:
        """Return the last `limit` events in the order of their occurrence, whatever the clock."""
        cameras = "SELECT id FROM cameras" if camera is None else camera.id
        events = self.connection.execute(
            f"SELECT event FROM alerts WHERE camera IN ({cameras}) AND time >= ? AND time < ? "
            "ORDER BY sequence DESC LIMIT ?",
            (start, end, limit),
        )
        return [json.loads(event) for (event,) in events][::-1]

    def read_heatmap(
        self, camera: StoredCamera, start: int, end: int
    ) -> tuple[Heatmap, int, int] | None:
        """Return the sum over the range, and its bounds rounded to the hours or days kept."""
        first, last = (
            HOUR if self.get_resolution(time, time + 1) <= MINUTE else DAY
            for time in (start, end - 1)
        )
        nearest = round_down(start + first // 2, first), round_down(end + last // 2, last)
        if nearest[0] < nearest[1] and DAY in (first, last):
            start, end = nearest
        else:
            start, end = round_down(start, first), round_up(end, last)
        total = None
        for period, part_start, part_end in _split_range(start, end, [HOUR, DAY]):
            starts = json.dumps(list(range(part_start, part_end, period)))
            for _, *stored in self.connection.execute(
                _SELECT_HEATMAPS, {"starts": starts, "period": period, "camera": camera.id}
            ):
                heatmap = Heatmap.decode(*stored)
                total = heatmap if total is None else total + heatmap
        return None if total is None else (total, start, end)

    def read_frame(self, camera: StoredCamera, start: int, end: int) -> bytes | None:
        """Return the last JPEG that was stored in the range."""
        query = "SELECT jpeg FROM frames WHERE time >= ? AND time < ? AND camera = ?"
        cursor = self.connection.execute(f"{query} ORDER BY time DESC", (start, end, camera.id))
        return next((bytes(jpeg) for (jpeg,) in cursor), None)


@contextmanager
def open_reader(path: Path) -> Iterator[Reader]:
    with open_for_reading(path) as connection:
        yield Reader(connection)


def _split_range(start: int, end: int, periods: list[int]) -> list[tuple[int, int, int]]:
    """Cover a range with (period, start, end) parts: long periods, and shorter at its ends."""
    if start >= end:
        return []
    if not periods:
        return [(RAW, start, end)]
    *shorter, period = periods
    first, last = round_up(start, period), round_down(end, period)
    if first >= last:
        return _split_range(start, end, shorter)
    head, tail = _split_range(start, first, shorter), _split_range(last, end, shorter)
    return [*head, (period, first, last), *tail]
