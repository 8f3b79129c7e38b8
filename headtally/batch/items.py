"""The units of a batch: a job is a file, and an item is one of its images or frames."""

from __future__ import annotations

from dataclasses import dataclass

from headtally.output.rows import Row
from headtally.results import Result


@dataclass(frozen=True, eq=False)
class Job:
    """One file to count."""

    source: str
    heatmap_name: str = ""
    """The prefix of its heat maps' file names."""
    density_name: str = ""
    """The prefix of its density map's file name."""
    record_name: str = ""
    """The prefix of its records for the report and the pre-labels."""
    first_frame: int = 0
    """The index of the first frame that needs a row. Above 0, the previous frame has one."""
    needs_rows: bool = True
    """False if it has all its rows, and is counted again only for a missing record."""


@dataclass(frozen=True, eq=False)
class CountedItem:
    """One image or frame."""

    job: Job
    path: str
    """The job's source, as this process opens it."""
    result: Result
    row: Row
    size: tuple[int, int]
    """The width and height that the row's points refer to."""
