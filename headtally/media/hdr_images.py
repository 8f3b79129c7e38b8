"""Detects PQ and HLG still images, and tone-maps them as the frames of a video are."""

from __future__ import annotations

import os
from fractions import Fraction
from typing import IO

import numpy as np
from numpy.typing import NDArray

_HDR_TRANSFERS = (16, 18)  # PQ and HLG, ITU-T H.273


def convert_hdr_image(
    pixels: NDArray[np.uint8], image_format: str | None, file: IO[bytes]
) -> NDArray[np.uint8]:
    """Convert RGB `pixels` to SDR if `file` declares PQ or HLG. Otherwise return them unchanged."""
    if image_format == "PNG":
        primaries, transfer = _read_png_colour_space(file)
    elif image_format in ("HEIF", "AVIF"):
        primaries, transfer = _read_heif_colour_space(file)
    else:
        return pixels
    if transfer not in _HDR_TRANSFERS:
        return pixels
    import av

    from headtally.media.frames.decoder import DecodedFrame
    from headtally.media.frames.display import render_frame

    frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint16) * np.uint16(257), "rgb48le")
    frame.color_primaries, frame.color_trc = primaries, transfer
    return render_frame(DecodedFrame(frame, None, 0, sample_aspect=Fraction(1), still_image=None))


def _read_png_colour_space(file: IO[bytes]) -> tuple[int, int]:
    """Return the primaries and the transfer of the cICP chunk, which Pillow does not expose."""
    file.seek(8)
    while len(chunk := file.read(10)) == 10 and chunk[4:8] != b"IDAT":
        if chunk[4:8] == b"cICP":
            return chunk[8], chunk[9]
        file.seek(int.from_bytes(chunk[:4], "big") + 2, os.SEEK_CUR)
    return 0, 0


def _read_heif_colour_space(file: IO[bytes]) -> tuple[int, int]:
    """Return the primaries and the transfer of the primary image. libheif parses AVIF too."""
    from pi_heif import open_heif

    file.seek(0)
    profile = open_heif(file).info.get("nclx_profile", {})
    return profile.get("color_primaries", 0), profile.get("transfer_characteristics", 0)
