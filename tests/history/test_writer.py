import io
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from devtools.rig import wait_until
from headtally.errors import HeadtallyError
from headtally.history import writer as writer_module
from headtally.history.database import APPLICATION_ID, SCHEMA_VERSION, open_for_writing
from headtally.history.heatmaps import Heatmap
from headtally.history.queries import query_alerts, query_rows, query_series
from headtally.history.reader import open_reader
from headtally.history.settings import HistoryConfig, get_database_path
from headtally.history.writer import HistoryWriter, check_database
from headtally.results import Result
from headtally.settings import build_settings
from tests.history.rows import CAMERA, DAY, HOUR, START, build_event, build_row, store_rows

ENDLESS_WRITER = """
import itertools, pathlib, sys
from tests.history.rows import START, HistoryConfig, HistoryWriter, build_row
writer = HistoryWriter(pathlib.Path(sys.argv[1]), HistoryConfig())
for index in itertools.count(int(sys.argv[2])):
    writer.add_row(build_row(START + index / 10, index % 50))
    if index % 40 == 0 and writer.flush():
        print(index, flush=True)
"""


def read_counts(path):
    return [row["count"] for row in query_rows(path, CAMERA)]


def execute_statement(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def add_counts(writer, counts):
    for count in counts:
        writer.add_row(build_row(START + count, count))


def build_result(cell, count):
    density = np.zeros((18, 32), np.float32)
    density[cell] = count
    return Result(CAMERA, count, density=density, extent=(32, 18))


def test_rows_are_committed_without_a_flush(path):
    store_rows(path, [build_row(START, 0)])
    with HistoryWriter(path, HistoryConfig()) as writer:
        add_counts(writer, [1, 2])
        wait_until(lambda: read_counts(path) == [0, 1, 2])


@pytest.mark.slow
def test_kill_leaves_each_committed_row_once_and_summaries_that_agree(path):
    generator, row_count = random.Random(0), 0
    for _ in range(5):
        command = [sys.executable, "-c", ENDLESS_WRITER, path, str(row_count)]
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as process:
            acknowledged = [process.stdout.readline()]
            time.sleep(generator.uniform(0, 0.05))
            process.kill()
            acknowledged += process.stdout.readlines()
        counts = read_counts(path)
        row_count = len(counts)
        assert row_count > int(acknowledged[-1])
        assert counts == [index % 50 for index in range(row_count)]
        for period in (60_000, 900_000, 3_600_000):
            query = f"SELECT sum(row_count), sum(total) FROM summaries WHERE period = {period}"
            assert execute_statement(path, query) == [(row_count, sum(counts) * 100)]


def test_locked_file_delays_rows_and_loses_none(path, monkeypatch, caplog):
    monkeypatch.setattr("headtally.history.database._BUSY_TIMEOUT", 0.01)
    event = build_event(START, "firing")
    with HistoryWriter(path, HistoryConfig()) as writer:
        assert writer.flush()
        with closing(sqlite3.connect(path, timeout=30)) as other:
            other.execute("BEGIN EXCLUSIVE")
            add_counts(writer, range(5))
            assert not writer.flush()
            assert not writer.flush()
            assert "locked" in writer.error
            with pytest.raises(HeadtallyError, match="locked"):
                writer.store_alert(event)
        add_counts(writer, range(5, 8))
        writer.store_alert(event)
    assert read_counts(path) == list(range(8))
    assert query_alerts(path) == [event]
    assert caplog.text.count("counting continues") == 1


def test_full_disk_keeps_the_newest_rows_until_there_is_space(path, monkeypatch):
    is_full = True

    def open_with_quota(path):
        connection = open_for_writing(path)
        if is_full:
            connection.execute("PRAGMA max_page_count = 1")  # no growth beyond the current size
        return connection

    monkeypatch.setattr(writer_module, "open_for_writing", open_with_quota)
    monkeypatch.setattr(writer_module, "MAX_QUEUED_ROWS", 3000)
    with HistoryWriter(path, HistoryConfig()) as writer:
        add_counts(writer, range(4000))
        assert not writer.flush()
        assert "disk is full" in writer.error
        is_full = False
        wait_until(writer.flush)
    counts = read_counts(path)
    assert counts[-3000:] == list(range(1000, 4000))
    assert len(set(counts)) == len(counts) == 4000 - writer.dropped_count < 4000
    (series,) = query_series(path, CAMERA, START, START + DAY, step=HOUR)["series"]
    assert sum(series["rows"]) == len(counts)


def test_deleted_database_is_created_again(path, monkeypatch):
    monkeypatch.setattr(writer_module, "COMMIT_INTERVAL", 3600)
    with HistoryWriter(path, HistoryConfig()) as writer:
        add_counts(writer, [1])
        assert writer.flush()
        for file in path.parent.glob("history.db*"):
            file.unlink()
        add_counts(writer, [2])
        wait_until(writer.flush)
    assert read_counts(path) == [2]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "not a database"),
        ("CREATE TABLE invoices (id)", "not a headtally history"),
        (
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION + 1}",
            "upgrade headtally",
        ),
    ],
)
def test_foreign_or_newer_file_is_reported_and_unchanged(path, script, message, caplog):
    if script:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
    else:
        path.write_text("notes " * 100)
    content = path.read_bytes()
    with HistoryWriter(path, HistoryConfig()) as writer:
        add_counts(writer, [1])
    assert message in writer.error
    assert "1 rows were not stored" in caplog.text
    for function in (check_database, query_alerts):
        with pytest.raises(HeadtallyError, match=message):
            function(path)
    assert path.read_bytes() == content


