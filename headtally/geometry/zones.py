"""Zones: polygons on the displayed image, each counting the part of the density map inside it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headtally.errors import HeadtallyError
from headtally.intervals import Interval
from headtally.results import Density, Result
from headtally.settings import build_settings

MAX_ZONES = 100
MAX_CORNERS = 200
MAX_NAME = 100
MAX_FILE_BYTES = 1 << 22

_AREA_TOLERANCE = 1e-9  # as a fraction of the image's area


@dataclass(frozen=True)
class Zone:
    name: str
    polygon: tuple[tuple[float, float], ...]
    """Corners as (x, y), in fractions of the image's width and height from its top left."""
    area_m2: float | None = None
    """The ground area that the polygon covers, in square metres."""

    def __post_init__(self) -> None:
        check_name(self.name)
        if not 3 <= len(self.polygon) <= MAX_CORNERS:
            raise ValueError(f"a polygon has 3 to {MAX_CORNERS} corners, not {len(self.polygon)}")
        corners = np.array(self.polygon, np.float64)
        if corners.min() < 0 or corners.max() > 1:
            raise ValueError("x and y are fractions from 0 to 1; divide pixels by the frame's size")
        if _has_crossing_edges(corners) or _has_invalid_winding(corners):
            raise ValueError(
                "the polygon crosses itself or encloses an area twice; "
                "list each corner once, in order along the outline"
            )
        if abs(_cross(corners, np.roll(corners, -1, axis=0)).sum()) < _AREA_TOLERANCE:
            raise ValueError("the polygon has no area")
        if self.area_m2 is not None and self.area_m2 < 0.01:
            raise ValueError(f"area_m2 must be at least 0.01, not {self.area_m2}")


