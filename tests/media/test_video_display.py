"""Decoded frames match what the ffmpeg program displays."""

import io
import itertools
import subprocess
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

from devtools.rig import find_program
from headtally.live.cameras.feed import PacketBuffer
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames

pytestmark = pytest.mark.slow

SCENE = draw_crowd(320, 240)
X264 = "-c:v libx264 -crf 12"
X265 = "-c:v libx265 -crf 12 -x265-params log-level=none"
MIRRORS = [(1, 1), (-1, 1), (1, -1)]
CODECS = {  # options: (container suffixes, whether it can be interlaced)
    X264: ("mp4 mov mkv ts avi flv h264", True),
    f"{X264} -pix_fmt yuv422p10le": ("mp4 mkv", True),
    X265: ("mp4 mkv ts hevc", False),
    f"{X265} -pix_fmt yuv420p12le": ("mp4", False),
    "-c:v mpeg2video -q:v 2 -bf 2": ("ts vob mxf mov", True),
    "-c:v mpeg4 -q:v 2 -bf 2": ("avi mp4", True),
    "-c:v mjpeg -q:v 2 -pix_fmt yuvj420p": ("avi mov mjpeg", False),
    "-c:v libvpx-vp9 -deadline realtime -crf 10": ("webm mp4", False),
    "-c:v libtheora -q:v 9": ("ogv", False),
    "-c:v ffv1": ("mkv", True),
}


def run_ffmpeg(*arguments, data=None):
    command = [find_program("ffmpeg"), "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def encode_scene(path, filters, options, images=None, pixel_format="rgb24"):
    """The default scene pans by 4 pixels per image, so interlaced fields differ."""
    images = [np.roll(SCENE, 4 * index, 1) for index in range(8)] if images is None else images
    source = f"-f rawvideo -pix_fmt {pixel_format} -s 320x240 -r 25 -i -".split()
    run_ffmpeg(*source, "-vf", filters, *options.split(), path, data=np.array(images).tobytes())
    return path


def set_display_matrix(path, angle, mirror):
    """Patch the track header of an MP4 or MOV file. ffmpeg 5 has no option for a mirror."""
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    matrix = np.diag([0, 0, 1 << 30])
    matrix[:2, :2] = np.round(65536 * np.array([[cosine, sine], [-sine, cosine]]) * mirror)
    data = bytearray(path.read_bytes())
    offset = data.rindex(b"tkhd") + 44
    data[offset : offset + 36] = matrix.astype(">i4").tobytes()
    path.write_bytes(data)


def display_with_ffmpeg(path, filters):
    """Return the second frame, oriented by ffmpeg and then passed through `filters`."""
    output = ["-frames:v", 1, "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe", "-"]
    data = run_ffmpeg("-i", path, "-vf", f"{filters},select=eq(n\\,1)", *output)
    return np.asarray(Image.open(io.BytesIO(data)))


def read_live_frame(path, packet_count, aspect=None):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        buffer = PacketBuffer(stream.codec_context, stream.sample_aspect_ratio, aspect)
        for packet in list(container.demux(stream))[:packet_count]:
            buffer.add(packet, 0)
        return buffer.get_latest_frame().pixels


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


@settings(max_examples=16, phases=[Phase.generate])
@given(st.randoms(use_true_random=False, note_method_calls=True))
def test_frame_matches_ffmpeg_for_any_combination(generator):
    options = generator.choice(list(CODECS))
    suffixes, can_interlace = CODECS[options]
    suffix = generator.choice(suffixes.split())
    field_order = generator.choice(["tff", "bff", None]) if can_interlace else None
    # MPEG-2 can state only a few ratios: this one is 16:9.
    sample_aspect = generator.choice(["1", "4/3"] + ["2", "1/2"] * ("mpeg2" not in options))
    filters = f"format=yuv420p,setsar={sample_aspect}"
    if field_order:
        filters += f",interlace=scan={field_order}:lowpass=off,fps=25"
        options += " -flags +ildct+ilme"
    with tempfile.TemporaryDirectory() as directory:
        path = encode_scene(Path(directory, f"stored.{suffix}"), filters, options)
        # ffmpeg orients a frame before any filter, so the reference deinterlaces it losslessly.
        reference = Path(directory, "reference.mov")
        stretch = "scale=round(max(iw\\,iw*sar)):max(ih\\,ih/sar):flags=bilinear,setsar=1"
        restore = f"yadif=deint=interlaced,{stretch}"
        run_ffmpeg("-i", path, "-vf", restore, "-fps_mode", "passthrough", "-c:v", "png", reference)
        if suffix in ("mp4", "mov"):
            angle, mirror = generator.choice([0, 90, 180, 270]), generator.choice(MIRRORS)
            for each_path in (path, reference):
                set_display_matrix(each_path, angle, mirror)
        frames = list(read_frames(str(path)))
        assert [frame.error for frame in frames] == [None] * len(frames)
        assert np.diff([frame.time for frame in frames]).min() > 0.03
        assert compute_mean_error(frames[1].pixels, display_with_ffmpeg(reference, "null")) < 2.5


@pytest.mark.parametrize(
    ("angle", "mirror"), [(30, (1, 1)), *itertools.product([0, 90, 180, 270], MIRRORS[:2])]
)
def test_display_matrix_is_applied(tmp_path, angle, mirror):
    path = encode_scene(tmp_path / "a.mp4", "format=yuv420p", X264)
    set_display_matrix(path, angle, mirror)
    actual = list(read_frames(str(path)))[1].pixels
    assert compute_mean_error(actual, display_with_ffmpeg(path, "null")) < 3


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_file_and_camera_count_like_the_scene(tmp_path, counter, field_order):
    filters = f"format=yuv420p,interlace=scan={field_order}:lowpass=off"
    path = encode_scene(tmp_path / "a.ts", filters, f"{X264} -bf 0 -flags +ildct+ilme")
    expected = counter.count(display_with_ffmpeg(path, "yadif")).count
    assert abs(counter.count(display_with_ffmpeg(path, "null")).count / expected - 1) > 0.2
    for pixels in (list(read_frames(str(path)))[1].pixels, read_live_frame(path, 2)):
        assert counter.count(pixels).count == pytest.approx(expected, rel=0.05)


def test_aspect_overrides_the_stated_ratio_in_files_and_cameras(tmp_path):
    path = encode_scene(tmp_path / "a.ts", "scale=160:240,setsar=3,format=yuv420p", f"{X264} -bf 0")
    assert read_live_frame(path, 1).shape == (240, 480, 3)
    aspect = Fraction(4, 3)
    for pixels in (
        next(read_frames(str(path), aspect=aspect)).pixels,
        read_live_frame(path, 1, aspect),
    ):
        assert compute_mean_error(pixels, SCENE) < 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.y4m", "-pix_fmt yuv420p"),
        ("a.nut", ""),
        ("a.mjpeg", "-f mpjpeg"),
        ("a.avi", "-c:v ljpeg -pix_fmt bgr24"),
    ],
)
def test_uncommon_formats_are_read(tmp_path, name, options):
    path = encode_scene(tmp_path / name, "null", options)
    assert [frame.error for frame in read_frames(str(path))] == [None] * 8


