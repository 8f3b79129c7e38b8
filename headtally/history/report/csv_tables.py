"""The report's CSV files. An empty cell is a gap, and text never starts a spreadsheet formula."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

from headtally.files import replace_atomically
from headtally.history.queries import format_statistics
from headtally.history.records import SeriesKey
from headtally.history.report.analysis import WEEKDAYS, CameraReport
from headtally.history.report.formatting import Clock
from headtally.history.times import SECOND
from headtally.output.rows import format_csv_cell

_SERIES_COLUMNS = ("camera", "zone", "measure")
_STATISTICS = ("mean", "min", "peak", "rows")

_Rows = Iterator[Iterable[Any]]


def write_tables(directory: Path, reports: Sequence[CameraReport], clock: Clock) -> None:
    format_time = cache(clock.format_cell)  # the cameras share their intervals
    for name, (columns, generate_rows, needs_wall_clock) in TABLES.items():
        with (
            replace_atomically(directory / name) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(columns)
            for report in () if needs_wall_clock and clock.is_elapsed else reports:
                writer.writerows(generate_rows(report, format_time))


def _escape_text(*texts: object) -> list[str]:
    return [format_csv_cell("", text) for text in texts]


def _label_series(report: CameraReport, key: SeriesKey) -> list[Iterator[str]]:
    return [repeat(text) for text in _escape_text(report.record.name, *key)]


def _generate_occupancy(report: CameraReport, format_time: Callable[[int], str]) -> _Rows:
    starts = report.intervals.edges[:-1]
    times = list(map(format_time, starts.tolist()))
    for key, series in report.series.items():
        statistics = format_statistics(series.values, starts).values()
        yield from zip(*_label_series(report, key), times, *statistics, strict=False)


def _generate_days(report: CameraReport, format_time: Callable[[int], str]) -> _Rows:
    starts = report.days.edges[:-1]
    dates = [format_time(start).partition("T")[0] for start in starts.tolist()]
    for key, series in report.series.items():
        statistics = format_statistics(series.days, starts).values()
        by_day = dict(zip(series.days.start.tolist(), series.days.peak_time.tolist(), strict=True))
        peak_times = [format_time(by_day[start]) if start in by_day else "" for start in starts]
        yield from zip(*_label_series(report, key), dates, *statistics, peak_times, strict=False)


def _generate_week(report: CameraReport, _: Callable[[int], str]) -> _Rows:
    hours = range(24 * len(WEEKDAYS))
    labels = [WEEKDAYS[hour // 24] for hour in hours], [hour % 24 for hour in hours]
    for key, series in report.series.items():
        statistics = format_statistics(series.week_hours, hours).values()
        yield from zip(*_label_series(report, key), *labels, *statistics, strict=False)


def _generate_thresholds(report: CameraReport, _: Callable[[int], str]) -> _Rows:
    for time in report.threshold_times:
        threshold = time.threshold
        labels = _escape_text(report.record.name, *threshold.series_key, threshold.name)
        seconds = round(time.duration) / SECOND if time.counted_duration else None
        counted_seconds, is_exact = time.counted_duration / SECOND, str(time.is_exact).lower()
        yield *labels, threshold.above, threshold.below, seconds, counted_seconds, is_exact


def _generate_alerts(report: CameraReport, format_time: Callable[[int], str]) -> _Rows:
    for episode in report.episodes:
        event = episode.event
        name, zone, alert, text = _escape_text(
            report.record.name, event.get("zone"), event["alert"], event.get("text")
        )
        end = "" if episode.end is None else format_time(episode.end)
        yield name, zone, alert, format_time(episode.start), end, text


TABLES = {
    "occupancy.csv": ((*_SERIES_COLUMNS, "time", *_STATISTICS), _generate_occupancy, False),
    "daily.csv": ((*_SERIES_COLUMNS, "date", *_STATISTICS, "peak_time"), _generate_days, True),
    "weekly.csv": ((*_SERIES_COLUMNS, "weekday", "hour", *_STATISTICS), _generate_week, True),
    "thresholds.csv": (
        (*_SERIES_COLUMNS, "name", "above", "below", "seconds", "counted_seconds", "exact"),
        _generate_thresholds,
        False,
    ),
    "alerts.csv": (
        ("camera", "zone", "alert", "fired", "cleared", "text"),
        _generate_alerts,
        False,
    ),
}
"""By file name: the columns, the generator of rows, and whether it needs wall-clock times."""
