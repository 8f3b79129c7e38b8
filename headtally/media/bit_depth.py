"""Reduces 16-bit samples to 8 bits. Machine-vision cameras use only the low 10 to 14 of them."""

from __future__ import annotations

from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    TiffImageFile,
)

from headtally.errors import InputError

_MAX_SAMPLE_VALUE = 281  # a TIFF tag
_WHITE_IS_ZERO = 0
_FORMATS_WITH_16_BIT_COLOUR = ("PNG", "TIFF", "PPM", "JPEG2000")
_UNSUPPORTED_LAYOUT_MESSAGE = (
    "this sample layout cannot be read at a bit depth of 16; save the image with 8 bits"
)


def reduce_to_8_bits(image: Image.Image, file: IO[bytes]) -> tuple[Image.Image, str | None]:
    """Return an 8-bit image, and a warning if its bit depth had to be inferred.

    `image` was opened from `file`, and is not loaded yet.
    """
    # Pillow scales a PPM by the maximum in its header, unless that is 65535.
    arguments = getattr(image, "tile", [])[0].args if image.format == "PPM" else None
    is_scaled = isinstance(arguments, tuple) and arguments[-1] != 65535
    is_grey = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if is_grey:
        samples = np.asarray(image).astype(np.uint16)
    elif image.mode in ("I", "F"):
        raise InputError(
            "signed and 32-bit samples have no defined brightness; save 8 or 16 unsigned bits"
        )
    elif not is_scaled and (colour_samples := _read_dark_colour_samples(image, file)) is not None:
        samples = colour_samples
    else:
        return image, None
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    colours = samples if is_grey else samples[..., :3]
    peak, warning = int(colours.max()), None
    stated_maximum = int(np.max(tags.get(_MAX_SAMPLE_VALUE, 0)))
    if tags.get(BITSPERSAMPLE) == (12,):
        depth = 12
    elif stated_maximum >= max(peak, 255) and stated_maximum & (stated_maximum + 1) == 0:
        depth = stated_maximum.bit_length()
    elif is_scaled or peak >= 1 << 14 or not (colours % 257).any() or not (colours % 256).any():
        depth = 16  # the last two are dark 8-bit images that were saved with 16 bits
    else:
        depth = max(8, peak.bit_length() + peak.bit_length() % 2)
        warning = (
            f"no 16-bit sample exceeds {peak}, so the bit depth was taken to be {depth}; "
            "if this is a dark 16-bit image, it was brightened"
        )
    reduced = np.minimum(samples >> (depth - 8), 255).astype(np.uint8)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        reduced = 255 - reduced
    return Image.fromarray(reduced), warning


def _read_dark_colour_samples(image: Image.Image, file: IO[bytes]) -> NDArray[np.uint16] | None:
    """Return the RGB(A) samples if they have 16 bits and use at most 14.

    Pillow keeps only the high byte of colour samples, so OpenCV decodes these again.
    """
    if image.format not in _FORMATS_WITH_16_BIT_COLOUR or image.mode not in ("RGB", "RGBA"):
        return None
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    is_16_bit_tiff = 16 in tags.get(BITSPERSAMPLE, ())
    # Pillow 11 reads the uncompressed planes of such a file as if they had 8 bits.
    if is_16_bit_tiff and any(tile.args[0] == "R" for tile in getattr(image, "tile", [])):
        raise InputError(_UNSUPPORTED_LAYOUT_MESSAGE)
    if np.reshape(image.histogram(), (-1, 256))[:3, 65:].any():
        return None
    if is_16_bit_tiff and tags.get(PLANAR_CONFIGURATION) == 2:  # OpenCV misreads separate planes
        raise InputError(_UNSUPPORTED_LAYOUT_MESSAGE)
    import cv2

    file.seek(0)
    decoded = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None or decoded.dtype != np.uint16 or decoded.ndim != 3:
        if is_16_bit_tiff:
            raise InputError(_UNSUPPORTED_LAYOUT_MESSAGE)
        return None
    samples = np.asarray(decoded[..., [2, 1, 0, 3][: len(image.mode)]], np.uint16)
    high_bytes = np.asarray(image, np.int16)
    if samples.shape != high_bytes.shape or np.abs((samples >> 8) - high_bytes).max() > 1:
        raise InputError(_UNSUPPORTED_LAYOUT_MESSAGE)
    return samples