def test_sample_aspect_ratio_may_change_within_a_stream(tmp_path):
    parts = [
        encode_scene(tmp_path / "a.ts", f"setsar={ratio},format=yuv420p", X264).read_bytes()
        for ratio in (1, 2)
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    widths = [frame.pixels.shape[1] for frame in read_frames(str(tmp_path / "a.ts"))]
    assert widths == [320] * 8 + [640] * 8


@pytest.mark.parametrize("white_level", [100, 203, 600])
@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_counts_like_sdr(tmp_path, counter, transfer, white_level):
    filters = (
        "zscale=tin=bt709:pin=bt709:min=gbr:rin=pc:"
        f"t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl={white_level},format=yuv420p10le"
    )
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    path = encode_scene(tmp_path / "a.mp4", f"format=gbrp,{filters}", f"{X264} -bf 0 {tags}")
    for pixels in (next(read_frames(str(path))).pixels, read_live_frame(path, 1)):
        assert counter.count(pixels).count == pytest.approx(counter.count(SCENE).count, rel=0.1)
        assert white_level != 203 or compute_mean_error(pixels, SCENE) < 5


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
@pytest.mark.parametrize("pixel_format", ["gray16le", "rgb48le"])
def test_samples_that_use_part_of_16_bits_are_rescaled(tmp_path, pixel_format, bit_depth):
    scene = cv2.cvtColor(SCENE, cv2.COLOR_RGB2GRAY) if pixel_format == "gray16le" else SCENE
    samples = scene.astype("<u2") << (bit_depth - 8)
    path = encode_scene(tmp_path / "a.mkv", "null", "-c:v ffv1", [samples], pixel_format)
    expected = np.broadcast_to(np.atleast_3d(scene), SCENE.shape)
    assert compute_mean_error(next(read_frames(str(path))).pixels, expected) < 1.5


@pytest.mark.parametrize(
    "options",
    [
        f"{X264} -x264-params open-gop=1:keyint=8:bframes=3:b-adapt=0:slices=3:cqm=jvt",
        f"{X264} -x264-params intra-refresh=1:keyint=4",
        f"{X264} -x264-params keyint=1",
        f"{X264} -profile:v baseline -g 40",
        "-c:v libx264 -b:v 4M -minrate 4M -maxrate 4M -bufsize 1M -x264-params nal-hrd=cbr",
        f"{X265}:keyint=8:slices=2:hash=1",
        f"{X265}:keyint=8:wpp=0:bframes=7:b-adapt=0:temporal-layers=3",
        f"{X265}:keyint=8:intra-refresh=1",
        "-c:v mpeg2video -bf 2 -g 6",
    ],
)
def test_no_frame_of_an_intact_stream_is_rejected(tmp_path, options):
    images = [np.roll(SCENE, index, 1) for index in range(24)]
    path = encode_scene(tmp_path / "a.ts", "format=yuv420p", options, images)
    trimmed = tmp_path / "trimmed.mp4"  # its edit list hides the first frames
    run_ffmpeg("-i", path, "-c", "copy", tmp_path / "a.mp4")
    run_ffmpeg("-ss", 0.4, "-i", tmp_path / "a.mp4", "-c", "copy", trimmed)
    frames = [(frame.time, frame.error) for frame in read_frames(str(path))]
    assert frames == [(index / 25, None) for index in range(24)]
    run_ffmpeg("-ss", 0.4, "-i", tmp_path / "a.mp4", "-c", "copy", trimmed.with_suffix(".ts"))
    for each_path in (trimmed, trimmed.with_suffix(".ts")):
        assert {frame.error for frame in read_frames(str(each_path))} == {None}
