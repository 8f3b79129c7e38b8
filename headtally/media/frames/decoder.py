"""Video decoding that identifies damaged frames, for files and cameras alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.stream import VideoStream

from headtally.errors import InputError
from headtally.media.frames.bitstream import (
    H264Inspector,
    HevcInspector,
    NalSplitter,
    PacketReport,
)
from headtally.media.frames.hevc import HevcVerifier

_MAX_REORDER_DISTANCE = 32  # packets: 16 consecutive B-frames, each coded as two fields
_STILL_IMAGE_CODECS = ("mjpeg", "png")
# A hardware decoder's formats, and the software decoder's for the same samples.
_PLANAR_FORMATS = {"nv12": "yuv420p", "p010le": "yuv420p10le"}


@dataclass(eq=False)
class DecodedFrame:
    """One frame as stored. `display.render_frame` converts it to displayed pixels."""

    image: av.VideoFrame | None
    """None if the frame is damaged or lost, or was predicted from such a frame."""
    timestamp: float | None
    """The container's presentation time in seconds."""
    arrival_time: float
    """The value that was passed to `Decoder.decode` with the frame's packet."""
    sample_aspect: Fraction
    still_image: bytes | None
    """The JPEG or PNG data, whose damage check is left to `render_frame`."""
    previous_image: av.VideoFrame | None = None
    next_image: av.VideoFrame | None = None
    """The undamaged neighbours of an interlaced frame, once they have been decoded."""


def get_video_stream(container: InputContainer) -> VideoStream:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise InputError("it contains no video in a codec that FFmpeg supports")
    return container.streams.video[0]


def get_sample_aspect(source: VideoStream | VideoCodecContext) -> Fraction | None:
    ratio = source.sample_aspect_ratio
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def get_timestamp(packet: av.Packet[Any]) -> float | None:
    """Return the presentation time in seconds."""
    if packet.pts is None or not packet.time_base:
        return None
    return float(packet.pts * packet.time_base)


def demux_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[Any]]:
    """Yield the non-empty packets of all streams, with an accurate `is_corrupt` for `stream`.

    After a continuity error in MPEG-TS, FFmpeg's parser flags the packet before the incomplete
    one. The joint of two recordings is also a continuity error, but a key frame follows it.
    """
    is_transport_stream = container.format.name == "mpegts"
    suspect: av.Packet[Any] | None = None
    previous_was_flagged = False
    for packet in container.demux():
        if not packet.size:
            continue
        if is_transport_stream and packet.stream_index == stream.index:
            if suspect is not None:
                suspect.is_corrupt = not packet.is_keyframe
                yield suspect
            suspect = packet if previous_was_flagged else None
            previous_was_flagged, packet.is_corrupt = packet.is_corrupt, False
        if packet is not suspect:
            yield packet
    if suspect is not None:
        suspect.is_corrupt = True
        yield suspect


