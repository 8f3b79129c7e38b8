"""Renders the page of `count --report`. It has no scripts, and loads only its own images."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from importlib.resources import files
from itertools import chain

import jinja2
import numpy as np

from headtally.output.rows import Row, escape_control_characters

GENERATOR_TAG = '<meta name="generator" content="headtally count --report">'
"""Identifies a page that may be replaced."""

_MAX_CHART_SAMPLES = 800


@dataclass
class ReportEntry:
    """One input file."""

    row: Row
    """Of a video, the row of the frame with the highest count."""
    image_prefix: str = ""
    """The URL of its images, without `.heatmap.jpg` and `.points.jpg`. Empty after a failure."""
    size: Sequence[int] = (0, 0)
    """The width and height at which it was decoded."""
    samples: list[Sequence[float]] = field(default_factory=list)
    """The time, count, low and high of each counted video frame."""
    failure_count: int = 0
    warning_count: int = 0
    messages: list[str] = field(default_factory=list)
    """The first few errors and warnings of a video's frames."""


@dataclass(frozen=True)
class _Chart:
    """SVG coordinates, from 0 to 100 on both axes."""

    line: str
    band: str
    maximum: float
    mean: float


def render_report(
    entries: Sequence[ReportEntry], details: Mapping[str, str], is_blurred: bool
) -> Iterator[str]:
    """Yield the page in chunks. `details` states the model and the settings, by heading."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": lambda value: f"{value:,.0f}",
        "printable": escape_control_characters,
        "timecode": _format_timecode,
        "chart": _build_chart,
    }
    counted = [entry for entry in entries if entry.row["count"] is not None]
    image_rows = [entry.row for entry in counted if not entry.samples]
    template = environment.from_string(files(__name__).joinpath("page.html").read_text("utf-8"))
    return template.generate(
        generator_tag=GENERATOR_TAG,
        named_entries=list(zip(_shorten_sources(entries), entries, strict=True)),
        image_rows=image_rows,
        video_rows=[entry.row for entry in counted if entry.samples],
        failure_count=len(entries) - len(counted),
        warning_count=sum(bool(entry.warning_count or entry.failure_count) for entry in counted),
        has_intervals=any("low" in entry.row for entry in entries),
        details=details,
        is_blurred=is_blurred,
        created=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    )


def _shorten_sources(entries: Sequence[ReportEntry]) -> list[str]:
    """Return the shortest unique end of each path, as a published page should disclose no more."""
    paths = [os.path.abspath(entry.row["source"]).split(os.sep) for entry in entries]
    suffixes = [["/".join(path[-n:]) for n in range(1, len(path) + 1)] for path in paths]
    counts = Counter(chain.from_iterable(suffixes))
    return [min(candidates, key=counts.__getitem__) for candidates in suffixes]


def _format_timecode(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours = f"{minutes // 60}:" if minutes >= 60 else ""
    return f"{hours}{minutes % 60:02}:{tenths / 10:04.1f}"


def _build_chart(samples: Sequence[Sequence[float]]) -> _Chart:
    """Plot a long video by the highest count of each run of frames, which preserves the peak."""
    values = np.array(samples)
    runs = np.array_split(values, min(len(values), _MAX_CHART_SAMPLES))
    times, counts, lows, highs = np.array([run[run[:, 1].argmax()] for run in runs]).T
    step = 2 * 10 ** math.floor(math.log10(max(5, highs.max()) / 5))
    maximum = max(1, math.ceil(highs.max() / step)) * step
    x = 100 * (times - values[0, 0]) / (values[-1, 0] - values[0, 0] or 1)

    def format_points(series: Sequence[float]) -> list[str]:
        return [f"{a:.2f},{100 - 100 * b / maximum:.2f}" for a, b in zip(x, series, strict=True)]

    band = format_points(highs) + format_points(lows)[::-1]
    return _Chart(" ".join(format_points(counts)), " ".join(band), maximum, values[:, 1].mean())
