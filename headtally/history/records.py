"""What the store receives: cameras, thresholds, and rows converted to integers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headtally.geometry.zones import Zone
from headtally.history.times import to_milliseconds
from headtally.output.rows import Row

Measure: TypeAlias = Literal["count", "density"]
Integers: TypeAlias = NDArray[np.int64]

SCALE = 100
"""Rows have two decimals, so values are stored as integer hundredths and every sum is exact."""
MAX_VALUE = 1e7

_MIN_DOWNTIME = 10.0  # seconds
_DOWNTIME_INTERVALS = 3


class SeriesKey(NamedTuple):
    zone: str | None = None
    """None is the whole frame."""
    on: Measure = "count"


@dataclass(frozen=True)
class Threshold:
    name: str
    zone: str | None = None
    on: Measure = "count"
    above: float | None = None
    below: float | None = None

    @property
    def series_key(self) -> SeriesKey:
        return SeriesKey(self.zone, self.on)

    @property
    def comparison(self) -> str:
        return "below" if self.above is None else "above"

    @property
    def level(self) -> float:
        return float((self.below or 0) if self.above is None else self.above)

    @property
    def condition(self) -> str:
        """Identifies the threshold within its series, whatever its name."""
        return f"{self.comparison} {self.level!r}"

    def is_passed_by(self, hundredths: Integers) -> NDArray[np.bool_]:
        values = hundredths / SCALE
        return values < self.level if self.above is None else values > self.level


@dataclass(frozen=True)
class CameraRecord:
    name: str
    every: float = 1.0
    """The expected interval between rows, in seconds."""
    zones: Sequence[Zone] = ()
    thresholds: Sequence[Threshold] = ()

    def get_row_duration(self, time: int, previous_time: int | None) -> int:
        """Return the milliseconds that a row represents: since the previous row, unless the
        camera was down or the clock stepped in between."""
        limit = max(_MIN_DOWNTIME, _DOWNTIME_INTERVALS * self.every) * 1000
        if previous_time is not None and 0 <= time - previous_time <= limit:
            return time - previous_time
        return round(self.every * 1000)


class Sample(NamedTuple):
    """One row. A row with an error has no values."""

    camera: str
    time: int
    duration: int
    values: dict[SeriesKey, int]
    error: str | None
    has_warning: bool


@dataclass(frozen=True, eq=False)
class SampleBatch:
    """Rows of one camera that have the same series, as columns in order of time."""

    camera: str
    times: Integers
    durations: Integers
    warnings: Integers
    values: dict[SeriesKey, Integers]
    error: str | None = None


def parse_row_time(row: Row) -> int:
    moment = datetime.fromisoformat(row["time"].replace("Z", "+00:00"))
    if moment.tzinfo is None:
        raise ValueError(f"the time {row['time']} has no UTC offset")
    return to_milliseconds(moment)


def build_sample(row: Row, camera: str, time: int, duration: int) -> Sample:
    """Raises `ValueError` or `TypeError` for a value that is not a finite number in range."""
    if row.get("error") or row["count"] is None:
        return Sample(camera, time, duration, {}, make_encodable(row.get("error") or ""), False)
    values = {SeriesKey(): row["count"]}
    values |= {SeriesKey(zone): value for zone, value in (row.get("zones") or {}).items()}
    values |= {
        SeriesKey(zone, "density"): value for zone, value in (row.get("density") or {}).items()
    }
    hundredths = {key: _to_hundredths(value) for key, value in values.items() if value is not None}
    return Sample(camera, time, duration, hundredths, None, bool(row.get("warning")))


def group_samples(samples: Sequence[Sample]) -> Iterator[SampleBatch]:
    groups: dict[tuple[str, tuple[SeriesKey, ...], str | None], list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: sample.time):
        groups.setdefault((sample.camera, tuple(sample.values), sample.error), []).append(sample)
    for (camera, keys, error), group in groups.items():
        rows = [(s.time, s.duration, s.has_warning, *s.values.values()) for s in group]
        times, durations, warnings, *columns = np.array(rows, np.int64).T
        values = dict(zip(keys, columns, strict=True))
        yield SampleBatch(camera, times, durations, warnings, values, error)


def make_encodable(text: object) -> str:
    """Escape lone surrogates, which a file name that is not UTF-8 contains and SQLite rejects."""
    return str(text).encode(errors="backslashreplace").decode()


def _to_hundredths(value: float) -> int:
    if not math.isfinite(value) or abs(value) > MAX_VALUE:
        raise ValueError(f"{value} is not a number of at most {MAX_VALUE:,.0f}")
    return round(float(value) * SCALE)
