"""One camera's latest frame.

A thread only receives packets, which is cheap, so the socket buffer never fills. Packets are
decoded on demand, starting at the last key frame; earlier ones are discarded.
"""

from __future__ import annotations

import errno
import math
import threading
import time
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext

from headtally.errors import InputError
from headtally.live.cameras.faults import CameraFaultError
from headtally.live.cameras.sources import open_camera
from headtally.live.cameras.tls import diagnose_handshake
from headtally.live.config import Camera
from headtally.media.frames.decoder import (
    Decoder,
    demux_packets,
    get_sample_aspect,
    get_video_stream,
)
from headtally.media.frames.display import render_frame
from headtally.media.images import Pixels

_MAX_RETRY_DELAY = 5.0  # seconds
_MAX_FRAME_AGE = 1.0  # seconds; in place of an older frame, the next one is awaited
_MAX_BUFFERED_BYTES = 1 << 26
_REORDER_DEPTH = 4  # packets that a decoder may need after a key frame before it outputs it
_SNAPSHOT_FORMATS = ("image2", "jpeg_pipe", "png_pipe", "webp_pipe", "bmp_pipe")


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Pixels
    arrival_time: float
    """When its packet was received (`time.monotonic`)."""


class PacketBuffer:
    """The packets of one connection that the latest frame still depends on."""

    def __init__(
        self,
        codec: VideoCodecContext,
        sample_aspect: Fraction | None = None,
        aspect: Fraction | None = None,
    ) -> None:
        """`sample_aspect` is the stream's, and `aspect` is the configured display ratio."""
        codec.thread_count = 1  # the cameras already decode in parallel
        self._codec, self._decoder = codec, Decoder(codec, sample_aspect)
        self._aspect, self._lock = aspect, threading.Lock()
        self._packets: list[tuple[av.Packet[Any], float]] = []
        self._byte_count, self._needs_key_frame, self._skipped = 0, True, False

    def __len__(self) -> int:
        return len(self._packets)

    def add(self, packet: av.Packet[Any], arrival_time: float) -> None:
        with self._lock:
            if self._byte_count > _MAX_BUFFERED_BYTES:
                self._discard_oldest(len(self._packets))
                self._needs_key_frame = True
            if self._needs_key_frame and not packet.is_keyframe:
                return
            self._needs_key_frame = False
            self._packets.append((packet, arrival_time))
            self._byte_count += packet.size
            start = len(self._packets) - 1 - (_REORDER_DEPTH if self._codec.has_b_frames else 0)
            if start > 0 and self._packets[start][0].is_keyframe:
                self._discard_oldest(start)

    def get_latest_frame(self) -> Frame | None:
        """Decode the packets added since the last call. Raises `InputError` for a damaged frame."""
        with self._lock:
            packets, self._packets, self._byte_count = self._packets, [], 0
            skipped, self._skipped = self._skipped, False
        if skipped:
            self._decoder.flush()
        latest = None
        for packet, arrival_time in packets:
            for frame in self._decoder.decode(packet, arrival_time):
                latest = frame
        if latest is None:
            return None
        return Frame(render_frame(latest, self._aspect), latest.arrival_time)

    def _discard_oldest(self, packet_count: int) -> None:
        del self._packets[:packet_count]
        self._byte_count, self._skipped = sum(packet.size for packet, _ in self._packets), True


