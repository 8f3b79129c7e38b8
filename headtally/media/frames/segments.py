"""Splits a stream into segments that decode independently, and predicts their frames.

The prediction reads only timestamps and headers. Wherever it could differ from what decoding the
whole stream gives, `UnpredictableStreamError` is raised.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext

from headtally.errors import InputError
from headtally.media.frames.bitstream import H264Inspector, HevcInspector, NalSplitter
from headtally.media.frames.decoder import get_timestamp

_MAX_SEGMENT_BYTES = 1 << 27
# Each packet is one displayed frame, and each key frame resets the decoder.
_CODECS_WITHOUT_REORDERING = ("mjpeg", "vp9", "av1", "libdav1d")


class UnpredictableStreamError(Exception):
    """The stream's frames can be known only by decoding all of it."""


@dataclass(frozen=True, eq=False)
class CodedFrame:
    packet: av.Packet[Any]
    is_entry_point: bool
    """Decoding can start here, and gives the same pixels from this frame on."""
    is_reference: bool = True
    is_leading: bool = False
    """It follows an entry point in decoding order, and is displayed before it."""

    @property
    def timestamp(self) -> float | None:
        return get_timestamp(self.packet)


@dataclass(frozen=True, eq=False)
class Segment:
    """The frames that are displayed from one entry point up to the next."""

    coded_frames: list[CodedFrame]
    """In decoding order. It includes the next entry point if that has leading frames."""
    output_order: list[CodedFrame]
    """The same frames, in the order of their timestamps."""
    displayed_frames: list[CodedFrame]
    """`output_order` without the next entry point and the frames that an edit list removes."""
    is_order_known: bool
    """False if the timestamps are absent, or may be in decoding order, as they are in AVI."""
    preamble: list[CodedFrame]
    """The stream up to its first entry point. It sets the state that entry points do not reset."""


def split_into_segments(
    codec: VideoCodecContext, packets: Iterable[av.Packet[Any]]
) -> Iterator[Segment]:
    """If `packets` raises, the segment that it interrupts is yielded first."""
    groups = _group_by_entry_point(_inspect_packets(codec, packets))
    prefix, previous = next(groups), next(groups, [])
    if not previous or any(frame.packet.is_keyframe for frame in prefix):
        raise UnpredictableStreamError("the first key frame is not an entry point")
    preamble, reorders = [*prefix, previous[0]], bool(codec.has_b_frames)
    try:
        for group in groups:
            yield _build_segment(previous, group, preamble, reorders)
            previous = group
    except (av.FFmpegError, InputError):
        yield _build_segment(previous, [], preamble, reorders)
        raise
    yield _build_segment(previous, [], preamble, reorders)


def _build_segment(
    group: list[CodedFrame],
    next_group: list[CodedFrame],
    preamble: list[CodedFrame],
    reorders: bool,
) -> Segment:
    own_frames = [frame for frame in group if not frame.is_leading]
    leading_frames = [frame for frame in next_group if frame.is_leading]
    next_entry_point = next_group[:1] if leading_frames else []
    coded_frames = own_frames + next_entry_point + leading_frames
    output_order = own_frames + leading_frames + next_entry_point
    is_order_known = False
    if all(frame.timestamp is not None for frame in coded_frames):
        output_order.sort(key=lambda frame: frame.timestamp or 0)
        is_order_known = not reorders or output_order != coded_frames
        # Equal or interleaved timestamps do not identify the frames.
        timestamps = [frame.timestamp or 0 for frame in output_order]
        if next_group and not leading_frames:
            timestamps.append(next_group[0].timestamp or 0)
        if (
            any(earlier >= later for earlier, later in pairwise(timestamps))
            or output_order[0] is not group[0]
            or output_order[-1:] != (next_entry_point or output_order[-1:])
        ):
            raise UnpredictableStreamError("the timestamps step back")
    elif any(frame.timestamp is not None for frame in coded_frames):
        raise UnpredictableStreamError("only some frames have a timestamp")
    displayed_frames = [
        frame
        for frame in output_order
        if not frame.packet.is_discard and frame not in next_entry_point
    ]
    return Segment(coded_frames, output_order, displayed_frames, is_order_known, preamble)


