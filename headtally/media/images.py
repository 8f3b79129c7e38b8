"""Decodes any still image to the pixels that a viewer displays, for training and counting alike.

libjpeg-turbo (through simplejpeg) decodes JPEG, because it is the fastest and reports damage.
Pillow reads the headers and decodes the other formats, HEIC through libheif.
"""

from __future__ import annotations

import io
import logging
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from headtally.errors import InputError
from headtally.media.jpeg import decode_jpeg

Pixels: TypeAlias = NDArray[np.uint8]
"""H x W x 3, RGB, upright."""
Source: TypeAlias = str | os.PathLike[str] | bytes | Pixels

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff"}
    | {".bmp", ".heic", ".heif", ".hif", ".avif", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
MAX_PIXELS = 250_000_000

# Pillow has one limit for the whole process, and its default rejects a 200-megapixel phone image.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

_TOO_LARGE_MESSAGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels; shrink it"
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM")
_VIDEO_BRANDS = (b"iso", b"mp4", b"qt", b"avc1", b"3g", b"M4V")  # HEIF has the same container
_ORIENTATION_TAG, _SUBFILE_TYPE_TAG = 0x0112, 254
_CAMERA_RAW_TAGS = (50706, 50752)  # DNGVersion, and Canon's CR2 slices

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class DecodedImage:
    pixels: Pixels
    warning: str | None = None
    """An assumption that decoding had to make."""


def decode_image(source: Source) -> DecodedImage:
    """Decode a path or a file's bytes, or validate an array. Raises `InputError`."""
    if isinstance(source, np.ndarray):
        _check_array(source)
        return DecodedImage(source)
    if not isinstance(source, str | os.PathLike | bytes):
        type_name = type(source).__name__
        raise InputError(f"expected a path, bytes or an RGB uint8 array, got {type_name}")
    with open_image(source) as (image, file):
        if image.format in ("JPEG", "MPO"):
            file.seek(0)
            pixels, warning = decode_jpeg(file.read(), image.mode == "CMYK"), None
        else:
            from headtally.media.bit_depth import reduce_to_8_bits
            from headtally.media.hdr_images import convert_hdr_image

            reduced, warning = reduce_to_8_bits(image, file)
            pixels = convert_hdr_image(_convert_to_rgb(reduced), image.format, file)
        return DecodedImage(_apply_orientation(pixels, _get_orientation(image)), warning)


def read_image(source: Source) -> Pixels:
    """Return the pixels of `decode_image`, and log its warning."""
    decoded = decode_image(source)
    if decoded.warning:
        name = source if isinstance(source, str | os.PathLike) else "image"
        log.warning("%s: %s", name, decoded.warning)
    return decoded.pixels


def read_image_size(source: Path | bytes) -> tuple[int, int]:
    """Return the displayed width and height, from the header."""
    with open_image(source) as (image, _):
        width, height = image.size
        # Pillow applies a TIFF's orientation itself, also to `size`.
        is_transposed = image.format != "TIFF" and _get_orientation(image) >= 5
        return (height, width) if is_transposed else (width, height)


def read_pixel_count(source: Path | bytes) -> int:
    """Read only the header, whereas `read_image_size` decodes a PNG to find its orientation."""
    with open_image(source) as (image, _):
        return image.width * image.height


def get_file_error(path: str | os.PathLike[str]) -> str | None:
    """Return why `path` must not be opened, if so. Opening a FIFO, for one, blocks forever."""
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        return error.strerror
    if stat.S_ISREG(mode) or stat.S_ISDIR(mode):  # opening a directory fails with its own reason
        return None
    return "not a regular file, but a FIFO, socket or device"


def resize_image(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resample without aliasing."""
    import cv2  # takes 0.1 s to import, and most runs never resize

    _check_size(width, height)
    method = cv2.INTER_AREA if width < pixels.shape[1] else cv2.INTER_LINEAR
    resized = np.empty((height, width, *pixels.shape[2:]), np.uint8)  # OpenCV has no MemoryError
    return np.asarray(cv2.resize(pixels, (width, height), resized, interpolation=method), np.uint8)


def shrink_image(pixels: Pixels, max_side: int, *, lanczos: bool = False) -> Pixels:
    """Downscale so that no side exceeds `max_side`, by area averaging or the sharper Lanczos."""
    if lanczos:
        image = Image.fromarray(pixels)
        image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
        return np.asarray(image)
    scale = min(1, max_side / max(pixels.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    return resize_image(pixels, width, height)


@contextmanager
def open_image(source: str | os.PathLike[str] | bytes) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    """Parse the header. Decoder errors inside the block also become `InputError`."""
    try:
        if not isinstance(source, bytes) and (reason := get_file_error(source)):
            raise InputError(reason)
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            image = _parse_header(file)
            _check_size(*image.size)
            yield image, file
    except UnidentifiedImageError as error:
        raise InputError(
            "not a JPEG, PNG, WebP, TIFF, BMP, HEIC, AVIF, JPEG 2000 or PPM image; convert it"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is {_TOO_LARGE_MESSAGE}") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        reason = getattr(error, "strerror", None) or f"the image is damaged or cut short: {error}"
        raise InputError(reason.strip()) from error


def _parse_header(file: IO[bytes]) -> Image.Image:
    if not (signature := file.read(12)):
        raise InputError("the file is empty")
    try:
        image = Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if signature[4:8] != b"ftyp":
            raise
        if signature[8:].startswith(_VIDEO_BRANDS):
            raise InputError("this is a video, not an image") from None
        from pi_heif import HeifImageFile

        file.seek(0)
        return cast(Image.Image, HeifImageFile(file))
    # A camera's raw file is a TIFF whose first image is a small preview or undeveloped sensor data.
    tags = getattr(image, "tag_v2", {})
    is_preview = tags.get(_SUBFILE_TYPE_TAG) in (1, 3)
    is_cr2 = image.format == "TIFF" and signature[8:10] == b"CR"
    if is_preview or is_cr2 or any(tag in tags for tag in _CAMERA_RAW_TAGS):
        raise InputError("a camera raw file or a preview cannot be counted; export it as a JPEG")
    return image


def _convert_to_rgb(image: Image.Image) -> Pixels:
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _get_orientation(image: Image.Image) -> int:
    value = image.getexif().get(_ORIENTATION_TAG)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _check_array(array: Pixels) -> None:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or array.size == 0:
        raise InputError(
            f"expected an H x W x 3 RGB array of uint8, got shape {array.shape} of {array.dtype}"
        )
    _check_size(array.shape[1], array.shape[0])


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width}x{height} is {_TOO_LARGE_MESSAGE}")
