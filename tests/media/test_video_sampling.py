"""Sampling gives the frames that decoding everything gives, and decodes few of the others."""

import random
from fractions import Fraction
from functools import partial
from unittest import mock

import av
import pytest

from devtools.rig import generate_panning_frames
from devtools.video_damage import DAMAGE_TYPES, copy_clip, damage_data
from headtally.errors import HeadtallyError
from headtally.media.frames.decoder import Decoder
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames

FRAME_COUNT = 60
X264 = "threads=1:keyint=12:scenecut=0:b-adapt=0"
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:scenecut=0:b-adapt=0"
ENCODINGS = {
    "h264": ("libx264", {"x264-params": X264}),
    "h264 open": ("libx264", {"x264-params": f"{X264}:open-gop=1"}),
    "h264 interlaced": ("libx264", {"x264-params": f"{X264}:interlaced=1"}),
    "hevc open": ("libx265", {"x265-params": X265, "preset": "veryfast"}),
    "hevc layers": ("libx265", {"x265-params": f"{X265}:temporal-layers=3", "preset": "veryfast"}),
    "mjpeg": ("mjpeg", {}),
    "mpeg2": ("mpeg2video", {"bf": "2"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "5"}),
}


def write_clip(path, encoding, size=(96, 64), first_pts=0, rotation=0):
    codec_name, options = ENCODINGS[encoding]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec_name, 10, options)
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.pix_fmt = "yuvj420p" if codec_name == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(generate_panning_frames(draw_crowd(*size), FRAME_COUNT)):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = first_pts + index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def describe_frames(frames):
    return [
        (f.index, f.time, f.error, None if f.pixels is None else hash(f.pixels.tobytes()))
        for f in frames
    ]


def assert_samples_match(path, intervals=(0.3, 1.1, 2.3)):
    all_frames = list(read_frames(str(path)))
    for every in intervals:
        first_by_interval = {}
        for frame in all_frames:
            interval = None if frame.time is None else int(frame.time / every + 1e-6)
            first_by_interval.setdefault(interval, frame)
        expected = describe_frames(first_by_interval.values())
        assert describe_frames(read_frames(str(path), every)) == expected
    return all_frames


@pytest.fixture
def decoded_packets(monkeypatch):
    packets, decode = [], Decoder.decode

    def record_packet(decoder, packet):
        packets.append(packet)
        return decode(decoder, packet)

    monkeypatch.setattr(Decoder, "decode", record_packet)
    monkeypatch.setenv("HEADTALLY_THREADS", "2")
    return packets


@pytest.mark.parametrize(
    ("encoding", "suffix", "max_packet_count"),
    [
        ("h264", "mp4", 20),
        ("h264", "ts", 20),
        ("h264", "avi", 38),
        ("h264", "h264", 38),
        ("hevc open", "mkv", 22),
        ("hevc open", "hevc", 50),
        ("hevc layers", "mp4", 22),
        ("mjpeg", "avi", 5),
        ("vp9", "webm", 26),
    ],
)
def test_samples_match_and_most_packets_are_skipped(
    tmp_path, decoded_packets, encoding, suffix, max_packet_count
):
    clip = write_clip(tmp_path / f"clip.{suffix}", encoding)
    assert len(assert_samples_match(clip)) == FRAME_COUNT
    decoded_packets.clear()
    assert len(list(read_frames(str(clip), 2.3))) == 3
    assert len(decoded_packets) <= max_packet_count


@pytest.mark.parametrize(
    ("encoding", "suffix"),
    [("h264 open", "mp4"), ("h264 interlaced", "ts"), ("mpeg2", "ts")],
)
def test_samples_match_where_packets_cannot_be_skipped(tmp_path, encoding, suffix):
    clip = write_clip(tmp_path / f"clip.{suffix}", encoding)
    assert len(assert_samples_match(clip)) == FRAME_COUNT


@pytest.mark.parametrize("encoding", ["h264", "hevc open"])
def test_samples_match_in_joined_and_partial_recordings(tmp_path, encoding):
    first = write_clip(tmp_path / "first.ts", encoding).read_bytes()
    resized = write_clip(tmp_path / "resized.ts", encoding, (128, 96), 70).read_bytes()
    for data in (first * 2, first + resized, first[len(first) // 1880 * 188 :], first[:-1000]):
        (tmp_path / "clip.ts").write_bytes(data)
        assert len(assert_samples_match(tmp_path / "clip.ts")) > FRAME_COUNT // 2


def test_samples_keep_the_edit_list_and_the_rotation(tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", "h264", first_pts=-5, rotation=90)
    frames = assert_samples_match(clip)
    assert (len(frames), frames[-1].pixels.shape) == (FRAME_COUNT - 5, (96, 64, 3))


def test_truncated_file_ends_with_the_same_error(tmp_path):
    clip = write_clip(tmp_path / "clip.mkv", "h264")
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    assert "cut short" in assert_samples_match(clip)[-1].error


@pytest.mark.parametrize("encoding", ["h264", "hevc open"])
def test_samples_match_after_random_damage(tmp_path, encoding):
    clip, generator = write_clip(tmp_path / "clip.ts", encoding), random.Random(0)
    rejected_count = 0
    for damage_type in DAMAGE_TYPES * 2:
        modify = partial(damage_data, damage_type=damage_type, generator=generator)
        damaged = copy_clip(clip, clip.with_stem("damaged"), generator.randrange(12, 48), modify)
        rejected_count += any(frame.error for frame in assert_samples_match(damaged, [0.7]))
    assert rejected_count >= 3


def test_damaged_samples_reuse_the_decoder(tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "0.ts", "h264")
    for index in (12, 24, 36, 48):
        clip = copy_clip(clip, clip.with_stem(str(index)), index, lambda data: data[:-200])
    monkeypatch.setenv("HEADTALLY_THREADS", "1")
    with mock.patch.object(av, "open", wraps=av.open) as open_container:
        rejected = [frame.error is not None for frame in read_frames(str(clip), 1.3)]
    assert rejected == [False, True, True, True, True]
    assert open_container.call_count == 2  # one to demultiplex, and one to decode


def test_resuming_skips_to_the_first_index(tmp_path, decoded_packets):
    clip = write_clip(tmp_path / "clip.mp4", "h264")
    expected = describe_frames(read_frames(str(clip), 1.2))[-1:]
    decoded_packets.clear()
    assert describe_frames(read_frames(str(clip), 1.2, first=48)) == expected
    assert len(decoded_packets) == 2  # the stream's first key frame, and frame 48


def test_unusable_hardware_decoder_falls_back_with_a_warning(tmp_path, monkeypatch, caplog):
    clip = write_clip(tmp_path / "clip.mp4", "h264")
    expected = describe_frames(read_frames(str(clip), 1.1))
    monkeypatch.setenv("HEADTALLY_HWACCEL", av.codec.hwaccel.hwdevices_available()[0])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe_frames(read_frames(str(clip), 1.1)) == expected
    assert "decoding on the CPU" in caplog.text


def test_unknown_hardware_decoder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADTALLY_HWACCEL", "cdua")
    with pytest.raises(HeadtallyError, match="HEADTALLY_HWACCEL is 'cdua'"):
        list(read_frames(str(write_clip(tmp_path / "clip.avi", "mjpeg"))))
