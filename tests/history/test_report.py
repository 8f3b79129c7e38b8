"""`headtally report` on a database."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from headtally.geometry.zones import Zone
from headtally.history.queries import query_alerts, query_rows, query_series
from headtally.history.records import CameraRecord, Threshold
from headtally.history.report.formatting import format_duration, format_share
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

QUEUE = Zone("queue", ((0, 0), (1, 0), (1, 1)), 2.0)


def test_days_and_weekdays_are_local_and_a_missing_day_is_empty(path, run_report, read_table):
    counts = {"03-28T23:30+01:00": 4, "03-29T00:10+01:00": 6, "03-29T03:10+02:00": 9}
    counts |= {"03-29T03:20+02:00": 9, "03-29T23:59+02:00": 0, "03-31T00:00+02:00": 2}
    rows = [build_row(to_seconds(f"2026-{time}"), count) for time, count in counts.items()]
    run_report(store_rows(path, rows, raw_days=1, minute_days=1), time_zone="Europe/Paris")
    assert read_table("daily", "date", "mean", "peak", "rows", "peak_time") == [
        ("2026-03-28", "4.0", "4.0", "1", "2026-03-28T23:30:00+01:00"),
        ("2026-03-29", "6.0", "9.0", "4", "2026-03-29T03:10:00+02:00"),
        ("2026-03-30", "", "", "0", ""),
        ("2026-03-31", "2.0", "2.0", "1", "2026-03-31T00:00:00+02:00"),
    ]
    assert [row for row in read_table("weekly", "weekday", "hour", "mean") if row[2]] == [
        ("Tuesday", "0", "2.0"),
        ("Saturday", "23", "4.0"),
        ("Sunday", "0", "6.0"),
        ("Sunday", "3", "9.0"),
        ("Sunday", "23", "0.0"),
    ]


def test_csv_has_the_series_of_the_api(path, run_report, read_table):
    store_rows(path, [build_row(START + 7 * index, index % 13 / 3) for index in range(500)])
    run_report(path, "--start", "2026-03-02T00:10:30", "--end", "2026-03-02T02:00", "--step", 300)
    (series,) = query_series(path, CAMERA, START + 630, START + 2 * HOUR, step=300)["series"]
    columns = ("mean", "min", "peak", "rows")
    cells = [["" if value is None else str(value) for value in series[c]] for c in columns]
    assert read_table("occupancy", *columns) == list(zip(*cells, strict=True))


def test_threshold_time_is_exact_if_set_beforehand_or_if_raw_rows_remain(
    path, run_report, read_table
):
    counts = np.random.default_rng(0).integers(0, 21, (3, 2000))
    thresholds = [Threshold("busy", above=12), Threshold("quiet", below=3)]
    rows = [
        build_row(START + day * DAY + second, int(count))
        for (day, second), count in np.ndenumerate(counts)
    ]
    store_rows(path, rows, [CameraRecord(CAMERA, 1, (), thresholds)], raw_days=1)
    run_report(path, "--above", 15.5, "--above", 20, "--below", 21)
    estimate, *exact = read_table("thresholds", "seconds", "counted_seconds", "exact")
    expected = [0, 6000, (counts > 12).sum(), (counts < 3).sum()]
    assert exact == [(f"{seconds}.0", "6000.0", "true") for seconds in expected]
    assert float(estimate[0]) == pytest.approx((counts > 15.5).sum(), rel=0.05)
    assert estimate[2] == "false"

    run_report(path, "--above", 15, "--start", "2026-03-03T00:00:10")
    expected_seconds = (counts.ravel()[2010:] > 15).sum()
    assert read_table("thresholds", "seconds", "exact")[0] == (f"{expected_seconds}.0", "true")


def test_threshold_that_was_added_within_an_hour_covers_earlier_rows(path, run_report, read_table):
    store_rows(path, [build_row(START + second, second % 4) for second in range(8)])
    camera = CameraRecord(CAMERA, 1, (), [Threshold("busy", above=2)])
    store_rows(path, [build_row(START + second, second % 4) for second in range(8, 16)], [camera])
    run_report(path)
    assert read_table("thresholds", "seconds", "exact") == [("4.0", "true")]


def test_downtime_is_not_time_past_a_threshold(path, run_report, read_table):
    rows = [build_row(START + second, 9) for second in (0, 1, 4, 500, 501)]
    run_report(store_rows(path, rows), "--above", 5)
    assert read_table("thresholds", "seconds") == [("7.0",)]  # the late row represents 3 s


def test_alerts_that_overlap_the_range_are_listed(path, run_report, read_table):
    hours = [(0, "firing"), (1, "cleared"), (2, "firing"), (4, "cleared"), (5, "firing")]
    events = [build_event(START + hour * HOUR, state) for hour, state in hours]
    store_rows(path, [build_row(START, 1)], events=events)
    run_report(path, "--start", "2026-03-02T03:00", "--end", "2026-03-02")
    assert read_table("alerts", "fired", "cleared") == [
        ("2026-03-02T02:00:00+00:00", "2026-03-02T04:00:00+00:00"),
        ("2026-03-02T05:00:00+00:00", ""),
    ]


def test_zone_and_camera_select_series(path, run_report, read_table):
    rows = [build_row(START, 9, zones={"queue": 5}, density={"queue": 2.5})]
    rows.append(build_row(START, 3, "hall"))
    store_rows(path, rows, [CameraRecord(CAMERA, 1, [QUEUE])])
    run_report(path, "--zone", "queue", "--above", 6)
    assert read_table("daily", "camera", "measure", "peak") == [
        (CAMERA, "count", "5.0"),
        (CAMERA, "density", "2.5"),
    ]
    assert read_table("thresholds", "zone", "seconds") == [("queue", "0.0")]
    run_report(path, "--camera", "hall")
    assert read_table("daily", "camera", "peak") == [("hall", "3.0")]


def test_names_do_not_become_formulas(path, run_report, read_table):
    row = build_row(START, 1, "=1+1", zones={"@SUM(A1)": 1})
    camera = CameraRecord("=1+1", 1, (), [Threshold("+x", above=1)])
    store_rows(path, [row], [camera], [build_event(START, "firing", "-2", "=1+1", text="=3")])
    run_report(path)
    for table in ("occupancy", "daily", "weekly"):
        assert read_table(table, "camera", "zone")[-1] == ("'=1+1", "'@SUM(A1)")
    assert read_table("thresholds", "name") == [("'+x",)]
    assert read_table("alerts", "camera", "alert", "text") == [("'=1+1", "'-2", "'=3")]


def test_config_gives_the_database_and_time_zone_without_passwords(
    tmp_path, run_report, read_table
):
    config = tmp_path / "cameras.toml"
    config.write_text('[history]\ntime_zone = "Asia/Tokyo"\n[[cameras]]\nurl = "${NOT_SET}"')
    assert "has no history" in run_report(config, status=2)
    for day in (1, 2):
        replay = tmp_path / "cameras.history" / f"replay-2026010{day}-000000-a" / "history.db"
        store_rows(replay, [build_row(START, day)])
    assert "latest replay" in run_report(config)
    assert read_table("daily", "peak") == [("2.0",)]
    store_rows(tmp_path / "cameras.history" / "history.db", [build_row(START, 1)])
    run_report(config, time_zone=None)
    assert read_table("daily", "peak_time") == [("2026-03-02T09:00:00+09:00",)]


def test_default_range_omits_rows_from_a_wrong_clock(path, run_report, read_table):
    store_rows(path, [build_row(seconds, 1) for seconds in (5.0, START, START + 90 * 365 * DAY)])
    assert "Only the last 366 days" in run_report(path)
    assert read_table("daily", "date") == [("2026-03-02",)]


def test_range_without_counts_says_so(path, run_report, read_table):
    store_rows(path, [build_row(START, None, error="dead")])
    assert "no count in this range" in run_report(path, "--above", 1)
    assert read_table("occupancy", "mean", "rows") == [("", "0")]
    assert read_table("thresholds", "seconds") == [("",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--zone", "Europe/Paris"], "use --time-zone"),
        (["--camera", "hall"], "it has 'gate'"),
        (["--start", "2026-03-05", "--end", "2026-03-01"], "must be before"),
        (["--start", "03/02/2026"], "start must be a time"),
        (["--step", 7200], "at most 3600"),
        (["--above", "nan"], "a threshold must be"),
        (["--every", 5], "for rows that count wrote"),
    ],
)
def test_invalid_options_write_nothing(path, tmp_path, run_report, options, message):
    assert message in run_report(store_rows(path, [build_row(START, 1)]), *options, status=2)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize("name", ["index.html", "daily.csv"])
def test_other_files_are_not_overwritten(path, tmp_path, run_report, name):
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / name).write_text("mine")
    assert "not part of a report" in run_report(store_rows(path, [build_row(START, 1)]), status=2)
    assert (tmp_path / "report" / name).read_text() == "mine"


def test_schema_version_1_is_read_and_extended(path, tmp_path, run_report, read_table):
    """Every later release must pass this test with the fixture unchanged."""
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((Path(__file__).parent / "schema_v1.sql").read_text())
    run_report(path)
    assert [row for row in read_table("daily", "zone", "mean", "peak") if not row[0]] == [
        ("", "10.0", "12.5"),
        ("", "20.0", "22.5"),
        ("", "30.0", "32.5"),
    ]
    assert read_table("thresholds", "name", "seconds", "exact") == [("busy", "4.0", "true")]
    page = (tmp_path / "report" / "index.html").read_text(encoding="utf-8")
    assert "data:image/png" in page
    assert "data:image/jpeg" in page
    store_rows(path, [build_row(START + 2 * DAY + 9, 1)])
    assert [row["count"] for row in query_rows(path, CAMERA)] == [17.5, 22.5, 27.5, 32.5, 1]
    assert [event["state"] for event in query_alerts(path)] == ["firing", "cleared"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (59.6, "1 min"),
        (3605, "1 h"),
        (90060, "25 h 1 min"),
        (5 * DAY + HOUR, "5 d 1 h"),
    ],
)
def test_format_duration(seconds, text):
    assert format_duration(seconds * 1000) == text


def test_share_is_all_or_nothing_only_if_exact():
    shares = [format_share(part, 10_000) for part in (0, 1, 9999, 10_000, 10_001)]
    assert shares == ["0%", "under 0.1%", "99.9%", "100%", "100%"]