def _group_by_entry_point(frames: Iterable[CodedFrame]) -> Iterator[list[CodedFrame]]:
    """The first group holds what precedes the first entry point, and may be empty."""
    group: list[CodedFrame] = []
    byte_count = 0
    try:
        for frame in frames:
            if frame.is_entry_point:
                yield group
                group, byte_count = [], 0
            group.append(frame)
            if (byte_count := byte_count + frame.packet.size) > _MAX_SEGMENT_BYTES:
                raise UnpredictableStreamError(f"no entry point in {_MAX_SEGMENT_BYTES} bytes")
    except (av.FFmpegError, InputError):
        yield group
        raise
    yield group


def _inspect_packets(
    codec: VideoCodecContext, packets: Iterable[av.Packet[Any]]
) -> Iterator[CodedFrame]:
    if codec.name in _CODECS_WITHOUT_REORDERING:
        return (CodedFrame(packet, packet.is_keyframe) for packet in packets)
    if codec.name in _UNIT_TYPES:
        return map(_HeaderReader(codec).read_packet, packets)
    raise UnpredictableStreamError(f"{codec.name} may have other than one frame in a packet")


@dataclass(frozen=True)
class _UnitTypes:
    """NAL unit types, from table 7-1 of ITU-T H.264 and of H.265."""

    shift: int
    mask: int
    """With `shift`, it extracts the type from a unit's first byte."""
    slices: Container[int]
    entry_points: Container[int]
    parameter_sets: Container[int]
    decodable_leading: Container[int] = ()
    """Leading frames that are output even if decoding starts at their entry point."""
    sequence_breaks: Container[int] = ()
    """The other leading frames are not output after one of these."""

    def get_type(self, unit: bytes) -> int:
        return unit[0] >> self.shift & self.mask


_UNIT_TYPES = {
    "h264": _UnitTypes(0, 0x1F, (1, 5), (5,), (7, 8)),
    "hevc": _UnitTypes(
        1, 0x7F, range(32), range(16, 22), (32, 33, 34), (6, 7), (16, 17, 18, 36, 37)
    ),
}


class _HeaderReader:
    """Reads the packets of an H.264 or H.265 stream, in decoding order."""

    def __init__(self, codec: VideoCodecContext) -> None:
        self._types, self._splitter = _UNIT_TYPES[codec.name], NalSplitter(codec.name)
        self._inspector = H264Inspector() if codec.name == "h264" else HevcInspector()
        units = self._splitter.read_extradata(codec.extradata or b"")
        self._inspector.inspect_units(units)
        self._parameter_sets = set(units)
        self._entry_point_count = 0
        self._has_sequence_break = self._have_sets_changed = self._are_sets_omitted = False

    def read_packet(self, packet: av.Packet[Any]) -> CodedFrame:
        units = self._splitter.split_packet(bytes(packet))
        report, types = self._inspector.inspect_units(units), self._types
        present_types = set(map(types.get_type, units))

        def has_type(candidates: Container[int]) -> bool:
            return any(each in candidates for each in present_types)

        is_entry_point = packet.is_keyframe and has_type(types.entry_points)
        self._entry_point_count += is_entry_point
        self._has_sequence_break |= has_type(types.sequence_breaks)
        if report.may_be_field or not has_type(types.slices):
            raise UnpredictableStreamError("a packet may hold a field, or no frame")
        if (report.is_leading and self._has_sequence_break) or (
            has_type(types.decodable_leading) and self._entry_point_count < 2
        ):
            raise UnpredictableStreamError("only some leading frames are displayed")
        if packet.has_sidedata("new_extradata"):
            raise UnpredictableStreamError("the container changes the parameter sets")
        parameter_sets = {unit for unit in units if types.get_type(unit) in types.parameter_sets}
        self._check_parameter_sets(parameter_sets, is_entry_point)
        return CodedFrame(packet, is_entry_point, report.is_reference, report.is_leading)

    def _check_parameter_sets(self, units: set[bytes], is_entry_point: bool) -> None:
        """The sets must either never change, or be repeated in full at each entry point."""
        if not self._entry_point_count:
            return
        if is_entry_point:
            get_type = self._types.get_type
            is_complete = set(map(get_type, units)) >= {
                get_type(unit)
                for unit in self._parameter_sets
                if get_type(unit) in self._types.parameter_sets
            }
            if self._entry_point_count > 1:
                self._have_sets_changed |= not units <= self._parameter_sets
            self._are_sets_omitted |= not is_complete
            self._parameter_sets = units if is_complete else self._parameter_sets | units
        if not units <= self._parameter_sets or (
            self._have_sets_changed and self._are_sets_omitted
        ):
            raise UnpredictableStreamError("a skipped packet may change the parameter sets")
