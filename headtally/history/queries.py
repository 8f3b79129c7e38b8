"""Queries with JSON-ready results. Each raises `InputError` for an invalid argument."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import ArrayLike

from headtally.errors import InputError
from headtally.history.reader import Reader, open_reader
from headtally.history.records import SCALE, Integers
from headtally.history.summaries import Summaries
from headtally.history.times import (
    ALL_TIME,
    DAY,
    HOUR,
    MAX_DAYS,
    MINUTE,
    SECOND,
    STEPS,
    build_edges,
    get_current_time,
    get_time_zone,
    parse_time,
    round_down,
    round_up,
    to_datetime,
)
from headtally.output.rows import Row

Time: TypeAlias = str | float | None
"""See `parse_time`."""

MAX_POINTS = 100_000
CHART_POINTS = 1500
MAX_ALERTS = 1000

_MAX_RAW_CHART_SPAN = 2 * HOUR


@dataclass(frozen=True, eq=False)
class Intervals:
    edges: Integers
    step: int
    """In milliseconds. The first and last intervals may be shorter."""
    time_zone: ZoneInfo

    @property
    def start(self) -> int:
        return int(self.edges[0])

    @property
    def end(self) -> int:
        return int(self.edges[-1])

    def with_step(self, step: int) -> Intervals:
        edges = build_edges(self.start, self.end, step, self.time_zone)
        return Intervals(edges, step, self.time_zone)


def query_series(
    path: Path,
    camera: str,
    start: Time = None,
    end: Time = None,
    *,
    step: int | None = None,
    time_zone: str | None = None,
    zone: str | None = None,
) -> dict[str, Any]:
    """Return a camera's statistics for each `step` seconds, by default over the last hour."""
    timezone = get_time_zone(time_zone)
    end_time = parse_bound(end, timezone, "end", get_current_time())
    start_time = parse_bound(start, timezone, "start", end_time - HOUR)
    with open_reader(path) as reader:
        stored = reader.get_camera(camera)
        if not stored.select_series(zone):
            raise InputError(f"the camera {camera!r} has no zone {str(zone)[:100]!r}")
        intervals = plan_intervals(
            reader, start_time, end_time, step, timezone, stored.record.every
        )
        series = reader.read_camera_series(stored, zone, intervals.edges)
        alerts = reader.read_alerts(stored, intervals.start, intervals.end, MAX_ALERTS)
    thresholds = [asdict(t) for t in stored.record.thresholds if t.series_key in series]
    starts = intervals.edges[:-1]
    return {
        "camera": camera,
        "start": to_datetime(intervals.start, timezone).isoformat(),
        "end": to_datetime(intervals.end, timezone).isoformat(),
        "step": intervals.step // SECOND,
        "time_zone": timezone.key,
        "time": (starts // SECOND).tolist(),
        "series": [key._asdict() | format_statistics(series[key], starts) for key in series],
        "thresholds": thresholds,
        "alerts": alerts,
    }


def query_alerts(
    path: Path,
    camera: str | None = None,
    start: Time = None,
    end: Time = None,
    *,
    time_zone: str | None = None,
    limit: int = MAX_ALERTS,
) -> list[Row]:
    """Return the last `limit` events, oldest first, by default of all cameras and all time."""
    bounds = _parse_open_range(start, end, get_time_zone(time_zone))
    with open_reader(path) as reader:
        stored = None if camera is None else reader.get_camera(camera)
        return reader.read_alerts(stored, *bounds, limit)


def query_rows(path: Path, camera: str, start: Time = None, end: Time = None) -> list[Row]:
    """Return the raw rows that are still kept. A time without an offset is in UTC."""
    bounds = _parse_open_range(start, end, ZoneInfo("UTC"))
    with open_reader(path) as reader:
        stored = reader.get_camera(camera)
        keys = {str(series_id): key for (key, _), series_id in stored.series_ids.items()}
        rows = []
        for time, error, hundredths in reader.connection.execute(
            "SELECT time, error, hundredths FROM counts "
            "WHERE time >= ? AND time < ? AND camera = ? ORDER BY time",
            (*bounds, stored.id),
        ):
            timestamp = to_datetime(time).isoformat(timespec="milliseconds")
            row: Row = {"time": timestamp, "source": camera, "count": None, "error": error}
            for series_id, value in json.loads(hundredths).items():
                zone, on = keys[series_id]
                table = row.setdefault("zones" if on == "count" else on, {}) if zone else row
                table[zone or "count"] = value / SCALE
            rows.append(row)
        return rows


def plan_intervals(
    reader: Reader, start: int, end: int, step: int | None, time_zone: ZoneInfo, every: float
) -> Intervals:
    """Validate the range and `step` (seconds), and widen the range to the stored resolution."""
    if start >= end:
        times = [to_datetime(time, time_zone).isoformat() for time in (start, end)]
        raise InputError(f"the start, {times[0]}, must be before the end, {times[1]}")
    if end - start > MAX_DAYS * DAY:
        raise InputError(f"the range is over the limit of {MAX_DAYS:,} days")
    start = round_down(start, reader.get_resolution(start, start + 1) or SECOND)
    end = round_up(end, reader.get_resolution(end - 1, end) or SECOND)
    resolution = reader.get_resolution(start, end)
    if step is None:
        # With fewer than two rows in each, jitter would leave intervals empty, like downtime.
        minimum = max(resolution, 2 * every * SECOND, (end - start) / CHART_POINTS)
        minimum = max(minimum, MINUTE if end - start > _MAX_RAW_CHART_SPAN else 0)
        step = next((step for step in STEPS if step * SECOND >= minimum), STEPS[-1])
    elif step not in STEPS:
        raise InputError(f"step must be one of {', '.join(map(str, STEPS))} seconds, not {step}")
    elif step * SECOND < resolution:
        raise InputError(
            f"step must be at least {resolution // SECOND} seconds: "
            "part of this range is kept only as summaries"
        )
    elif (end - start) / (step * SECOND) > MAX_POINTS:
        raise InputError(f"a step of {step} s gives over the limit of {MAX_POINTS:,} intervals")
    step_milliseconds = int(step) * SECOND
    edges = build_edges(start, end, step_milliseconds, time_zone)
    return Intervals(edges, step_milliseconds, time_zone)


def format_statistics(summaries: Summaries, starts: ArrayLike) -> dict[str, list[Any]]:
    """Return each statistic for every interval in `starts`, with None where there is no count."""
    indices = np.searchsorted(starts, summaries.start)

    def fill_gaps(values: ArrayLike, gap: int | None = None) -> list[Any]:
        column = np.full(np.size(starts), gap, object)
        column[indices] = values
        return list(column)

    return {
        "mean": fill_gaps(summaries.mean.round(4)),
        "min": fill_gaps(summaries.minimum / SCALE),
        "peak": fill_gaps(summaries.peak / SCALE),
        "rows": fill_gaps(summaries.row_count, 0),
    }


def parse_bound(value: Time, time_zone: ZoneInfo, name: str, default: int) -> int:
    if value is None or value == "":
        return default
    return parse_time(value, time_zone, name, end_of_day=name == "end")


def _parse_open_range(start: Time, end: Time, time_zone: ZoneInfo) -> tuple[int, int]:
    return (
        parse_bound(start, time_zone, "start", -ALL_TIME),
        parse_bound(end, time_zone, "end", ALL_TIME),
    )
