"""The options of a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headtally.errors import HeadtallyError
from headtally.history.records import MAX_VALUE, Threshold


@dataclass(frozen=True)
class ReportOptions:
    title: str = "Occupancy report"
    start: str | None = None
    end: str | None = None
    time_zone: str | None = None
    step: int | None = None
    cameras: Sequence[str] = ()
    zone: str | None = None
    above: Sequence[float] = ()
    below: Sequence[float] = ()
    recording_starts: Sequence[str] = ()
    """For a file of rows: each is `TIME` or `NAME=TIME`."""
    every: float | None = None
    """For a file of rows: the seconds between still images."""

    def __post_init__(self) -> None:
        for value in (*self.above, *self.below):
            if not 0 <= value <= MAX_VALUE:
                raise HeadtallyError(f"a threshold must be from 0 to {MAX_VALUE:,.0f}, not {value}")
        if self.every is not None and not 0.001 <= self.every <= 86400:
            raise HeadtallyError(f"--every must be from 0.001 to 86400, not {self.every}")

    @property
    def thresholds(self) -> list[Threshold]:
        return [
            *(Threshold("", self.zone, above=value) for value in self.above),
            *(Threshold("", self.zone, below=value) for value in self.below),
        ]
