"""Damage in H.264 and H.265 packets that FFmpeg's decoders do not report.

Clause numbers refer to ITU-T H.264. NAL units are bytes without a start code or length prefix.
"""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import dataclass

START_CODE = b"\0\0\1"

_H264_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}


@dataclass(frozen=True)
class PacketReport:
    is_damaged: bool = False
    is_reference: bool = True
    """False only if no other frame can be predicted from this one."""
    follows_lost_reference: bool = False
    is_leading: bool = False
    """Displayed before the preceding key frame. Only its other leading frames reference it."""
    may_be_field: bool = False
    """The sequence permits a packet to hold half of an H.264 frame."""


class NalSplitter:
    """Splits packets in Annex B format, or with the length prefixes of MP4 and Matroska."""

    def __init__(self, codec_name: str) -> None:
        self._is_hevc, self._prefix_size = codec_name == "hevc", 0

    def read_extradata(self, extradata: bytes) -> list[bytes]:
        """Adopt the packet format that `extradata` declares, and return its parameter sets."""
        self._prefix_size = 0
        if len(extradata) < 7 or extradata.startswith((START_CODE, b"\0" + START_CODE)):
            return self.split_packet(extradata)
        record = io.BytesIO(extradata)  # avcC or hvcC, ISO/IEC 14496-15

        def read_integer(size: int) -> int:
            return int.from_bytes(record.read(size), "big")

        record.seek(21 if self._is_hevc else 4)
        self._prefix_size = (read_integer(1) & 3) + 1
        units: list[bytes] = []
        for array_index in range(read_integer(1) if self._is_hevc else 2):
            if self._is_hevc:
                unit_count = read_integer(3) & 0xFFFF
            else:
                unit_count = read_integer(1) & (0xFF if array_index else 0x1F)
            units += (record.read(read_integer(2)) for _ in range(unit_count))
        return [unit for unit in units if unit]

    def split_packet(self, data: bytes) -> list[bytes]:
        chunks, offset = [], 0
        while self._prefix_size and offset < len(data):
            start = offset + self._prefix_size
            offset = start + int.from_bytes(data[offset:start], "big")
            chunks += data[start:offset].split(START_CODE)
        if offset != len(data):  # Annex B, which some muxers write despite their extradata
            chunks = data.split(START_CODE)[1:]
        return [unit for chunk in chunks if (unit := chunk.rstrip(b"\0"))]


class H264Inspector:
    """Finds zeroed bytes, and lost reference frames from gaps in `frame_num` (7.4.3)."""

    def __init__(self) -> None:
        self._sequences: dict[int, _SequenceParameters] = {}
        self._sequence_ids: dict[int, int] = {}
        self._valid_frame_numbers: set[int] = set()

    def inspect_units(self, units: list[bytes]) -> PacketReport:
        slices, has_gap = [], False
        for unit in units:
            unit_type = unit[0] & 0x1F
            with suppress(EOFError, KeyError):  # the decoder reports a header that it cannot use
                if unit_type == 7:
                    sequence_id, parameters = _parse_sequence_parameters(_BitReader(unit))
                    self._sequences[sequence_id] = parameters
                elif unit_type == 8:
                    reader = _BitReader(unit)
                    picture_id = reader.read_golomb()
                    self._sequence_ids[picture_id] = reader.read_golomb()
                elif unit_type in (1, 5):
                    slices.append(unit)
                    has_gap |= self._detect_frame_number_gap(unit)
        is_reference = not slices or any(unit[0] & 0x60 for unit in slices)
        may_be_field = any(sequence.allows_fields for sequence in self._sequences.values())
        return PacketReport(
            any(map(_has_zeroed_bytes, slices)), is_reference, has_gap, may_be_field=may_be_field
        )

    def _detect_frame_number_gap(self, unit: bytes) -> bool:
        reader = _BitReader(unit[:32])
        reader.read_golomb()  # first_mb_in_slice
        is_intra = reader.read_golomb() % 5 == 2
        sequence = self._sequences[self._sequence_ids[reader.read_golomb()]]
        reader.read_bits(2 * sequence.has_colour_plane_id)
        frame_number = reader.read_bits(sequence.frame_number_bits)
        valid_numbers = self._valid_frame_numbers
        self._valid_frame_numbers = {frame_number}
        if unit[0] & 0x60:  # a reference frame advances the number
            self._valid_frame_numbers.add((frame_number + 1) % (1 << sequence.frame_number_bits))
            if is_intra:  # it may restart the numbering (memory management operation 5)
                self._valid_frame_numbers.add(1)
        is_checked = bool(valid_numbers) and not sequence.allows_gaps and unit[0] & 0x1F != 5
        return is_checked and frame_number not in valid_numbers


