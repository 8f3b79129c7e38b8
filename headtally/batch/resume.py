"""Determines which jobs an existing file of rows still needs."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from headtally.batch.artifacts.options import ArtifactOptions
from headtally.batch.items import Job
from headtally.batch.jobs import JobOptions, count_jobs
from headtally.batch.row_reader import StoredRow
from headtally.errors import HeadtallyError
from headtally.output.rows import Format, format_csv_cell
from headtally.runtime.counter import Counter

RESTART_HINT = "give another --output, or omit --resume to start again"


@dataclass
class ResumeState:
    """What earlier runs wrote. Sources are spelled as in the file."""

    output_format: Format
    row_count: int = 0
    has_failures: bool = False
    job_counts: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many jobs were started for each source. An input may be listed more than once."""
    last_frames: dict[str, int] = field(default_factory=dict)
    """For each video, the last frame that its latest job wrote."""
    unfinished_videos: set[str] = field(default_factory=set)
    """The videos that may have frames without a row."""
    resumed_videos: set[str] = field(default_factory=set)
    """Those of `unfinished_videos` that this run continues."""
    last_row: StoredRow | None = None
    first_counts: list[StoredRow] = field(default_factory=list)
    """The first few rows that have a count."""

    def add_row(self, row: StoredRow) -> None:
        last_frame = self.last_frames.get(row.source)
        # A video's row without a frame reports that the video could not be resumed.
        if last_frame is None or (row.frame is not None and row.frame <= last_frame):
            self.job_counts[row.source] += 1
        if row.frame is not None:
            self.last_frames[row.source] = row.frame
        if row.count is not None and len(self.first_counts) < 3:
            self.first_counts.append(row)
        self.row_count, self.last_row = self.row_count + 1, row
        self.has_failures |= row.count is None

    def format_source(self, source: str) -> str:
        return format_csv_cell("source", source) if self.output_format == "csv" else source

    def filter_remaining_jobs(
        self, jobs: Iterable[Job], artifacts: ArtifactOptions
    ) -> Iterable[Job]:
        """Return the rest of each unfinished video, then the jobs that lack rows or records."""
        if not self.row_count:
            return jobs
        unmatched, remaining = self.job_counts.copy(), collections.deque[Job]()
        for job in jobs:
            source = self.format_source(job.source)
            if not unmatched[source]:
                remaining.append(job)
                continue
            unmatched[source] -= 1
            if source in self.unfinished_videos and source not in self.resumed_videos:
                self.resumed_videos.add(source)
                remaining.appendleft(replace(job, first_frame=self.last_frames[source] + 1))
            elif not artifacts.has_records(job):
                remaining.append(replace(job, needs_rows=False))
        if unmatched == self.job_counts:
            raise HeadtallyError(
                f"the rows to resume are of other files, such as {next(iter(unmatched))}; "
                f"name the inputs as before, {RESTART_HINT}"
            )
        return remaining


def verify_by_recounting(state: ResumeState, counter: Counter, options: JobOptions) -> None:
    """Check that the current settings reproduce the first counts, if none were stored with them."""
    options = replace(options, artifacts=ArtifactOptions(), confidence=False, points=False)
    for stored in state.first_counts:
        source = stored.source
        if state.format_source(source[1:]) == source:
            source = source[1:]  # remove the quote that `format_csv_cell` added
        # From frame 0, so that `--every` selects the same frames.
        rows = count_jobs(counter, [Job(source)], options)
        row = next((row for row in rows if row.get("frame", 0) >= (stored.frame or 0)), None)
        if row is None or row["count"] is None or stored.count is None:
            continue  # the file has been removed since
        is_close = math.isclose(row["count"], stored.count, rel_tol=0.005, abs_tol=0.02)
        if not is_close or row.get("frame") != stored.frame:
            raise HeadtallyError(
                f"the rows to resume were made with other settings: {source} had "
                f"{stored.count}, and now counts {row['count']}; use the same, {RESTART_HINT}"
            )
