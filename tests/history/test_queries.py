import json
from collections import defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headtally.errors import HeadtallyError, InputError
from headtally.geometry.zones import Zone
from headtally.history.queries import query_alerts, query_rows, query_series
from headtally.history.records import CameraRecord, Threshold
from headtally.history.times import STEPS
from tests.history.rows import (
    CAMERA,
    DAY,
    HOUR,
    START,
    build_event,
    build_row,
    store_rows,
    to_seconds,
)

TIME_ZONES = ["UTC", "America/New_York", "Asia/Kathmandu", "Australia/Lord_Howe"]


@pytest.fixture(scope="module")
def aged_history(tmp_path_factory):
    """Eight days around a DST change: two raw, two as minutes, and the rest as quarter-hours."""
    random = np.random.default_rng(0)
    times = np.sort(random.integers(0, 8 * DAY * 1000, 6000)) / 1000 + START + 2 * DAY
    counts = random.integers(0, 5000, len(times)) / 100
    path = tmp_path_factory.mktemp("aged") / "history.db"
    store_rows(path, map(build_row, times, counts), raw_days=1, minute_days=3)
    return path, times, counts


@given(
    offsets=st.lists(st.integers(0, 9 * DAY), min_size=2, max_size=2, unique=True),
    step=st.sampled_from([None, *STEPS[STEPS.index(900) :]]),
    time_zone=st.sampled_from(TIME_ZONES),
)
def test_statistics_equal_those_of_the_raw_rows(aged_history, offsets, step, time_zone):
    path, times, counts = aged_history
    start, end = (START + 2 * DAY + offset for offset in sorted(offsets))
    result = query_series(path, CAMERA, start, end, step=step, time_zone=time_zone)
    edges = [*result["time"], to_seconds(result["end"])]
    assert 0 <= start - edges[0] < 900
    assert 0 <= edges[-1] - end < 900
    groups = np.split(counts, np.searchsorted(times, edges))[1:-1]
    (series,) = result["series"]
    assert series["rows"] == [len(group) for group in groups]
    assert series["peak"] == [group.max() if len(group) else None for group in groups]
    assert series["min"] == [group.min() if len(group) else None for group in groups]
    expected_means = [group.mean() if len(group) else None for group in groups]
    assert series["mean"] == pytest.approx(expected_means, abs=5.1e-5)


@pytest.mark.parametrize("time_zone", TIME_ZONES)
def test_days_are_local_days(aged_history, time_zone):
    path, times, counts = aged_history
    peaks = defaultdict(float)
    for time, count in zip(times, counts, strict=True):
        date = datetime.fromtimestamp(time, ZoneInfo(time_zone)).date()
        peaks[date] = max(peaks[date], count)
    dates = str(min(peaks)), str(max(peaks))
    result = query_series(path, CAMERA, *dates, step=DAY, time_zone=time_zone)
    assert result["series"][0]["peak"] == list(peaks.values())


@pytest.mark.parametrize(
    ("time_zone", "date", "hour_count", "seconds"),
    [
        ("Europe/Paris", "2026-03-29", 23, 23 * HOUR),
        ("Europe/Paris", "2026-10-25", 25, 25 * HOUR),
        ("America/Havana", "2026-03-08", 23, 23 * HOUR),  # there is no midnight
        ("America/Havana", "2026-11-01", 25, 25 * HOUR),  # there are two
        ("Australia/Lord_Howe", "2026-10-04", 24, 23.5 * HOUR),
    ],
)
def test_day_of_a_dst_change(path, time_zone, date, hour_count, seconds):
    store_rows(path, [build_row(START, 1)])
    day = query_series(path, CAMERA, date, date, step=DAY, time_zone=time_zone)
    hours = query_series(path, CAMERA, date, date, step=HOUR, time_zone=time_zone)
    assert (len(day["time"]), len(hours["time"])) == (1, hour_count)
    assert to_seconds(day["end"]) - to_seconds(day["start"]) == seconds


