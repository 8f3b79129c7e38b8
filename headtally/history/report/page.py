"""Renders the report as one HTML file, with its scripts, styles and images inside it."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from headtally.history.heatmaps import Heatmap
from headtally.history.queries import CHART_POINTS, Intervals, format_statistics
from headtally.history.records import SCALE, SeriesKey
from headtally.history.report.analysis import FAULT_ALERT, WEEKDAYS, CameraReport, SeriesReport
from headtally.history.report.csv_tables import TABLES
from headtally.history.report.formatting import Clock, format_duration, format_share
from headtally.history.report.options import ReportOptions
from headtally.history.summaries import Summaries
from headtally.history.times import HOUR, SECOND, get_current_time, get_utc_offsets
from headtally.media.discovery import is_video

GENERATOR_TAG = '<meta name="generator" content="headtally report">'

_LISTED_ALERTS, _LISTED_DAYS = 8, 7
_FULL_DAY = 22 * HOUR  # a day with less counted time may have missed its peak
_HEATMAP_WIDTH = 384
_MIN_HEATMAP_PEAK = 0.002  # people per cell; keeps an empty scene's noise from filling the scale
_HEATMAP_COLOURS = (
    (255, 237, 160, 0),
    (254, 217, 118, 150),
    (253, 141, 60, 195),
    (227, 26, 28, 215),
    (128, 0, 38, 235),
)


def render_page(
    reports: Sequence[CameraReport],
    options: ReportOptions,
    clock: Clock,
    time_range: tuple[int, int],
    notes: Sequence[str],
) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "date": clock.format_date,
        "time": clock.format_time,
        "time_of_day": clock.format_time_of_day,
        "duration": format_duration,
        "share": format_share,
    }
    names = _shorten_names([report.record.name for report in reports])
    page = environment.get_template("report.html").render(
        generator_tag=Markup(GENERATOR_TAG),
        title=options.title,
        clock=clock,
        time_range=time_range,
        created=get_current_time(),
        notes=notes,
        tables=list(TABLES),
        weekdays=WEEKDAYS,
        fault_alert=FAULT_ALERT,
        listed_alerts=_LISTED_ALERTS,
        cameras=[_describe_camera(*pair, clock) for pair in zip(reports, names, strict=True)],
        read_static=_read_static_file,
    )
    return page.encode(errors="backslashreplace")


def _read_static_file(name: str) -> Markup:
    return Markup((files("headtally.history") / "static" / name).read_text(encoding="utf-8"))


def _shorten_names(names: list[str]) -> list[str]:
    """Omit the directories of recordings, which mean nothing to a reader, unless they differ."""
    short_names = [Path(n).name if is_video(n) or n.endswith("/") else n for n in names]
    return short_names if len(set(filter(None, short_names))) == len(names) else names


def _describe_camera(report: CameraReport, name: str, clock: Clock) -> dict[str, Any]:
    intervals = report.intervals
    length = intervals.end - intervals.start
    if length > CHART_POINTS * HOUR or report.record.every * SECOND > HOUR / 2:
        intervals = report.days
    subject_key, subject = next(iter(report.series.items()))
    thresholded = {time.threshold.series_key for time in report.threshold_times}
    charts = [
        _describe_chart(report, key, series.values.merge_intervals(intervals.edges), intervals)
        for key, series in report.series.items()
        if len(series.values.start) and (key.on == "count" or key in thresholded)
    ]
    days = subject.days
    busiest_days = [
        {"peak": days.peak[index] / SCALE, "time": days.peak_time[index], "mean": days.mean[index]}
        for index in np.argsort(-days.peak, kind="stable")[:_LISTED_DAYS]
    ]
    return {
        "name": name,
        "zone": subject_key.zone,
        "report": report,
        "length": length,
        "totals": _describe_totals(subject),
        "zone_totals": {key: _describe_totals(s) for key, s in report.series.items() if key.zone},
        "step": intervals.step,
        "charts": charts,
        "daily_chart": None if clock.is_elapsed else _describe_daily_chart(days, report.days),
        "busiest_days": busiest_days,
        "week": format_statistics(subject.week_hours, range(24 * len(WEEKDAYS)))["mean"],
        "heatmap": report.heatmap and _encode_data_url(_draw_heatmap(report.heatmap[0]), "png"),
        "frame": report.frame and _encode_data_url(report.frame, "jpeg"),
    }


def _describe_totals(series: SeriesReport) -> dict[str, Any] | None:
    overall = series.overall
    if not len(overall.start):
        return None
    totals = {name: int(column[0]) for name, column in overall._asdict().items()}
    return totals | {"peak": totals["peak"] / SCALE, "mean": float(overall.mean[0])}


def _describe_chart(
    report: CameraReport, key: SeriesKey, values: Summaries, intervals: Intervals
) -> dict[str, Any]:
    statistics = format_statistics(values, intervals.edges[:-1])
    thresholds = [t.threshold for t in report.threshold_times if t.threshold.series_key == key]
    return {
        **key._asdict(),
        **_describe_intervals(intervals),
        "mean": statistics["mean"],
        "peak": statistics["peak"],
        "thresholds": [
            {"level": t.level, "label": f"{t.comparison} {t.level:g}"} for t in thresholds
        ],
    }


def _describe_daily_chart(days: Summaries, intervals: Intervals) -> dict[str, Any]:
    starts = intervals.edges[:-1]
    peaks = format_statistics(days, starts)["peak"]
    return {
        "on": "count",
        **_describe_intervals(intervals),
        "peak": peaks,
        "partial": starts.searchsorted(days.start[days.duration < _FULL_DAY]).tolist(),
        "thresholds": [],
    }


def _describe_intervals(intervals: Intervals) -> dict[str, Any]:
    offsets = get_utc_offsets(intervals.edges, intervals.time_zone)
    return {
        "edges": (intervals.edges // SECOND).tolist(),
        "offsets": (offsets // SECOND).tolist(),
        "step": intervals.step // SECOND,
    }


def _draw_heatmap(heatmap: Heatmap) -> bytes:
    """Return a translucent PNG. The colour follows the square root of the mean density."""
    means = np.maximum(heatmap.cells / heatmap.row_count, 0)
    levels = np.sqrt(means / max(means.max(), _MIN_HEATMAP_PEAK)) * 255
    size = (_HEATMAP_WIDTH, _HEATMAP_WIDTH * len(means) // means.shape[1])
    image = Image.fromarray(levels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
    stops = np.linspace(0, 255, len(_HEATMAP_COLOURS))
    palette = [np.interp(range(256), stops, channel) for channel in np.transpose(_HEATMAP_COLOURS)]
    image.putpalette(np.transpose(palette).astype(np.uint8).tobytes(), "RGBA")
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
