"""Reading of video files, and writing of overlay videos."""

from __future__ import annotations

import logging
import math
import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer, OutputContainer
from av.video.stream import VideoStream

from headtally.errors import HeadtallyError, InputError
from headtally.files import replace_atomically
from headtally.media.frames.decoder import (
    DecodedFrame,
    Decoder,
    demux_packets,
    get_sample_aspect,
    get_video_stream,
)
from headtally.media.frames.display import render_frame
from headtally.media.frames.segments import UnpredictableStreamError, split_into_segments
from headtally.media.frames.sparse import decode_selected_frames
from headtally.media.images import Pixels

# Without these limits, a playlist with a video's suffix would make FFmpeg open whatever it lists.
INPUT_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": (
        "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,h264,hevc,dhav,"
        "mjpeg,jpeg_pipe,mpjpeg,mxf,ogg,m4v,vvc,wtv,gxf,dv,rm,nut,yuv4mpegpipe,ivf,obu,av1"
    ),
}
_MILLISECOND = Fraction(1, 1000)
_MAX_BOUNDARY_SIZE = 80  # bytes, with the dashes and line breaks
_MAX_TIMESTAMP_GAP = 10  # seconds; the default of ffmpeg's -dts_delta_threshold

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class VideoFrame:
    index: int
    time: float | None
    """Seconds since the first frame."""
    pixels: Pixels | None = None
    error: str | None = None


def read_frames(
    path: str, every: float = 0, first: int = 0, *, aspect: Fraction | None = None
) -> Iterator[VideoFrame]:
    """Yield the first frame of each `every` seconds (all frames for 0), from the index `first`.

    `aspect` overrides the display aspect ratio. A damaged frame has an `error` and no pixels. If
    the video cannot be read to its end, a final frame without a time gives the reason.

    With `every`, frames that no yielded frame depends on are not decoded, if the stream allows.
    """
    read = partial(_read_frames, path, aspect, _select_accelerator(path), every)
    if every:
        try:
            for frame in read(first, is_sparse=True):
                first = frame.index + 1
                yield frame
            return
        except UnpredictableStreamError as error:
            log.debug("%s: decoding every frame, because %s", path, error)
    yield from read(first, is_sparse=False)


class VideoWriter:
    """H.264 in MP4, at the size of the first frame, with a timestamp for each frame."""

    def __init__(self, container: OutputContainer) -> None:
        self._container, self._last_pts = container, -1
        self._stream: VideoStream | None = None

    def write(self, pixels: Pixels, time: float) -> None:
        if self._stream is None:
            options = {"preset": "veryfast", "bf": "0"}
            self._stream = self._container.add_stream("h264", options=options)
            codec = self._stream.codec_context
            codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])
            codec.pix_fmt, codec.time_base = "yuv420p", _MILLISECOND
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame.pts = self._last_pts = max(round(time * 1000), self._last_pts + 1)
        frame.time_base = _MILLISECOND
        self._container.mux(self._stream.encode(frame))

    def flush(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())


@contextmanager
def open_video_writer(path: Path) -> Iterator[VideoWriter]:
    """At least one frame must be written."""
    with (
        replace_atomically(path) as temporary,
        av.open(f"file:{temporary}", "w", "mp4") as container,
    ):
        writer = VideoWriter(container)
        yield writer
        writer.flush()


def _select_accelerator(path: str) -> HWAccel | None:
    """Return the `HEADTALLY_HWACCEL` device, if it decodes the first frame as the CPU does."""
    if not (device_type := os.environ.get("HEADTALLY_HWACCEL")):
        return None
    if device_type not in hwdevices_available():
        choices = ", ".join(hwdevices_available())
        raise HeadtallyError(f"HEADTALLY_HWACCEL is {device_type!r}; choose {choices}, or unset it")
    accelerator = HWAccel(device_type, allow_software_fallback=False)
    try:
        expected, actual = (
            next(_read_frames(path, None, each, 0, 0, is_sparse=False))
            for each in (None, accelerator)
        )
    except RuntimeError as error:  # the device does not support the codec
        reason = str(error)
    else:
        reason = actual.error or expected.error or "its pixels differ"
        if (
            actual.pixels is not None
            and expected.pixels is not None
            and np.array_equal(actual.pixels, expected.pixels)
        ):
            return accelerator
    log.warning("%s: decoding on the CPU, because %s failed: %s", path, device_type, reason)
    return None


