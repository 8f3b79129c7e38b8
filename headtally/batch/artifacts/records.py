"""A record holds one job's part of the report or of the pre-labels, as JSON lines.

Records carry that data from Ray workers to the command, and from an interrupted run to `--resume`.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from headtally.batch.items import Job

REPORT_DIRECTORY = "report-files"
PRELABEL_DIRECTORY = ".prelabels"

_FILE_PATTERN = re.compile(r"([0-9a-f]{24})\.(?:jsonl|heatmap\.jpg|points\.jpg)")


def build_record_name(source: str, settings: Mapping[str, object], is_blurred: bool) -> str:
    """Hash all that a record depends on, so that an outdated one is never used."""
    key: list[object] = [os.path.abspath(source), settings, is_blurred]
    with suppress(OSError):  # counting the file reports the error
        status = os.stat(source)
        key += [status.st_size, status.st_mtime_ns]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]


def get_record_path(directory: Path, job: Job) -> Path:
    return directory / f"{job.record_name}.jsonl"


def is_record_file(path: Path) -> bool:
    """Whether `path` is named like a record or one of its images."""
    return bool(_FILE_PATTERN.fullmatch(path.name))


def delete_other_records(directory: Path, jobs: Collection[Job]) -> None:
    """Delete the records, with their images, that do not belong to `jobs`."""
    names = {job.record_name for job in jobs}
    # Records first, so that a kill leaves none without its images.
    for path in sorted(directory.glob("*"), key=lambda path: path.suffix != ".jsonl"):
        if is_record_file(path) and path.name.partition(".")[0] not in names:
            path.unlink()