class Decoder:
    """Decodes one stream to frames in display order, with a placeholder for each failed packet.

    Damage spreads in decoding order, so a B-frame is held back until the later frame from which
    it was predicted has been output.
    """

    def __init__(self, codec: VideoCodecContext, sample_aspect: Fraction | None = None) -> None:
        """`sample_aspect` is the stream's. It overrides the codec's if the two differ."""
        codec.thread_type = "SLICE"  # with frame threads, FFmpeg does not report damage
        self._codec = codec
        is_override = sample_aspect != get_sample_aspect(codec)
        self._container_aspect = sample_aspect if is_override else None
        self._splitter = NalSplitter(codec.name)
        self._parameter_sets: list[bytes] = []
        self._inspector: H264Inspector | HevcInspector | None = None
        self._verifier: HevcVerifier | None = None
        if codec.name == "h264":
            self._inspector = H264Inspector()
        elif codec.name == "hevc":
            self._inspector, self._verifier = HevcInspector(), HevcVerifier()
        if self._inspector:
            self._parameter_sets = self._splitter.read_extradata(codec.extradata or b"")
        self._packet_count = 0
        self._records: dict[int, _PacketRecord] = {}
        self._held: list[tuple[_PacketRecord, av.VideoFrame]] = []
        # By position in decoding order, each with its `_PacketRecord.leading_group`.
        self._damaged_references: dict[float, int | None] = {}
        self._key_packet_count = 0
        self._key_frame_index = -1
        self._has_started = False
        self._last_frame: DecodedFrame | None = None

    def decode(self, packet: av.Packet[Any], arrival_time: float = 0.0) -> list[DecodedFrame]:
        """Return the frames that the non-empty `packet` completes. Overwrites `packet.pts`."""
        units = self._split_packet(packet) if self._inspector else []
        report = self._inspector.inspect_units(units) if self._inspector else PacketReport()
        index = self._packet_count
        if report.follows_lost_reference:
            # If a key frame was lost, FFmpeg would interleave the frames before and after it.
            for image in self._drain_codec():
                self._hold_image(image)
            self._damaged_references[index - 0.5] = None
        self._packet_count += 1
        self._has_started |= packet.is_keyframe
        record = self._records[index] = _PacketRecord(index, get_timestamp(packet), arrival_time)
        record.is_expected = self._has_started and not packet.is_discard
        self._key_packet_count += packet.is_keyframe
        if report.is_leading:
            record.leading_group = self._key_packet_count
            record.is_expected &= self._key_packet_count > 1  # or it references unrecorded frames
        self._records.pop(index - 2 * _MAX_REORDER_DISTANCE, None)
        if self._codec.name in _STILL_IMAGE_CODECS:
            record.still_image = bytes(packet)
        record.is_reference = report.is_reference
        is_decodable = not self._verifier or self._verifier.decode_units(units, index)
        if report.is_damaged or packet.is_corrupt or not is_decodable:
            self._mark_damaged(record)
        packet.pts = index  # the decoder copies it to the frame
        try:
            images = self._codec.decode(packet)
        except av.FFmpegError:
            images = []
            self._mark_damaged(record)
        record.sample_aspect = self._container_aspect or get_sample_aspect(self._codec)
        frames = self._collect_images(images)
        last_overdue_index = index - (_MAX_REORDER_DISTANCE if self._codec.has_b_frames else 0)
        if not self._held or self._held[0][0].index <= last_overdue_index:
            frames += self._release_frames(last_overdue_index)
        return frames

    def flush(self) -> list[DecodedFrame]:
        """Return the remaining frames. Decoding can then restart at any key frame."""
        frames = self._collect_images(self._drain_codec())
        frames += self._release_frames(self._packet_count)
        self._last_frame, self._key_packet_count = None, 0
        return frames

    def _drain_codec(self) -> list[av.VideoFrame]:
        if self._verifier:
            self._verifier.flush()
        try:
            return self._codec.decode(None)
        except av.FFmpegError:
            return []
        finally:
            self._codec.flush_buffers()

    def _split_packet(self, packet: av.Packet[Any]) -> list[bytes]:
        if packet.has_sidedata("new_extradata"):
            extradata = bytes(packet.get_sidedata("new_extradata"))
            self._parameter_sets = self._splitter.read_extradata(extradata)
        parameter_sets, self._parameter_sets = self._parameter_sets, []
        return parameter_sets + self._splitter.split_packet(bytes(packet))

    def _mark_damaged(self, record: _PacketRecord) -> None:
        record.is_damaged = True
        if record.is_reference:
            self._damaged_references[record.index] = record.leading_group

    def _is_damaged(self, record: _PacketRecord) -> bool:
        return record.is_damaged or any(
            self._key_frame_index <= index < record.index and group in (None, record.leading_group)
            for index, group in self._damaged_references.items()
        )

    def _collect_images(self, images: Iterable[av.VideoFrame]) -> list[DecodedFrame]:
        frames = []
        for image in images:
            index = self._hold_image(image)
            awaits_reference = image.pict_type == PictureType.B and any(
                record.is_pending for record in self._records.values() if record.index < index
            )
            if not awaits_reference:
                frames += self._release_frames(-1)
        return frames

    def _hold_image(self, image: av.VideoFrame) -> int:
        """Queue `image` for output, and return the index of its packet."""
        index = self._packet_count - 1 if image.pts is None else image.pts
        record = self._records.get(index)
        if record and not record.is_lost:
            record.is_output = True
            if self._codec.is_hwaccel:
                image = image.reformat(format=_PLANAR_FORMATS.get(image.format.name))
            self._has_started |= image.key_frame
            if image.is_corrupt or (self._verifier and not self._verifier.matches(image)):
                self._mark_damaged(record)
            self._held.append((record, image))
        return index

    def _release_frames(self, last_overdue_index: int) -> list[DecodedFrame]:
        """Output the held frames, and give up on pending packets up to `last_overdue_index`."""
        held, self._held = self._held, []
        last_overdue_index = max([last_overdue_index, *(record.index - 1 for record, _ in held)])
        pending = [record for record in self._records.values() if record.is_pending]
        overdue = [record for record in pending if record.index <= last_overdue_index]
        finished = (*overdue, *(record for record, _ in held))
        end_time = max((record.timestamp or 0 for record in finished), default=-math.inf)
        frames = []
        for record in pending:
            if record in overdue or (record.timestamp is not None and record.timestamp < end_time):
                record.is_expected = False
                if self._is_damaged(record):  # otherwise it was a second field or a hidden frame
                    record.is_lost = True
                    frames.append((record.index, record.create_frame(None)))
        for record, image in held:
            if image.key_frame:
                self._key_frame_index = record.index
                self._damaged_references = {
                    index: group
                    for index, group in self._damaged_references.items()
                    if index >= record.index
                }
            is_damaged = self._is_damaged(record)
            if self._has_started or not is_damaged:  # a recording may begin between key frames
                frames.append((record.index, record.create_frame(None if is_damaged else image)))
        ordered_frames = _order_frames(frames)
        for frame in ordered_frames:
            last_frame, self._last_frame = self._last_frame, frame
            if last_frame and frame.image and frame.image.interlaced_frame:
                frame.previous_image, last_frame.next_image = last_frame.image, frame.image
        return ordered_frames


