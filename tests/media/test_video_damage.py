"""Damaged frames are rejected, intact ones are not, and frame times rise."""

import random
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
import simplejpeg

from devtools.rig import generate_panning_frames
from devtools.video_damage import (
    ENCODINGS,
    FRAME_COUNT,
    copy_clip,
    damage_data,
    measure_detection,
    write_clip,
)
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames

IMAGES = list(generate_panning_frames(draw_crowd(192, 128), FRAME_COUNT))
TIMES = [index / 10 for index in range(FRAME_COUNT)]
INTER_ENCODINGS = [encoding for encoding in ENCODINGS if encoding != "MJPEG"]


def list_rejected_times(path):
    return [frame.time for frame in read_frames(str(path)) if frame.error]


def list_times(path):
    frames = list(read_frames(str(path)))
    assert [frame.error for frame in frames] == [None] * len(frames)
    return [frame.time for frame in frames]


def cut_in_half(data):
    return data[: len(data) // 2]


def zero_middle(data):
    return cut_in_half(data) + bytes(8) + data[len(data) // 2 + 8 :]


def test_random_cuts_in_mjpeg_are_all_caught(tmp_path, counter):
    clip = write_clip(tmp_path / "clip.avi", IMAGES, "MJPEG")
    tally = measure_detection(clip, "cut", 30, 0, lambda pixels: counter.count(pixels).count)
    assert (tally.changed_caught, tally.changed, tally.intact_rejected) == (30, 30, 0)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["H.264", "H.265"])
def test_random_damage_that_moves_the_count_is_caught(tmp_path, counter, codec):
    tallies = []
    for encoding in (codec, f"{codec} with B-frames"):
        clip = write_clip(tmp_path / "clip.ts", IMAGES, encoding)
        tallies += (
            measure_detection(clip, damage_type, 12, 1, lambda pixels: counter.count(pixels).count)
            for damage_type in ("cut", "blank", "drop")
        )
    miscounted = sum(tally.miscounted for tally in tallies)
    assert sum(tally.miscounted_caught for tally in tallies) >= 0.95 * miscounted > 0
    assert [tally.intact_rejected for tally in tallies] == [0] * 6


@pytest.mark.parametrize("modify", [cut_in_half, zero_middle])
@pytest.mark.parametrize("suffix", ["mp4", "ts"])
@pytest.mark.parametrize("encoding", INTER_ENCODINGS)
def test_damaged_key_frame_rejects_exactly_its_group(tmp_path, encoding, suffix, modify):
    clip = write_clip(tmp_path / f"clip.{suffix}", IMAGES, encoding)
    assert list_times(clip) == TIMES
    assert list_rejected_times(copy_clip(clip, clip.with_stem("damaged"), 6, modify)) == TIMES[6:]


def test_most_h265_key_frames_with_bytes_removed_are_rejected(tmp_path):
    clip = write_clip(tmp_path / "clip.ts", IMAGES, "H.265")
    modify = partial(damage_data, damage_type="splice", generator=random.Random(0))
    rejected = [
        list_rejected_times(copy_clip(clip, clip.with_stem("damaged"), 6, modify))
        for _ in range(20)
    ]
    assert rejected.count(TIMES[6:]) >= 15


@pytest.mark.parametrize("encoding", ["H.264 with B-frames", "H.265 with B-frames"])
def test_b_frames_displayed_before_their_damaged_reference_are_rejected(tmp_path, encoding):
    noise = np.random.default_rng(0).integers(0, 40, (FRAME_COUNT, 128, 192, 1), np.uint8)
    clip = write_clip(tmp_path / "clip.ts", list(np.array(IMAGES) // 2 + noise), encoding)
    damaged = copy_clip(clip, clip.with_stem("damaged"), 1, cut_in_half)
    assert list_rejected_times(damaged) == TIMES[1:6]


@pytest.mark.parametrize("encoding", ["H.264", "H.265"])
def test_frames_after_a_dropped_p_frame_are_rejected_until_the_key_frame(tmp_path, encoding):
    clip = write_clip(tmp_path / "clip.mp4", IMAGES, encoding)
    damaged = copy_clip(clip, clip.with_stem("damaged"), 2, lambda _: b"")
    assert list_rejected_times(damaged) == TIMES[3:6]


@pytest.mark.parametrize("encoding", ["H.264", "H.265"])
def test_lost_transport_packet_rejects_its_group_and_not_the_frame_before(tmp_path, encoding):
    clip = write_clip(tmp_path / "clip.ts", IMAGES, encoding)
    with av.open(str(clip)) as container:
        offset = [packet.pos for packet in container.demux()][6] + 10 * 188
    data = clip.read_bytes()
    clip.write_bytes(data[:offset] + data[offset + 188 :])
    assert list_rejected_times(clip) == TIMES[6:]


@pytest.mark.parametrize("encoding", ["H.264", "H.265"])
def test_recording_may_begin_between_key_frames(tmp_path, encoding):
    clip = write_clip(tmp_path / "clip.ts", IMAGES, encoding)
    assert list_times(copy_clip(clip, clip.with_stem("late"), 0, lambda _: b"")) == TIMES[:6]


@pytest.mark.parametrize("cut_index", [0, 1, 2])
def test_cut_frame_in_raw_mjpeg_is_rejected(tmp_path, cut_index):
    jpegs = [simplejpeg.encode_jpeg(image) for image in IMAGES[:3]]
    jpegs[cut_index] = cut_in_half(jpegs[cut_index])
    (tmp_path / "clip.mjpeg").write_bytes(b"".join(jpegs))
    rejected = [frame.error is not None for frame in read_frames(str(tmp_path / "clip.mjpeg"))]
    assert rejected == [index == cut_index for index in range(3)]


@pytest.mark.parametrize("is_cut", [False, True])
def test_second_field_of_interlaced_mjpeg_is_checked(tmp_path, is_cut):
    first, second = (simplejpeg.encode_jpeg(IMAGES[0][row::2].copy()) for row in (0, 1))
    data = first + (cut_in_half(second) if is_cut else second)
    clip = write_clip(tmp_path / "clip.avi", IMAGES[:1], "MJPEG")
    (frame,) = read_frames(str(copy_clip(clip, clip.with_stem("fields"), 0, lambda _: data)))
    assert frame.pixels is None if is_cut else frame.pixels.shape == IMAGES[0].shape


@pytest.mark.parametrize("encoding", ["H.264 with B-frames", "H.264"])
def test_avi_has_the_frames_and_times_of_mp4(tmp_path, encoding):
    avi, mp4 = (write_clip(tmp_path / name, IMAGES, encoding) for name in ("a.avi", "a.mp4"))
    assert list_times(avi) == list_times(mp4) == TIMES
    assert [frame.index for frame in read_frames(str(avi), every=0.5)] == [0, 5, 10]


@pytest.mark.parametrize("encoding", INTER_ENCODINGS)
def test_joined_transport_streams_play_one_after_the_other(tmp_path, encoding):
    clip = write_clip(tmp_path / "clip.ts", IMAGES, encoding)
    clip.write_bytes(clip.read_bytes() * 3)
    assert list_times(clip) == [index / 10 for index in range(3 * FRAME_COUNT)]


@pytest.mark.parametrize(("jump", "gap"), [(-90, 0), (-1, 0), (2, 2), (3600, 0)])
def test_clock_jump_is_bridged_and_a_short_gap_is_kept(tmp_path, jump, gap):
    source, parts = write_clip(tmp_path / "source.mp4", IMAGES, "H.264"), []
    for start_time in (100, 100 + jump):
        path = tmp_path / "part.ts"
        with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
            stream = writer.add_stream_from_template(reader.streams.video[0])
            for index, packet in enumerate(list(reader.demux())[:FRAME_COUNT]):
                packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 10), 1
                packet.pts = packet.dts = 10 * start_time + index + FRAME_COUNT * len(parts)
                writer.mux(packet)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    assert list_times(path) == pytest.approx(TIMES + [time + 1.2 + gap for time in TIMES])
