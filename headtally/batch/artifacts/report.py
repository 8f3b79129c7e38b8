"""The `--report` directory: `index.html`, and two images and a record for each input."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import simplejpeg

from headtally.batch.artifacts import records
from headtally.batch.items import CountedItem, Job
from headtally.concurrency import get_cpu_count, map_ordered
from headtally.errors import HeadtallyError
from headtally.files import replace_atomically, write_file
from headtally.geometry.zones import Zone
from headtally.media.discovery import VIDEO_SUFFIXES, walk_directory
from headtally.media.images import IMAGE_SUFFIXES, resize_image
from headtally.output.heatmaps import draw_heatmap, draw_point_map
from headtally.output.report import GENERATOR_TAG, ReportEntry, render_report
from headtally.output.rows import Row

PAGE_FILENAME = "index.html"

_MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE = 1024, 2048  # a small image is enlarged, for legible captions
_MAX_MESSAGES = 5

log = logging.getLogger(__name__)


def check_directory(directory: Path, is_blurred: bool) -> None:
    """Raise unless the page may be replaced and, for a blurred report, no other image is there."""
    page = directory / PAGE_FILENAME
    if os.path.lexists(page) and not _is_report_page(page):
        raise HeadtallyError(f"{page} was not written by `count --report`; give another --report")
    if not is_blurred or not directory.is_dir():
        return
    for path in map(Path, walk_directory(directory)):
        is_own = path.parent == directory / records.REPORT_DIRECTORY and records.is_record_file(
            path
        )
        if not is_own and path.suffix.lower() in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
            raise HeadtallyError(
                f"{path} may show unblurred heads; with --blur-heads, --report must be a "
                "directory without other images or videos"
            )


def delete_unblurred_files(directory: Path, jobs: Sequence[Job]) -> None:
    """Delete an earlier report before counting, so that an interruption leaves none of it."""
    if not any(os.path.exists(job.source) for job in jobs):
        raise HeadtallyError(f"{jobs[0].source} does not exist, so {directory} is unchanged")
    (directory / PAGE_FILENAME).unlink(missing_ok=True)
    records.delete_other_records(directory / records.REPORT_DIRECTORY, jobs)


def write_records(
    items: Iterable[CountedItem], directory: Path, zones: Sequence[Zone]
) -> Iterator[CountedItem]:
    """Write each image's files, and those of each video's frame with the highest count."""
    record_directory = directory / records.REPORT_DIRECTORY

    def write_record(item: CountedItem, entry: ReportEntry) -> None:
        result, name = item.result, item.job.record_name
        entry.row = {key: item.row[key] for key in item.row if key not in ("source", "points")}
        if result.image is not None:
            longer_side = max(result.original_size)
            factor = min(max(longer_side, _MIN_IMAGE_SIDE), _MAX_IMAGE_SIDE) / longer_side
            width, height = (max(1, round(side * factor)) for side in result.original_size)
            image = resize_image(result.image, width, height)
            for kind, draw in (("heatmap", draw_heatmap), ("points", draw_point_map)):
                jpeg = simplejpeg.encode_jpeg(draw(image, result, zones))
                write_file(record_directory / f"{name}.{kind}.jpg", jpeg)
            entry.image_prefix, entry.size = f"{records.REPORT_DIRECTORY}/{name}", (width, height)
        write_file(records.get_record_path(record_directory, item.job), json.dumps(asdict(entry)))

    def write_image_record(item: CountedItem) -> CountedItem:
        if "frame" not in item.row:
            write_record(item, _add_row(ReportEntry({}), item.row))
        return item

    items = map_ordered(write_image_record, items, get_cpu_count())
    for _, job_items in groupby(items, lambda item: item.job):
        entry, peak = ReportEntry({}), None
        for item in job_items:
            _add_row(entry, item.row)
            if "frame" in item.row and (peak is None or _get_rank(item) > _get_rank(peak)):
                peak = item
            yield item
        if peak is not None:
            write_record(peak, entry)


def write_page(
    directory: Path, jobs: Sequence[Job], details: Mapping[str, str], is_blurred: bool
) -> None:
    """Assemble the records of `jobs`. An earlier page is kept if no job has a count."""
    record_directory, page = directory / records.REPORT_DIRECTORY, directory / PAGE_FILENAME
    entries = []
    # A file that is listed twice has two rows, but is in the total once.
    for job in {os.path.realpath(job.source): job for job in jobs}.values():
        entry = ReportEntry(
            **json.loads(records.get_record_path(record_directory, job).read_bytes())
        )
        entry.row["source"] = job.source
        entries.append(entry)
    if page.exists() and all(entry.row["count"] is None for entry in entries):
        log.warning("no input was counted, so %s is unchanged", page)
        return
    with replace_atomically(page) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(render_report(entries, details, is_blurred))
    records.delete_other_records(record_directory, jobs)
    log.info("wrote %s", page)


def _is_report_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATOR_TAG.encode() in file.read(1024)


def _get_rank(item: CountedItem) -> tuple[bool, float]:
    return item.result.count is not None, item.result.count or 0


def _add_row(entry: ReportEntry, row: Row) -> ReportEntry:
    entry.failure_count += row["count"] is None
    entry.warning_count += bool(row["warning"])
    if "frame" in row:
        if (count := row["count"]) is not None:
            low, high = (row["low"], row["high"]) if "low" in row else (count, count)
            entry.samples.append((row["time"], count, low, high))
        if (message := row["error"] or row["warning"]) and len(entry.messages) < _MAX_MESSAGES:
            entry.messages.append(f"Frame {row['frame']}: {message}")
    return entry