@dataclass(eq=False)
class _PacketRecord:
    index: int
    """The position in decoding order."""
    timestamp: float | None
    arrival_time: float
    sample_aspect: Fraction | None = None
    still_image: bytes | None = None
    leading_group: int | None = None
    """For a leading frame, the number of its key frame."""
    is_reference: bool = True
    is_damaged: bool = False
    is_expected: bool = True
    is_output: bool = False
    is_lost: bool = False

    @property
    def is_pending(self) -> bool:
        return self.is_expected and not self.is_output

    def create_frame(self, image: av.VideoFrame | None) -> DecodedFrame:
        still_image, self.still_image = self.still_image, None
        sample_aspect = self.sample_aspect or Fraction(1)
        return DecodedFrame(image, self.timestamp, self.arrival_time, sample_aspect, still_image)


def _order_frames(indexed_frames: list[tuple[int, DecodedFrame]]) -> list[DecodedFrame]:
    """Return frames, given in output order with their packet index, with ascending timestamps."""
    frames = [frame for _, frame in indexed_frames]
    in_decoding_order = sorted(indexed_frames, key=lambda pair: pair[0])
    timestamps = [frame.timestamp for _, frame in in_decoding_order if frame.timestamp is not None]
    if len(timestamps) < len(frames):
        return frames
    if timestamps != sorted(timestamps):
        return sorted(frames, key=lambda frame: frame.timestamp or 0)
    # AVI, and files remuxed from it, have timestamps in decoding order instead of display order.
    for frame, timestamp in zip(frames, timestamps, strict=True):
        frame.timestamp = timestamp
    return frames
