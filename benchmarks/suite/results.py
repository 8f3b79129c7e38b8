"""The content of a report section. `speed.json` stores these dataclasses field by field."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, TypeAlias

NOT_INSTALLED = "not installed"


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: list[float]) -> Spread:
        return cls(median(values), min(values), max(values))


Cell: TypeAlias = str | int | float | Spread | None
Row: TypeAlias = dict[str, Cell]


@dataclass
class Timing:
    """The passes of one case over its images, from file to count. Times are in seconds."""

    name: str
    kind: Literal["ours", "default", "tuned"]
    """`ours` is headtally. A stock case uses `default` settings, or is `tuned` by its manual."""
    pictures: int
    pixels: int
    precision: str = ""
    setup: float = 0.0
    """Export, compilation and the warm-up."""
    passes: list[float] = field(default_factory=list)
    """The first pass sees each image size for the first time. The others are warm."""
    counts: list[float] = field(default_factory=list)
    error: str | None = None
    """Why the case has no timing: it failed, or its library is not installed."""

    def get_warm_spread(self, factor: float = 1) -> Spread:
        return Spread.from_values([seconds * factor for seconds in self.passes[1:]])

    def get_overall_spread(self, factor: float = 1) -> Spread:
        return Spread.from_values([seconds * factor for seconds in self.passes])

    def get_warm_ms_per_image(self) -> Spread:
        return self.get_warm_spread(1000 / self.pictures)


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    rows: list[Row]
    timings: list[Timing] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    """A figure against its target. `met` is None where the figure could not be measured."""

    what: str
    figure: float | Spread | None
    target: str
    met: bool | None
    note: str = ""


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0
    disturbance: float = 0.0
    """The mean number of cores that other programs used during the section."""


def check_target(
    what: str,
    figure: float | Spread | None,
    relation: Literal["at least", "at most"],
    bound: float,
    note: str = "",
) -> Check:
    value = figure.median if isinstance(figure, Spread) else figure
    compare = operator.ge if relation == "at least" else operator.le
    met = None if value is None else bool(compare(value, bound))
    return Check(what, figure, f"{relation} {bound:g}", met, note)


def format_cell(cell: Cell) -> str:
    """Format to three significant digits; a `Spread` as its median and range."""
    if isinstance(cell, Spread):
        middle, low, high = map(format_cell, (cell.median, cell.low, cell.high))
        return middle if cell.low == cell.high else f"{middle} ({low} to {high})"
    if isinstance(cell, float):
        decimals = 2 - math.floor(math.log10(abs(cell))) if cell and math.isfinite(cell) else 0
        return f"{cell:,.{min(max(decimals, 0), 3)}f}"
    return "" if cell is None else str(cell).replace("|", r"\|").replace("<", "&lt;")


def format_root_cause(error: BaseException) -> str:
    """Format the innermost cause of `error` as one short line."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError):
        return f"{NOT_INSTALLED}: {error.name}"
    return " ".join(f"{type(error).__name__}: {error}".split())[:160]
