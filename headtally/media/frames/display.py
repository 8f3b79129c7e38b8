"""Conversion of a decoded frame to the image that a player displays, for files and cameras."""

from __future__ import annotations

from fractions import Fraction
from functools import cache

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from numpy.typing import NDArray

from headtally.errors import InputError
from headtally.media.aspect import MAX_ASPECT, apply_aspect
from headtally.media.frames.decoder import DecodedFrame
from headtally.media.images import Pixels, decode_image

DAMAGED_FRAME_MESSAGE = "the frame is damaged or cut short"

_JPEG_START = b"\xff\xd8\xff"
_PQ, _HLG = 16, 18  # transfer characteristics, ITU-T H.273
_BT709_PRIMARIES = 1
_REFERENCE_WHITE = 203  # cd/m2, the level of SDR white in an HDR signal
_KNEE = 0.5  # the fraction of reference white above which highlights are compressed
_MAX_LINEAR = 8  # in units of reference white; brighter samples are clipped
_MAX_AVERAGE = 0.18  # a brighter frame is exposed down to middle grey
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def render_frame(frame: DecodedFrame, aspect: Fraction | None = None) -> Pixels:
    """Deinterlace, tone-map, stretch and orient `frame`. Raises `InputError` if it is damaged.

    `aspect` is the ratio of the upright image, and overrides the stream's sample aspect ratio.
    """
    image = frame.image
    if image is None:
        raise InputError(DAMAGED_FRAME_MESSAGE)
    if frame.still_image is not None:
        _check_still_image(frame.still_image, image)
    pixels = _convert_to_rgb(_deinterlace(frame, image) if image.interlaced_frame else image)
    if aspect is None:
        if not Fraction(1, MAX_ASPECT) <= frame.sample_aspect <= MAX_ASPECT:
            raise InputError(f"the sample aspect ratio is {frame.sample_aspect}; set aspect")
        pixels = apply_aspect(pixels, frame.sample_aspect * image.width / image.height)
    return apply_aspect(_apply_display_matrix(pixels, image), aspect)


def _check_still_image(data: bytes, image: av.VideoFrame) -> None:
    """FFmpeg fills the missing part of a JPEG from an earlier frame, while libjpeg reports it."""
    is_lossless_or_12_bit = image.format.name == "bgr24" or image.format.components[0].bits > 8
    if is_lossless_or_12_bit and data.startswith(_JPEG_START):  # libjpeg cannot read these
        return
    try:
        height, width = decode_image(data).pixels.shape[:2]
        if width * height < 0.75 * image.width * image.height:  # one JPEG for each field
            decode_image(data[data.rindex(_JPEG_START, 1) :])
    except (InputError, ValueError) as error:
        raise InputError(DAMAGED_FRAME_MESSAGE) from error


def _deinterlace(frame: DecodedFrame, image: av.VideoFrame) -> av.VideoFrame:
    """Run yadif, which keeps the first field and restores the other from the neighbours."""
    layout = (image.width, image.height, image.format.name)
    inputs = [
        other
        for other in (frame.previous_image, image, frame.next_image)
        if other and (other.width, other.height, other.format.name) == layout
    ]
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{image.width}x{image.height}",
        pix_fmt=image.format.name,
        time_base="1",
        colorspace=str(image.colorspace),
        range=str(image.color_range),
    )
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    for other in (*inputs, None):
        graph.vpush(other)
    return [graph.vpull() for _ in inputs][inputs.index(image)]


def _convert_to_rgb(image: av.VideoFrame) -> Pixels:
    if image.color_trc in (_PQ, _HLG):
        return _tone_map(np.asarray(image.to_ndarray(format="rgb48le"), np.uint16), image)
    components = image.format.components
    if components[0].bits == 16 and (image.format.is_rgb or len(components) == 1):
        import cv2

        # As in a still image, the samples may use only 10 to 14 of the bits.
        samples = image.to_ndarray(format="rgb48le" if image.format.is_rgb else "gray16le")
        samples = np.atleast_3d(samples)[..., ::-1]
        png = cv2.imencode(".png", np.asarray(samples, np.uint16), [cv2.IMWRITE_PNG_COMPRESSION, 0])
        return decode_image(png[1].tobytes()).pixels
    return np.ascontiguousarray(image.to_ndarray(format="rgb24"), np.uint8)


def _tone_map(samples: NDArray[np.uint16], image: av.VideoFrame) -> Pixels:
    """Convert PQ or HLG to SDR with lookup tables.

    PyAV's FFmpeg has no zscale, and swscale needs 4 s of CPU time per stream for its own table.
    """
    import cv2

    linear = np.take(_build_linear_table(image.color_trc), samples)
    if image.color_primaries != _BT709_PRIMARIES:
        linear = np.asarray(cv2.transform(linear, _BT2020_TO_BT709), np.float32)
    average = float(linear[::4, ::4].mean())
    linear *= 65535 / _MAX_LINEAR * _MAX_AVERAGE / max(average, _MAX_AVERAGE)
    return np.take(_build_display_table(), linear.clip(0, 65535).astype(np.uint16))


@cache
def _build_linear_table(transfer: int) -> NDArray[np.float32]:
    """Map 16-bit samples to display light (ITU-R BT.2100), in units of reference white."""
    signal = np.linspace(0, 1, 65536)
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        luminance = 10000 * ratio ** (8192 / 1305)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        luminance = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    return np.asarray(luminance / _REFERENCE_WHITE, np.float32)


@cache
def _build_display_table() -> NDArray[np.uint8]:
    """Map display light to 8 bits: linear up to `_KNEE`, a Reinhard curve above, gamma 2.4."""
    linear = np.linspace(0, _MAX_LINEAR, 65536)
    excess = np.maximum(linear - _KNEE, 0) / (1 - _KNEE)
    compressed = np.minimum(linear, _KNEE) + (1 - _KNEE) * excess / (1 + excess)
    return np.asarray(np.round(255 * compressed ** (1 / 2.4)), np.uint8)


def _apply_display_matrix(pixels: Pixels, image: av.VideoFrame) -> Pixels:
    """Rotate and mirror. The demuxer has already put any scaling into the sample aspect ratio."""
    # `image.side_data` would create a reference cycle, which keeps the frame in memory.
    side_data = SideDataContainer(image).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return pixels
    # Row 0 is the displayed direction of the stored x axis, and row 1 that of the y axis.
    axes = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(np.float64)
    if np.linalg.det(axes) == 0:
        return pixels
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    if np.abs(axes).min() > 0.01:  # not a multiple of 90 degrees; ffmpeg also keeps the size
        import cv2

        height, width = pixels.shape[:2]
        centre = np.array([width - 1, height - 1]) / 2
        transform = np.column_stack([axes.T, centre - axes.T @ centre])
        return np.asarray(cv2.warpAffine(pixels, transform, (width, height)), np.uint8)
    if abs(axes[0, 0]) < 0.5:
        pixels, axes = pixels.transpose(1, 0, 2), axes[::-1]
    return np.ascontiguousarray(pixels[:: round(axes[1, 1]), :: round(axes[0, 0])])