class HevcInspector:
    """Finds zeroed bytes. FFmpeg itself reports lost reference frames in H.265."""

    def __init__(self) -> None:
        self._max_temporal_id = 0

    def inspect_units(self, units: list[bytes]) -> PacketReport:
        slices = [unit for unit in units if is_hevc_slice(unit)]
        is_reference, is_leading = not slices, any(6 <= unit[0] >> 1 <= 9 for unit in slices)
        for unit in slices:
            unit_type, temporal_id = unit[0] >> 1, unit[1] & 7
            self._max_temporal_id = max(self._max_temporal_id, temporal_id)
            # The even types below 16 are referenced only by higher temporal sub-layers.
            is_reference |= unit_type >= 16 or unit_type % 2 == 1
            is_reference |= temporal_id < self._max_temporal_id
        return PacketReport(
            any(map(_has_zeroed_bytes, slices)), is_reference, is_leading=is_leading
        )


def is_hevc_slice(unit: bytes) -> bool:
    return len(unit) > 2 and unit[0] >> 1 < 32


def _has_zeroed_bytes(unit: bytes) -> bool:
    """Emulation prevention (7.4.1) guarantees that no intact unit has three zero bytes in a row."""
    return b"\0\0\0" in unit


@dataclass(frozen=True)
class _SequenceParameters:
    frame_number_bits: int
    allows_gaps: bool
    has_colour_plane_id: bool
    allows_fields: bool


class _BitReader:
    """Reads the payload of an H.264 NAL unit. Raises `EOFError` past its end."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:4096].replace(b"\0\0\3", b"\0\0")
        self._value, self._remaining_bits = int.from_bytes(payload, "big"), 8 * len(payload)

    def read_bits(self, bit_count: int) -> int:
        if bit_count > self._remaining_bits:
            raise EOFError
        self._remaining_bits -= bit_count
        result, self._value = divmod(self._value, 1 << self._remaining_bits)
        return result

    def read_golomb(self) -> int:
        """Read an unsigned Exp-Golomb code (9.1)."""
        return self.read_bits(2 * (self._remaining_bits - self._value.bit_length()) + 1) - 1


def _parse_sequence_parameters(reader: _BitReader) -> tuple[int, _SequenceParameters]:
    """Return the id and the start of a sequence parameter set (7.3.2.1.1)."""
    profile = reader.read_bits(24) >> 16
    sequence_id, has_colour_plane_id = reader.read_golomb(), False
    if profile in _H264_PROFILES_WITH_CHROMA_FORMAT:
        is_444 = reader.read_golomb() == 3
        has_colour_plane_id = is_444 and bool(reader.read_bits(1))
        reader.read_golomb()  # bit_depth_luma_minus8
        reader.read_golomb()  # bit_depth_chroma_minus8
        if reader.read_bits(2) & 1:  # seq_scaling_matrix_present_flag
            for list_index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_scaling_list(reader, 16 if list_index < 6 else 64)
    frame_number_bits = reader.read_golomb() + 4
    order_count_type = reader.read_golomb()
    if order_count_type == 0:
        reader.read_golomb()  # log2_max_pic_order_cnt_lsb_minus4
    elif order_count_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        reader.read_golomb()  # offset_for_non_ref_pic
        reader.read_golomb()  # offset_for_top_to_bottom_field
        for _ in range(reader.read_golomb()):
            reader.read_golomb()  # offset_for_ref_frame
    reader.read_golomb()  # max_num_ref_frames
    allows_gaps = bool(reader.read_bits(1))
    reader.read_golomb()  # pic_width_in_mbs_minus1
    reader.read_golomb()  # pic_height_in_map_units_minus1
    allows_fields = not reader.read_bits(1)  # frame_mbs_only_flag
    return sequence_id, _SequenceParameters(
        frame_number_bits, allows_gaps, has_colour_plane_id, allows_fields
    )


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = reader.read_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if scale == 0:
            return