class Feed:
    """Keeps a camera connected until it is stopped."""

    def __init__(self, camera: Camera) -> None:
        self._camera, self._stop = camera, threading.Event()
        self._buffer: PacketBuffer | None = None
        self._connection_error: str | None = None
        self._first_frame_timeout = 2 * camera.timeout  # includes the wait for a key frame
        self._undecodable_since: float | None = None
        self._last_packet_time = self._start_time = self._first_due = -math.inf
        self._is_snapshot = False
        self.deadline = math.inf
        """When the camera is dead unless a frame arrives (`time.monotonic`)."""
        self.connection_count = 0
        self._thread = threading.Thread(target=self._keep_connected, daemon=True)

    def start(self, first_due: float = 0.0) -> None:
        """Snapshots are fetched in step with the rows, of which one is due at `first_due`."""
        self._start_time, self._first_due = time.monotonic(), first_due
        self.deadline = self._start_time + self._camera.timeout
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def join(self, deadline: float) -> None:
        """Wait until the connection is closed, or until `deadline` (`time.monotonic`)."""
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))

    def has_update(self, due: float) -> bool:
        """Whether `get_latest_frame` has a fault, or a recent frame for a row that is `due`."""
        now = time.monotonic()
        oldest_time = due if self._is_snapshot and due <= now else now - _MAX_FRAME_AGE
        is_recent = self._last_packet_time >= oldest_time
        return bool((self._buffer and is_recent) or self._connection_error) or now > self.deadline

    def get_latest_frame(self) -> Frame | None:
        """Return the latest frame, or None if it is not new. Raises `InputError` for a fault."""
        if connection_error := self._connection_error:
            raise CameraFaultError("dead", connection_error)
        if time.monotonic() > self.deadline:
            raise CameraFaultError("dead", self._describe_error(TimeoutError()))
        buffer = self._buffer
        frame = buffer.get_latest_frame() if buffer else None
        self._undecodable_since = None if frame else self._undecodable_since or time.monotonic()
        if (
            self._undecodable_since
            and time.monotonic() > self._undecodable_since + self._first_frame_timeout
        ):
            raise CameraFaultError("dead", "no received packet can be decoded")
        return frame

    def _keep_connected(self) -> None:
        retry_delay = 0.5
        # A fraction of `every`, so that a dead snapshot camera is noticed within `timeout`.
        interval = self._camera.every / math.ceil(2 * self._camera.every / self._camera.timeout)
        while not self._stop.is_set():
            started = time.monotonic()
            try:
                with open_camera(self._camera) as container:
                    self.connection_count += 1
                    self._is_snapshot = container.format.name in _SNAPSHOT_FORMATS
                    self._receive_packets(container)
                if self._is_snapshot:
                    next_fetch_time = started + interval - (started - self._first_due) % interval
                    self._stop.wait(next_fetch_time - time.monotonic())
                    continue
                self._connection_error = "the stream ended"
            except Exception as error:  # reconnect after any error
                self._connection_error = self._describe_error(error)
            retry_delay = (
                0.5 if time.monotonic() - started > 30 else min(2 * retry_delay, _MAX_RETRY_DELAY)
            )
            self._stop.wait(retry_delay)

    def _receive_packets(self, container: InputContainer) -> None:
        stream, timeout = get_video_stream(container), self._camera.timeout
        buffer = PacketBuffer(
            stream.codec_context, get_sample_aspect(stream), self._camera.display_aspect
        )
        # FFmpeg's parser holds each frame of these formats until the next one starts to arrive.
        is_delayed = container.format.name in ("rtsp", "mpegts")
        stream_index, last_video_time = stream.index, time.monotonic()
        for packet in demux_packets(container, stream):
            now = time.monotonic()
            if self._stop.is_set():
                return
            # Audio continues without video, or a read timeout has flushed the parser's old frame.
            if now - last_video_time >= timeout:
                raise TimeoutError
            if packet.stream_index != stream_index:
                continue
            has_stalled = is_delayed and now - last_video_time > _MAX_FRAME_AGE
            arrival_time, last_video_time = last_video_time if has_stalled else now, now
            buffer.add(_copy_packet(packet), arrival_time)
            if buffer:
                self.deadline, self._last_packet_time = now + timeout, now
                self._buffer, self._connection_error = buffer, None
            elif self._buffer is None:
                self.deadline = min(now + timeout, self._start_time + self._first_frame_timeout)

    def _describe_error(self, error: Exception) -> str:
        """Describe `error` without its message, which contains the URL."""
        if isinstance(error, InputError):
            return str(error)
        if isinstance(error, av.ExitError | TimeoutError):
            return f"no frame for {self._camera.timeout:g} s"
        if getattr(error, "errno", None) == errno.EIO and (
            reason := diagnose_handshake(self._camera)
        ):
            return reason
        return getattr(error, "strerror", None) or type(error).__name__


def _copy_packet(packet: av.Packet[Any]) -> av.Packet[Any]:
    """V4L2 packets point into driver buffers, which are unmapped when the device closes."""
    copy: av.Packet[Any] = av.Packet(packet.size)
    copy.update(bytes(packet))
    copy.is_keyframe, copy.is_corrupt = packet.is_keyframe, packet.is_corrupt
    return copy