def read_zones(path: Path) -> tuple[Zone, ...]:
    try:
        with path.open("rb") as file:
            return parse_zones(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise HeadtallyError(f"cannot read the zones in {path}: {error.strerror}") from error


def parse_zones(text: str | bytes, where: str) -> tuple[Zone, ...]:
    """Parse `{"zones": [{"name": ..., "polygon": [[x, y], ...]}]}`. `where` prefixes each error."""
    if len(text) > MAX_FILE_BYTES:
        raise HeadtallyError(f"{where} is over the limit of {MAX_FILE_BYTES >> 20} MiB for zones")
    try:
        # Every number is a float, so an integer too large for one is rejected as infinite.
        values = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise HeadtallyError(f"{where} is not valid JSON in UTF-8: {error}") from error
    entries = values.get("zones") if isinstance(values, dict) else None
    if not isinstance(entries, list) or not 1 <= len(entries) <= MAX_ZONES:
        raise HeadtallyError(f'{where} must be {{"zones": [...]}} with 1 to {MAX_ZONES} zones')
    if unknown_keys := sorted(values.keys() - {"zones"}):
        raise HeadtallyError(f"{where}: unknown setting {unknown_keys[0]!r}; try zones")
    zones = []
    for number, entry in enumerate(entries, 1):
        name = entry.get("name") if isinstance(entry, dict) else None
        label = repr(name[:MAX_NAME]) if isinstance(name, str) else number
        zones.append(build_settings(Zone, entry, f"{where}: zone {label}"))
    try:
        check_distinct((zone.name for zone in zones), "zones")
    except ValueError as error:
        raise HeadtallyError(f"{where}: {error}") from error
    return tuple(zones)


def compute_zone_counts(zones: Sequence[Zone], result: Result) -> list[float]:
    """The count inside each zone. The counts of zones that partition an image sum to its count."""
    assert result.density is not None, "a failed result has no density map"
    polygons = [np.array(zone.polygon) * result.extent for zone in zones]
    return integrate_polygons(result.density, result.extent, polygons)


def compute_zone_intervals(zones: Sequence[Zone], result: Result) -> list[Interval] | None:
    """The 90% interval of each zone's count, or None if `result` has no interval."""
    return compute_polygon_intervals([np.array(z.polygon) * result.extent for z in zones], result)


def compute_polygon_intervals(
    polygons: Sequence[NDArray[np.floating]], result: Result
) -> list[Interval] | None:
    """Like `compute_zone_intervals`, for polygons as `integrate_polygons` takes them."""
    if result.uncertainty is None or result.density is None or result.count is None:
        return None
    densities = [result.density, *result.uncertainty.conflicting_densities]
    counts = [integrate_polygons(density, result.extent, polygons) for density in densities]
    return [
        result.uncertainty.compute_interval(count, result.count, other_counts)
        for count, *other_counts in zip(*counts, strict=True)
    ]


def integrate_polygons(
    density: Density, extent: tuple[float, float], polygons: Iterable[NDArray[np.floating]]
) -> list[float]:
    """Integrate `density` over each simple polygon, sharing cells on an edge by area.

    Polygons are N x 2 arrays of (x, y) in cells, and may extend beyond the image. `extent` is the
    image's (width, height) in cells, as in `Result.extent`: the last column and row may be partial.
    """
    row_count, column_count = density.shape
    widths = np.clip(extent[0] - np.arange(column_count), 1e-9, 1)
    heights = np.clip(extent[1] - np.arange(row_count), 1e-9, 1)
    per_height = density / heights[:, None]
    prefix_sums = np.cumsum(per_height, axis=1) - per_height
    per_area = per_height / widths
    return [_integrate_polygon(corners, extent, per_area, prefix_sums) for corners in polygons]


def check_name(name: str) -> None:
    """Raise `ValueError` unless `name` is valid for a zone or a camera."""
    has_invalid_character = any(c < " " or "\ud800" <= c <= "\udfff" for c in name)
    if not name.strip() or len(name) > MAX_NAME or has_invalid_character:
        raise ValueError(f"a name is one line of 1 to {MAX_NAME} characters")


def check_distinct(names: Iterable[str], of: str) -> None:
    """Raise `ValueError` on a duplicate. `of` is the plural noun for the message."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"two {of} are called {name!r}; give each its own name")
        seen.add(name)


def _integrate_polygon(
    corners: NDArray[np.floating],
    extent: tuple[float, float],
    per_area: NDArray[np.float64],
    prefix_sums: NDArray[np.float64],
) -> float:
    """Green's theorem: split each edge at cell borders, and sum the row's prefix sum times dy."""
    total, last_cell = 0.0, (per_area.shape[1] - 1, per_area.shape[0] - 1)
    borders = [np.append(np.arange(math.ceil(side)), side) for side in extent]
    for start, end in zip(corners, np.roll(corners, -1, axis=0), strict=True):
        splits = [np.array([0.0, 1.0])]
        for a, b, lines in zip(start, end, borders, strict=True):
            splits.append((lines[(min(a, b) < lines) & (lines < max(a, b))] - a) / ((b - a) or 1))
        points = start + np.sort(np.concatenate(splits))[:, None] * (end - start)
        points = np.clip(points, 0, extent)
        midpoints = (points[1:] + points[:-1]) / 2
        x, y = np.clip(midpoints.astype(int), 0, last_cell).T
        row_sums = prefix_sums[y, x] + (midpoints[:, 0] - x) * per_area[y, x]
        total += float(row_sums @ np.diff(points[:, 1]))
    return abs(total)  # the sign is the polygon's orientation


def _has_crossing_edges(corners: NDArray[np.float64]) -> bool:
    """Whether two edges intersect at a point that is interior to both."""
    edges = np.roll(corners, -1, axis=0) - corners
    # sides[i, j]: on which side of edge i corner j lies
    sides = _cross(edges[:, None], corners[None] - corners[:, None])
    straddles = sides * np.roll(sides, -1, axis=1) < -1e-18
    return bool((straddles & straddles.T).any())


def _has_invalid_winding(corners: NDArray[np.float64]) -> bool:
    """Whether an area is enclosed twice, or two areas have opposite orientations.

    This finds crossings at a corner and repeated outlines. No edges cross between the heights of
    two consecutive corners, so one scan line per band gives every winding number.
    """
    (x0, y0), (x1, y1) = corners.T, np.roll(corners, -1, axis=0).T
    levels = np.unique(y0)[:, None]
    scan_lines = (levels[1:] + levels[:-1]) / 2
    directions = (y1 > scan_lines).astype(int) - (y0 > scan_lines)
    fractions = (scan_lines - y0) / np.where(directions, y1 - y0, 1)
    crossings = x0 + fractions * (x1 - x0)
    order = np.argsort(crossings, axis=1)
    windings = np.take_along_axis(directions, order, axis=1).cumsum(axis=1)[:, :-1]
    areas = np.diff(np.sort(crossings, axis=1)) * np.diff(levels, axis=0)
    present = set(windings[areas > _AREA_TOLERANCE].tolist())
    return not (present <= {0, 1} or present <= {0, -1})


def _cross(a: NDArray[np.float64], b: NDArray[np.float64]) -> NDArray[np.float64]:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