def test_check_creates_nothing(tmp_path):
    check_database(tmp_path / "new" / "history.db")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(HeadtallyError, match="cannot write the history"):
        check_database(tmp_path / "file" / "history.db")


def test_retention_bounds_every_table(path):
    settings = HistoryConfig(raw_days=1, minute_days=2, hour_days=4, frames=True, frame_days=1)
    with HistoryWriter(path, settings) as writer:
        for day in range(9):
            pixels = np.zeros((16, 16, 3), np.uint8)
            writer.add_row(build_row(START + day * DAY, day), build_result((0, 0), day), pixels)
            writer.store_alert(build_event(START + day * DAY, "firing"))
            assert writer.flush()
            assert writer.flush()
    assert read_counts(path) == [7, 8]
    query = "SELECT period / 1000, count(*) FROM {} GROUP BY period"
    assert execute_statement(path, query.format("summaries")) == [(60, 3), (900, 5), (HOUR, 5)]
    assert execute_statement(path, query.format("heatmaps")) == [(HOUR, 3), (DAY, 5)]
    assert execute_statement(path, "SELECT count(*) FROM frames") == [(2,)]
    assert len(query_alerts(path)) == 5
    result = query_series(path, CAMERA, START, START + 9 * DAY, step=DAY, time_zone="UTC")
    assert result["series"][0]["peak"] == [None] * 4 + [4, 5, 6, 7, 8]


@pytest.mark.parametrize("wrong_time", [5.0, START + 20 * 365 * DAY])
def test_wrong_clock_does_not_erase_the_history(path, wrong_time):
    for seconds, count in [(START, 1), (START + DAY, 2), (wrong_time, 3), (START + 2 * DAY, 4)]:
        store_rows(path, [build_row(seconds, count)])
    assert [row["count"] for row in query_rows(path, CAMERA, START, START + 3 * DAY)] == [1, 2, 4]


@pytest.mark.parametrize("frames", [False, True])
def test_frames_are_stored_only_if_asked_for(path, frames):
    with HistoryWriter(path, HistoryConfig(frames=frames, frame_every=60)) as writer:
        for second in (0, 30, 60):
            pixels = np.zeros((1080, 1920, 3), np.uint8)
            writer.add_row(build_row(START + second, 1), None, pixels)
            assert writer.flush()
    stored = execute_statement(path, "SELECT jpeg FROM frames")
    assert [Image.open(io.BytesIO(jpeg)).size for (jpeg,) in stored] == [(960, 540)] * 2 * frames


def test_heatmap_is_the_sum_over_the_range(path):
    with HistoryWriter(path, HistoryConfig()) as writer:
        for hour, cell, count in [(0, (0, 0), 9), (23, (0, 0), 2), (30, (17, 31), 3), (30, 0, 0)]:
            writer.add_row(build_row(START + hour * HOUR, count), build_result(cell, count))
            assert writer.flush()
    with open_reader(path) as reader:
        bounds = int(START + HOUR) * 1000, int(START + 2 * DAY) * 1000
        heatmap, *actual_bounds = reader.read_heatmap(reader.get_camera(CAMERA), *bounds)
    assert (heatmap.row_count, tuple(actual_bounds)) == (3, bounds)
    sums = [heatmap.cells[:2, :2].sum(), heatmap.cells[-2:, -2:].sum(), heatmap.cells.sum()]
    assert sums == pytest.approx([2, 3, 5])


@given(width=st.integers(1, 2000), height=st.integers(1, 1200))
def test_heatmap_grid_preserves_the_count(width, height):
    density = np.random.default_rng(0).random((-(-height // 8), -(-width // 8)), np.float32)
    heatmap = Heatmap.from_result(Result(None, 1, density=density, extent=(width / 8, height / 8)))
    assert heatmap.cells.sum() == pytest.approx(density.sum(dtype=np.float64))
    assert heatmap.cells.min() >= 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"raw_days": 0}, "1 <= raw_days"),
        ({"raw_days": 40}, "not 40, 35 and 1100"),
        ({"time_zone": "Paris"}, "IANA"),
        ({"frame_every": 0}, "frame_every"),
    ],
)
def test_invalid_settings(values, message):
    with pytest.raises(HeadtallyError, match=message):
        build_settings(HistoryConfig, values, "history")


def test_database_path(monkeypatch):
    config = Path("/venue/mall.toml")
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    assert get_database_path(config, HistoryConfig()) == Path("/venue/mall.history/history.db")
    monkeypatch.setenv("STATE_DIRECTORY", "/state")
    assert get_database_path(config, HistoryConfig()) == Path("/state/mall.history/history.db")
    assert get_database_path(config, HistoryConfig(path="a.db")) == Path("/venue/a.db")
