"""Truncated JPEG files are rejected, and complete ones accepted, whatever else libjpeg reports."""

import io
import random
import re

import numpy as np
import pytest
from PIL import Image

from headtally import InputError
from headtally.media.images import read_image
from headtally.media.synthetic import draw_crowd

END = b"\xff\xd9"
ENCODINGS = {
    "baseline": ("RGB", {}),
    "optimised": ("RGB", {"optimize": True, "subsampling": 0}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 3}),
    "progressive restarts": ("RGB", {"progressive": True, "restart_marker_rows": 1}),
}


def encode_jpeg(encoding, seed=0, image=None):
    mode, options = ENCODINGS[encoding]
    file = io.BytesIO()
    Image.fromarray(draw_crowd(96, 64, seed) if image is None else image).convert(mode).save(
        file, "JPEG", **options
    )
    return file.getvalue()


def get_scan_offset(data):
    start = data.index(b"\xff\xda") + 2
    return start + int.from_bytes(data[start : start + 2], "big")


def zero_scan_parameters(data):
    offset = get_scan_offset(data)
    return data if b"\xff\xc2" in data[:offset] else data[: offset - 3] + bytes(3) + data[offset:]


QUIRKS = {
    "none": lambda data: data,
    "header padding": lambda data: data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "JFIF version": lambda data: data.replace(b"JFIF\0\x01", b"JFIF\0\x03", 1),
    "scan parameters": zero_scan_parameters,
    "restart padding": lambda data: re.sub(rb"(\xff[\xd0-\xd7])", bytes(12) + rb"\1", data),
}
ENDINGS = {
    "end marker": END,
    "nothing": b"",
    "half a marker": b"\xff",
    "zeros": bytes(4000),
    "zeros and end marker": bytes(4000) + END,
    "next frame": encode_jpeg("baseline", 1),
}


def is_rejected(data):
    try:
        read_image(data)
    except InputError:
        return True
    return False


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_complete_jpeg_is_decoded(encoding, quirk):
    # Flat areas give long runs of zero bytes with optimised tables.
    letterboxed = np.pad(draw_crowd(96, 64), ((160, 160), (80, 80), (0, 0)))
    for data in (encode_jpeg(encoding), encode_jpeg(encoding, image=letterboxed)):
        expected = read_image(data)
        for ending in (*ENDINGS.values(), bytes(range(1, 90)) + END + b"trailer"):
            pixels = read_image(QUIRKS[quirk](data)[:-2] + ending)
            assert np.abs(pixels - expected.astype(int)).mean() < 2


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_truncation_is_rejected(encoding, quirk):
    data, rng = QUIRKS[quirk](encode_jpeg(encoding)), random.Random(0)
    markers = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    lengths = rng.sample(range(markers[0], len(data) - 4), 8) + rng.sample(
        markers, min(4, len(markers))
    )
    accepted = [
        (length, name)
        for length in lengths
        for name, ending in ENDINGS.items()
        if not is_rejected(data[:length] + ending)
    ]
    assert accepted == []


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("is_blanked", "min_share"), [(False, 0.85), (True, 0.6)])
def test_most_damage_inside_a_scan_is_rejected(encoding, is_blanked, min_share):
    """JPEG has no checksum, so damage is invisible if it leaves the number of blocks unchanged."""
    data, rng = encode_jpeg(encoding), random.Random(0)
    rejected = []
    for _ in range(50):
        length = rng.randrange(32, 256)
        start = rng.randrange(get_scan_offset(data), len(data) - 2 - length)
        replacement = bytes(length * is_blanked)
        rejected.append(is_rejected(data[:start] + replacement + data[start + length :]))
    has_standard_tables = encoding in ("baseline", "grey", "cmyk")
    assert np.mean(rejected) >= (0.98 if is_blanked and has_standard_tables else min_share)
