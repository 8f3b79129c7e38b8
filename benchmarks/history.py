"""Generates a year of history, and measures its size, its charts and its report.

    python benchmarks/history.py DIRECTORY

Each camera has a count a second for the whole frame and two zones, a threshold, alerts, heat maps
and some downtime. Every row passes through the store's own summarising. The days that would have
expired are marked so beforehand, which spares writing rows only to delete them. The database is
kept in DIRECTORY, and a second run only measures.
"""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from headtally.geometry.zones import Zone
from headtally.history.database import open_for_writing, write_transaction
from headtally.history.heatmaps import GRID_SHAPE, Heatmap
from headtally.history.queries import query_series
from headtally.history.records import CameraRecord, Integers, SampleBatch, SeriesKey, Threshold
from headtally.history.retention import delete_expired
from headtally.history.settings import HistoryConfig
from headtally.history.store import Store
from headtally.history.times import DAY, HOUR, MINUTE, SECOND, to_datetime

START = 20_454 * DAY  # 1 January 2026
TIME_ZONES = ("Europe/Paris", "Asia/Kolkata")
ZONES = (
    Zone("queue", ((0.05, 0.4), (0.45, 0.4), (0.45, 0.95), (0.05, 0.95))),
    Zone("entrance", ((0.55, 0.2), (0.95, 0.2), (0.95, 0.8), (0.55, 0.8))),
)
THRESHOLD = Threshold("count above 60", above=60)
CHART_SPANS = {"hour": HOUR, "2 hours": 2 * HOUR, "day": DAY, "week": 7 * DAY, "month": 31 * DAY}

Expected = dict[str, list[int]]
"""By time zone, camera, zone and local date: the raw rows' number, sum and peak."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--cameras", type=int, default=16)
    arguments = parser.parse_args()
    database, expected_path = (arguments.directory / n for n in ("history.db", "expected.json"))
    if not expected_path.exists():
        if database.exists():
            parser.error(f"{database} exists; give an empty directory")
        generated = generate_history(database, arguments.days, arguments.cameras)
        expected_path.write_text(json.dumps(generated))
    expected = json.loads(expected_path.read_text())
    print(f"database: {database.stat().st_size / 1e6:,.0f} MB")
    end = START + arguments.days * DAY
    for time_zone in TIME_ZONES:
        for name, span in (CHART_SPANS | {"all": end - START}).items():
            started = time.perf_counter()
            bounds = (end - span) / SECOND, end / SECOND
            json.dumps(query_series(database, "camera 1", *bounds, time_zone=time_zone))
            print(f"{time_zone}: chart of {name}: {time.perf_counter() - started:.3f} s")
        output = arguments.directory / time_zone.replace("/", "-")
        command = ["report", str(database), "--output", str(output), "--time-zone", time_zone]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "headtally", *command], check=True)
        print(f"{time_zone}: report: {time.perf_counter() - started:.1f} s")
        day_count = check_daily_rows(output / "daily.csv", time_zone, expected)
        print(f"{time_zone}: {day_count:,} daily peaks and means equal those of the raw rows")


def generate_history(path: Path, day_count: int, camera_count: int) -> Expected:
    random, expected = np.random.default_rng(0), Expected()
    cameras = [CameraRecord(f"camera {n + 1}", 1, ZONES, [THRESHOLD]) for n in range(camera_count)]
    days = range(START, START + day_count * DAY, DAY)
    hours = np.arange(DAY // SECOND) / 3600
    profile = (
        200 + 2500 * np.exp(-((hours - 12) ** 2) / 5) + 3000 * np.exp(-((hours - 17) ** 2) / 4)
    )
    with closing(open_for_writing(path)) as connection:
        store = Store(connection)
        with write_transaction(connection):
            for camera in cameras:
                store.set_camera(camera)
            for day in days:
                store.add_day(day)
            delete_expired(connection, HistoryConfig(), days[-1])
        for day in days:
            with write_transaction(connection):
                has_hourly_heatmaps = store.add_day(day) <= MINUTE
                weekend_factor = 1.5 if to_datetime(day).weekday() >= 5 else 1
                for camera in cameras:
                    means = profile * weekend_factor * random.uniform(0.7, 1.3)
                    batch = _generate_batch(camera.name, day, means, random)
                    store.add_batch(batch)
                    _record_expected(expected, batch)
                    _add_alerts(store, batch)
                    for offset in range(0, DAY, HOUR if has_hourly_heatmaps else DAY):
                        heatmap = Heatmap(random.random(GRID_SHAPE) * 50, 3600, 16 / 9)
                        store.add_heatmap(camera.name, day + offset, heatmap)
        while delete_expired(connection, HistoryConfig(), days[-1]):
            pass
    return expected


def check_daily_rows(path: Path, time_zone: str, expected: Expected) -> int:
    """Raise `ValueError` unless the report's days are those that the raw rows give."""
    with path.open(newline="", encoding="utf-8") as file:
        actual = {
            "|".join([time_zone, row["camera"], row["zone"], row["date"]]): row
            for row in csv.DictReader(file)
        }
    keys = [key for key in expected if key.startswith(time_zone)]
    for key in keys:
        (row_count, total, peak), row = expected[key], actual[key]
        is_equal = (int(row["rows"]), float(row["peak"])) == (row_count, peak / 100)
        if not is_equal or abs(float(row["mean"]) - total / row_count / 100) > 0.000051:
            raise ValueError(f"{key}: expected {expected[key]}, and the report has {row}")
    return len(keys)


def _generate_batch(
    camera: str, day: int, means: np.ndarray, random: np.random.Generator
) -> SampleBatch:
    times = day + np.arange(len(means)) * SECOND + int(random.integers(SECOND))
    counts = (means * (0.8 + 0.4 * random.random(len(means)))).astype(np.int64)
    if random.random() < 0.02:
        first = int(random.integers(len(means)))
        times, counts = (np.delete(a, slice(first, first + 7200)) for a in (times, counts))
    values = {SeriesKey(): counts}
    values |= {SeriesKey(zone.name): counts >> (n + 1) for n, zone in enumerate(ZONES)}
    return SampleBatch(camera, times, np.full_like(times, SECOND), np.zeros_like(times), values)


def _record_expected(expected: Expected, batch: SampleBatch) -> None:
    for time_zone in TIME_ZONES:
        date = datetime.fromtimestamp(batch.times[0] / SECOND, ZoneInfo(time_zone)).date()
        dates = date, date + timedelta(days=1)
        midnight = datetime.combine(dates[1], datetime.min.time(), ZoneInfo(time_zone))
        index = int(np.searchsorted(batch.times, midnight.timestamp() * SECOND))
        for key, values in batch.values.items():
            for part_date, part in zip(dates, np.split(values, [index]), strict=True):
                if len(part):
                    name = "|".join([time_zone, batch.camera, key.zone or "", str(part_date)])
                    row_count, total, peak = expected.get(name, (0, 0, 0))
                    peak = max(peak, int(part.max()))
                    expected[name] = [row_count + len(part), total + int(part.sum()), peak]


def _add_alerts(store: Store, batch: SampleBatch) -> None:
    times: Integers = batch.times[THRESHOLD.is_passed_by(batch.values[SeriesKey()])]
    for state, moments in (("firing", times[:1]), ("cleared", times[-1:])):
        for moment in moments.tolist():
            event = {"id": f"{batch.camera} {state} {moment}", "source": batch.camera}
            event |= {"time": to_datetime(moment).isoformat(), "alert": THRESHOLD.name}
            store.add_alert(event | {"state": state, "text": f"{THRESHOLD.name} is {state}"})


if __name__ == "__main__":
    main()