def test_downtime_and_faults_are_gaps_but_zero_is_a_count(path):
    rows = [
        build_row(START, 0),
        build_row(START + 60, None, error="dead: no frame"),
        build_row(START + 61, 7, error="frozen"),
        build_row(START + 62, float("nan")),
        build_row(START + 180, 4),
    ]
    result = query_series(store_rows(path, rows), CAMERA, START, START + 240, step=60)
    assert result["series"][0]["mean"] == [0, None, None, 4]
    assert [row["count"] for row in query_rows(path, CAMERA)] == [0, None, None, None, 4]
    assert query_rows(path, CAMERA)[1]["error"] == "dead: no frame"


def test_zones_thresholds_and_alerts(path):
    zone = Zone('a "queue".x', ((0, 0), (1, 0), (1, 1)), 2.0)
    threshold = Threshold("dense", zone.name, "density", above=1)
    row = build_row(START, 9, zones={zone.name: 5.5}, density={zone.name: 2.75})
    event = build_event(START, "firing")
    store_rows(path, [row], [CameraRecord(CAMERA, 1, [zone], [threshold])], [event, event])
    result = json.loads(json.dumps(query_series(path, CAMERA, START, START + 1, zone=zone.name)))
    assert [(s["on"], s["peak"]) for s in result["series"]] == [
        ("count", [5.5]),
        ("density", [2.75]),
    ]
    assert [threshold["name"] for threshold in result["thresholds"]] == ["dense"]
    assert result["alerts"] == query_alerts(path) == [event]
    assert query_rows(path, CAMERA)[0] | {"type": "count"} == row


def test_removed_zone_is_listed_only_where_it_has_counts(path):
    store_rows(path, [build_row(START, 2, zones={"old": 1}), build_row(START + 60, 2)])
    results = (query_series(path, CAMERA, start, start + 60) for start in (START, START + 60))
    assert [[s["zone"] for s in result["series"]] for result in results] == [[None, "old"], [None]]


def test_clock_stepping_back_loses_no_row_and_keeps_the_order_of_alerts(path):
    rows = [build_row(START + second, count) for second, count in [(0, 1), (1, 2), (0, 6), (1, 3)]]
    events = [build_event(START + 1, "firing"), build_event(START, "cleared")]
    store_rows(path, rows, events=events)
    assert query_series(path, CAMERA, START, START + 2, step=1)["series"][0]["mean"] == [3.5, 2.5]
    assert query_series(path, CAMERA, START, START + 60, step=60)["series"][0]["rows"] == [4]
    assert query_alerts(path, CAMERA) == events


def test_automatic_step_shows_no_false_gap_for_a_slow_camera(path):
    rows = [build_row(START + 300 * index + index % 2 * 5 - 2, 1) for index in range(14)]
    store_rows(path, rows, [CameraRecord(CAMERA, every=300)])
    assert None not in query_series(path, CAMERA, START, START + HOUR)["series"][0]["mean"]


@pytest.mark.parametrize(
    "start", ["2026-03-02T01:00+01:00", "2026-03-02T01:00 01:00", "2026-03-02T00:00Z", f"{START}"]
)
def test_time_formats(path, start):
    store_rows(path, [build_row(START, 1)])
    assert query_series(path, CAMERA, start, START + 1, time_zone="Asia/Tokyo")["time"] == [START]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"camera": "' OR 1 --"}, "has no camera"),
        ({"zone": "lobby"}, "has no zone"),
        ({"start": "yesterday"}, "start must be a time"),
        ({"start": float("nan")}, "start must be a time"),
        ({"end": "9999-12-31"}, "end must be a time"),
        ({"start": "-1h", "end": "-2h"}, "must be before"),
        ({"start": "1980-01-01"}, "limit of 3,660 days"),
        ({"step": 7}, "step must be one of"),
        ({"start": "2025-01-01", "end": "2025-02-01", "step": 1}, "100,000 intervals"),
        ({"start": "2026-03-04", "end": "2026-03-05", "step": 60}, "at least 900 seconds"),
        ({"time_zone": "Mars/Olympus"}, "IANA"),
        ({"time_zone": "Europe"}, "IANA"),
    ],
)
def test_invalid_arguments(aged_history, arguments, message):
    with pytest.raises(InputError, match=message):
        query_series(aged_history[0], **{"camera": CAMERA} | arguments)


def test_query_creates_no_database(path):
    with pytest.raises(HeadtallyError, match="no history"):
        query_series(path, CAMERA)
    assert not path.exists()
