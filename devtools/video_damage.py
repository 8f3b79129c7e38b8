"""Measures the share of randomly damaged video frames that `read_frames` rejects.

python -m devtools.video_damage [--image PATH] [--trials N] [--seed N]
"""

from __future__ import annotations

import argparse
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import headtally
from devtools.rig import generate_panning_frames
from headtally.media.images import Pixels, read_image
from headtally.media.synthetic import draw_crowd
from headtally.media.video import read_frames

FRAME_RATE, FRAME_COUNT, KEY_INTERVAL = 10, 12, 6
DAMAGE_TYPES = ("cut", "blank", "drop", "splice", "noise")
COUNT_TOLERANCE = 0.05

_X265 = f"log-level=none:info=0:pools=none:frame-threads=1:keyint={KEY_INTERVAL}:scenecut=0"
_X264 = f"threads=1:mbtree=0:keyint={KEY_INTERVAL}:scenecut=0"
ENCODINGS = {
    "MJPEG": ("mjpeg", {"qmax": "4"}),
    "H.264": ("libx264", {"x264-params": f"{_X264}:bframes=0"}),
    "H.264 with B-frames": ("libx264", {"x264-params": f"{_X264}:b-adapt=0"}),
    "H.265": ("libx265", {"x265-params": f"{_X265}:bframes=0"}),
    "H.265 with B-frames": ("libx265", {"x265-params": f"{_X265}:b-adapt=0:open-gop=0"}),
}


@dataclass
class DamageTally:
    changed: int = 0
    """Frames that plain FFmpeg decodes to other pixels, or not at all."""
    changed_caught: int = 0
    miscounted: int = 0
    """Frames that plain FFmpeg decodes, with a count that is off by over `COUNT_TOLERANCE`."""
    miscounted_caught: int = 0
    intact_rejected: int = 0
    """Frames outside the damaged group of pictures that are rejected, missing or mistimed."""


def write_clip(path: Path, images: Sequence[Pixels], encoding: str) -> Path:
    codec_name, options = ENCODINGS[encoding]
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec_name, FRAME_RATE, options)
        codec = stream.codec_context
        codec.height, codec.width = images[0].shape[:2]
        codec.pix_fmt = "yuvj420p" if codec_name == "mjpeg" else "yuv420p"
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def damage_data(data: bytes, damage_type: str, generator: random.Random) -> bytes:
    """Cut the end, drop everything, or zero, remove or randomise a run of up to 1,400 bytes."""
    start = generator.randrange(5, len(data) - 4)  # within the image data or its headers
    length = min(generator.randint(4, 1400), len(data) - start)
    head, tail = data[:start], data[start + length :]
    return {
        "cut": head,
        "blank": head + bytes(length) + tail,
        "drop": b"",
        "splice": head + tail,
        "noise": head + generator.randbytes(length) + tail,
    }[damage_type]


def copy_clip(source: Path, target: Path, index: int, modify: Callable[[bytes], bytes]) -> Path:
    """Remux `source`, passing the packet at `index` in decoding order through `modify`."""
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet_index, packet in enumerate(reader.demux(video=0)):
            if data := modify(bytes(packet)) if packet_index == index else bytes(packet):
                copy: av.Packet[Any] = av.Packet(data)
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
                copy.is_keyframe = packet.is_keyframe
                writer.mux(copy)
    return target


def measure_detection(
    clip: Path, damage_type: str, trial_count: int, seed: int, count: Callable[[Pixels], float]
) -> DamageTally:
    """Damage one packet per trial. `clip` must be MPEG-TS, or AVI for MJPEG.

    The muxer writes valid transport packets, so only the decoder can notice the damage.
    """
    generator, tally = random.Random(seed), DamageTally()
    originals = dict(_decode_unchecked(clip))
    counts = {index: count(pixels) for index, pixels in originals.items()}
    group_size = 1 if clip.suffix == ".avi" else KEY_INTERVAL
    for _ in range(trial_count):
        # Not the first group, because the times count from the first frame that can be decoded.
        packet_index = generator.randrange(KEY_INTERVAL, FRAME_COUNT)
        if generator.random() < 1 / 3:  # key frames have most of the bytes
            packet_index = KEY_INTERVAL
        modify = partial(damage_data, damage_type=damage_type, generator=generator)
        damaged = copy_clip(clip, clip.with_stem("damaged"), packet_index, modify)
        accepted = {
            round(frame.time * FRAME_RATE): frame.pixels
            for frame in read_frames(str(damaged))
            if frame.time is not None and frame.pixels is not None
        }
        unchecked = dict(_decode_unchecked(damaged))
        for index, original in originals.items():
            is_intact = index in accepted and np.array_equal(accepted[index], original)
            if index // group_size != packet_index // group_size:
                tally.intact_rejected += not is_intact
            elif index not in unchecked or not np.array_equal(unchecked[index], original):
                is_caught = is_intact or index not in accepted
                tally.changed += 1
                tally.changed_caught += is_caught
                pixels = accepted.get(index, unchecked.get(index))
                limit = COUNT_TOLERANCE * counts[index]
                if pixels is not None and abs(count(pixels) - counts[index]) > limit:
                    tally.miscounted += 1
                    tally.miscounted_caught += is_caught
    return tally


def _decode_unchecked(clip: Path) -> Iterator[tuple[int, Pixels]]:
    """Yield each frame's index and pixels as plain FFmpeg decodes them."""
    with av.open(str(clip)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        start_time = (container.start_time or 0) / av.time_base
        for packet in container.demux(video=0):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                continue
            for frame in frames:
                if frame.time is not None:
                    pixels = np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)
                    yield round((frame.time - start_time) * FRAME_RATE), pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="The scene. By default a drawn crowd.")
    parser.add_argument("--trials", type=int, default=40, help="For each codec and damage type.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scene = read_image(arguments.image)[:240, :320] if arguments.image else draw_crowd(320, 240)
    images, counter = list(generate_panning_frames(scene, FRAME_COUNT)), headtally.load()

    def count(pixels: Pixels) -> float:
        return counter.count(pixels).count or 0

    print("| Codec | Damage | Changed, caught | Count off by over 5%, caught | Intact, rejected |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for encoding in ENCODINGS:
            name = "clip.avi" if encoding == "MJPEG" else "clip.ts"
            clip = write_clip(Path(directory, name), images, encoding)
            for damage_type in DAMAGE_TYPES:
                tally = measure_detection(
                    clip, damage_type, arguments.trials, arguments.seed, count
                )
                print(
                    f"| {encoding} | {damage_type} | {tally.changed_caught}/{tally.changed} "
                    f"| {tally.miscounted_caught}/{tally.miscounted} | {tally.intact_rejected} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
