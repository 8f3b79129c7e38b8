"""`headtally report` on the rows that `count` and `watch` wrote."""

import json

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from headtally.output.rows import RowWriter
from tests.history.rows import START, build_event, build_row

COLUMNS = ["source", "count", "error", "frame", "time", "zone:a,b", "warning"]


def write_video(path, **metadata):
    with av.open(str(path), "w") as container:
        container.metadata.update(metadata)
        stream = container.add_stream("mpeg4", rate=1, width=64, height=64)
        for _ in range(3):
            frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = RowWriter(file, path.suffix[1:], COLUMNS)
        for row in rows:
            writer.write({"error": None} | row)
    return path


def build_video_rows(source, counts):
    return [
        {"source": source, "count": count, "time": 5.0 * index, "zones": {"a,b": count and 1.0}}
        for index, count in enumerate(counts)
    ]


def test_count_then_report_uses_the_time_in_the_video(tmp_path, run_cli, run_report, read_table):
    video = write_video(tmp_path / "clip.mp4", creation_time="2026-03-02T10:00:00Z")
    output = tmp_path / "rows.csv"
    assert run_cli("count", video, "--output", output, in_process=True).returncode == 0
    run_report(output, "--step", 1, time_zone="Europe/Paris")
    assert read_table("occupancy", "time", "rows") == [
        (f"2026-03-02T11:00:0{second}+01:00", "1") for second in range(3)
    ]
    run_report(output, "--recording-start", "2026-05-01T08:00")
    assert read_table("daily", "date", "rows") == [("2026-05-01", "3")]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_video_without_a_start_has_elapsed_times(tmp_path, run_report, read_table, name):
    write_video(tmp_path / "=clip.mp4")
    rows = build_video_rows("=clip.mp4", [2.0, None, 8.0])
    rows.append({"source": "=clip.mp4", "count": None, "error": "cut short", "time": None})
    messages = run_report(write_rows(tmp_path / name, rows), "--step", 5, "--above", 3)
    assert "--recording-start gives wall-clock times" in messages
    assert "failed and have no time were left out: 1" in messages
    assert read_table("occupancy", "camera", "zone", "time", "peak")[:4] == [
        ("'=clip.mp4", "", "0.000", "2.0"),
        ("'=clip.mp4", "", "5.000", ""),
        ("'=clip.mp4", "", "10.000", "8.0"),
        ("'=clip.mp4", "a,b", "0.000", "1.0"),
    ]
    assert read_table("thresholds", "seconds", "counted_seconds") == [("5.0", "10.0")]
    assert read_table("daily", "date") == []


def test_each_video_has_its_own_start(tmp_path, run_report, read_table):
    rows = build_video_rows("in/a.mp4", [1.0]) + build_video_rows("in/b.mp4", [2.0])
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert "matches 2 recordings" in run_report(path, "--recording-start", "2026-01-01", status=2)
    first = ["--recording-start", "a.mp4=2023-01-01T09:00"]
    assert "in/b.mp4 states no start" in run_report(path, *first, status=2)
    run_report(path, *first, "--recording-start", "in/b.mp4=2026-01-02T09:00+05:00")
    assert read_table("daily", "camera", "peak_time")[::2] == [
        ("in/a.mp4", "2023-01-01T09:00:00+00:00"),
        ("in/b.mp4", "2026-01-02T04:00:00+00:00"),
    ]


def test_images_use_exif_times_or_an_interval(tmp_path, run_report, read_table):
    for name, time in [("2.jpg", "2026:03:03 09:00:00"), ("10.jpg", "2026:03:02 09:00:00")]:
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
        Image.new("RGB", (8, 8)).save(tmp_path / name, exif=exif)
    rows = [{"source": f"{number}.jpg", "count": float(number)} for number in (10, 2, 11)]
    path = write_rows(tmp_path / "rows.csv", rows)
    assert "a count but no time were left out: 1" in run_report(path, time_zone="Asia/Tokyo")
    assert read_table("daily", "peak", "peak_time") == [
        ("10.0", "2026-03-02T09:00:00+09:00"),
        ("2.0", "2026-03-03T09:00:00+09:00"),
    ]
    run_report(path, "--every", 60, "--step", 60, "--recording-start", "2026-01-01T10:00")
    assert read_table("occupancy", "peak") == [("2.0",), ("10.0",), ("11.0",)]
    run_report(path, "--every", 60, "--step", 60)
    assert read_table("occupancy", "time")[-1] == ("120.000",)


def test_log_of_watch_with_a_truncated_last_line(tmp_path, run_report, read_table):
    messages = [build_row(START, 3), build_event(START, "firing"), build_row(START + 1, 5)]
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(message) + "\n" for message in messages) + '{"type": "co')
    assert "incomplete" in run_report(path)
    assert read_table("daily", "mean", "rows") == [("4.0", "2")]
    assert read_table("alerts", "alert") == [("busy",)]


def test_csv_that_a_spreadsheet_saved(tmp_path, run_report, read_table):
    path = tmp_path / "rows.csv"
    path.write_bytes(b"\xef\xbb\xbfSource; count;error;time\r\na.mp4;2.5;;0\r\n;;;\r\na.mp4;4;;1")
    run_report(path)
    assert read_table("occupancy", "mean", "rows") == [("3.25", "2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "write rows with count --output"),
        ("    count  source\n      3.0  a.jpg\n", "write rows with count --output"),
        ("source,count,error\na.jpg,1,\n", "--every"),
        ("source;count;error;time\na.mp4;2,5;;0\n", "line 2: count must be a number"),
        ("source,count,error,time\na.mp4,inf,,0\n", "line 2: inf is not a number"),
        ("source,count,error,time\na.mp4,1,,0\nTotal,1,,0\n", "'Total' is not a video"),
        ("source,count,error,time\na.mp4,1,,-1\n", "line 2: time must be"),
        ("source,count,error,time\na.mp4,1\na.mp4,1,,0\n", "line 2: the row has 2 cells"),
        ('{"source": "a.mp4", "time": 0}\n', "line 1: the field 'count' is missing"),
        ('{"source": "a.mp4", "time": 0, "count": 1}\n{"sou\n', "line 2: not a complete JSON"),
        ('{"source": "a", "time": "2026-01-01T10:00", "count": 1}\n', "no UTC offset"),
    ],
)
def test_invalid_rows(tmp_path, run_report, content, message):
    (tmp_path / "rows.txt").write_text(content)
    assert message in run_report(tmp_path / "rows.txt", status=2)
