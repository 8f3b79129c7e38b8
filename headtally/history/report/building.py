"""Builds a report's files from a database or a file of rows."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.history.queries import parse_bound, plan_intervals
from headtally.history.reader import Reader, StoredCamera, open_reader
from headtally.history.report.analysis import analyse_camera
from headtally.history.report.csv_tables import TABLES, write_tables
from headtally.history.report.formatting import Clock
from headtally.history.report.importing import ImportedRows, import_rows
from headtally.history.report.options import ReportOptions
from headtally.history.report.page import GENERATOR_TAG, render_page
from headtally.history.times import (
    ALL_TIME,
    DAY,
    HOUR,
    MAX_DAYS,
    MINUTE,
    get_current_time,
    get_time_zone,
    round_down,
    round_up,
)

PAGE_NAME = "index.html"
DEFAULT_DAYS = 366

_SQLITE_SIGNATURE = b"SQLite format 3\0"

_log = logging.getLogger(__name__)


def write_report(source: Path, directory: Path, options: ReportOptions) -> Path:
    """Write the page and the CSV files to `directory`, and return the page's path."""
    _check_output_directory(directory, source)
    time_zone = get_time_zone(options.time_zone)
    if not source.is_file():
        raise HeadtallyError(f"{source} is not a file")
    with source.open("rb") as file:
        is_database = file.read(len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE
    if is_database:
        if options.recording_starts or options.every is not None:
            raise HeadtallyError("--recording-start and --every are for rows that count wrote")
        _write_files(source, directory, options, Clock(time_zone), None)
        return directory / PAGE_NAME
    with tempfile.TemporaryDirectory(prefix="headtally-report-") as temporary:
        database = Path(temporary) / "history.db"
        imported = import_rows(source, database, options, time_zone)
        if imported.is_elapsed and (options.start or options.end):
            raise HeadtallyError("--start and --end need wall-clock times; give --recording-start")
        clock = Clock(ZoneInfo("UTC"), True) if imported.is_elapsed else Clock(time_zone)
        _write_files(database, directory, options, clock, imported)
    return directory / PAGE_NAME


def _write_files(
    database: Path,
    directory: Path,
    options: ReportOptions,
    clock: Clock,
    imported: ImportedRows | None,
) -> None:
    reports, notes = [], list(imported.notes) if imported else []
    with open_reader(database) as reader:
        cameras = _select_cameras(reader, options)
        start, end = _choose_range(
            reader, options, clock, MAX_DAYS - 1 if imported else DEFAULT_DAYS, notes
        )
        for camera in cameras:
            first, last = start, end
            if imported and camera.record.name in imported.ranges:
                first, last = imported.ranges[camera.record.name]
                first = start if options.start else max(start, first)
                last = end if options.end else min(end, last)
            if first >= last:
                continue
            intervals = plan_intervals(
                reader, first, last, options.step, clock.time_zone, camera.record.every
            )
            if intervals.step > HOUR:
                if options.step is not None:
                    raise HeadtallyError("--step must be at most 3600; daily.csv has the days")
                intervals = intervals.with_step(HOUR)
            reports.append(analyse_camera(reader, camera, intervals, options))
    if not any(len(series.values.start) for r in reports for series in r.series.values()):
        notes.append("There is no count in this range.")
    for note in notes:
        _log.info("%s", note)
    if reports:
        start = min(report.intervals.start for report in reports)
        end = max(report.intervals.end for report in reports)
    write_file(directory / PAGE_NAME, render_page(reports, options, clock, (start, end), notes))
    write_tables(directory, reports, clock)


def _select_cameras(reader: Reader, options: ReportOptions) -> list[StoredCamera]:
    names = dict.fromkeys(options.cameras or reader.list_camera_names())
    cameras = [reader.get_camera(name) for name in names]
    selected = [camera for camera in cameras if camera.select_series(options.zone)]
    if options.zone is not None and not selected:
        zones = {repr(key.zone) for camera in cameras for key in camera.select_series() if key.zone}
        raise HeadtallyError(
            f"there is no zone {options.zone!r} (for a time zone, use --time-zone); "
            f"the zones are: {', '.join(sorted(zones)) or 'none'}"
        )
    return selected


def _choose_range(
    reader: Reader, options: ReportOptions, clock: Clock, day_count: int, notes: list[str]
) -> tuple[int, int]:
    """By default, the range is that of the stored rows, up to `day_count` days."""
    start = parse_bound(options.start, clock.time_zone, "start", -ALL_TIME)
    end = parse_bound(options.end, clock.time_zone, "end", ALL_TIME)
    if not options.end:
        now = get_current_time()
        # Rows from the future were stored under a wrong clock, unless there are no others.
        stored = reader.get_stored_range(start, now + DAY) or reader.get_stored_range(start, end)
        end = stored[1] if stored and stored[1] > start else now
    if not options.start:
        stored = reader.get_stored_range(end - day_count * DAY, end)
        start = max(stored[0], end - day_count * DAY) if stored and stored[0] < end else end - DAY
        if reader.get_stored_range(-ALL_TIME, start - start % DAY):
            notes.append(f"Only the last {day_count} days are included, unless --start is given.")
    if end - start > HOUR:
        start = start if options.start else round_down(start, MINUTE)
        end = end if options.end else round_up(end, MINUTE)
    if start >= end:
        times = options.start or clock.format_time(start), options.end or clock.format_time(end)
        raise HeadtallyError(f"the start, {times[0]}, must be before the end, {times[1]}")
    return start, end


def _check_output_directory(directory: Path, source: Path) -> None:
    """Only an earlier report's files may be replaced."""
    if directory.exists() and not directory.is_dir():
        raise HeadtallyError(f"--output must be a directory, and {directory} is a file")
    page = directory / PAGE_NAME
    has_report = page.is_file() and GENERATOR_TAG.encode() in page.read_bytes()
    for path in (page, *(directory / name for name in TABLES)):
        if path.exists() and (not has_report or path.resolve() == source.resolve()):
            raise HeadtallyError(f"{path} is not part of a report; choose another --output")