def _read_frames(
    path: str,
    aspect: Fraction | None,
    accelerator: HWAccel | None,
    every: float,
    first: int,
    is_sparse: bool,
) -> Iterator[VideoFrame]:
    frame_count = 0
    try:
        with ExitStack() as stack:

            def open_stream() -> tuple[InputContainer, VideoStream]:
                container = av.open(f"file:{path}", "r", options=INPUT_OPTIONS, hwaccel=accelerator)
                return stack.enter_context(container), get_video_stream(container)

            def create_decoder() -> Decoder:
                # Only a stream's own codec context has the container's colours and rotation.
                _, stream = open_stream()
                return Decoder(stream.codec_context, get_sample_aspect(stream))

            container, stream = open_stream()
            sampler = _FrameSampler(container, stream, every, first)
            if is_sparse:
                segments = split_into_segments(
                    stream.codec_context, _read_packets(container, stream)
                )
                frames = decode_selected_frames(segments, copy(sampler).advance, create_decoder)
            else:
                frames = _decode_file(container, stream)
            with closing(frames):
                for frame in frames:
                    if sampler.advance(frame):
                        yield _render_frame(frame, frame_count, round(sampler.time, 3), aspect)
                    frame_count += 1
        if frame_count == 0:
            raise InputError("the video has no frame that can be decoded")
    except (av.FFmpegError, InputError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, ValueError | EOFError):
            reason = f"not a video, or one that is damaged or cut short: {reason}"
        if frame_count >= first:
            yield VideoFrame(frame_count, None, error=reason)


def _render_frame(
    frame: DecodedFrame, index: int, time: float, aspect: Fraction | None
) -> VideoFrame:
    try:
        return VideoFrame(index, time, render_frame(frame, aspect))
    except InputError as error:
        return VideoFrame(index, time, error=str(error))


class _FrameSampler:
    """Selects the first frame of each `every` seconds, from the index `first`.

    It converts timestamps to rising times from 0, bridging discontinuities as a player does.
    """

    def __init__(
        self, container: InputContainer, stream: VideoStream, every: float, first: int
    ) -> None:
        self._every, self._first = every, first
        self._frame_duration = _get_frame_duration(stream)
        self._max_gap = math.inf
        if container.format.flags & av.format.Flags.ts_discont.value:  # MPEG-TS, MPEG-PS and Ogg
            self._max_gap = max(_MAX_TIMESTAMP_GAP, 4 * self._frame_duration)
        self.time = -self._frame_duration
        """That of the last frame passed to `advance`, in seconds."""
        self._offset = math.nan
        self._index = self._interval = -1

    def advance(self, frame: DecodedFrame) -> bool:
        """Return whether `frame`, which follows the frame of the previous call, is selected."""
        step, timestamp = self._frame_duration, frame.timestamp
        if timestamp is not None:  # raw H.264 and H.265 streams have none
            elapsed = timestamp + self._offset - self.time
            # A damaged frame may be output late, which must not shift the frames after it.
            tolerance = _MAX_TIMESTAMP_GAP if frame.image is None else step / 2
            if -tolerance < elapsed <= self._max_gap:
                step = max(elapsed, float(_MILLISECOND))
            else:  # the first timestamp, or a discontinuity
                self._offset = self.time + step - timestamp
        self.time, self._index = self.time + step, self._index + 1
        previous_interval = self._interval
        self._interval = math.floor(self.time / self._every + 1e-6) if self._every else self._index
        return self._interval != previous_interval and self._index >= self._first


def _get_frame_duration(stream: VideoStream) -> float:
    return 1 / float(stream.guessed_rate or 25)


def _decode_file(
    container: InputContainer, stream: VideoStream
) -> Generator[DecodedFrame, None, None]:
    """Yield each frame only after its successor is decoded, which deinterlacing needs."""
    decoder = Decoder(stream.codec_context, get_sample_aspect(stream))
    frames: deque[DecodedFrame] = deque()
    try:
        for packet in _read_packets(container, stream):
            frames += decoder.decode(packet)
            while len(frames) > 1:
                yield frames.popleft()
    except (av.FFmpegError, InputError):
        yield from (*frames, *decoder.flush())
        raise
    yield from (*frames, *decoder.flush())


def _read_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[Any]]:
    """Yield the packets of `stream`. Raises `InputError` if they end before the stated duration."""
    end_time, end_offset = None, 0
    try:
        for packet in demux_packets(container, stream):
            end_offset = (packet.pos or 0) + packet.size
            if packet.pts is not None and packet.time_base:
                packet_end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                end_time = max(end_time or 0, packet_end)
            if packet.stream_index == stream.index:
                yield packet
    except av.InvalidDataError:
        # FFmpeg rejects the closing boundary of a saved multipart MJPEG stream.
        unread_size = (container.size or 0) - end_offset
        if container.format.name != "mpjpeg" or unread_size > _MAX_BOUNDARY_SIZE:
            raise
    duration = (container.duration or 0) / av.time_base
    if end_time is not None and end_time < duration - max(1, 2 * _get_frame_duration(stream)):
        raise InputError(f"the video is cut short, at {end_time:.1f} s of {duration:.1f} s")
