"""Computes one camera's part of a report."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from headtally.history.heatmaps import Heatmap
from headtally.history.queries import Intervals
from headtally.history.reader import Reader, StoredCamera
from headtally.history.records import CameraRecord, Integers, SeriesKey, parse_row_time
from headtally.history.report.options import ReportOptions
from headtally.history.report.thresholds import ThresholdTime, measure_threshold_time
from headtally.history.summaries import Summaries
from headtally.history.times import DAY, HOUR, get_utc_offsets
from headtally.output.rows import Row

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
FAULT_ALERT = "camera"

_EPOCH_WEEKDAY = 3


@dataclass(frozen=True)
class AlertEpisode:
    event: Row
    """The event with which it fired."""
    start: int
    end: int | None = None


@dataclass(frozen=True, eq=False)
class SeriesReport:
    values: Summaries
    days: Summaries
    week_hours: Summaries
    """`start` is the local hour of the week: 0 is Monday from 00:00."""
    overall: Summaries
    """One entry, or none without a count."""


@dataclass(frozen=True, eq=False)
class CameraReport:
    record: CameraRecord
    intervals: Intervals
    """Of at most an hour each."""
    days: Intervals
    series: dict[SeriesKey, SeriesReport]
    """The first is the subject of the report: the whole frame, or the selected zone."""
    threshold_times: list[ThresholdTime]
    episodes: list[AlertEpisode]
    heatmap: tuple[Heatmap, int, int] | None
    frame: bytes | None


def analyse_camera(
    reader: Reader, camera: StoredCamera, intervals: Intervals, options: ReportOptions
) -> CameraReport:
    start, end = intervals.start, intervals.end
    hours, days = intervals.with_step(HOUR), intervals.with_step(DAY)
    local_times = hours.edges + get_utc_offsets(hours.edges, intervals.time_zone)
    week_hours = (local_times // HOUR + 24 * _EPOCH_WEEKDAY) % (24 * len(WEEKDAYS))

    series, hourly = {}, {}
    for key, values in reader.read_camera_series(camera, options.zone, intervals.edges).items():
        hourly[key] = values.merge_intervals(hours.edges)
        labels = week_hours[hours.edges.searchsorted(hourly[key].start)]
        series[key] = SeriesReport(
            values,
            values.merge_intervals(days.edges),
            _merge_by_label(hourly[key], labels),
            values.merge_all(),
        )

    thresholds = {
        (threshold.series_key, threshold.condition): threshold
        for threshold in (*options.thresholds, *camera.record.thresholds)
        if threshold.series_key in series
    }
    threshold_times = [
        measure_threshold_time(reader, camera, threshold, hourly[threshold.series_key], hours)
        for threshold in thresholds.values()
    ]
    episodes = [
        episode
        for episode in _pair_events(reader.read_alerts(camera))
        if episode.start < end and (episode.end is None or max(episode.start, episode.end) >= start)
        if options.zone in (None, episode.event.get("zone"))
        or episode.event["alert"] == FAULT_ALERT
    ]
    return CameraReport(
        camera.record,
        intervals,
        days,
        series,
        threshold_times,
        episodes,
        reader.read_heatmap(camera, start, end),
        reader.read_frame(camera, start, end),
    )


def _merge_by_label(summaries: Summaries, labels: Integers) -> Summaries:
    order = np.argsort(labels, kind="stable")
    return Summaries(labels[order], *(column[order] for column in summaries[1:])).merge_periods(1)


def _pair_events(events: list[Row]) -> list[AlertEpisode]:
    episodes: list[AlertEpisode] = []
    open_indices: dict[str, int] = {}
    for event in events:
        name, time = event["alert"], parse_row_time(event)
        if event["state"] == "firing" and name not in open_indices:
            open_indices[name] = len(episodes)
            episodes.append(AlertEpisode(event, time))
        elif event["state"] != "firing" and name in open_indices:
            index = open_indices.pop(name)
            episodes[index] = AlertEpisode(episodes[index].event, episodes[index].start, time)
    return episodes
