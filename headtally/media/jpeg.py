"""JPEG decoding that rejects a file with missing pixels, and accepts every complete one.

libjpeg reports only its first warning, so a harmless one, which cameras cause routinely, hides a
later one about truncation. It reports nothing if whole scans are missing. The marker syntax is that
of ITU-T T.81, annex B.
"""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, field

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

_DHT, _SOI, _EOI, _SOS = 0xC4, 0xD8, 0xD9, 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {_DHT, 0xC8, 0xCC}
_END_MARKER = b"\xff\xd9"
# Any marker but TEM and the restart markers, which have no segment.
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_DATA_LOSS_WARNING = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.I)
_LEFTOVER_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(?:d[0-79a]|c4)")
_MIN_FILL_BYTES = 32
_ZERO_RUN = re.compile(rb"\x00{%d}[^\x00\xff]" % _MIN_FILL_BYTES)  # followed by more data
# Arbitrary entropy-coded data, with no 0xFF byte.
_FILLER = bytes(range(37, 255, 7))


@dataclass
class _Layout:
    scans: list[tuple[int, int]] = field(default_factory=list)
    """The start and end offset of each scan's entropy-coded data."""
    missing_coefficients: dict[int, set[int]] = field(default_factory=dict)
    """By component: the coefficients whose least significant bit is in no scan."""
    frame_marker: int = 0
    zero_code_ends_block: bool = False
    """Whether the all-zero code of AC table 0 is "end of block". In the standard table it isn't."""
    has_end_marker: bool = False

    def is_complete(self) -> bool:
        return bool(self.scans) and not any(self.missing_coefficients.values())


def decode_jpeg(data: bytes, is_cmyk: bool) -> NDArray[np.uint8]:
    """Return H x W x 3 RGB pixels. Raises `ValueError` or `OSError` if part of them is lost."""
    layout = _parse_layout(data)
    if not layout.is_complete():
        raise ValueError("a scan is missing")
    is_arithmetic = layout.frame_marker > 0xC8  # its decoder cannot detect the end of the data
    if not layout.has_end_marker:
        if is_arithmetic:
            raise ValueError("the end marker is missing")
        data = data[: layout.scans[-1][1]] + _END_MARKER
    _check_for_blanked_data(data, layout)
    try:
        pixels = simplejpeg.decode_jpeg(data, "CMYK" if is_cmyk else "RGB", strict=True)
    except ValueError as warning:
        if _DATA_LOSS_WARNING.search(str(warning)):
            raise
        pixels = _decode_leniently(data)
        if not is_arithmetic:
            _check_scans(data, layout, pixels, str(warning))
        return pixels
    # Pillow knows when CMYK is stored inverted.
    return _decode_leniently(data) if is_cmyk else np.asarray(pixels, np.uint8)


def _parse_layout(data: bytes) -> _Layout:
    layout, position = _Layout(), 2
    while match := _SEGMENT_MARKER.search(data, position):
        marker, start = match[0][1], match.end()
        if marker in (_SOI, _EOI) or layout.is_complete():
            layout.has_end_marker = marker == _EOI
            break
        position = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        if marker in _FRAME_MARKERS:
            layout.frame_marker = marker
            components = data[start + 8 : position : 3]
            layout.missing_coefficients = {each: set(range(64)) for each in components}
        elif marker == _DHT and not layout.scans:
            _parse_huffman_tables(data[start + 2 : position], layout)
        elif marker == _SOS and start + 7 < position <= len(data):
            first, last, approximation = data[position - 3 : position]
            if layout.frame_marker & 3 != 2:  # libjpeg ignores these three unless it is progressive
                first, last, approximation = 0, 63, 0
            for component in data[start + 3 : position - 3 : 2]:
                if approximation & 15 == 0 and component in layout.missing_coefficients:
                    layout.missing_coefficients[component] -= set(range(first, last + 1))
            following = _SEGMENT_MARKER.search(data, position)
            end = following.start() if following else len(data)
            layout.scans.append((position, end))
            position = end
    return layout


def _parse_huffman_tables(segment: bytes, layout: _Layout) -> None:
    offset = 0
    while offset + 17 < len(segment):  # class and id, 16 code counts, then symbols in code order
        if segment[offset] == 0x10:
            layout.zero_code_ends_block = segment[offset + 17] == 0
        offset += 17 + sum(segment[offset + 1 : offset + 17])


def _decode_leniently(data: bytes) -> NDArray[np.uint8]:
    """Pillow ignores all of libjpeg's warnings."""
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _check_for_blanked_data(data: bytes, layout: _Layout) -> None:
    """Zeros that overwrote part of a scan decode as valid blocks, often with no warning.

    Unless the all-zero code ends a block, as it does in a flat image with optimised tables, a run
    of zeros is dozens of consecutive identical coefficients, which no real image has.
    """
    if layout.zero_code_ends_block or len(layout.scans) > 1 or layout.frame_marker > 0xC1:
        return
    start, end = layout.scans[0]
    # `find` is much faster than the pattern.
    offset = data.find(bytes(_MIN_FILL_BYTES), start, end)
    if offset >= 0 and _ZERO_RUN.search(data, offset, end):
        raise ValueError("part of the scan is overwritten with zeros")


def _check_scans(data: bytes, layout: _Layout, pixels: NDArray[np.uint8], warning: str) -> None:
    """Decode again with filler after every entropy-coded segment.

    The decoder skips the filler after a complete segment, so `pixels` change only if it ran out of
    data in one.
    """
    parts, all_segments, position = [], [], 0
    for start, end in layout.scans:
        split = _RESTART_MARKER.split(data[start:end])
        segments = [segment.rstrip(b"\xff") for segment in split[::2]]  # 0xFF may pad a marker
        if [marker[0] for marker in split[1::2]] != [0xD0 + n % 8 for n in range(len(split) // 2)]:
            raise ValueError("a restart interval is missing")
        all_segments += segments
        if end == layout.scans[-1][1]:
            segments[-1] = _strip_zero_fill(segments[-1])
        parts.append(data[position:start])
        # This adds one more restart interval, in case the scan was truncated between two.
        for index, segment in enumerate(segments):
            parts += [segment, _FILLER, bytes([0xFF, 0xD0 + index % 8])]
        parts.append(_FILLER)
        position = end
    # In a progressive scan, zeros are evidence of blanking only together with unread data.
    is_blanked = len(layout.scans) > 1 and any(map(_ZERO_RUN.search, all_segments))
    if is_blanked and _has_unread_data(all_segments, warning):
        raise ValueError(warning)
    if not np.array_equal(pixels, _decode_leniently(b"".join([*parts, data[position:]]))):
        raise ValueError("premature end of a scan")


def _has_unread_data(segments: list[bytes], warning: str) -> bool:
    """Whether libjpeg skipped bytes at the end of a segment that are too varied to be padding."""
    if not (match := _LEFTOVER_WARNING.search(warning)):
        return False
    length = int(match[1])
    return all(len(set(segment[-length:])) > 8 for segment in segments if len(segment) >= length)


def _strip_zero_fill(segment: bytes) -> bytes:
    """Remove the zeros that fill a fixed-size buffer, since they would decode as valid blocks."""
    length = len(segment.rstrip(b"\0"))
    if len(segment) - length < _MIN_FILL_BYTES:
        return segment
    return segment[: length + 2]  # the data itself can end with a zero byte or two
