"""Draws captions, zones, points and a colour legend on an RGB image, in place."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from headtally.geometry.zones import Zone, compute_zone_counts
from headtally.media.images import Pixels
from headtally.results import Result

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_WHITE, _BLACK, _POINT_COLOUR = (255, 255, 255), (0, 0, 0), (255, 230, 0)
_PANEL_BRIGHTNESS = 0.25
_MAX_ZONE_LABEL_LENGTH = 24
_SUBPIXEL_BITS = 4


def get_font_size(canvas: Pixels) -> int:
    """The height of a capital letter in pixels. The other dimensions are multiples of it."""
    return max(8, round(math.sqrt(canvas.shape[0] * canvas.shape[1]) / 54))


def draw_caption(canvas: Pixels, text: str, font_size: int, origin: Sequence[int] = (0, 0)) -> None:
    """Draw `text` on a dark panel. `origin`, its top left, is moved to keep it inside `canvas`."""
    margin = font_size // 2
    size = (_measure_text(text, font_size) + 2 * margin, font_size + 2 * margin)
    left, top = np.maximum(0, np.minimum(origin, np.subtract(canvas.shape[1::-1], size))).tolist()
    _darken_panel(canvas, left, top, *size)
    _draw_text(canvas, text, font_size, left + margin, top + margin + font_size)


def draw_count(canvas: Pixels, result: Result) -> None:
    """Draw the count, and its interval if it has one, at the top left."""
    text = f"{result.count:,.0f}"
    text += " person" if text == "1" else " people"
    if result.low is not None:
        text += f" (90%: {result.low:,.0f} to {result.high:,.0f})"
    draw_caption(canvas, text, round(1.4 * get_font_size(canvas)))


def draw_zones(canvas: Pixels, result: Result, zones: Sequence[Zone]) -> None:
    """Outline each zone, and label it with its name and count."""
    if not zones:
        return
    font_size = get_font_size(canvas)
    size = np.subtract(canvas.shape[1::-1], 1)
    outlines = [np.rint(zone.polygon * size).astype(np.int32) for zone in zones]
    thickness = max(1, round(font_size / 7))
    cv2.polylines(canvas, outlines, True, _BLACK, thickness + 2, cv2.LINE_AA)
    cv2.polylines(canvas, outlines, True, _WHITE, thickness, cv2.LINE_AA)
    for index, count in enumerate(compute_zone_counts(zones, result)):
        zone = zones[index]
        name = zone.name if all(map(_has_glyph, zone.name)) else f"Zone {index + 1}"
        if len(name) > _MAX_ZONE_LABEL_LENGTH:
            name = name[: _MAX_ZONE_LABEL_LENGTH - 3] + "..."
        text = f"{name}: {count:,.0f}"
        panel_size = (_measure_text(text, font_size) + font_size, 2 * font_size)
        origin = _find_interior_point(zone) * size - np.divide(panel_size, 2)
        draw_caption(canvas, text, font_size, origin.astype(int).tolist())


def draw_points(canvas: Pixels, result: Result) -> None:
    """Draw a dot at each of `result.points`. The dots are smaller in a denser crowd."""
    assert result.points is not None
    spacing = math.sqrt(canvas.shape[0] * canvas.shape[1] / max(1, len(result.points)))
    radius = max(1, min(get_font_size(canvas) / 3.5, spacing / 9))
    # OpenCV puts integer coordinates at pixel centres.
    points = result.points * np.divide(canvas.shape[1::-1], result.original_size) - 0.5
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)  # `cv2.circle` draws small ones square
    outline = radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for colour, factor in ((_BLACK, 1.4), (_POINT_COLOUR, 0.85)):
        polygons = (points[:, None] + factor * outline) * (1 << _SUBPIXEL_BITS)
        for polygon in np.rint(polygons).astype(np.int32):
            cv2.fillConvexPoly(canvas, polygon, colour, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_legend(canvas: Pixels, title: str, colours: Pixels, ticks: Sequence[str]) -> None:
    """Draw a bar of `colours`, 1 x N x 3, with evenly spaced `ticks`, at the bottom left.

    It is omitted if it would cover more than half of the height, or exceed the width.
    """
    font_size = max(8, round(0.85 * get_font_size(canvas)))
    margin = round(0.6 * font_size)
    bar_width = _measure_text(title, font_size)
    width, height = bar_width + 2 * margin, 3 * font_size + 4 * margin
    if width > canvas.shape[1] or 2 * height > canvas.shape[0]:
        return
    top = canvas.shape[0] - height
    _darken_panel(canvas, 0, top, width, height)
    _draw_text(canvas, title, font_size, margin, top + margin + font_size)
    bar_top = top + 2 * margin + font_size
    bar = cv2.resize(colours, (bar_width, font_size))
    canvas[bar_top : bar_top + font_size, margin : margin + bar_width] = bar
    for fraction, tick in zip(np.linspace(0, 1, len(ticks)), ticks, strict=True):
        left = margin + round(fraction * (bar_width - _measure_text(tick, font_size)))
        _draw_text(canvas, tick, font_size, left, top + height - margin)


def _find_interior_point(zone: Zone) -> NDArray[np.float64]:
    """Return the point farthest from the outline. A concave zone's centroid may be outside it."""
    corners = np.array(zone.polygon)
    origin, size = corners.min(axis=0), np.ptp(corners, axis=0)
    mask = np.zeros((67, 67), np.uint8)
    cv2.fillPoly(mask, [np.rint((corners - origin) / size * 64 + 1).astype(np.int32)], (1,))
    *_, farthest = cv2.minMaxLoc(cv2.distanceTransform(mask, cv2.DIST_L2, 3))
    return np.asarray(origin + np.subtract(farthest, 1) / 64 * size)


def _has_glyph(character: str) -> bool:
    """OpenCV draws other scripts as question marks."""
    return character.isascii() or unicodedata.name(character, "").startswith(("LATIN", "CYRILLIC"))


def _darken_panel(canvas: Pixels, left: int, top: int, width: int, height: int) -> None:
    panel = canvas[top : top + height, left : left + width]
    panel[:] = panel * _PANEL_BRIGHTNESS


def _get_font_parameters(font_size: int) -> tuple[float, int]:
    """Return OpenCV's font scale and thickness."""
    return font_size / 21, max(1, round(font_size / 12))


def _measure_text(text: str, font_size: int) -> int:
    return int(cv2.getTextSize(text, _FONT, *_get_font_parameters(font_size))[0][0])


def _draw_text(canvas: Pixels, text: str, font_size: int, left: int, baseline: int) -> None:
    scale, thickness = _get_font_parameters(font_size)
    cv2.putText(canvas, text, (left, baseline), _FONT, scale, _WHITE, thickness, cv2.LINE_AA)
