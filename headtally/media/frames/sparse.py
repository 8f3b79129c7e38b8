"""Decodes only the selected frames of a stream, and the frames that they are predicted from."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import islice
from typing import Any, TypeAlias

import av

from headtally.concurrency import get_cpu_count, map_ordered
from headtally.media.frames.decoder import DecodedFrame, Decoder
from headtally.media.frames.segments import CodedFrame, Segment, UnpredictableStreamError

_MAX_WORKER_COUNT = 4  # each has a decoder, with its reference frames
_MAX_PREFETCHED_FRAMES = 2  # for each segment. One with more is decoded as it is consumed

_Selection: TypeAlias = tuple[Segment, set[CodedFrame]]


def decode_selected_frames(
    segments: Iterable[Segment],
    is_selected: Callable[[DecodedFrame], bool],
    create_decoder: Callable[[], Decoder],
) -> Generator[DecodedFrame, None, None]:
    """Yield every frame in display order. Only the selected ones have an image.

    `is_selected` is called once for each frame, in order, before that has an image. Segments are
    decoded concurrently, on the decoders that `create_decoder` returns.
    """
    pool = _DecoderPool(create_decoder)

    def select_frames(segment: Segment) -> _Selection:
        frames = segment.displayed_frames
        return segment, {frame for frame in frames if is_selected(_create_placeholder(frame))}

    def prefetch_frames(selection: _Selection) -> tuple[_Selection, Iterator[DecodedFrame]]:
        frames = _decode_selection(pool, *selection)
        is_small = len(selection[1]) <= _MAX_PREFETCHED_FRAMES
        return selection, iter(list(frames)) if is_small else frames

    worker_count = min(get_cpu_count(), _MAX_WORKER_COUNT)
    selections = map(select_frames, segments)
    with closing(map_ordered(prefetch_frames, selections, worker_count)) as results:
        for (segment, selected), frames in results:
            for frame in segment.displayed_frames:
                yield next(frames) if frame in selected else _create_placeholder(frame)
            deque(frames, 0)  # checks the segment's frame count


class _DecoderPool:
    def __init__(self, create_decoder: Callable[[], Decoder]) -> None:
        self._create_decoder = create_decoder
        self._idle_decoders: list[Decoder] = []

    @contextmanager
    def acquire_decoder(self, preamble: list[CodedFrame]) -> Iterator[Decoder]:
        try:
            decoder = self._idle_decoders.pop()
        except IndexError:
            decoder = self._create_decoder()
            if sum(1 for _ in _decode_frames(decoder, preamble)) != 1:
                raise UnpredictableStreamError("frames precede the first entry point") from None
        decoder.flush()  # its last user may have stopped early
        try:
            yield decoder
        finally:
            self._idle_decoders.append(decoder)


def _decode_selection(
    pool: _DecoderPool, segment: Segment, selected: Collection[CodedFrame]
) -> Iterator[DecodedFrame]:
    if not selected:
        return
    yielded_count = 0
    if segment.is_order_known:
        end = max(index for index, frame in enumerate(segment.coded_frames) if frame in selected)
        required = [f for f in segment.coded_frames[: end + 1] if f.is_reference or f in selected]
        for frame in _decode_subset(pool, segment, required, selected):
            # An encoder may keep a non-reference frame in its reference picture sets, and FFmpeg
            # then reports its absence as damage. The whole segment decides.
            if frame.image is None:
                break
            yield frame
            yielded_count += 1
        else:
            return
    frames = _decode_subset(pool, segment, segment.coded_frames, selected)
    yield from islice(frames, yielded_count, None)


def _decode_subset(
    pool: _DecoderPool, segment: Segment, subset: list[CodedFrame], selected: Collection[CodedFrame]
) -> Iterator[DecodedFrame]:
    """Decode `subset`, check that its frames are those predicted, and yield the selected ones."""
    expected_frames = filter(set(subset).__contains__, segment.output_order)
    with pool.acquire_decoder(segment.preamble) as decoder:
        for frame in _decode_frames(decoder, subset):
            expected = next(expected_frames, None)
            if expected is None or expected.timestamp != frame.timestamp:
                raise UnpredictableStreamError(f"an unexpected frame at {frame.timestamp} s")
            if frame.image and frame.image.interlaced_frame:
                raise UnpredictableStreamError("deinterlacing needs the neighbouring frames")
            if expected in selected:
                yield frame
    if missing := next(expected_frames, None):
        raise UnpredictableStreamError(f"no frame at {missing.timestamp} s")


def _decode_frames(decoder: Decoder, frames: Iterable[CodedFrame]) -> Iterator[DecodedFrame]:
    for frame in frames:
        yield from decoder.decode(_copy_packet(frame.packet))
    yield from decoder.flush()


def _copy_packet(packet: av.Packet[Any]) -> av.Packet[Any]:
    """`Decoder.decode` overwrites `pts`, and some packets are decoded more than once."""
    copy: av.Packet[Any] = av.Packet(packet.size)  # with the padding that FFmpeg requires
    copy.update(bytes(packet))
    copy.pts, copy.time_base = packet.pts, packet.time_base
    copy.is_keyframe, copy.is_corrupt = packet.is_keyframe, packet.is_corrupt
    return copy


def _create_placeholder(frame: CodedFrame) -> DecodedFrame:
    return DecodedFrame(None, frame.timestamp, 0, Fraction(1), None)
