"""Verification that each H.265 slice is decoded exactly to its end.

FFmpeg's H.265 decoder reports neither reading past the end of a truncated slice, nor stopping
early after corrupt data. Both are found by decoding again with altered bytes.
"""

from __future__ import annotations

import zlib
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from headtally.media.frames.bitstream import START_CODE, is_hevc_slice

_FILLER = bytes(range(1, 256, 7)) * 2
_KEY_FRAME_TYPES, _PARAMETER_SET_TYPES = range(16, 22), range(32, 35)  # NAL unit types
_FIRST_IGNORED_TYPE = 38  # filler data and SEI, whose syntax errors are harmless
_MIN_TAIL_SIZE = 256  # bytes; fewer may code only chroma, or only the cropped margin
_MAX_PROBED_SLICES = 4
_MAX_PENDING_FRAMES = 64


class HevcVerifier:
    """Receives the same packets as the main decoder, and checks its frames."""

    def __init__(self) -> None:
        self._codec, self._key_frame_codec = _create_codec(), _create_codec()
        self._checksums: dict[int | None, int] = {}
        self._altered_checksums: dict[int | None, set[int]] = {}

    def decode_units(self, units: list[bytes], packet_index: int) -> bool:
        """Decode with filler after each slice, and return whether that succeeds.

        An intact slice is never read that far, so the filler changes only a truncated frame.
        """
        units = [unit for unit in units if unit[0] >> 1 < _FIRST_IGNORED_TYPE]
        for table in (self._checksums, self._altered_checksums):
            table.pop(packet_index - _MAX_PENDING_FRAMES, None)
        for unit in units:
            if unit[0] >> 1 in _PARAMETER_SET_TYPES:
                self._load_parameter_set(unit)
        units = [unit for unit in units if unit[0] >> 1 not in _PARAMETER_SET_TYPES]
        self._altered_checksums[packet_index] = self._decode_with_altered_tails(units)
        padded_units = [unit + _FILLER if is_hevc_slice(unit) else unit for unit in units]
        return not units or self._decode_packet(_build_packet(padded_units, packet_index))

    def flush(self) -> None:
        self._decode_packet(None)
        self._codec.flush_buffers()

    def matches(self, image: av.VideoFrame) -> bool:
        """Whether the main decoder's `image`, with its packet index as `pts`, passes both tests."""
        checksum = self._checksums.pop(image.pts, None)
        if checksum in self._altered_checksums.pop(image.pts, ()):
            return False
        return checksum is None or checksum == _compute_luma_checksum(image)

    def _load_parameter_set(self, unit: bytes) -> None:
        """Ignore errors: cameras write invalid sets that no slice needs."""
        self._decode_packet(_build_packet([unit], -1))
        with suppress(av.FFmpegError):
            self._key_frame_codec.decode(_build_packet([unit], -1))

    def _decode_packet(self, packet: av.Packet[Any] | None) -> bool:
        try:
            images = self._codec.decode(packet)
        except av.FFmpegError:
            return False
        self._checksums.update((image.pts, _compute_luma_checksum(image)) for image in images)
        return True

    def _decode_with_altered_tails(self, units: list[bytes]) -> set[int]:
        """Return a key frame's checksums, with the last 3% of one slice replaced in each.

        If the frame stays the same, the decoder stopped early. Other frames cannot be decoded
        twice, because they change the decoder's state.
        """
        slices = [unit for unit in units if unit[0] >> 1 in _KEY_FRAME_TYPES]
        checksums: set[int] = set()
        for index, unit in enumerate(slices[:_MAX_PROBED_SLICES]):
            tail_size = max(_MIN_TAIL_SIZE, len(unit) // 32)
            is_padded = len(set(unit[-16:])) < 8  # a constant-bit-rate encoder adds unread bytes
            if is_padded or len(unit) < 4 * tail_size:
                continue
            altered = unit[:-tail_size] + (_FILLER * tail_size)[:tail_size]
            altered_slices = [*slices[:index], altered, *slices[index + 1 :]]
            try:
                packet = _build_packet(altered_slices, 0)
                images = self._key_frame_codec.decode(packet) + self._key_frame_codec.decode(None)
            except av.FFmpegError:  # the altered bytes were read
                images = []
            self._key_frame_codec.flush_buffers()
            checksums.update(map(_compute_luma_checksum, images))
        return checksums


def _create_codec() -> VideoCodecContext:
    codec = av.CodecContext.create("hevc", "r")
    codec.thread_count, codec.options = 1, {"err_detect": "explode"}
    return codec


def _build_packet(units: list[bytes], pts: int) -> av.Packet[Any]:
    data = b"".join(START_CODE + unit for unit in units)
    packet: av.Packet[Any] = av.Packet(len(data))  # with the padding that FFmpeg requires
    packet.update(data)
    packet.pts = pts
    return packet


def _compute_luma_checksum(image: av.VideoFrame) -> int:
    plane, sample_size = image.planes[0], 1 + (image.format.components[0].bits > 8)
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
    return zlib.crc32(rows[::4, : plane.width * sample_size].tobytes())  # blocks have 4+ rows
